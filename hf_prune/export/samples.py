"""Batches to trace a model with, and to check its export on."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.batches import Batch, Sampling, is_causal_lm, is_generative, load_batches
from ..calibration.objective import add_decoder_inputs
from ..calibration.samples import made_up_batch
from ..checkpoint.companions import Processor
from ..data.encoding import encode_rows
from ..data.media import Medium
from ..data.processors import context_length, has_head, media_of, reads_pairs
from ..support.errors import PruningError

Tensors: TypeAlias = dict[str, Tensor]
SENTENCES = (
    "Maria Okafor left Lisbon in March to run the Nordic office of Siemens.",
    "The film drags for an hour, but its last scene is wonderful.",
    "How long should I boil an egg?",
    "Heavy rain closed the road between Denver and Boulder on Tuesday, and 1,200 homes lost power.",
    "Thanks, that fixed it!",
    "Plants turn light, water and carbon dioxide into sugar.",
    "Japan beat Brazil 2-1 in the final of the World Cup in Berlin.",
    "I would not buy this phone again: the battery died within a week.",
)
#: For a processor that keeps an image's shape, the third is higher than the first two, and the fourth wider.
_IMAGE_SIZES = ((128, 96), (128, 96), (96, 160), (192, 96), (64, 64))
_LONGEST = 200
_CHECK_DATA, _CHECK_DATA_TO_GENERATE = Sampling(64, 128, 1, 0), Sampling(16, 128, 1, 0)
_CHECK_BATCH_SIZE = 4


def tracing_batches(model: PreTrainedModel, processor: Processor | None) -> list[Tensors]:
    """Two small batches. They differ in each size that the model's inputs can differ in, and in no other."""
    batches = []
    for numbers, length in (((0, 1), 7), ((0, 2, 3), 10)):
        batches.append(batch := _padded(model, _made_up(model, processor, numbers, length)))
        if "decoder_input_ids" in batch:
            batch["decoder_input_ids"] = batch["decoder_input_ids"][:, :length]
    return batches


def made_up_batches(model: PreTrainedModel, processor: Processor | None) -> list[Tensors]:
    """Batches of other sizes and lengths than those for tracing: a padded one, and a long sample alone."""
    longest = min(_LONGEST, context_length(model) - 2)  # RoBERTa's positions start at 2
    count = 4 if media_of(model) else len(SENTENCES)
    samples = [sample for n in range(count) for sample in _made_up(model, processor, [n], max(longest - 3 * n, 5))]
    return [_padded(model, samples), _padded(model, _made_up(model, processor, [len(SENTENCES)], longest))]


def batches_from(model: PreTrainedModel, processor: Processor | None, data: object, like: Tensors) -> list[Tensors]:
    """The user's data, in padded batches that hold the same inputs as `like`."""
    batches = load_batches(model, _CHECK_DATA_TO_GENERATE if is_generative(model) else _CHECK_DATA, data, processor)
    samples = [{name: _input(sample, name) for name in like} for sample in _with_decoder_inputs(model, batches)]
    return [_padded(model, samples[n : n + _CHECK_BATCH_SIZE]) for n in range(0, len(samples), _CHECK_BATCH_SIZE)]


def _made_up(model: PreTrainedModel, processor: Processor | None, numbers: Iterable[int], length: int) -> list[Tensors]:
    if processor is not None:
        rows = encode_rows(model, [_row(model, processor, number) for number in numbers], processor, length)
        return _with_decoder_inputs(model, [Batch(row, [0]) for row in rows])
    if batches := list(filter(None, (made_up_batch(model, length, number) for number in numbers))):
        return _with_decoder_inputs(model, batches)
    raise PruningError(
        f"This {type(model).__name__} was saved without its processor, and its config does not give the shape of its "
        "inputs. Save the processor beside it."
    )


def _row(model: PreTrainedModel, processor: Processor, number: int) -> object:
    """An image, a clip, a sentence or, for a number past the last sentence, all of them."""
    rng, media = np.random.default_rng(number), media_of(model)
    if Medium.IMAGE in media:
        patches = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        return patches.resize(_IMAGE_SIZES[number % len(_IMAGE_SIZES)])
    if Medium.AUDIO in media:
        rate = getattr(processor, "feature_extractor", processor).sampling_rate
        return {"array": rng.normal(0, 0.1, rate * (number + 2) // 10).astype(np.float32), "sampling_rate": rate}
    text = SENTENCES[number] if number < len(SENTENCES) else " ".join(SENTENCES * 2)
    return [text, SENTENCES[0]] if reads_pairs(model) and number == len(SENTENCES) - 1 else text


def _with_decoder_inputs(model: PreTrainedModel, batches: list[Batch]) -> list[Tensors]:
    if is_generative(model):
        add_decoder_inputs(model, batches)
    samples = [{name: value for name, value in batch.inputs.items() if name != "labels"} for batch in batches]
    return [s | {"attention_mask": _input(s, "attention_mask")} if "input_ids" in s else s for s in samples]


def _input(sample: Tensors, name: str) -> Tensor:
    """Text that was read for calibration has no mask, and no token types."""
    if name in sample:
        return sample[name]
    return torch.full_like(sample["input_ids"], int(name == "attention_mask"))


def _padded(model: PreTrainedModel, samples: Sequence[Tensors]) -> Tensors:
    """One batch. A language model's is padded on the left, as for generation."""
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    batch = {}
    for name, first in samples[0].items():
        shape = [max(sample[name].shape[axis] for sample in samples) for axis in range(1, first.ndim)]
        batch[name] = first.new_full([len(samples), *shape], pad_id if name == "input_ids" else 0)
        for row, sample in zip(batch[name], samples, strict=True):
            sizes = sample[name].shape[1:]
            row[tuple(slice(-n, None) if is_causal_lm(model) else slice(n) for n in sizes)] = sample[name][0]
    if has_head(model, "ForMultipleChoice"):
        return {name: torch.stack([v.roll(n, 0) for n in range(len(v) + 1)], 1) for name, v in batch.items()}
    return batch
