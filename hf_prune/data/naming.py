"""Names for data that are safe to publish: a Hub id or a file's name, never a path or the text."""

import os
from pathlib import Path
from typing import Any

from .sources import DEFAULT_MIX, TextSource, unexpanded_mix


def name_data(data: object) -> list[dict[str, Any]]:
    """For each source of text: its `name`, whether that is a `hub` id, its `split` if so, and its `weight`."""
    return [_name_source(source) for source in unexpanded_mix(DEFAULT_MIX if data is None else data)]


def _name_source(source: TextSource) -> dict[str, Any]:
    data, entry = source.data, {"hub": False, "weight": source.weight}
    if source.is_built_in:
        return {**entry, "name": f"the built-in corpus {data!r}"}
    if source.copy_of or source.is_on_hub:
        return {**entry, "name": source.copy_of or data, "hub": True, "split": source.split or "train"}
    if isinstance(data, str | os.PathLike):
        return {**entry, "name": Path(data).name or "a folder"}
    return {**entry, "name": "data that was passed in memory"}
