"""The versions of what hf_prune saves, and JSON files that carry one."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import PruningError
from .files import staged

#: What is written wherever it is enough, so that older releases go on reading it.
FORMAT_VERSION = 1
#: Adds experts in other layouts than the default one, whole experts, and child routing.
EXPERT_COUNTS_FORMAT = 2
#: Adds heads and whole sublayers.
SUBLAYERS_FORMAT = 3
#: Adds the packed matrices of `quantize`.
PACKED_FORMAT = 4
NEWEST_FORMAT = PACKED_FORMAT


def check_format_version(saved: Mapping[str, object], what: str) -> None:
    """Refuse a file that this release cannot read whole."""
    version = saved.get("format_version")
    if str(version) not in map(str, range(FORMAT_VERSION, NEWEST_FORMAT + 1)):
        raise PruningError(
            f"{what} has format version {version!r}, and this hf_prune reads up to version {NEWEST_FORMAT}. "
            "If a newer release wrote it, upgrade hf_prune."
        )


def write_versioned(values: Mapping[str, object], folder: str | os.PathLike[str], name: str) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"
    with staged(folder) as staging:
        (staging / name).write_text(text, encoding="utf-8")


def read_versioned(file: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError) as error:
        raise PruningError(f"{file} is not a JSON object: {error}") from error
    check_format_version(values, os.fspath(file))
    del values["format_version"]
    return values
