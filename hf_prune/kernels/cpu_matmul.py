"""bf16 matrix products in 16-bit integers, which AVX2 multiplies faster than fp32.

Each run of `_DEPTH` values along the inner dimension is scaled to a length of 32767 and rounded. Its dot products then
cannot overflow 32 bits, and their error is about 2**-16 of the product of the two lengths: for typical values, a sixth
of what rounding the result to bf16 adds. The matrix is converted a strip at a time, in the cache, and never copied.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from .cpu_threads import FAST, Array, as_array, kernel, launch, thread_count
from .cpu_vectors import TILE_COLUMNS, TILE_ROWS, add_tile, narrow, nearest, prefetch, widen

_DEPTH, _PANELS = 512, 4
_STRIP = _PANELS * TILE_COLUMNS
#: Rows of `x` for each call of the kernel: their integers should stay in the cache.
_ROWS = 1024
_ONE, _LENGTH = np.float32(1), np.float32(32767)
#: Values are multiplied by this before they are squared, so that lengths from 1e-25 to 1e10 come out right.
_GAIN = np.float32(2**29)
_LEAST_STEP = np.float32(1e-30)


def usable() -> bool:
    """Only with AVX2 and nothing wider: AVX-512 multiplies fp32 as fast."""
    own_target = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    return bool(own_target) and torch.backends.cpu.get_cpu_capability() == "AVX2"


@kernel()
def _step(squares: np.float32) -> np.float32:
    """What 1 stands for. If a value is not finite, nor is any result that it has a part in."""
    return np.sqrt(squares) / (_GAIN * _LENGTH) + _LEAST_STEP


@kernel(fastmath=FAST)
def _round_run(matrix: Array, row: int, start: int, depth: int, out: Array) -> np.float32:
    values, squares = matrix[row, start:], np.float32(0)
    for i in range(0, depth, 32):
        prefetch(matrix, row + 4, start + i)
    for i in range(depth):
        value = widen(values[i]) * _GAIN
        squares += value * value
    step = _step(squares)
    factor = _ONE / step
    for i in range(depth):
        out[i] = nearest(widen(values[i]) * factor)
    if depth % 2:
        out[depth] = 0
    return step


@kernel()
def _pack_rows(
    matrix: Array, first: int, count: int, start: int, depth: int, scratch: Array, panels: Array, steps: Array
) -> None:
    """Fill the panels from a matrix that is stored as [out, in]."""
    pairs = scratch.view(np.int32)
    for column in range(0, count, 4):
        for j in range(min(4, count - column)):
            steps[column + j] = _round_run(matrix, first + column + j, start, depth, scratch[j])
        panel, place = np.uint64(column // TILE_COLUMNS), np.uint64(column % TILE_COLUMNS)
        for pair in range((depth + 1) // 2):
            for j in range(4):
                panels[panel, pair, place + np.uint64(j)] = pairs[j, pair]


@kernel(fastmath={"contract"})
def _pack_columns(
    matrix: Array, first: int, count: int, start: int, depth: int, scratch: Array, panels: Array, steps: Array
) -> None:
    """Fill the panels from a matrix that is stored as [in, out]."""
    for j in range(count):
        steps[j] = 0
    for k in range(depth):
        line = matrix[start + k, first:]
        for j in range(0, _STRIP + 1, 32):
            prefetch(matrix, start + k + 12, first + j)
        for j in range(count):
            scratch[k, j] = line[j]
            value = widen(line[j]) * _GAIN
            steps[j] += value * value
    factors = steps[_STRIP:]
    for j in range(count):
        steps[j] = _step(steps[j])
        factors[j] = _ONE / steps[j]
    for pair in range((depth + 1) // 2):
        for panel in range(_PANELS):
            for j in range(TILE_COLUMNS):
                i = panel * TILE_COLUMNS + j
                low, high = widen(scratch[2 * pair, i]) * factors[i], widen(scratch[2 * pair + 1, i]) * factors[i]
                panels[panel, pair, j] = nearest(low) | nearest(high) << 16


@kernel()
def _multiply_strips(
    x: Array, x_steps: Array, matrix: Array, by_rows: bool, out: Array, first: int, last: int, scratch: Array
) -> None:
    """`out[:, first:last] = x @ matrix[:, first:last]`."""
    inner, steps = matrix.shape[1] if by_rows else matrix.shape[0], np.empty(2 * _STRIP, np.float32)
    panels, sums = np.empty((_PANELS, _DEPTH // 2, TILE_COLUMNS), np.int32), np.empty((x.shape[1], _STRIP), np.float32)
    for column in range(first, last, _STRIP):
        count = min(_STRIP, last - column)
        for row in range(len(sums)):
            for j in range(_STRIP):
                sums[row, j] = 0
        for block in range(len(x)):
            depth, pairs, pair_steps = min(_DEPTH, inner - block * _DEPTH), x[block], x_steps[block]
            if by_rows:
                _pack_rows(matrix, column, count, block * _DEPTH, depth, scratch, panels, steps)
            else:
                _pack_columns(matrix, column, count, block * _DEPTH, depth, scratch, panels, steps)
            for row in range(0, len(sums), TILE_ROWS):
                for panel in range(-(-count // TILE_COLUMNS)):
                    add_tile(pairs, pair_steps, panels, steps, sums, row, panel, (depth + 1) // 2)
        for row in range(len(out)):
            line = out[row, column:]
            for j in range(count):
                line[j] = narrow(sums[row, j])


@kernel()
def _multiply_part(
    part: int,
    parts: int,
    rounding: bool,
    x: Array,
    rounded: Array,
    pairs: Array,
    steps: Array,
    matrix: Array,
    by_rows: bool,
    out: Array,
    scratch: Array,
) -> None:
    if rounding:
        for row in range(len(x) * part // parts, len(x) * (part + 1) // parts):
            for block in range(len(rounded)):
                depth = min(_DEPTH, x.shape[1] - block * _DEPTH)
                steps[block, row] = _round_run(x, row, block * _DEPTH, depth, rounded[block, row])
    else:
        share = -(-out.shape[1] // (parts * TILE_COLUMNS)) * TILE_COLUMNS
        _multiply_strips(
            pairs, steps, matrix, by_rows, out, part * share, min((part + 1) * share, out.shape[1]), scratch[part]
        )


@kernel(parallel=True, nogil=True)
def _multiply(
    parts: int,
    rounding: bool,
    x: Array,
    rounded: Array,
    pairs: Array,
    steps: Array,
    matrix: Array,
    by_rows: bool,
    out: Array,
    scratch: Array,
) -> None:
    for part in numba.prange(parts):
        _multiply_part(np.int64(part), parts, rounding, x, rounded, pairs, steps, matrix, by_rows, out, scratch)


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` for two bf16 matrices. `matrix` or its transpose should be contiguous."""
    by_rows = not matrix.is_contiguous()
    stored, out = as_array((matrix.T if by_rows else matrix).contiguous()), x.new_empty(len(x), matrix.shape[1])
    inputs, outputs = as_array(x.contiguous()), as_array(out)
    scratch = np.empty((thread_count(), *((4, _DEPTH) if by_rows else (_DEPTH, _STRIP))), np.uint16)
    for start in range(0, len(x), _ROWS):
        rows, results = inputs[start : start + _ROWS], outputs[start : start + _ROWS]
        shape = (-(-x.shape[1] // _DEPTH), -(-len(rows) // TILE_ROWS) * TILE_ROWS)
        rounded, steps = np.empty((*shape, _DEPTH), np.uint16), np.zeros(shape, np.float32)
        for rounding in (True, False):
            launch(_multiply, rounding, rows, rounded, rounded.view(np.int32), steps, stored, by_rows, results, scratch)
    return out
