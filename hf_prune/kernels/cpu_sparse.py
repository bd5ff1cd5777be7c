"""A product with a matrix that is stored dense and is mostly zeros."""

import numba
import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from .cpu_threads import Array, as_array, kernel, launch
from .cpu_vectors import LANES, combine_rows, widen

#: The matrix's rows are searched for their values this many at a time, and their results transposed that many.
_ROWS, _TILE = 512, 16


@kernel()
def _find_values(weight: Array, first: int, columns: Array, values: Array, ends: Array) -> None:
    """List the values that are not zero, row after row from `first`."""
    count = 0
    for row in range(len(ends) - 1):
        for start in range(0, weight.shape[1], 64):
            run, present = weight[first + row, start : start + 64], np.uint64(0)
            for i in range(len(run)):
                present |= np.uint64(widen(run[i]) != 0) << np.uint64(i)
            while present:
                i = trailing_zeros(present)
                columns[count], values[count] = start + np.int64(i), widen(run[i])
                count, present = count + 1, present & (present - np.uint64(1))
        ends[row + 1] = count


@kernel()
def _multiply_rows(weight: Array, bias: Array, blocks: Array, out: Array, first: int, last: int) -> None:
    columns, values = np.empty(_ROWS * weight.shape[1], np.int32), np.empty(_ROWS * weight.shape[1], np.float32)
    ends, tile = np.zeros(_ROWS + 1, np.int64), np.empty((_TILE, LANES), np.float32)
    for top in range(first, last, _ROWS):
        rows = min(_ROWS, last - top)
        _find_values(weight, top, columns, values, ends[: rows + 1])
        for block in range(len(blocks)):
            x = blocks[block]
            for row in range(0, rows, _TILE):
                count, place = min(_TILE, rows - row), np.uint64(top + row)
                for i in range(count):
                    combine_rows(x, columns, values, tile, i, ends[row + i], ends[row + i + 1])
                for lane in range(min(LANES, len(out) - block * LANES)):
                    token = np.uint64(block * LANES + lane)
                    for i in range(count):
                        out[token, place + np.uint64(i)] = tile[i, lane] + bias[place + np.uint64(i)]


@kernel()
def _transpose(x: Array, block: int, out: Array) -> None:
    for start in range(0, x.shape[1], _TILE):
        for lane in range(LANES):
            run, place = x[min(block * LANES + lane, len(x) - 1), start : start + _TILE], np.uint64(start)
            for i in range(len(run)):
                out[place + np.uint64(i), lane] = widen(run[i])


@kernel(parallel=True, nogil=True)
def _multiply(parts: int, x: Array, weight: Array, bias: Array, blocks: Array, out: Array) -> None:
    for block in numba.prange(len(blocks)):
        _transpose(x, np.int64(block), blocks[block])
    for part in numba.prange(parts):
        first, last = len(weight) * np.int64(part) // parts, len(weight) * (np.int64(part) + 1) // parts
        _multiply_rows(weight, bias, blocks, out, first, last)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, for fp32 or bf16, with sums in fp32."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    blocks = x.new_empty(-(-len(rows) // LANES), x.shape[-1], LANES, dtype=torch.float32)
    out = blocks.new_empty(len(rows), len(weight))
    bias = out.new_zeros(len(weight)) if bias is None else bias.float().contiguous()
    launch(_multiply, *map(as_array, (rows, weight, bias, blocks, out)))
    return out.to(x.dtype).view(*x.shape[:-1], -1)
