"""Perplexity, and KL divergence from the unpruned model."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..calibration.batches import Batch, is_causal_lm, make_batches
from ..checkpoint.fingerprints import model_key
from ..data.processors import context_length, resolve_tokenizer
from ..data.texts import sample_texts
from ..runtime.lora import without_adapters
from ..runtime.running import measuring
from ..support.cache import Cache
from ..support.checks import check_integer
from ..support.errors import PruningError
from .intervals import mean_change
from .results import Metric

_ROWS = 64


def text_chunks(
    model: nn.Module,
    text: object,
    tokenizer: PreTrainedTokenizerBase | None = None,
    samples: int = 16,
    length: int = 512,
    seed: int = 0,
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
    #: A row for each chunk: its predicted tokens, and its mean loss before, loss after and KL.
    chunks: np.ndarray = field(repr=False, compare=False)

    def metrics(self, dataset: str, examples: str, hub_id: str | None = None) -> list[Metric]:
        tokens, before, after, kl = self.chunks.T
        loss, ppl = mean_change(before, after, tokens), (self.perplexity_before, self.perplexity_after)
        divergence = mean_change(np.zeros_like(kl), kl, tokens)
        kl_span = divergence and (max(divergence[0], 0.0), divergence[1])
        ppl_span = loss and (ppl[0] * (_exp(loss[0]) - 1), ppl[0] * (_exp(loss[1]) - 1))
        metric = functools.partial(Metric, dataset=dataset, examples=examples, hub_id=hub_id, higher_is_better=False)
        return [
            metric(name="kl", before=0.0, after=self.kl, interval=kl_span, kind="text"),
            metric(name="loss", before=math.log(ppl[0]), after=math.log(ppl[1]), interval=loss, kind="text"),
            metric(name="perplexity", before=ppl[0], after=ppl[1], interval=ppl_span, kind="text"),
        ]


def check_language_model(model: PreTrainedModel) -> None:
    if not is_causal_lm(without_adapters(model)):
        raise PruningError(f"Perplexity and KL need a causal language model, not a {type(model).__name__}.")


def _batches(model: PreTrainedModel, chunks: Tensor | Sequence[Tensor]) -> list[Batch]:
    check_language_model(model)
    return make_batches(without_adapters(model), list(chunks))


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    with torch.no_grad(), measuring(model):
        return batch.run(without_adapters(model)).logits[:, :-1]


def _progress(batches: Sequence[Batch]) -> Iterator[Batch]:
    return logging.tqdm(batches, desc="Evaluating", leave=False)


def _mean_by_chunk(total: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    """Add up `total` over a few tokens at a time: the vocabulary makes fp32 copies of logits large."""
    sums = [
        sum(float(total(*rows)) for rows in zip(a.split(_ROWS), b.to(a.device).split(_ROWS), strict=True))
        for a, b in zip(first, second, strict=True)
    ]
    return torch.tensor(sums, dtype=torch.float64) / first.shape[1]


def _losses(logits: Tensor, batch: Batch) -> Tensor:
    def total(rows: Tensor, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(rows.float(), tokens, reduction="sum")

    return _mean_by_chunk(total, logits, batch.inputs["input_ids"][:, 1:])


def _total_kl(old: Tensor, new: Tensor) -> Tensor:
    log_p, log_q = old.float().log_softmax(-1), new.float().log_softmax(-1)
    return torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum()


def _predicted(batches: Sequence[Batch]) -> np.ndarray:
    return np.array([len(ids) - 1 for batch in batches for ids in batch.inputs["input_ids"]])


def _exp(loss: float) -> float:
    return math.exp(min(loss, 300))


def perplexity(model: nn.Module, chunks: Tensor | Sequence[Tensor]) -> float:
    """exp of the mean loss per predicted token."""
    batches = _batches(model, chunks)
    losses = torch.cat([_losses(_logits(model, batch), batch) for batch in _progress(batches)])
    return _exp(np.average(losses.numpy(), weights=_predicted(batches)))


class Reference:
    """The unpruned model's predictions on some chunks. Make it before pruning, so that one model is enough.

    Logits are some fifty times larger than the output head's inputs. So those inputs wait in the cache, which by
    default is temporary, and a copy of the head turns them into logits again within the other model's forward pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        chunks: Tensor | Sequence[Tensor],
        cache: Cache | None = None,
        key: str | None = None,
    ) -> None:
        self._batches, self._cache = _batches(model, chunks), cache or Cache(False)
        self._key, self._head = key or model_key(model), copy.deepcopy(model.get_output_embeddings())
        losses = []
        for batch in _progress(self._batches):
            record = functools.partial(self._record, model, batch)
            losses.append(self._cache.tensors(("reference", self._key, batch.inputs), record)["losses"].clone())
        self._losses = torch.cat(losses).numpy()
        self._tokens = _predicted(self._batches)
        self.tokens, self.perplexity = int(self._tokens.sum()), _exp(np.average(self._losses, weights=self._tokens))

    def _record(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        seen: list[Tensor] = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            losses = _losses(_logits(model, batch), batch)
        if len(seen) != 1 or not losses.isfinite().all():
            raise PruningError("The unpruned model must call its output head once, and give a finite loss.")
        return {"hidden": seen[0], "losses": losses}

    def compare(self, model: PreTrainedModel, key: str | None = None) -> Comparison:
        """`key` is the model's `model_key`, if it is at hand."""
        key = key or model_key(model)
        rows = [
            self._cache.tensors(("kl", self._key, key, batch.inputs), functools.partial(self._compare, model, batch))
            for batch in _progress(self._batches)
        ]
        after, kl = (torch.cat([row[name] for row in rows]).numpy() for name in ("losses", "kl"))
        mean = functools.partial(np.average, weights=self._tokens)
        chunks = np.stack([self._tokens, self._losses, after, kl], axis=1)
        return Comparison(float(mean(kl)), self.perplexity, _exp(mean(after)), self.tokens, chunks)

    def _compare(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        entry = self._cache.tensors(("reference", self._key, batch.inputs))

        def add_reference(head: nn.Module, args: object, output: Tensor) -> Tensor:
            old = self._head(entry["hidden"].to(output.device)).detach()
            if old.shape != output.shape:
                raise PruningError(f"The models' vocabularies differ: {old.shape[-1]} and {output.shape[-1]} tokens.")
            return torch.cat([old.to(output.device), output])

        with model.get_output_embeddings().register_forward_hook(add_reference):
            old, new = _logits(model, batch).chunk(2)
        if not torch.allclose(_losses(old, batch), entry["losses"], rtol=0.01):
            raise PruningError("The two models scale their logits differently. Is one a pruned copy of the other?")
        losses = _losses(new, batch)
        if losses.isnan().any():
            raise PruningError("The pruned model's predictions hold NaN. If it is in float16, try bfloat16.")
        return {"losses": losses, "kl": _mean_by_chunk(_total_kl, old, new)}
