"""What a checkpoint's safetensors files hold, from their headers alone."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_files

from ..support.errors import PruningError
from ..support.internals import optional_file


def weight_files(name: str) -> list[str]:
    """The safetensors files of a model in a folder or on the Hub. It may have none."""
    if single := optional_file(name, "model.safetensors"):
        return [single]
    if index := optional_file(name, "model.safetensors.index.json"):
        return cached_files(name, sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())))
    return []


def saved_shapes(files: Sequence[str]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                shapes |= {name: tensors.get_slice(name).get_shape() for name in tensors.offset_keys()}
        except (SafetensorError, OSError) as error:
            raise PruningError(f"Cannot read {file}, which may be cut short: {error}") from error
    return shapes
