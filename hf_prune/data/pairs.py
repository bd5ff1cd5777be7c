"""Rows of several texts: a question and its context, two sentences, or a query with documents."""

from collections.abc import Mapping

from .columns import by_plain_name

_ANSWERS = ("context", "passage", "document", "sentence", "answer", "positive", "response")
#: The usual names of a pair's columns. The first that a row has counts.
_PAIRS = (
    *(("text", "text_pair"), ("premise", "hypothesis"), ("anchor", "positive"), ("sentence_a", "sentence_b")),
    *((f"{name}{gap}1", f"{name}{gap}2") for name in ("sentence", "question", "text") for gap in ("", "_")),
    ("text_a", "text_b"),
    *((first, second) for first in ("question", "query") for second in _ANSWERS),
)


def pair_columns(row: Mapping[str, object]) -> tuple[str, ...]:
    """The row's two columns that make a pair, and then a triplet's `negative`. Empty if it has none."""
    columns = by_plain_name(row)
    pair = next((names for names in _PAIRS if columns.keys() >= set(names)), None)
    return tuple(columns[name] for name in (*pair, "negative") if name in columns) if pair else ()


def paired_texts(row: object) -> list[str]:
    """The texts of a pair or triplet, given as a row or as a list. Empty for any other row."""
    if isinstance(row, Mapping):
        columns = pair_columns(row)
        row = [row[column] or "" for column in columns] if columns else row.get("text")
    cells = list(row) if isinstance(row, list | tuple) and len(row) in (2, 3) else []
    return cells if all(isinstance(cell, str) for cell in cells) else []
