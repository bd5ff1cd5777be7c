"""A product with a matrix that is stored dense and is mostly zeros."""

import numba
import numpy as np
import torch
from torch import Tensor

from .cpu_threads import FAST, Array, as_array, kernel, launch
from .cpu_vectors import widen

#: Tokens go through the kernel this many side by side, and the matrix this many rows at a time.
_LANES, _ROWS = 64, 64


@kernel(fastmath=FAST)
def _multiply_rows(weight: Array, x: Array, out: Array, first: int, last: int) -> None:
    """`out[block, first:last] += weight[first:last] @ x[block]`, for each block of tokens."""
    room = _ROWS * (weight.shape[1] + 4)
    columns, values, ends = np.empty(room, np.uint32), np.empty(room, np.float32), np.zeros(_ROWS + 1, np.uint64)
    one = np.uint64(1)
    for top in range(first, last, _ROWS):
        rows, count = min(_ROWS, last - top), np.uint64(0)
        for row in range(rows):
            line = weight[top + row]
            for column in range(len(line)):  # with no branch, for a CPU cannot predict the zeros
                columns[count], values[count] = column, widen(line[column])
                count += np.uint64(widen(line[column]) != 0)
            while count % np.uint64(4):
                columns[count], values[count] = columns[count - one], 0
                count += one
            ends[row + 1] = count
        for block in range(len(x)):
            for row in range(rows):
                at = np.uint64(top + row)
                for k in range(ends[row], ends[row + 1], np.uint64(4)):
                    c0, c1, c2, c3 = columns[k], columns[k + one], columns[k + one + one], columns[k + np.uint64(3)]
                    v0, v1, v2, v3 = values[k], values[k + one], values[k + one + one], values[k + np.uint64(3)]
                    for i in range(x.shape[2]):
                        first_two = v0 * x[block, c0, i] + v1 * x[block, c1, i]
                        out[block, at, i] += first_two + v2 * x[block, c2, i] + v3 * x[block, c3, i]


@kernel(parallel=True, nogil=True)
def _multiply(parts: int, weight: Array, x: Array, out: Array) -> None:
    for part in numba.prange(parts):
        _multiply_rows(
            weight, x, out, len(weight) * np.int64(part) // parts, len(weight) * (np.int64(part) + 1) // parts
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, for fp32 or bf16, with sums in fp32."""
    rows = x.reshape(-1, x.shape[-1])
    padded = torch.nn.functional.pad(rows, (0, 0, 0, extra)) if (extra := -len(rows) % _LANES) else rows
    blocks = padded.unflatten(0, (-1, _LANES)).mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    out = blocks.new_empty(len(blocks), len(weight), _LANES)
    out[:] = 0 if bias is None else bias[:, None]
    launch(_multiply, as_array(weight), blocks.numpy(), out.numpy())
    return out.mT.reshape(-1, len(weight))[: len(rows)].to(x.dtype).contiguous().view(*x.shape[:-1], -1)
