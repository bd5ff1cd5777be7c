"""The forward and backward pass of calibration, and the loss whose gradient it measures."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from ..data.transcripts import start_token
from ..record.history import read_record
from ..structures.base import KL
from ..support.errors import PruningError
from ..support.sentence import embedder_of
from .batches import Batch, is_causal_lm, is_generative, takes_decoder_inputs

_TRANSCRIPT_TOKENS = 64
_ROWS = 32
#: The normalised embeddings of a model such as CLIP.
_TOWERS = ("text_embeds", "image_embeds", "audio_embeds")
#: A classifier is sure of most samples, and without softening its few doubtful ones would decide every score.
_CLASSIFIER_TEMPERATURE = 2
#: Text is dealt into parts of about so many tokens, in runs that leave most batches whole.
_PART_TOKENS, _RUN_TOKENS = 65_536, 2048
#: In text, the commonest token is at least this many times as common as the average one. Random tokens are more even.
_TEXT_SKEW = 6
#: An untrained model's predictions are within so many nats of a uniform guess.
_UNTRAINED_NATS = 2
#: A loss over this share of a uniform guess's is absurd.
_ABSURD_SHARE = 0.75
_CHECKED_BATCHES, _CHECKED_TOKENS = 3, 256


@torch.no_grad()
def check_loss(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Raise if a trained, unpruned language model can make no sense of any of the first batches of text."""
    if not is_causal_lm(model) or read_record(model):
        return
    loss = None
    for batch in itertools.islice(filter(_is_text, batches), _CHECKED_BATCHES):
        ids = batch.inputs["input_ids"][:1, :_CHECKED_TOKENS]
        logits = getattr(Batch({"input_ids": ids}, [0]).run(model), "logits", None)
        if logits is None or logits.shape[:-1] != ids.shape:
            return
        logits, ids, guess = logits[0, :-1].float(), ids[0].to(logits.device).long(), math.log(logits.shape[-1])
        loss = float(nn.functional.cross_entropy(logits, ids[1:].clamp(max=logits.shape[-1] - 1)))
        # With tied embeddings, an untrained model is sure of one thing: that each token comes again.
        others = logits.scatter(1, ids[:-1, None].clamp(max=logits.shape[-1] - 1), -math.inf).softmax(-1)
        trained = guess - float(torch.special.entr(others).sum(-1).mean()) > _UNTRAINED_NATS
        if not (trained and loss > _ABSURD_SHARE * guess):
            return
    if loss is not None:
        raise PruningError(
            f"The model's loss on the calibration text is {loss:.1f}, and a blind guess has {guess:.1f}. Most likely "
            "the tokenizer is another model's, or the samples lack the BOS token that this model starts with."
        )


def _is_text(batch: Batch) -> bool:
    if not (batch.tokens and batch.has_only_text):
        return False
    counts = batch.inputs["input_ids"].unique(return_counts=True)[1].float()
    return bool(counts.max() >= _TEXT_SKEW * counts.mean() + 2)


@torch.no_grad()
def add_decoder_inputs(model: PreTrainedModel, batches: list[Batch]) -> None:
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
            on_device = {
                k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()
            }
            steps = min(_TRANSCRIPT_TOKENS, getattr(model.config, "max_target_positions", _TRANSCRIPT_TOKENS))
            options = {"max_length": steps, "min_length": steps, "do_sample": False, "num_beams": 1}
            labels = GenerationMixin.generate(model, **on_device, **options)[:, 1:]
        if labels is None:
            raise PruningError("This encoder-decoder needs labels or decoder_input_ids in its calibration inputs.")
        start = start_token(model)
        inputs["decoder_input_ids"] = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)


def interleaved_parts(batches: Sequence[Batch]) -> list[list[Batch]]:
    """The data in parts that are each spread evenly over it. The probe's backward pass is taken on the first alone.

    A unit's score rests mainly on its activations, and a forward pass is enough for those.
    """
    tokens, samples = sum(batch.tokens for batch in batches), sum(len(batch.indices) for batch in batches)
    count = min(round(tokens / _PART_TOKENS), samples)
    if count < 2:
        return [list(batches)]
    run = max(round(_RUN_TOKENS * samples / tokens), 1)
    chosen = [{index for index in range(samples) if index // run % count == part} for part in range(count)]
    return [[own for batch in batches if (own := batch.only(indices)).indices] for indices in chosen]


def backward(model: nn.Module, batch: Batch, seed: int, prefixes: Sequence[str], passing: list[str]) -> None:
    """Run one batch forward, and backward for the statistics of each prefix, which `passing` names meanwhile.

    Losses are summed over tokens, so no sample's gradient depends on others.
    """
    output, is_logits = prediction(model, batch)
    if not output.requires_grad:
        raise PruningError("The model's output does not depend on any target for this calibration data.")
    if output.detach().amax().isnan():
        raise PruningError("The model's output holds NaN on the calibration data. If it is in float16, try bfloat16.")
    generators = [torch.Generator().manual_seed(seed + 1_000_003 * index) for index in batch.indices]
    if not (is_causal_lm(model) and "input_ids" in batch.inputs):
        passing[:] = prefixes
        output.backward(_probe(output.detach(), generators, softmax=is_logits))
        return
    labels = batch.inputs["labels" if "labels" in batch.inputs else "input_ids"]
    for prefix in prefixes:
        passing[:] = [prefix]
        gradient = _next_token_gradient(output.detach(), labels, generators if prefix == KL else None)
        output.backward(gradient, retain_graph=prefix != prefixes[-1])


def prediction(
    model: nn.Module, batch: Batch, use_cache: bool | None = False, temperature: float = _CLASSIFIER_TEMPERATURE
) -> tuple[Tensor, bool]:
    """A model's logits, sentence embedding or else first output, and whether that is a distribution's logits."""
    outputs = batch.run(model, use_cache)
    if embedder := embedder_of(model):
        return nn.functional.normalize(embedder.pool(outputs, batch.inputs), dim=-1), False
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    if isinstance(outputs, Mapping) and len(towers := [outputs[key] for key in _TOWERS if key in outputs]) > 1:
        return torch.stack(towers, dim=1), False  # their similarities would depend on the rest of the batch
    if isinstance(outputs, Mapping) and "end_logits" in outputs:
        logits = torch.stack([outputs["start_logits"], outputs["end_logits"]], dim=1)
    if logits is None:
        output = _first_tensor(outputs)
        return _as_embeddings(output) if isinstance(model, PreTrainedModel) and output.ndim == 3 else output, False
    if is_generative(model):
        return logits, logits.shape[-1] > 1
    config = getattr(model, "config", None)
    if logits.ndim == 4 and logits.shape[1] == getattr(config, "num_labels", None):  # a class for each pixel
        logits = logits.movedim(1, -1)
    is_one_choice = getattr(config, "problem_type", None) not in ("multi_label_classification", "regression")
    return logits / temperature, is_one_choice and logits.shape[-1] > 1


def _as_embeddings(hidden: Tensor) -> Tensor:
    """Hidden states are used in three ways, which count equally: token by token, as their mean, and by the first."""
    vectors = torch.cat([hidden, hidden.mean(1, keepdim=True), hidden[:, :1]], dim=1).float()
    tokens, pooled = nn.functional.normalize(vectors, dim=-1).split([hidden.shape[1], 2], dim=1)
    return torch.cat([tokens / math.sqrt(hidden.shape[1]), pooled], dim=1)


def _first_tensor(outputs: Any) -> Tensor:
    while not isinstance(outputs, Tensor):
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    return outputs


def _next_token_gradient(logits: Tensor, labels: Tensor, generators: Sequence[torch.Generator] | None) -> Tensor:
    """The gradient of the summed cross-entropy or, with a generator for each sample, a probe at the same positions.

    It is made a few rows at a time, for the vocabulary makes fp32 copies large.
    """
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=-1).to(logits.device)[..., None]
    gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
    for sample, start in itertools.product(range(len(logits)), range(0, logits.shape[1], _ROWS)):
        rows = (sample, slice(start, start + _ROWS))
        p, tokens = logits[rows].float().softmax(-1), following[rows]
        if generators is None:
            p.scatter_add_(1, tokens.clamp(min=0), -torch.ones_like(p[:, :1]))
        else:  # rows are windows on one draw, each with a sign of its own, and so as uncorrelated as separate draws
            signs = _signs(2 * len(p) + p.shape[1], generators[sample]).to(p.device)
            p = _softmax_probe(p, signs[len(p) : -1].unfold(0, p.shape[1], 1) * signs[: len(p), None])
        gradient[rows] = p.mul_(tokens >= 0)
    return gradient


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, (count,), generator=generator) * 2.0 - 1


def _softmax_probe(p: Tensor, signs: Tensor) -> Tensor:
    """A vector v for which the expectation of v v' is diag(p) - p p', the Fisher matrix of a softmax."""
    signs *= p.sqrt()
    return signs.addcmul_(p, signs.sum(-1, keepdim=True), value=-1)


def _probe(output: Tensor, generators: Sequence[torch.Generator], softmax: bool) -> Tensor:
    """A random direction whose squared effect estimates the KL of the predictions, or else the squared error."""
    signs = torch.cat([_signs(output.numel() // len(generators), generator) for generator in generators])
    signs = signs.view(output.shape).to(output.device)
    return (_softmax_probe(output.float().softmax(-1), signs) if softmax else signs).to(output.dtype)
