"""Decoding on a CPU: two numba kernels that read each chosen expert's weights once, in order.

Every thread takes the same share of every expert, so uneven widths leave none idle.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

Array = np.ndarray
_FAST = {"reassoc", "contract"}
_LOCK = threading.Lock()  # numba's fallback thread pool aborts the process if two threads enter it


def _start_threads() -> None:
    """Start numba's pool. It may share torch's OpenMP runtime, and would leave its own thread count there."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


_start_threads()
_PROCESS = os.getpid()


def usable() -> bool:
    """False in a forked child, which numba would terminate for using its parent's OpenMP threads."""
    return os.getpid() == _PROCESS


def _kernel(**options: Any) -> Callable[[Any], Any]:
    def compile_lazily(function: Any) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder to cache it in can be written
            return numba.njit(**options)(function)

    return compile_lazily


@intrinsic
def _widen(typing_context: Any, value: Any) -> Any:
    """An fp32 as it is; a uint16 as the bf16 whose bits it holds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == numba.float32:
            return arguments[0]
        word = context.get_value_type(numba.uint32)
        bits = builder.shl(builder.zext(arguments[0], word), word(16))
        return builder.bitcast(bits, context.get_value_type(numba.float32))

    return numba.float32(value), generate


@_kernel(fastmath=_FAST)
def _project(weights: Array, x: Array, out: Array, first: int, last: int) -> None:
    """`out[first:last] = weights[first:last] @ x`, four rows at a time from four distant streams."""
    step = (last - first) // 4
    for row in range(first, first + step):
        w0, w1, w2, w3 = weights[row], weights[row + step], weights[row + 2 * step], weights[row + 3 * step]
        s0 = s1 = s2 = s3 = np.float32(0)
        for i in range(len(x)):
            s0 += _widen(w0[i]) * x[i]
            s1 += _widen(w1[i]) * x[i]
            s2 += _widen(w2[i]) * x[i]
            s3 += _widen(w3[i]) * x[i]
        out[row], out[row + step], out[row + 2 * step], out[row + 3 * step] = s0, s1, s2, s3
    for row in range(first + 4 * step, last):
        s0 = np.float32(0)
        for i in range(len(x)):
            s0 += _widen(weights[row, i]) * x[i]
        out[row] = s0


@_kernel(fastmath=_FAST)
def _accumulate(weights: Array, a: Array, out: Array, first: int, last: int) -> None:
    """`out += a[first:last] @ weights[first:last]`, in the same order."""
    step = (last - first) // 4
    for row in range(first, first + step):
        w0, w1, w2, w3 = weights[row], weights[row + step], weights[row + 2 * step], weights[row + 3 * step]
        a0, a1, a2, a3 = a[row], a[row + step], a[row + 2 * step], a[row + 3 * step]
        for i in range(len(out)):
            out[i] += a0 * _widen(w0[i]) + a1 * _widen(w1[i]) + a2 * _widen(w2[i]) + a3 * _widen(w3[i])
    for row in range(first + 4 * step, last):
        for i in range(len(out)):
            out[i] += a[row] * _widen(weights[row, i])


@_kernel(parallel=True, nogil=True)
def _gate_up(weights: Array, starts: Array, choices: Array, order: Array, x: Array, out: Array, parts: int) -> None:
    top_k, blocks = len(choices) // len(x), out.shape[1]
    for part in numba.prange(parts):
        for pair in order:
            start, width = starts[choices[pair]], starts[choices[pair] + 1] - starts[choices[pair]]
            first, last = width * np.int64(part) // parts, width * (np.int64(part) + 1) // parts
            for block in range(blocks):
                _project(weights[blocks * start + block * width :], x[pair // top_k], out[pair, block], first, last)


@_kernel(parallel=True, nogil=True)
def _down(weights: Array, starts: Array, choices: Array, order: Array, a: Array, out: Array, parts: int) -> None:
    top_k = len(choices) // out.shape[1]
    for part in numba.prange(parts):
        for pair in order:
            start, width = starts[choices[pair]], starts[choices[pair] + 1] - starts[choices[pair]]
            first, last = width * np.int64(part) // parts, width * (np.int64(part) + 1) // parts
            _accumulate(weights[start:], a[pair], out[part, pair // top_k], first, last)


def _as_array(weights: Tensor) -> Array:
    return (weights.view(torch.uint16) if weights.dtype == torch.bfloat16 else weights.detach()).numpy()


def _add_bias(projected: Array, bias: Tensor, starts: Array, choices: Array, order: Array) -> None:
    blocks = projected.shape[1]
    for pair in order:
        rows = bias.detach()[blocks * starts[choices[pair]] : blocks * starts[choices[pair] + 1]]
        projected[pair, :, : len(rows) // blocks] += rows.float().numpy().reshape(blocks, -1)


def _finish(experts: Any, outputs: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """From the down product of each choice to each token's sum."""
    ids = top_k_index.flatten().clamp(max=experts.num_experts - 1)
    if experts.down_proj_bias is not None:
        outputs = outputs + experts.down_proj_bias[ids]
    if experts.post_norm is not None:
        outputs = experts.post_norm(outputs, ids)
    weights = top_k_weights * (top_k_index < experts.num_experts)
    return (outputs.unflatten(0, top_k_index.shape) * weights[..., None]).sum(1)


def decode(
    experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, limits: Tensor | None = None
) -> Tensor:
    """Run a few tokens through compact bf16 or fp32 experts."""
    gate_up, down, starts, gate = experts.gate_up_proj, experts.down_proj, experts.starts, experts.gate
    choices = top_k_index.numpy().ravel()
    order = choices.argsort(kind="stable")  # tokens that share an expert find it in the cache
    order = order[choices[order] < len(starts) - 1]  # some routers mark "no expert" with an index past the last
    parts = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    projected = np.zeros((len(choices), 1 + experts.has_gate, max(experts.widths)), np.float32)
    # If nothing follows the down product, the router's weights go into the atoms and the kernel adds up the choices.
    linear = experts.down_proj_bias is None and experts.post_norm is None
    sums = np.zeros((parts, len(hidden) if linear else len(choices), hidden.shape[1]), np.float32)
    with _LOCK:
        previous = numba.get_num_threads()
        numba.set_num_threads(parts)
        try:
            x = hidden.float().contiguous().numpy()
            _gate_up(_as_array(gate_up), starts, choices, order, x, projected, parts)
            if experts.gate_up_proj_bias is not None:
                _add_bias(projected, experts.gate_up_proj_bias, starts, choices, order)
            atoms = gate(torch.from_numpy(projected.reshape(len(choices), -1)))
            if linear:
                atoms = atoms * top_k_weights.reshape(-1, 1)
            if limits is not None:
                atoms = atoms * (torch.arange(atoms.shape[1]) < limits.reshape(-1, 1))
            _down(_as_array(down), starts, choices, order, atoms.contiguous().numpy(), sums, parts)
        finally:
            numba.set_num_threads(previous)
    outputs = torch.from_numpy(sums.sum(0))
    return (outputs if linear else _finish(experts, outputs, top_k_index, top_k_weights)).to(hidden.dtype)
