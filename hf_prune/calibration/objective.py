"""The forward and backward pass of calibration, and the loss whose gradient it measures."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PruningError
from .batches import Batch, is_causal_lm, takes_decoder_inputs

_TRANSCRIPT_TOKENS = 64
_ROWS = 128


@torch.no_grad()
def add_decoder_inputs(model: Any, batches: list[Batch]) -> None:
    """Give an encoder-decoder something to decode: the labels, else the input text, else its own transcript."""
    if not takes_decoder_inputs(model):
        return
    for batch in batches:
        inputs = batch.inputs
        if "decoder_input_ids" in inputs:
            continue
        labels = inputs.get("labels", inputs.get("input_ids"))
        if labels is None and model.can_generate():
            # Whisper's own generate() drops the prompt, and needs settings that a bare config lacks.
            from transformers import GenerationMixin

            on_device = {
                k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()
            }
            steps = min(_TRANSCRIPT_TOKENS, getattr(model.config, "max_target_positions", _TRANSCRIPT_TOKENS))
            options = {"max_length": steps, "min_length": steps, "do_sample": False, "num_beams": 1}
            labels = GenerationMixin.generate(model, **on_device, **options)[:, 1:]
        if labels is None:
            raise PruningError("This encoder-decoder needs labels or decoder_input_ids in its calibration inputs.")
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)


def backward(model: nn.Module, batch: Batch, seed: int) -> None:
    """Run one batch forward and backward. Losses are summed over tokens, so no sample's gradient depends on others."""
    outputs = batch.run(model)
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    output = logits if logits is not None else _first_tensor(outputs)
    del outputs
    if not output.requires_grad:
        raise PruningError("The model's output does not depend on any target for this calibration data.")
    with torch.no_grad():
        if is_causal_lm(model) and "input_ids" in batch.inputs:
            labels = batch.inputs["labels" if "labels" in batch.inputs else "input_ids"]
            gradient = _next_token_gradient(output, labels)
        else:
            gradient = _probe(output, batch.indices, seed, softmax=logits is not None and output.shape[-1] > 1)
    output.backward(gradient)


def _first_tensor(outputs: Any) -> Tensor:
    while not isinstance(outputs, Tensor):
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    return outputs


def _next_token_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of the summed cross-entropy, a few rows at a time: the vocabulary makes fp32 copies large."""
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=-1).to(logits.device).reshape(-1, 1)
    gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
    rows = zip(*(t.split(_ROWS) for t in (logits.flatten(0, 1), following, gradient.flatten(0, 1))), strict=True)
    for row_logits, tokens, out in rows:
        p = row_logits.float().softmax(-1)
        out.copy_(p.scatter_add_(1, tokens.clamp(min=0), -torch.ones_like(p[:, :1])).mul_(tokens >= 0))
    return gradient


def _probe(output: Tensor, indices: list[int], seed: int, softmax: bool) -> Tensor:
    """A random direction whose squared effect estimates the KL of the predictions, or else the squared error.

    It needs no labels. For logits, the expectation of v v' is diag(p) - p p', the Fisher matrix of a softmax.
    """
    generators = [torch.Generator().manual_seed(seed + 1_000_003 * index) for index in indices]
    per_sample = output.numel() // len(indices)
    signs = torch.cat([torch.randint(2, (per_sample,), generator=generator) * 2.0 - 1 for generator in generators])
    signs = signs.view(output.shape).to(output.device)
    if softmax:
        p = output.float().softmax(-1)
        signs *= p.sqrt()
        signs -= p * signs.sum(-1, keepdim=True)
    return signs.to(output.dtype)
