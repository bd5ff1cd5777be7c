"""Saving a model so that a failure leaves the earlier checkpoint, and a success leaves nothing of it."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..support.files import staged

_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")


def is_weights(name: str) -> bool:
    """Whether `from_pretrained` might read a file of this name for its weights."""
    return _WEIGHTS.fullmatch(name) is not None


def save_whole(save: Callable[[Path], object], folder: str | os.PathLike[str], stale: Iterable[Path] = ()) -> None:
    """transformers writes the config and deletes old shards first, and leaves an old single file to be loaded."""
    outdated = list(stale)
    with staged(folder, outdated) as staging:
        save(staging)
        if any(is_weights(file.name) for file in staging.iterdir()):  # not for an adapter, a variant or another rank
            outdated += (
                file for file in Path(folder).iterdir() if ".safetensors" in file.name and is_weights(file.name)
            )
