"""Tensors that live in files: ordinary CPU tensors to all other code, of which little is in memory at once.

Each is a shared mapping of a file that has no name, so the disk space comes back when the tensor or the process goes.
Dropping the pages of such a mapping loses nothing, not even changes, and a thread does so many times a second.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import tempfile
import threading
import time
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..support.errors import PruningError
from ..support.state import Field

#: On a paged storage: where its file is.
_FOLDER = Field[str]("folder")
#: The pause between rounds of dropping pages: at least so long, and so long for each tensor.
_SECONDS, _SECONDS_EACH = 0.03, 5e-5
_storages: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()
_lock = threading.Lock()
_trimmer: threading.Thread | None = None


def on_disk(tensor: Tensor, folder: str | os.PathLike[str]) -> Tensor:
    """A copy that lives in a file in this folder. Vectors stay in memory."""
    global _trimmer
    if not hasattr(mmap, "MADV_DONTNEED"):
        raise PruningError("Pruning a model that is offloaded to disk needs Linux or macOS.")
    values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=tensor.ndim < 2).contiguous()
    if values.ndim < 2 or not values.numel():
        return values
    os.makedirs(folder, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".hf_prune-") as file:
        file.write(values.view(-1).view(torch.uint8).numpy().data)  # through the mapping, a full disk would be a crash
        file.flush()
        mapped = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    storage = mapped.untyped_storage()
    _FOLDER.set(storage, os.fspath(folder))
    with _lock:
        _storages[storage.data_ptr()] = storage
        if _trimmer is None or not _trimmer.is_alive():
            _trimmer = threading.Thread(target=_trim_while_needed, name="hf_prune-paging", daemon=True)
            _trimmer.start()
    return mapped.view(values.shape)


def is_paged(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and _FOLDER.get(tensor.untyped_storage()) is not None


def stored_like(old: Tensor, new: Tensor) -> Tensor:
    """`new`, on disk if `old` is. It stays in memory if the disk is full, so that no model is left half pruned."""
    if is_paged(old) and (folder := _FOLDER.get(old.untyped_storage())):
        with contextlib.suppress(OSError):
            return on_disk(new, folder)
    return new


def release(tensor: Tensor) -> None:
    """Drop a paged tensor's pages now. Reading a few values can map them all, faster than the thread can follow."""
    if is_paged(tensor):
        _drop_pages(tensor.untyped_storage())


def _trim_while_needed() -> None:
    global _trimmer
    while True:
        with _lock:
            if not (count := _trim()):
                _trimmer = None
                return
        time.sleep(max(_SECONDS, count * _SECONDS_EACH))


def _trim() -> int:
    return sum(map(_drop_pages, list(_storages.values())))


def _drop_pages(storage: torch.UntypedStorage) -> bool:
    if _storages.get(address := storage.data_ptr()) is not storage:  # its values have moved into memory
        return False
    _madvise()(ctypes.c_void_p(address), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)
    return True


@functools.cache
def _madvise() -> Callable[..., int]:
    """PyDLL keeps the interpreter's lock, which would otherwise have to be won back for each tensor."""
    return ctypes.PyDLL(None).madvise


def return_freed_memory() -> None:
    """glibc keeps what a pass over a model has freed, and then maps new pages for large tensors beside it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
