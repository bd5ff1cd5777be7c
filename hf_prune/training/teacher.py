"""What healing learns from: its settings, and the unpruned model's predictions on the data."""

import dataclasses
import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..calibration.batches import Batch, Inputs, Sampling, load_batches, make_batches
from ..calibration.objective import add_decoder_inputs, check_loss
from ..calibration.statistics import as_statistics
from ..checkpoint.fingerprints import model_key
from ..data.naming import name_data
from ..data.sources import DEFAULT_MIX, unexpanded_mix
from ..runtime.running import measuring
from ..support.cache import Cache
from ..support.checks import Settings, check_integer, check_number
from ..support.errors import PruningError
from ..support.sentence import unwrapped
from ..support.trimmed import trimming_digest

#: The teacher's most likely classes are kept one by one, and the rest as one.
_TOP = 128
_EPSILON = 1e-5
#: A domain holds out this share of its samples, within these bounds, and never more than half.
_HELD_OUT, _FEWEST, _MOST = 1 / 16, 4, 32
_STEP_TOKENS, _STEP_SAMPLES = 512, 8
#: For each layer, a function that gives its update. Together they would be as large as the layers.
Updates = Mapping[nn.Module, Callable[[], Tensor]]


@dataclass(kw_only=True)
class HealConfig(Settings):
    """Settings for `heal`.

    Args:
        samples: How many chunks of text, or rows of a data set, to draw. A few of each source are held out.
        length: Tokens in each chunk.
        batch_size: Samples in each step. Default: about 512 tokens, or 8 images or clips.
        epochs: Passes over the samples.
        rank: Of the LoRA adapters.
        learning_rate: The peak, for weights with a deviation of 0.02. Each layer's is scaled to its own.
        seed: Same seed, same result.
    """

    samples: int = 256
    length: int = 256
    batch_size: int | None = None
    epochs: int = 1
    rank: int = 16
    learning_rate: float = 5e-4
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (("samples", 2), ("length", 2), ("epochs", 1), ("rank", 1), ("seed", 0)):
            setattr(self, name, check_integer(name, getattr(self, name), minimum))
        if self.batch_size is not None:
            self.batch_size = check_integer("batch_size", self.batch_size, 1)
        self.learning_rate = check_number("learning_rate", self.learning_rate, 0)


class Teacher:
    """The unpruned model's predictions. Make it before pruning in place, so that one model in memory is enough.

    Args:
        model: The unpruned model, which is not kept.
        data: In any form that `calibration=` takes. Each source of a mix is a domain. Default: the default mix.
        config: It also gives `heal` its settings.
        tokenizer: For text. Default: the one saved with the model.
        cache: Where the predictions wait: a folder, True for the default one, or False for none that lasts.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        data: object = None,
        config: HealConfig | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        cache: str | os.PathLike[str] | bool = False,
    ) -> None:
        model = unwrapped(model)
        if not isinstance(model, PreTrainedModel):
            raise PruningError(f"A teacher is a transformers model or the name of one, not a {type(model).__name__}.")
        if not isinstance(config, HealConfig | None):
            raise PruningError(f"Expected a HealConfig, not a {type(config).__name__}.")
        if as_statistics(data):
            raise PruningError("Healing needs the data itself. Statistics are not enough.")
        self.config = dataclasses.replace(config or HealConfig())
        self.trimming_digest = trimming_digest(model)
        self.training: list[Batch] = []
        #: Each domain's name, and its batches.
        self.held_out: list[tuple[str, list[Batch]]] = []
        self._split(model, DEFAULT_MIX if data is None else data, tokenizer)
        self._cache, self._key = Cache(cache), model_key(model)
        batches = [*(batch for _, domain in self.held_out for batch in domain), *self.training]
        with torch.no_grad(), measuring(model):
            add_decoder_inputs(model, batches)
            check_loss(model, self.training)
            for batch in logging.tqdm(batches, desc="Running the teacher"):
                self._predictions(batch, functools.partial(_predict, model, batch))

    def _split(self, model: PreTrainedModel, data: object, tokenizer: PreTrainedTokenizerBase | None) -> None:
        rng, training = random.Random(self.config.seed), []
        for name, samples in _domains(model, data, self.config, tokenizer):
            if len(samples) < 2:
                raise PruningError(f"Healing needs two samples or more, to hold one out, and {name} gives one.")
            rng.shuffle(samples)
            count = min(max(round(len(samples) * _HELD_OUT), _FEWEST), _MOST, len(samples) // 2)
            self.held_out.append((name, make_batches(model, samples[:count])))
            training += samples[count:]
        rng.shuffle(training)
        longest = max(sample["input_ids"].numel() for sample in training) if "input_ids" in training[0] else None
        size = self.config.batch_size or (max(_STEP_TOKENS // longest, 1) if longest else _STEP_SAMPLES)
        self.training = make_batches(model, training, size)

    def _predictions(self, batch: Batch, compute: Any = None) -> dict[str, Tensor]:
        return self._cache.tensors(("teacher", self._key, batch.inputs), compute)

    def divergences(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """KL(teacher || model) at each position."""
        taught, logits = self._predictions(batch), _logits(model, batch)
        if list(logits.shape) != taught["shape"].tolist():
            raise PruningError(
                f"The teacher's logits are {taught['shape'].tolist()}, and the model's {list(logits.shape)}. "
                "Is one a pruned copy of the other?"
            )
        log_p, classes = taught["log_p"].to(logits.device), taught["classes"].to(logits.device, torch.int64)
        log_q = logits.log_softmax(-1, dtype=torch.float32).gather(-1, classes)
        rest_p, rest_q = ((1 - part.exp().sum(-1)).clamp(min=0) + _EPSILON for part in (log_p, log_q))
        log_ratio = torch.where(log_p.isneginf(), 0, log_p - log_q)
        return (log_p.exp() * log_ratio).sum(-1) + rest_p * (rest_p / rest_q).log()

    @torch.no_grad()
    def divergence(self, model: PreTrainedModel, batches: Sequence[Batch]) -> float:
        return float(torch.cat([self.divergences(model, batch).flatten() for batch in batches]).mean())


def _domains(
    model: PreTrainedModel, data: object, config: HealConfig, tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[tuple[str, list[Inputs]]]:
    sources = unexpanded_mix(data)
    total = sum(source.weight for source in sources)
    for source in sources:
        samples = max(round(config.samples * source.weight / total), 2)
        draw = Sampling(samples, config.length, batch_size=1, seed=config.seed + 1)  # other text than calibration's
        batches = load_batches(model, draw, data if source.data is data else source, tokenizer)
        yield name_data(source)[0]["name"], [batch.inputs for batch in batches]


def _logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    logits = getattr(batch.run(model), "logits", None)
    if logits is None or logits.shape[-1] < 2:
        raise PruningError(f"Healing needs logits over tokens or classes, and {type(model).__name__} gives none.")
    return logits


def _predict(model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
    logits = _logits(model, batch)
    log_p, classes = logits.float().log_softmax(-1).topk(min(_TOP, logits.shape[-1]))
    if log_p.isnan().any():
        raise PruningError("The teacher's predictions hold NaN. If it is in float16, try bfloat16.")
    return {"log_p": log_p, "classes": classes.int(), "shape": torch.tensor(logits.shape)}
