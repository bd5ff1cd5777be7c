"""Reading labelled examples for a classifier."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from ..calibration.batches import Batch, context_length, resolve_tokenizer
from ..data.columns import LABEL_COLUMNS, by_plain_name
from ..data.images import read_image
from ..data.labels import class_names, class_numbers, declared_names
from ..data.media import Medium, media_in
from ..data.rows import clean_text
from ..data.sources import open_split
from ..support.errors import PruningError

#: Model inputs, and the true class of each example.
Labelled = list[tuple[Batch, Tensor]]
_BATCH_SIZE = 32
_MAX_EXAMPLES = 200_000
_PAIRS = (
    *(("text", "text_pair"), ("question", "sentence"), ("question", "passage"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("question1", "question2")),
)
_TEXTS, _IMAGES = ("text", "sentence"), ("image", "img")


def read_labelled(model: nn.Module, data: Any, processor: object, batch_size: int | None) -> Labelled:
    """Read batches of model inputs with labels, or rows of a text or image and a label, or a file of such rows."""
    if isinstance(data, str | os.PathLike):
        data = open_split(data, "test")
    elif isinstance(data, Mapping):
        data = [data]
    _check_count(len(data) if isinstance(data, Sized) else 0)
    items = iter(data)
    first = next(items, None)
    if not isinstance(first, Mapping):
        raise PruningError("Labelled data must be rows or batches that are dicts, and hold at least one.")
    label, items = _column(first, LABEL_COLUMNS, "label"), itertools.chain([first], items)
    are_rows = not isinstance(_as_python(first[label]), list | tuple)
    if are_rows:
        rows = items
        groups = iter(lambda: list(itertools.islice(rows, batch_size or _BATCH_SIZE)), [])
        items = ({**_encode(model, g, label, processor), label: [row.get(label) for row in g]} for g in groups)
    batches = []
    labels: list[object] = []
    for item in items:
        start = len(labels)
        labels += map(_as_python, _as_python(item[label]))
        _check_count(len(labels))
        batches.append(Batch(_model_inputs(item, label), list(range(start, len(labels)))))
    names = class_names(getattr(model, "config", None))
    if not are_rows and not isinstance(labels[0], str):
        names = {}  # batches hold class numbers, as the model takes them
    classes = torch.tensor(class_numbers(labels, names, declared_names(data, label)))
    return [(batch, classes[batch.indices]) for batch in batches]


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _check_count(examples: int) -> None:
    if examples > _MAX_EXAMPLES:
        raise PruningError(f"Evaluation takes at most {_MAX_EXAMPLES:,} labelled examples. Pass a sample of them.")


def _model_inputs(batch: Mapping[str, Any], label: str) -> dict[str, Tensor]:
    problem = (
        f"Each row needs one class as its label, not {batch[label]!r:.80}. Only a batch of model inputs has several."
    )
    try:
        inputs = {key: torch.as_tensor(value) for key, value in batch.items() if key != label}
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruningError(problem) from error
    if not len(batch[label]) or ("input_ids" in inputs and inputs["input_ids"].ndim < 2):
        raise PruningError(problem)
    return inputs


def _column(row: Mapping[str, object], usual: Iterable[str], what: str) -> str:
    by_name = by_plain_name(row)
    for name in usual:
        if name in by_name:
            return by_name[name]
    raise PruningError(f"The labelled data has the columns {list(row)}. Call the {what} one of {list(usual)}.")


def _encode(model: nn.Module, rows: list[Mapping[str, object]], label: str, processor: object) -> Mapping[str, Tensor]:
    if "input_ids" in rows[0]:
        keys = ("input_ids", "token_type_ids", "attention_mask")
        ids = [{key: row[key] for key in keys if key in row} for row in rows]
        return _padding_tokenizer(model, processor).pad(ids, return_tensors="pt")
    if (main := getattr(model, "main_input_name", "")) in rows[0]:
        return {main: torch.stack([torch.as_tensor(row[main]) for row in rows])}
    others = [column for column in rows[0] if column != label]
    by_name = by_plain_name(others)
    if main == "input_ids":
        pair = next(([by_name[name] for name in pair] for pair in _PAIRS if set(pair) <= by_name.keys()), None)
        columns = pair or (others if len(others) == 1 else [_column(rows[0], _TEXTS, "input")])
        texts = [checked_texts([row.get(column) for row in rows], column) for column in columns]
        tokenizer = _padding_tokenizer(model, processor)
        length = min(context_length(model), tokenizer.model_max_length)
        return tokenizer(*texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    column = others[0] if len(others) == 1 else _column(rows[0], _IMAGES, "input")
    images = [cell for row in rows for cell in media_in({column: row[column]}, Medium.IMAGE)]
    if not isinstance(processor, BaseImageProcessor) or len(images) < len(rows):
        raise PruningError(f"This model needs images in the column {column!r}, and its image processor as tokenizer=.")
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
    return processor([read_image(image, mode) for image in images], return_tensors="pt")


def _padding_tokenizer(model: nn.Module, processor: object) -> PreTrainedTokenizerBase:
    tokenizer = resolve_tokenizer(model, processor)
    if tokenizer.pad_token is None:
        raise PruningError("Rows are batched, and the tokenizer has no pad token. Give it the one that the model uses.")
    return tokenizer


def checked_texts(cells: list[object], column: str) -> list[str]:
    texts = [clean_text(cell) for cell in cells if isinstance(cell, str)]
    if len(texts) < len(cells):
        raise PruningError(f"The column {column!r} must hold text in every row, for this model.")
    return texts
