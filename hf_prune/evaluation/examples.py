"""The examples that a model is measured on, with labels or without."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calibration.batches import Batch, Inputs, Sampling, is_model_input, load_batches
from ..data.columns import TEXT_COLUMNS, by_plain_name, find_column, plain
from ..data.drawing import draw_rows
from ..data.encoding import Encoder
from ..data.labels import declared_names
from ..data.media import undecoded
from ..data.pairs import pair_columns
from ..data.processors import needs_media
from ..data.rows import clean_text
from ..data.sources import TextSource, unexpanded_mix
from ..support.errors import PruningError
from .held_out import Root, held_out, open_labelled

MAX_EXAMPLES = 200_000
_TOKEN_COLUMNS = ("input_ids", "token_type_ids", "attention_mask")


@dataclass
class Example:
    #: A text, a pair, or a row of any kind without its label.
    row: object
    #: It says which column holds the text.
    source: TextSource
    table: object = None


@dataclass
class Examples:
    """Rows to encode, or else batches of model inputs."""

    items: list[Example] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    #: Empty for unlabelled data.
    labels: list[object] = field(default_factory=list)
    #: The names that the data gives to the numbers in its labels.
    declared: Sequence[str] = ()


def encode(encoder: Encoder, items: Iterable[Example]) -> Iterator[Inputs]:
    """One sample for each example. A row that holds model inputs already is taken as it is."""
    main = getattr(encoder.model, "main_input_name", "")
    for number, item in enumerate(items, 1):
        row = item.row
        if isinstance(row, Mapping) and "input_ids" in row:
            inputs = {name: torch.as_tensor(row[name])[None] for name in _TOKEN_COLUMNS if name in row}
        elif isinstance(row, Mapping) and main in row:
            inputs = {main: torch.as_tensor(row[main])[None]}
        else:
            inputs = encoder.encode(row, item.source, item.table)
        if "input_ids" in inputs and not inputs["input_ids"].numel():
            raise PruningError(f"Example {number} is empty, and gives the model no token.")
        yield inputs


def read_unlabelled(model: nn.Module, data: Any, processor: object, sampling: Sampling, root: Root) -> Examples:
    """Draw distinct examples from any form of calibration data. `root` is a folder of local copies."""
    data = list(itertools.islice(data, sampling.samples)) if isinstance(data, Iterator) else undecoded(data)
    is_collection = isinstance(data, Iterable | torch.utils.data.Dataset) and not isinstance(data, str | Mapping)
    if is_model_input(data) or (is_collection and is_model_input(next(iter(data), None))):
        drawn = (batch.only(range(sampling.samples)) for batch in load_batches(model, sampling, data, processor))
        return Examples(batches=[batch for batch in drawn if batch.indices])
    sources = [held_out(source, root, or_all=True) for source in unexpanded_mix(data)]
    encoder = Encoder(model, processor, sampling.length)
    return Examples([Example(*drawn) for drawn in draw_rows(encoder, sources, sampling.samples, sampling.seed)])


def read_labelled(model: nn.Module, data: Any, columns: Sequence[str], labels_are_lists: bool, root: Root) -> Examples:
    """Read rows with a label in one of the `columns`, or a file of them, or batches of model inputs with labels."""
    source = data if isinstance(data, TextSource) else TextSource(data)
    if isinstance(data, str | os.PathLike | TextSource):
        data = open_labelled(source, root)
    data = [data] if isinstance(data, Mapping) else undecoded(data)
    _check_count(len(data) if isinstance(data, Sized) else 0)
    rest = iter(data)
    first = next(rest, None)
    if not isinstance(first, Mapping):
        raise PruningError("Labelled data must be rows or batches that are dicts, and hold at least one.")
    names_transcript = source.column and "transcript" in columns
    label = find_column(str(source.column), first, source.label) if names_transcript else _label_column(first, columns)
    rows = itertools.chain([first], rest)
    examples = Examples(declared=declared_names(data, label))
    if not labels_are_lists and isinstance(_as_python(first[label]), list | tuple):
        for batch in rows:
            start = len(examples.labels)
            examples.labels += map(_as_python, _as_python(batch[label]))
            _check_count(len(examples.labels))
            examples.batches.append(Batch(_model_inputs(batch, label), list(range(start, len(examples.labels)))))
        return examples
    inputs = [column for column in first if column != label]
    text_columns = [] if labels_are_lists or needs_media(model) else _text_columns(first, inputs, source)
    for row in rows:
        examples.labels.append(_as_python(row.get(label)))
        _check_count(len(examples.labels))
        texts = tuple(checked_texts([row.get(column)], column)[0] for column in text_columns)
        rest_of_row = {column: value for column, value in row.items() if column != label}
        examples.items.append(Example(texts[0] if len(texts) == 1 else texts or rest_of_row, source, data))
    return examples


def _text_columns(row: Mapping[str, object], inputs: list[str], source: TextSource) -> Sequence[str]:
    """Those that must hold text in every row. None for rows that are read in another way, such as token ids."""
    if source.column or source.template or "input_ids" in row:
        return []
    usual = [by_plain_name(inputs)[name] for name in TEXT_COLUMNS if name in map(plain, inputs)]
    columns = pair_columns(dict.fromkeys(inputs))[:2] or (inputs if len(inputs) == 1 else usual[:1])
    return [] if any(isinstance(row[column], list | tuple) for column in columns) else columns


def _as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _check_count(examples: int) -> None:
    if examples > MAX_EXAMPLES:
        raise PruningError(f"Evaluation takes at most {MAX_EXAMPLES:,} labelled examples. Pass a sample of them.")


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


def _label_column(row: Mapping[str, object], usual: Sequence[str]) -> str:
    by_name = {name.replace(" ", "_"): column for name, column in by_plain_name(row).items()}
    for name in usual:
        if name in by_name:
            return by_name[name]
    raise PruningError(
        f"The labelled data has the columns {list(row)}. Call the label one of {list(usual)}, or pass the data as "
        "unlabelled= (--unlabelled)."
    )


def checked_texts(cells: list[object], column: str) -> list[str]:
    texts = [clean_text(cell) for cell in cells if isinstance(cell, str)]
    if len(texts) < len(cells):
        raise PruningError(f"The column {column!r} must hold text in every row, for this model.")
    return texts
