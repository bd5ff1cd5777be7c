"""Reading the cells of labelled rows, as people save them."""

import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

import numpy as np
from torch import Tensor

from ...data.columns import by_plain_name, plain
from ...data.rows import as_list
from ...support.errors import PruningError

#: The scripts that put no space between words, for a pattern's character class. Each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff"


def cell(row: object, names: Iterable[str]) -> object:
    """The value in the first of these columns that the row has, or None."""
    if not isinstance(row, Mapping):
        return None
    columns = by_plain_name(row)
    return next((row[columns[name]] for name in names if name in columns), None)


def list_in(value: object, what: str) -> list[object]:
    """A list, or one as a CSV file holds it, or text with spaces between its items."""
    items = value.tolist() if isinstance(value, np.ndarray | Tensor) else as_list(value)
    if isinstance(items, str):
        return list(items.split())
    if not isinstance(items, list | tuple):
        raise PruningError(f"Each example needs a list of {what}, not {value!r:.80}.")
    return list(items)


def as_scores(labels: Sequence[object]) -> np.ndarray:
    """Labels that give an order to the examples."""
    scores = []
    for number, label in enumerate(labels, 1):
        try:
            scores.append(float({"true": "1", "false": "0"}.get(plain(label), plain(label)).replace(",", ".")))
        except ValueError:
            scores.append(math.nan)
        if not math.isfinite(scores[-1]):
            raise PruningError(f"The score {label!r:.80} of example {number} is not a number.")
    if len(set(scores)) == 1:
        raise PruningError(f"Every score is {scores[0]:g}, so nothing can correlate with them. Try another split.")
    return np.array(scores)


def extra_module(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PruningError(
            f'Measuring this model needs {name}. Install it with `pip install {name}`, or hf_prune\'s "{extra}" extra.'
        ) from error
