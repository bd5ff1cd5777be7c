"""Attention of a few bf16 queries under a mask that hides most keys, as in a tree of tokens."""

import numba
import numpy as np
import torch
from torch import Tensor

from .cpu_threads import FAST, Array, as_array, kernel, launch
from .cpu_vectors import widen


@kernel()
def _four(seen: Array, place: int) -> tuple[int, int, int, int]:
    last = len(seen) - 1
    return seen[place], seen[min(place + 1, last)], seen[min(place + 2, last)], seen[min(place + 3, last)]


@kernel(fastmath=FAST)
def _attend_head(queries: Array, keys: Array, values: Array, ends: Array, columns: Array, out: Array) -> None:
    """Four keys at a time. Past a row's last key, that key stands in, with no weight."""
    scores = np.empty(len(keys) + 3, np.float32)
    for row in range(len(queries)):
        seen, query, sums = columns[ends[row] : ends[row + 1]], queries[row], out[row]
        for place in range(0, len(seen), 4):
            k0, k1, k2, k3 = _four(seen, place)
            s0 = s1 = s2 = s3 = np.float32(0)
            for i in range(len(query)):
                s0 += query[i] * widen(keys[k0, i])
                s1 += query[i] * widen(keys[k1, i])
                s2 += query[i] * widen(keys[k2, i])
                s3 += query[i] * widen(keys[k3, i])
            scores[place], scores[place + 1], scores[place + 2], scores[place + 3] = s0, s1, s2, s3
        top, total = np.float32(-np.inf), np.float32(0)
        for place in range(len(seen)):
            top = max(top, scores[place])
        for place in range(len(seen) + 3):
            scores[place] = np.exp(scores[place] - top) if place < len(seen) else 0
            total += scores[place]
        for place in range(0, len(seen), 4):
            k0, k1, k2, k3 = _four(seen, place)
            s0, s1, s2, s3 = scores[place], scores[place + 1], scores[place + 2], scores[place + 3]
            for i in range(len(sums)):
                first = s0 * widen(values[k0, i]) + s1 * widen(values[k1, i])
                sums[i] += first + s2 * widen(values[k2, i]) + s3 * widen(values[k3, i])
        for i in range(len(sums)):
            sums[i] /= total


@kernel(parallel=True, nogil=True)
def _attend(parts: int, queries: Array, keys: Array, values: Array, ends: Array, columns: Array, out: Array) -> None:
    for head in numba.prange(len(queries)):
        shared = np.int64(head) * len(keys) // len(queries)
        _attend_head(queries[head], keys[shared], values[shared], ends, columns, out[head])


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """For one sequence: tensors of [heads, tokens, size], and which keys each query sees, at least one."""
    rows, columns = visible.numpy().nonzero()
    ends = rows.searchsorted(np.arange(len(visible) + 1))
    scaled = query.float().contiguous() * (query.shape[-1] ** -0.5 if scale is None else scale)
    out = torch.zeros(*query.shape[:2], value.shape[-1], dtype=torch.float32)
    tensors = (as_array(tensor.contiguous()) for tensor in (scaled, key, value))
    launch(_attend, *tensors, ends, columns.astype(np.uint32), as_array(out))
    return out.to(query.dtype)
