"""A recipe's data, ready for the Trainer. Images are decoded once, and augmented a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor, DataCollatorWithPadding, PreTrainedTokenizerBase, ViTImageProcessorPil

from ..checkpoint.pretrained import load_config
from ..data.columns import find_column
from ..data.labels import class_names, class_numbers, declared_names
from ..data.readers import Rows, Table, read_split
from ..data.sources import open_split
from ..evaluation.examples import checked_texts
from ..support.errors import PruningError
from .recipe import Data


class Images(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Pixels as bytes, [images, channels, height, width]. A batch comes out standardised."""

    def __init__(
        self, pixels: Tensor, labels: Tensor, mean: Tensor, std: Tensor, flip: bool = False, shift: int = 0
    ) -> None:
        self.labels, self.mean, self.std, self.flip, self.shift = labels, mean, std, flip, shift
        padded = torch.nn.functional.pad(pixels, (shift,) * 4)
        # Every crop of every image, as a view: [images, rows down, columns across, channels, height, width].
        self.crops = (
            padded.unfold(2, pixels.shape[2], 1).unfold(3, pixels.shape[3], 1).permute(0, 2, 3, 1, 4, 5).numpy()
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        down, across = torch.randint(2 * self.shift + 1, (2, len(indices))).numpy()
        batch = self.crops[indices, down, across]
        if self.flip:
            flipped = (torch.rand(len(indices)) < 0.5).numpy()
            batch[flipped] = batch[flipped, ..., ::-1]
        pixels = torch.from_numpy(batch).to(torch.float32, memory_format=torch.contiguous_format)
        return {"pixel_values": pixels.sub_(self.mean).div_(self.std), "labels": self.labels[indices]}


#: Images, or each text's token ids and label.
Split = Images | list[dict[str, object]]


@dataclass
class Splits:
    train: Split
    validation: Split
    test: Split
    collate: Callable[..., object]
    classes: int
    #: The tokenizer, or an image processor that standardises as the training did.
    processor: PreTrainedTokenizerBase | BaseImageProcessor

    def batches(self, split: Split, size: int, most: int | None = None) -> list[Any]:
        """A split, or its first examples, as the model's inputs."""
        rows = range(len(split))[:most]
        parts = (list(rows[start : start + size]) for start in range(0, len(rows), size))
        return [
            self.collate([split[i] for i in part] if isinstance(split, list) else split.__getitems__(part))
            for part in parts
        ]


def load_splits(data: Data, tokenizer: PreTrainedTokenizerBase | None, model: str | dict[str, object]) -> Splits:
    """Load images, or text if there is a tokenizer. The validation split is the same for every seed."""
    train, test = _read(data, data.train_split), _read(data, data.test_split)
    if data.validation_size >= len(train):
        raise PruningError(f"data.validation_size={data.validation_size} leaves none of {len(train)} to train on.")
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    validation, rest = order[: data.validation_size], order[data.validation_size :][: data.max_train_size]
    labels, test_labels = _labels(train, test, data.label, model)
    classes = int(max(labels.max(), test_labels.max())) + 1
    if tokenizer is not None:
        kept, held_out = (_encode(train, labels, part.tolist(), data.input, tokenizer) for part in (rest, validation))
        tested = _encode(test, test_labels, range(len(test)), data.input, tokenizer)
        return Splits(kept, held_out, tested, DataCollatorWithPadding(tokenizer), classes, tokenizer)
    pixels = _pixels(train, data.input)
    std, mean = torch.std_mean(pixels[rest[:5000]].float(), dim=(0, 2, 3), keepdim=True)
    image_mean, image_std = ((values.flatten() / 255).tolist() for values in (mean, std))
    return Splits(
        Images(pixels[rest], labels[rest], mean, std, data.flip, data.shift),
        Images(pixels[validation], labels[validation], mean, std),
        Images(_pixels(test, data.input), test_labels, mean, std),
        torch.utils.data.default_convert,
        classes,
        ViTImageProcessorPil(do_resize=False, image_mean=image_mean, image_std=image_std),
    )


def _encode(table: Table, labels: Tensor, rows: Sequence[int], name: str, tokenizer: PreTrainedTokenizerBase) -> Split:
    texts = checked_texts(_cells(table, name), name)
    ids = tokenizer([texts[row] for row in rows], truncation=True)["input_ids"] if rows else []
    return [{"input_ids": x, "labels": int(labels[row])} for x, row in zip(ids, rows, strict=True)]


def _read(data: Data, split: str) -> Table:
    origin = data.path or data.name or ""
    if Path(origin).expanduser().is_file():
        raise PruningError(f"{origin!r} is one file. A recipe needs a folder with a file for each split.")
    table = read_split(origin, split) if data.path else open_split(origin, split, streaming=False)
    if not len(table):
        raise PruningError(f"The split {split!r} of {origin} has no rows.")
    return table


def _cells(table: Table, name: str) -> list[object]:
    column = find_column(name, table.column_names, "The data")
    return [row[column] for row in table] if isinstance(table, Rows) else table.with_format("arrow")[column].to_pylist()


def _labels(train: Table, test: Table, name: str, model: str | dict[str, object]) -> tuple[Tensor, ...]:
    """Both splits' labels as the model's class numbers. They are read together, so that they mean the same."""
    names = class_names(load_config(model) if isinstance(model, str) else SimpleNamespace(**model))
    declared, declared_in_test = declared_names(train, name), declared_names(test, name)
    test_labels: Sequence[object] = _cells(test, name)
    if declared and declared != declared_in_test:
        test_labels = class_numbers(test_labels, {text: n for n, text in enumerate(declared)}, declared_in_test)
    numbers = class_numbers([*_cells(train, name), *test_labels], names, declared)
    return torch.tensor(numbers).split([len(train), len(test)])


def _pixels(split: Table, column: str) -> Tensor:
    import datasets

    cells = _cells(split, column)
    try:
        images = datasets.Dataset.from_dict({column: cells}).cast_column(column, datasets.Image())[:][column]
        pixels = torch.from_numpy(np.stack([np.atleast_3d(image) for image in images]))
    except (OSError, TypeError, ValueError, NotImplementedError) as error:
        raise PruningError(f"The column {column!r} must hold images of one size, for this model: {error}") from error
    return pixels.permute(0, 3, 1, 2).contiguous()
