"""From whatever the user passed as `calibration` to batches that hold no padding.

Samples are trimmed and then batched with others of the same shape, so that no statistic has to mask anything, and
none depends on the batch size.
"""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import PreTrainedModel

from ..data.drawing import draw_samples
from ..data.encoding import Encoder
from ..data.media import medium_of, undecoded
from ..data.naming import name_data
from ..data.processors import context_length, takes
from ..data.sources import TextSource
from ..record.history import JsonObject
from ..runtime.running import input_device
from ..support.errors import PruningError
from ..support.trimmed import trimming_digest

_BATCH_TOKENS = 1024
_BATCH_SAMPLES = 8
_MAX_INPUTS = 100_000
_FEWEST_IN_TIME = 8
_MEDIA_INPUTS = {"pixel_values", "input_features", "input_values"}
_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")
#: The key for the one positional input of a plain module.
_POSITIONAL = ""
Inputs = dict[str, Any]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Sampling:
    """How much to draw from text or from a data set, and how to batch it."""

    samples: int
    length: int
    batch_size: int | None
    seed: int
    #: Drawing ends early after so long. It is slow where a model must transcribe each clip.
    seconds: float = math.inf


@dataclass
class Batch:
    inputs: Inputs
    #: The position of each sample in the calibration data.
    indices: list[int]

    def run(self, model: nn.Module, use_cache: bool | None = False) -> Any:
        device = input_device(model)
        dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        inputs = {
            key: value.to(device, dtype if value.is_floating_point() else None, copy=True)
            if isinstance(value, Tensor)
            else value
            for key, value in self.inputs.items()
            if key != "labels"
        }
        if isinstance(model, PreTrainedModel) and (model.can_generate() or takes(model, "use_cache")):
            inputs["use_cache"] = use_cache
        return model(inputs.pop(_POSITIONAL), **inputs) if _POSITIONAL in inputs else model(**inputs)

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].numel() if "input_ids" in self.inputs else 0

    @property
    def has_only_text(self) -> bool:
        return self.inputs.keys() <= {"input_ids", "attention_mask", "labels"}

    def only(self, indices: Container[int]) -> "Batch":
        """Those of its samples that have these indices. There may be none."""
        rows = [row for row, index in enumerate(self.indices) if index in indices]
        if len(rows) == len(self.indices):
            return Batch(dict(self.inputs), list(self.indices))
        inputs = {key: value[rows] if isinstance(value, Tensor) else value for key, value in self.inputs.items()}
        return Batch(inputs, [self.indices[row] for row in rows])


def is_generative(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and model.can_generate()


def reads_audio(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) in ("input_features", "input_values")


def is_causal_lm(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder


def load_batches(model: PreTrainedModel, sampling: Sampling, data: Any, tokenizer: object) -> list[Batch]:
    """Read all the calibration data, and check it against the model."""
    if isinstance(data, Tensor | np.ndarray) or (isinstance(data, Mapping) and is_model_input(data)):
        data = [data]
    data = undecoded(data)
    is_table = isinstance(data, Sized) and (isinstance(data, Dataset) or hasattr(data, "features"))
    if (is_table or isinstance(data, Iterable)) and not isinstance(data, str | Mapping):
        rest = iter(data)
        first = list(itertools.islice(rest, 1))
        if first and is_model_input(first[0]):
            if is_table:
                return make_batches(model, _draw_rows(model, data, sampling), sampling.batch_size)
            items = list(itertools.islice(itertools.chain(first, rest), _MAX_INPUTS + 1))
            if len(items) > _MAX_INPUTS:
                raise PruningError(f"Calibration takes at most {_MAX_INPUTS:,} model inputs. Pass a sample of them.")
            return make_batches(model, items, sampling.batch_size)
        if rest is data:
            data = itertools.chain(first, rest)
    elif data is not None and not isinstance(data, str | Mapping) and not hasattr(data, "__fspath__"):
        data = [data]
    encoder = Encoder(model, tokenizer, sampling.length)
    samples = draw_samples(encoder, data, sampling.samples, sampling.seed, pack=is_causal_lm(model))
    return make_batches(model, for_at_most(sampling.seconds, samples), sampling.batch_size)


def for_at_most(seconds: float, items: Iterable[_Item]) -> Iterator[_Item]:
    """The first few items, and then as many as are made and used in that time, which counts from the first."""
    deadline = math.inf
    for count, item in enumerate(items, start=1):
        deadline = min(deadline, time.monotonic() + seconds)
        yield item
        if count >= _FEWEST_IN_TIME and time.monotonic() > deadline:
            return


def describe_batches(batches: list[Batch], data: object) -> JsonObject:
    """What a model card says of the data that these batches were read from."""
    is_inputs = is_model_input(data[0] if isinstance(data, list | tuple) else data)
    others = {key for b in batches for key, v in b.inputs.items() if torch.is_tensor(v) and v.ndim > 2 and key}
    others |= {key for batch in batches for key in batch.inputs.keys() & _MEDIA_INPUTS}
    return {
        "sources": name_data(TextSource(batches) if is_inputs else data),
        "samples": sum(len(batch.indices) for batch in batches),
        "tokens": sum(batch.tokens for batch in batches),
        **({"other_inputs": sorted(others)} if others else {}),
    }


def _draw_rows(model: PreTrainedModel, table: Any, sampling: Sampling) -> Iterator[Inputs]:
    """Draw from a data set, whose rows are single samples, as much as would be drawn from text."""
    length = min(sampling.length, context_length(model))
    tokens = sampling.samples * length
    for index in random.Random(sampling.seed).sample(range(len(table)), min(len(table), _MAX_INPUTS)):
        row = _as_inputs(model, table[index])
        if "input_ids" in row:
            row = {k: v[:, :length] if isinstance(v, Tensor) and v.ndim > 1 else v for k, v in row.items()}
        else:
            row = {k: v[None] if isinstance(v, Tensor) else v for k, v in row.items()}
        yield row
        tokens -= row["input_ids"].numel() if "input_ids" in row else length
        if tokens <= 0:
            return


def takes_decoder_inputs(model: PreTrainedModel) -> bool:
    is_seq2seq = isinstance(model, PreTrainedModel) and model.config.is_encoder_decoder
    return is_seq2seq and takes(model, "decoder_input_ids")


def vocabulary_key(model: nn.Module) -> tuple[int | None, str | None]:
    """It differs between a model and a copy of it whose token ids are others."""
    return vocabulary_size(model), trimming_digest(model)


def vocabulary_size(model: nn.Module) -> int | None:
    """None if the model has no single table of token embeddings."""
    if isinstance(model, PreTrainedModel):
        with contextlib.suppress(NotImplementedError, AttributeError):
            return model.get_input_embeddings().num_embeddings
    return None


def is_model_input(item: object) -> bool:
    if isinstance(item, Mapping):
        holds_media = "sampling_rate" in item or any(medium_of(v) for v in item.values() if not isinstance(v, str))
        if holds_media and not item.keys() & {"input_ids", *_MEDIA_INPUTS}:
            return False
        return "input_ids" in item or any(isinstance(value, Tensor | np.ndarray) for value in item.values())
    if isinstance(item, list | tuple) and item:
        is_weighted_source = isinstance(item, tuple) and not isinstance(item[0], Tensor | np.ndarray | int)
        return not is_weighted_source and isinstance(item[0], Tensor | np.ndarray | int)
    return isinstance(item, Tensor | np.ndarray)


def make_batches(
    model: PreTrainedModel, items: Iterable[object], batch_size: int | None = None, batch_tokens: int = _BATCH_TOKENS
) -> list[Batch]:
    """Split model inputs into samples without padding, and batch those whose shapes agree."""
    by_shape: dict[object, list[tuple[int, Inputs]]] = {}
    samples = (sample for item in items for sample in _samples(model, _as_inputs(model, item)))
    for index, sample in enumerate(samples):
        shapes = tuple((key, getattr(value, "shape", None) or repr(value)) for key, value in sample.items())
        by_shape.setdefault(shapes, []).append((index, sample))
    batches = []
    for members in by_shape.values():
        first = members[0][1]
        tokens = first["input_ids"].numel() if "input_ids" in first else 0
        if not tokens or first.keys() & _MEDIA_INPUTS:
            tokens = max(tokens, _BATCH_TOKENS // _BATCH_SAMPLES)
        size = batch_size or max(batch_tokens // tokens, 1)
        if any(isinstance(value, Tensor) and len(value) != 1 for value in first.values()):
            size = 1  # its images have rows of their own, so that a batch could not be taken apart again
        for start in range(0, len(members), size):
            indices, group = zip(*members[start : start + size], strict=True)
            joined = {k: torch.cat([s[k] for s in group]) if isinstance(v, Tensor) else v for k, v in first.items()}
            batches.append(Batch(joined, list(indices)))
    if not batches:
        raise PruningError("The data holds no usable sample. A language model needs at least two tokens in one.")
    return batches


def _as_inputs(model: PreTrainedModel, item: object) -> Inputs:
    """One batch as keyword arguments. Of an (inputs, labels) pair only the inputs count."""
    if not is_model_input(item):
        raise PruningError(f"Expected a tensor or a dict of model inputs, like the first item, not {item!r:.80}.")
    if not isinstance(item, Mapping):
        value = item[0] if isinstance(item, list | tuple) and not isinstance(item[0], int) else item
        item = {getattr(model, "main_input_name", _POSITIONAL): value}
    inputs: Inputs = {}
    for key, value in item.items():
        numeric = isinstance(value, Tensor | np.ndarray) or (isinstance(value, list) and _is_numbers(value))
        if numeric and key != "label":
            inputs[key] = torch.as_tensor(value).detach()
        elif isinstance(value, bool):
            inputs[key] = value
    if "input_ids" in inputs:
        if inputs["input_ids"].ndim == 1:
            inputs = {key: value[None] if isinstance(value, Tensor) else value for key, value in inputs.items()}
        inputs["input_ids"] = _checked_ids(model, inputs["input_ids"])
    if not is_generative(model):
        inputs.pop("labels", None)
    return inputs


def _is_numbers(value: object) -> bool:
    return all(map(_is_numbers, value[:1])) if isinstance(value, list) else isinstance(value, int | float)


def _checked_ids(model: PreTrainedModel, ids: Tensor) -> Tensor:
    if ids.ndim != 2 or ids.is_floating_point():
        raise PruningError(f"Token ids must be integers in a 2-D tensor, not {ids.dtype} of shape {list(ids.shape)}.")
    ids = ids.long()
    vocabulary = vocabulary_size(model)
    if vocabulary and ids.numel() and (ids.min() < 0 or ids.max() >= vocabulary):
        raise PruningError(
            f"Token ids run from {ids.min()} to {ids.max()}, and the model knows {vocabulary}. "
            "Do they come from this model's tokenizer?"
        )
    return ids


def _samples(model: PreTrainedModel, inputs: Inputs) -> Iterator[Inputs]:
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    lengths = {key: len(value) if value.ndim else None for key, value in tensors.items()}
    if lengths.get("input_ids") == 1 and len(set(lengths.values()) - {None}) > 1:  # one text, with all its patches
        yield inputs
        return
    if len(set(lengths.values())) != 1:
        raise PruningError(f"The inputs of one batch must have the same first dimension, not {lengths}.")
    has_decoder = takes_decoder_inputs(model)
    for row in range(next(iter(lengths.values())) or 0):
        sample = {**inputs, **{key: value[row : row + 1] for key, value in tensors.items()}}
        targets = [key for key in tensors if has_decoder and key in _TARGET_KEYS]
        if "attention_mask" in sample:
            _trim(sample, [key for key in tensors if key not in targets], sample["attention_mask"] != 0)
        if targets and targets != ["decoder_input_ids"]:
            _trim(sample, targets, sample["labels"] >= 0 if "labels" in sample else sample[_TARGET_KEYS[2]] != 0)
        if "input_ids" not in sample or sample["input_ids"].numel() > is_causal_lm(model):
            yield sample


def _trim(sample: Inputs, keys: list[str], real: Tensor) -> None:
    for key in keys:
        if real.ndim == 2 and sample[key].shape[:2] == real.shape:
            sample[key] = sample[key][:, real[0].to(sample[key].device)]
