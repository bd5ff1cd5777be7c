"""Which split of a folder or data set to measure on, and what to call it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..data.files import HELD_OUT
from ..data.media import Medium
from ..data.naming import name_data
from ..data.sources import TextSource, located, open_split, open_tables
from ..support.errors import MissingSplitError

Root = str | os.PathLike[str] | None


def held_out(source: TextSource, root: Root, or_all: bool = False) -> TextSource:
    """The source with its own split, or else the first usual held-out one that it has. `root` holds local copies.

    With `or_all`, one that has none, and no training split either, is read whole.
    """
    if source.is_built_in or not isinstance(source.data, str | os.PathLike | Mapping):
        return source
    errors = []
    for split in [source.split] if source.split else HELD_OUT:
        try:
            return _with_split(source, split, root)
        except MissingSplitError as error:
            errors.append(error)
    if or_all and not source.split:
        try:
            _with_split(source, "train", root)
        except MissingSplitError:
            return located(source, root)
    raise errors[0]


def _with_split(source: TextSource, split: str, root: Root) -> TextSource:
    """It raises if the source has no such split."""
    found = located(dataclasses.replace(source, split=split), root)
    open_tables(found, tuple(Medium))
    return found


def open_labelled(source: TextSource, root: Root) -> Iterable[object]:
    source = held_out(source, root)
    if source.split is None or not isinstance(source.data, str | os.PathLike):
        return open_tables(source)[0]
    return open_split(f"{source.data}:{source.name}" if source.is_on_hub and source.name else source.data, source.split)


def title_of(source: TextSource) -> str:
    """What tables and cards call it: a Hub id with its split, or a file's name."""
    if source.is_on_hub or source.copy_of:
        title = " ".join(filter(None, (source.copy_of or source.data, source.name, source.split)))
        return f"{title}, local copy" if source.copy_of else title
    return name_data(source)[0]["name"] if source.is_built_in else Path(source.data).expanduser().resolve().name
