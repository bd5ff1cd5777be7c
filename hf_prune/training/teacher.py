"""What healing learns from: the data, and the unpruned model's predictions on it."""

import dataclasses
import functools
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from ..calibration.batches import (
    Batch,
    Inputs,
    Sampling,
    for_at_most,
    is_generative,
    load_batches,
    make_batches,
    reads_audio,
    vocabulary_size,
)
from ..calibration.objective import add_decoder_inputs, check_loss, prediction
from ..calibration.statistics import as_statistics
from ..checkpoint.fingerprints import model_key
from ..data.naming import name_data
from ..data.processors import needs_media
from ..data.sources import DEFAULT_MIX, unexpanded_mix
from ..runtime.running import measuring
from ..support.cache import Cache
from ..support.errors import PruningError
from ..support.sentence import unwrapped
from ..support.trimmed import trimming_digest
from .augmenting import varied_images, varied_tokens
from .heal_config import HealConfig
from .live_teacher import LiveTeacher

#: The teacher's most likely classes are kept one by one, and the rest as one.
_TOP = 128
_EPSILON = 1e-5
#: A domain holds out this share of its samples, within these bounds, and never more than half.
_HELD_OUT, _FEWEST, _MOST = 1 / 16, 4, 32
#: Of short texts it may hold out more, up to so many tokens.
_MOST_TOKENS = 4096
_STEP_TOKENS, _STEP_IMAGES, _STEP_CLIPS = 512, 4, 1
#: Reading the data, and what the teacher must do in advance, each take at most this share of the minutes.
_PREPARING_SHARE = 0.25


class Teacher:
    """What healing needs of the unpruned model. Make it before pruning in place.

    Where all weights can be trained, it keeps a copy of the model. Otherwise it keeps only its predictions, so that
    one model in memory is enough.

    Args:
        model: The unpruned model, which may be pruned afterwards.
        data: In any form that `calibration=` takes. Each source of a mix is a domain. Default: the default mix.
        config: It also gives `heal` its settings.
        tokenizer: For text. Default: the one saved with the model.
        cache: Where the predictions wait: a folder, True for the default one, or False for none that lasts.
    """

    @torch.inference_mode(False)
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
        start = time.monotonic()
        self.config = dataclasses.replace(config or HealConfig())
        self.trimming_digest = trimming_digest(model)
        self.training: list[Batch] = []
        #: Each domain's name, and its batches.
        self.held_out: list[tuple[str, list[Batch]]] = []
        self._split(model, DEFAULT_MIX if data is None else data, tokenizer)
        self._cache, self._key = Cache(cache), model_key(model)
        held_out = self.held_out_batches
        with torch.no_grad(), measuring(model):
            add_decoder_inputs(model, held_out)
            check_loss(model, self.training)
            is_live = self.config.rank is None and LiveTeacher.fits(model)
            self.live = LiveTeacher(model, held_out[0].only(held_out[0].indices[:1])) if is_live else None
            self.gives_logits = "log_p" in [self._answer(model, batch) for batch in held_out][-1]
            self._prepare_training(model)
        self._ordinary_ids = _ordinary_ids(model, self.training) if is_live else None
        #: How much of the config's minutes is spent.
        self.seconds = time.monotonic() - start

    @property
    def held_out_batches(self) -> list[Batch]:
        return [batch for _, domain in self.held_out for batch in domain]

    def _answer(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        return self._predictions(batch, functools.partial(_predict, model, batch))

    def _prepare_training(self, model: PreTrainedModel) -> None:
        """Batches that there is no time for are dropped."""
        batches = self.training if self.live else logging.tqdm(self.training, desc="Running the teacher")
        self.training = []
        for batch in for_at_most(_PREPARING_SHARE * self.config.seconds, batches):
            add_decoder_inputs(model, [batch])
            if not self.live:
                self._answer(model, batch)
            self.training.append(batch)

    def _split(self, model: PreTrainedModel, data: object, tokenizer: PreTrainedTokenizerBase | None) -> None:
        rng, training = random.Random(self.config.seed), []
        for name, samples in _domains(model, data, self.config, tokenizer):
            if len(samples) < 2:
                raise PruningError(f"Healing needs two samples or more, to hold one out, and {name} gives one.")
            rng.shuffle(samples)
            count = _held_out_count(samples)
            self.held_out.append((name, make_batches(model, samples[:count])))
            training += samples[count:]
        rng.shuffle(training)
        usual = _STEP_CLIPS if reads_audio(model) else _STEP_IMAGES if needs_media(model) else None
        self._step_samples = self.config.batch_size or usual
        self.training = make_batches(model, training, self._step_samples, _STEP_TOKENS)
        rng.shuffle(self.training)

    def steps(self) -> Iterator[list[Batch]]:
        """The batches of each training step, pass after pass. Samples of rare lengths share a step."""
        for epoch in itertools.count():
            step: list[Batch] = []
            for index in torch.randperm(len(self.training)).tolist():
                step.append(self._varied(self.training[index], is_repeated=epoch > 0))
                samples, tokens = sum(len(b.indices) for b in step), sum(b.tokens for b in step)
                if samples >= self._step_samples if self._step_samples else tokens > _STEP_TOKENS / 2:
                    yield step
                    step = []
            if step:
                yield step

    def _varied(self, batch: Batch, is_repeated: bool) -> Batch:
        if is_repeated and self._ordinary_ids is not None:
            return varied_tokens(batch, self._ordinary_ids)
        return varied_images(batch) if self.live else batch

    def losses(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """One or more distances from the teacher, for training to lower."""
        return torch.stack(self.live.losses(model, batch) if self.live else [self.divergences(model, batch).mean()])

    def _predictions(self, batch: Batch, compute: Callable[[], dict[str, Tensor]] | None = None) -> dict[str, Tensor]:
        return self._cache.tensors(("teacher", self._key, batch.inputs), compute)

    def divergences(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """At each prediction: KL(teacher || model) or, where there are no logits, half the squared distance."""
        taught, (logits, _) = self._predictions(batch), _output(model, batch)
        if list(logits.shape) != taught["shape"].tolist():
            raise PruningError(
                f"The teacher's outputs are {taught['shape'].tolist()}, and the model's {list(logits.shape)}. "
                "Is one a pruned copy of the other?"
            )
        if "values" in taught:
            return (logits.float() - taught["values"].to(logits.device)).square().sum(-1) / 2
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
    total, count = sum(source.weight for source in sources), config.samples_to_draw(needs_media(model))
    for source in sources:
        samples = max(round(count * source.weight / total), 2)
        seconds = _PREPARING_SHARE * config.seconds * source.weight / total
        draw = Sampling(samples, config.length, 1, config.seed + 1, seconds)  # other text than calibration's
        batches = load_batches(model, draw, data if source.data is data else source, tokenizer)
        yield name_data(source)[0]["name"], [batch.inputs for batch in batches]


def _held_out_count(samples: Sequence[Inputs]) -> int:
    tokens = sum(sample["input_ids"].numel() for sample in samples if "input_ids" in sample)
    most = max(_MOST, _MOST_TOKENS * len(samples) // tokens) if tokens else _MOST
    return min(max(round(len(samples) * _HELD_OUT), _FEWEST), most, len(samples) // 2)


def _ordinary_ids(model: PreTrainedModel, batches: Sequence[Batch]) -> Tensor | None:
    """For an encoder of text, the ids that may stand for each other: all but markers such as [CLS], which most batches
    hold. None for other models, whose inputs are not varied."""
    if is_generative(model) or needs_media(model) or not (size := vocabulary_size(model)):
        return None
    holders = sum(torch.bincount(batch.inputs["input_ids"].unique().cpu(), minlength=size) for batch in batches)
    return (torch.as_tensor(holders) < len(batches)).nonzero()[:, 0]


def _output(model: PreTrainedModel, batch: Batch) -> tuple[Tensor, bool]:
    return prediction(model, batch, temperature=1)


def _predict(model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
    output, is_logits = _output(model, batch)
    if output.isnan().any():
        raise PruningError("The teacher's predictions hold NaN. If it is in float16, try bfloat16.")
    if not is_logits:
        return {"values": output.float().contiguous(), "shape": torch.tensor(output.shape)}
    log_p, classes = output.float().log_softmax(-1).topk(min(_TOP, output.shape[-1]))
    return {"log_p": log_p, "classes": classes.int(), "shape": torch.tensor(output.shape)}
