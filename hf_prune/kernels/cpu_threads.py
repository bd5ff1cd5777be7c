"""Compiling numba kernels, and running them on as many threads as torch uses."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

import numba
import numpy as np
import torch
from torch import Tensor

Array = np.ndarray
Result = TypeVar("Result")
#: Sums may be reordered and fused. NaN and infinity keep their meaning.
FAST = {"reassoc", "contract"}
_LOCK = threading.Lock()  # numba's fallback thread pool aborts the process if two threads enter it
_PROCESS = os.getpid()


def _start_threads() -> None:
    """Start numba's pool. It may share torch's OpenMP runtime, and would leave its own thread count there."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


_start_threads()


def usable() -> bool:
    """False in a forked child, which numba would terminate for using its parent's OpenMP threads."""
    return os.getpid() == _PROCESS


def kernel(**options: object) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`numba.njit`, with the machine code kept on disk."""
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": not options.get("parallel")}

    def compile_lazily(function: Callable[..., Result]) -> Callable[..., Result]:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder to cache it in can be written
            return numba.njit(**options)(function)

    return compile_lazily


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def launch(function: Callable[..., None], *arguments: object) -> None:
    """Call a parallel kernel, whose first argument is the number of threads."""
    parts = thread_count()
    with _LOCK:
        if parts == numba.config.NUMBA_NUM_THREADS:
            return function(parts, *arguments)
        previous = numba.get_num_threads()
        numba.set_num_threads(parts)  # or the idle ones would spin
        try:
            function(parts, *arguments)
        finally:
            numba.set_num_threads(previous)


def as_array(tensor: Tensor, bits: torch.dtype = torch.uint16) -> Array:
    """The tensor's own memory. numpy has no bf16, so that is seen as `bits`."""
    return (tensor.view(bits) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()
