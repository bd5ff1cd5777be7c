"""Results on disk, under keys that cover all that went into them. An entry is there whole or not at all."""

import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor, nn

from .errors import PruningError
from .files import default_folder, save_tensors

#: Raise it when a change here makes older entries wrong.
_VERSION = 1


class Cache:
    """`location` is a folder; True, for hf_prune's in the Hugging Face cache; or False, for a temporary one."""

    def __init__(self, location: str | os.PathLike[str] | bool = True) -> None:
        if location is False:
            self._temporary = tempfile.TemporaryDirectory(prefix="hf_prune-cache-")
            location = self._temporary.name
        self.folder = default_folder() if location is True else Path(location).expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: object, suffix: str = "") -> Path:
        return self.folder / (digest(_VERSION, key) + suffix)

    def tensors(self, key: object, compute: Callable[[], dict[str, Tensor]] | None = None) -> dict[str, Tensor]:
        """The entry, computed first if it is not there. Without `compute` it must be."""
        file = self.path(key, ".safetensors")
        if not file.exists():
            if compute is None:
                raise PruningError(
                    f"The unpruned model's predictions have been deleted from {self.folder}. Start again."
                )
            save_tensors(compute(), file)
        return load_file(file)


def digest(*parts: object) -> str:
    """A digest of tensors, to the last bit, and plain data, nested in any way."""

    def as_plain_data(value: object) -> object:
        if not isinstance(value, Tensor):
            return sorted(map(str, value)) if isinstance(value, set) else str(value)
        if value.is_meta or type(value) not in (Tensor, nn.Parameter):  # its values are elsewhere
            return uuid.uuid4().hex
        bits = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(bits.data)

    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=as_plain_data).encode())
