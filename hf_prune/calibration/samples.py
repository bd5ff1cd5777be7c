"""A few inputs that stand for all: drawn from the calibration batches, or made up from the model's config."""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..data.processors import context_length
from .batches import Batch, takes_decoder_inputs, vocabulary_size

_SAMPLES, _BATCHES = 32, 5
_DECODED_TOKENS = 16


def made_up_batch(model: PreTrainedModel, tokens: int, seed: int = 0) -> Batch | None:
    """One random sample, if the model's config gives the shape of its inputs."""
    name, config = getattr(model, "main_input_name", None), getattr(model, "config", PreTrainedConfig())
    generator = torch.Generator().manual_seed(seed)
    if name == "input_ids" and (vocabulary := vocabulary_size(model)):
        shape = (1, min(tokens, context_length(model)))
        inputs = {name: torch.randint(vocabulary, shape, generator=generator)}
    elif name == "pixel_values" and hasattr(config, "image_size") and not hasattr(config, "num_frames"):
        sides = config.image_size if isinstance(config.image_size, list | tuple) else [config.image_size] * 2
        inputs = {name: torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator)}
    elif name == "input_features" and config.model_type == "whisper":
        inputs = {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
    else:
        return None
    if takes_decoder_inputs(model):
        length = min(_DECODED_TOKENS, getattr(config, "max_target_positions", _DECODED_TOKENS))
        inputs["decoder_input_ids"] = inputs.get("input_ids", torch.arange(length)[None])
    return Batch(inputs, [0])


def shapes_of(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(value.shape[1:]) for value in batch.inputs.values() if isinstance(value, Tensor))


def _quantiles(ordered: Sequence[Batch], count: int) -> list[Batch]:
    count = min(count, len(ordered))
    return [ordered[(2 * number + 1) * len(ordered) // (2 * count)] for number in range(count)]


def typical_samples(batches: Sequence[Batch]) -> list[tuple[Batch, float]]:
    """Single samples, spread evenly over the data's lengths, each with the share of the data that it stands for."""
    chosen = _quantiles([batch for batch in sorted(batches, key=shapes_of) for _ in batch.indices], _SAMPLES)
    counts, by_shape = collections.Counter(map(shapes_of, chosen)), {shapes_of(batch): batch for batch in chosen}
    return [(batch.only(batch.indices[:1]), counts[shapes] / len(chosen)) for shapes, batch in by_shape.items()]


def typical_batches(batches: Sequence[Batch]) -> list[Batch]:
    """A few whole batches, spread evenly over their sizes."""
    return _quantiles(sorted(batches, key=lambda batch: (batch.tokens, len(batch.indices))), _BATCHES)


def one_of_each_kind(batches: Sequence[Batch]) -> list[Batch]:
    """For each set of inputs that occurs, such as text alone and text with images, one sample of a middling length."""
    by_inputs = collections.defaultdict(list)
    for batch in sorted(batches, key=shapes_of):
        by_inputs[frozenset(batch.inputs)].append(batch)
    return [batch.only(batch.indices[:1]) for group in by_inputs.values() for batch in _quantiles(group, 1)]
