"""Perplexity, and KL divergence from the unpruned model."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import logging

from ..calibration.batches import Batch, context_length, is_causal_lm, make_batches, resolve_tokenizer
from ..calibration.texts import sample_texts
from ..config import check_integer
from ..errors import PruningError
from ..runtime.running import measuring
from ..structures.lora import without_adapters

_ROWS = 64


def text_chunks(
    model: nn.Module, text: Any, tokenizer: Any = None, samples: int = 16, length: int = 512, seed: int = 0
) -> list[Tensor]:
    """Draw chunks of token ids from text in any form that `calibration=` takes."""
    check_integer("The number of samples", samples, 1)
    return sample_texts(text, resolve_tokenizer(model, tokenizer), samples, min(length, context_length(model)), seed)


@dataclass
class Comparison:
    """KL is KL(unpruned || pruned), in nats per token."""

    kl: float
    perplexity_before: float
    perplexity_after: float
    tokens: int


def _batches(model: Any, chunks: Tensor | Sequence[Tensor]) -> list[Batch]:
    if not is_causal_lm(without_adapters(model)):
        raise PruningError(f"Perplexity and KL need a causal language model, not a {type(model).__name__}.")
    return make_batches(model, list(chunks))


def _logits(model: nn.Module, batches: Sequence[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each chunk, the logits and the tokens that they predict."""
    for batch in logging.tqdm(batches, desc="Evaluating", leave=False):
        with torch.no_grad(), measuring(model):
            logits = batch.run(model).logits
        yield from zip(logits[:, :-1], batch.inputs["input_ids"][:, 1:].to(logits.device), strict=True)


def _loss(logits: Tensor, tokens: Tensor) -> float:
    pairs = zip(logits.split(_ROWS), tokens.split(_ROWS), strict=True)
    return sum(float(nn.functional.cross_entropy(rows.float(), ids, reduction="sum")) for rows, ids in pairs)


def _exp_mean(loss: float, tokens: int) -> float:
    return math.exp(min(loss / tokens, 700))


def perplexity(model: nn.Module, chunks: Tensor | Sequence[Tensor]) -> float:
    """exp of the mean loss per predicted token."""
    losses = [(_loss(logits, tokens), len(tokens)) for logits, tokens in _logits(model, _batches(model, chunks))]
    return _exp_mean(sum(loss for loss, _ in losses), sum(count for _, count in losses))


class Reference:
    """The unpruned model's predictions on some chunks. Make it before pruning, so that one model is enough.

    The logits wait in a temporary folder: tokens x vocabulary x 2 bytes for a bf16 model.
    """

    def __init__(self, model: nn.Module, chunks: Tensor | Sequence[Tensor]) -> None:
        self._batches = _batches(model, chunks)
        self._folder = tempfile.TemporaryDirectory(prefix="hf_prune-reference-")
        self.tokens, loss = 0, 0.0
        for index, (logits, tokens) in enumerate(_logits(model, self._batches)):
            save_file({"logits": logits.contiguous()}, self._file(index))
            loss += _loss(logits, tokens)
            self.tokens += len(tokens)
        self.perplexity = _exp_mean(loss, self.tokens)

    def _file(self, index: int) -> Path:
        return Path(self._folder.name, f"{index}.safetensors")

    def compare(self, model: nn.Module) -> Comparison:
        loss = kl = 0.0
        for index, (logits, tokens) in enumerate(_logits(model, self._batches)):
            loss += _loss(logits, tokens)
            original = load_file(self._file(index))["logits"].to(logits.device)
            for old, new in zip(original.split(_ROWS), logits.split(_ROWS), strict=True):
                log_p, log_q = old.float().log_softmax(-1), new.float().log_softmax(-1)
                kl += float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum())
        return Comparison(kl / self.tokens, self.perplexity, _exp_mean(loss, self.tokens), self.tokens)
