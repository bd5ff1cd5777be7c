"""Reading labelled examples for a classifier."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibration.batches import Batch, context_length, resolve_tokenizer
from ..data.readers import TABLE_HINT
from ..data.rows import by_plain_name
from ..support.errors import PruningError, suggest

#: Model inputs, and the true class of each example.
Labelled = list[tuple[Batch, Tensor]]
_BATCH_SIZE = 32
_MAX_EXAMPLES = 200_000
_LABELS = ("labels", "label")
_PAIRS = (
    *(("text", "text_pair"), ("question", "sentence"), ("question", "passage"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("question1", "question2")),
)
_TEXTS, _IMAGES = ("text", "sentence"), ("image", "img")


def read_labelled(model: Any, data: Any, processor: Any, batch_size: int | None) -> Labelled:
    """Read batches of model inputs with labels, or rows of a text or image and a label."""
    items = iter([data] if isinstance(data, Mapping) else data)
    first = list(itertools.islice(items, 1))
    if not first or not isinstance(first[0], Mapping):
        raise PruningError("Labelled data must be rows or batches that are dicts, and hold at least one.")
    label, items = _column(first[0], _LABELS, "label"), itertools.chain(first, items)
    if np.ndim(first[0][label]) == 0:
        all_rows = items
        groups = iter(lambda: list(itertools.islice(all_rows, batch_size or _BATCH_SIZE)), [])
        items = ({**_encode(model, rows, label, processor), label: [row[label] for row in rows]} for rows in groups)
    batches, count = [], 0
    for item in items:
        labels = class_numbers(item[label], getattr(getattr(model, "config", None), "label2id", None) or {})
        inputs = {key: torch.as_tensor(value) for key, value in item.items() if key != label}
        batches.append((Batch(inputs, list(range(count, count + len(labels)))), labels))
        if (count := count + len(labels)) > _MAX_EXAMPLES:
            raise PruningError(f"Evaluation takes at most {_MAX_EXAMPLES:,} labelled examples. Pass a sample of them.")
    return batches


def _column(row: Mapping[str, Any], usual: Iterable[str], what: str) -> str:
    by_name = by_plain_name(row)
    for name in usual:
        if name in by_name:
            return by_name[name]
    raise PruningError(
        f"The labelled data has the columns {list(row)}. Call the {what} one of {list(usual)}. {TABLE_HINT}"
    )


def _encode(model: Any, rows: list[Mapping[str, Any]], label: str, processor: Any) -> Mapping[str, Any]:
    import transformers

    if "input_ids" in rows[0]:
        ids = [
            {key: row[key] for key in ("input_ids", "token_type_ids", "attention_mask") if key in row} for row in rows
        ]
        return _padding_tokenizer(model, processor).pad(ids, return_tensors="pt")
    if (main := getattr(model, "main_input_name", "")) in rows[0]:
        return {main: torch.stack([torch.as_tensor(row[main]) for row in rows])}
    others = [column for column in rows[0] if column != label]
    by_name = by_plain_name(others)
    pair = next(([by_name[name] for name in pair] for pair in _PAIRS if set(pair) <= by_name.keys()), None)
    if main == "input_ids" and pair:
        return _tokenize(model, processor, rows, pair)
    column = others[0] if len(others) == 1 else _column(rows[0], _TEXTS if main == "input_ids" else _IMAGES, "input")
    if main == "input_ids":
        return _tokenize(model, processor, rows, [column])
    values = [row[column] for row in rows]
    if not isinstance(processor, transformers.BaseImageProcessor) or not all(hasattr(v, "convert") for v in values):
        raise PruningError(f"This model needs images in the column {column!r}, and its image processor as tokenizer=.")
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
    return processor([image.convert(mode) for image in values], return_tensors="pt")


def _padding_tokenizer(model: Any, processor: Any) -> Any:
    tokenizer = resolve_tokenizer(model, processor)
    if tokenizer.pad_token is None:
        raise PruningError("Rows are batched, and the tokenizer has no pad token. Give it the one that the model uses.")
    return tokenizer


def _tokenize(model: Any, processor: Any, rows: list[Mapping[str, Any]], columns: list[str]) -> Mapping[str, Any]:
    texts = [checked_texts([row[column] for row in rows], column) for column in columns]
    tokenizer = _padding_tokenizer(model, processor)
    length = min(context_length(model), tokenizer.model_max_length)
    return tokenizer(*texts, padding=True, truncation=True, max_length=length, return_tensors="pt")


def checked_texts(cells: list[Any], column: str) -> list[str]:
    if not all(isinstance(cell, str) for cell in cells):
        raise PruningError(f"The column {column!r} must hold text in every row, for this model.")
    return [cell.replace("\r\n", "\n") for cell in cells]


def class_numbers(labels: Any, names: Mapping[str, int]) -> Tensor:
    """Each label is a number, also as text, or one of the names in any letter case."""
    numbers, plain = [], by_plain_name(names)
    for label in labels.tolist() if hasattr(labels, "tolist") else labels:
        number = label.item() if hasattr(label, "item") else label
        if isinstance(number, str):
            name = number if number in names else plain.get(number.strip().lower())
            number = names[name] if name is not None else int(number) if number.strip().isdecimal() else None
        if not isinstance(number, int | float) or not 0 <= number < 2**31 or number % 1:
            others = f" or one of {list(names)!s:.200}" if names else ", 0 or more"
            raise PruningError(f"The label {label!r:.80} is not a class number{others}.{suggest(label, names)}")
        numbers.append(int(number))
    return torch.tensor(numbers)
