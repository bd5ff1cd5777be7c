"""Decoding on a CPU: a numba kernel that reads each chosen expert's weights from memory once, in order.

Every thread takes the same share of every expert's atoms, so uneven widths leave none idle and none waits for another.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .cpu_packed import HALVES, add_row, dot_row
from .cpu_threads import FAST, Array, as_array, kernel, launch, thread_count
from .cpu_vectors import pair_at
from .packing import is_packed

#: The stages of an expert. A call of the kernel runs the sum of some.
_UP, _SWIGLU, _DOWN = 1, 2, 4


@kernel()
def _four_rows(row: int, step: int, last: int) -> tuple[int, int, int, int]:
    """Four rows from four distant streams, which memory serves faster than one. Past the end, the last stands in."""
    return row, min(row + step, last - 1), min(row + 2 * step, last - 1), min(row + 3 * step, last - 1)


@kernel(fastmath=FAST)
def _project(
    weights: Array, offset: int, first: int, last: int, x: Array, places: Array, out: Array, block: int
) -> None:
    """`out[choice, block, first:last] = weights[offset:][first:last] @ x[token]`, for each place."""
    if weights.ndim == 3:  # it is packed; numba compiles only the branch that applies
        lines = x.reshape(len(x), -1)
        for row in range(first, last):
            for place in range(len(places)):
                out[places[place, 0], block, row] = dot_row(weights, offset + row, lines, places[place, 1], HALVES)
        return
    step = (last - first + 3) // 4
    for row in range(offset + first, offset + first + step):
        r0, r1, r2, r3 = _four_rows(row, step, offset + last)
        for place in range(len(places)):
            choice, token = np.uint64(places[place, 0]), np.uint64(places[place, 1])
            s0 = s1 = s2 = s3 = np.float32(0)
            for i in range(x.shape[2]):
                low, high = x[token, 0, i], x[token, 1, i]
                w0, w1 = pair_at(weights, r0, i), pair_at(weights, r1, i)
                w2, w3 = pair_at(weights, r2, i), pair_at(weights, r3, i)
                s0 += w0[0] * low + w0[1] * high
                s1 += w1[0] * low + w1[1] * high
                s2 += w2[0] * low + w2[1] * high
                s3 += w3[0] * low + w3[1] * high
            out[choice, block, r0 - offset], out[choice, block, r1 - offset] = s0, s1
            out[choice, block, r2 - offset], out[choice, block, r3 - offset] = s2, s3


@kernel(fastmath=FAST)
def _accumulate(weights: Array, offset: int, first: int, last: int, atoms: Array, places: Array, out: Array) -> None:
    """`out[token] += atoms[choice, 0, first:last] @ weights[offset:][first:last]`, for each place."""
    if weights.ndim == 3:
        lines = out.reshape(len(out), -1)
        for row in range(first, last):
            for place in range(len(places)):
                add_row(weights, offset + row, lines, places[place, 1], HALVES, atoms[places[place, 0], 0, row])
        return
    step = (last - first + 3) // 4
    for row in range(offset + first, offset + first + step):
        r0, r1, r2, r3 = _four_rows(row, step, offset + last)
        for place in range(len(places)):
            choice, token = places[place, 0], np.uint64(places[place, 1])
            a0 = atoms[choice, 0, r0 - offset]
            a1 = atoms[choice, 0, r1 - offset] * np.float32(r1 == row + step)
            a2 = atoms[choice, 0, r2 - offset] * np.float32(r2 == row + 2 * step)
            a3 = atoms[choice, 0, r3 - offset] * np.float32(r3 == row + 3 * step)
            for i in range(out.shape[2]):
                w0, w1 = pair_at(weights, r0, i), pair_at(weights, r1, i)
                w2, w3 = pair_at(weights, r2, i), pair_at(weights, r3, i)
                out[token, 0, i] += a0 * w0[0] + a1 * w1[0] + a2 * w2[0] + a3 * w3[0]
                out[token, 1, i] += a0 * w0[1] + a1 * w1[1] + a2 * w2[1] + a3 * w3[1]


@kernel()
def _run_share(
    part: int,
    parts: int,
    stages: int,
    gate_up: Array,
    down: Array,
    starts: Array,
    choices: Array,
    hidden: Array,
    router: Array,
    atoms: Array,
    sums: Array,
) -> None:
    per_row, blocks = len(choices) // len(sums), atoms.shape[1]
    x, chosen = np.empty((len(hidden), 2, sums.shape[2]), np.float32), np.empty((len(choices), 2), np.int64)
    for token in range(len(hidden)):
        for i in range(x.shape[2]):
            x[token, 0, i], x[token, 1, i] = pair_at(hidden, token, i)
    for expert in range(len(starts) - 1):  # some routers mark "no expert" with an index past the last
        count = 0
        for choice in range(len(choices)):
            if choices[choice] == expert:
                chosen[count, 0], chosen[count, 1] = choice, choice // per_row
                count += 1
        if not count:
            continue
        start, width, places = starts[expert], starts[expert + 1] - starts[expert], chosen[:count]
        first, last = width * part // parts, width * (part + 1) // parts
        if stages & _UP:
            for block in range(blocks):
                _project(gate_up, blocks * start + block * width, first, last, x, places, atoms, block)
        if stages & _SWIGLU:
            for choice in places[:, 0]:
                for atom in range(first, last):
                    gate, up = atoms[choice, 0, atom], atoms[choice, 1, atom]
                    atoms[choice, 0, atom] = gate / (np.float32(1) + np.exp(-gate)) * up * router[choice]
        if stages & _DOWN:
            _accumulate(down, start, first, last, atoms, places, sums)


@kernel(parallel=True, nogil=True)
def _run(
    parts: int,
    stages: int,
    gate_up: Array,
    down: Array,
    starts: Array,
    choices: Array,
    hidden: Array,
    router: Array,
    atoms: Array,
    sums: Array,
    out: Array,
) -> None:
    for part in numba.prange(parts):
        _run_share(np.int64(part), parts, stages, gate_up, down, starts, choices, hidden, router, atoms, sums[part])
    stride, gap = (2, 1) if hidden.shape[1] == sums.shape[3] else (1, sums.shape[3])  # as `pair_at` reads a row
    if stages & _DOWN:
        for part in range(parts):
            for row in range(len(out)):
                for i in range(sums.shape[3]):
                    out[row, stride * i] += sums[part, row, 0, i]
                    out[row, stride * i + gap] += sums[part, row, 1, i]


def _stages(
    stages: int,
    gate_up: Tensor,
    down: Tensor,
    starts: Array,
    choices: Array,
    hidden: Tensor,
    router: Array,
    atoms: Array,
    rows: int,
) -> Tensor:
    """Run the kernel. Consecutive choices share each of the `rows` inputs and outputs."""
    size, hidden = hidden.shape[1], hidden.float() if is_packed(down) else hidden
    sums, out = np.zeros((thread_count(), rows, 2, size // 2), np.float32), np.zeros((rows, size), np.float32)
    matrices = as_array(gate_up, torch.uint32), as_array(down, torch.uint32)
    launch(
        _run, stages, *matrices, starts, choices, as_array(hidden.contiguous(), torch.uint32), router, atoms, sums, out
    )
    return torch.from_numpy(out)


def stream(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` for a few rows, where the transpose is contiguous: the first stage of a single expert."""
    matrix = matrix.T
    out, choices = np.empty((len(x), 1, len(matrix)), np.float32), np.zeros(len(x), np.int64)
    _stages(_UP, matrix, matrix, np.array([0, len(matrix)]), choices, x, out[0, 0], out, len(x))
    return torch.from_numpy(out[:, 0]).to(x.dtype)


def _add_bias(projected: Array, bias: Tensor, starts: Array, choices: Array) -> None:
    blocks = projected.shape[1]
    for choice in np.flatnonzero(choices < len(starts) - 1):
        rows = bias.detach()[blocks * starts[choices[choice]] : blocks * starts[choices[choice] + 1]]
        projected[choice, :, : len(rows) // blocks] += rows.float().numpy().reshape(blocks, -1)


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
    """Run a few tokens through compact bf16, fp32 or packed experts."""
    experts.probe_gate()
    starts, choices, bias = experts.starts, top_k_index.numpy().ravel(), experts.gate_up_proj_bias
    given = experts.gate_up_proj, experts.down_proj, starts, choices, hidden, top_k_weights.float().numpy().ravel()
    projected = np.zeros((len(choices), 1 + experts.has_gate, max(experts.widths)), np.float32)
    # If nothing follows the down product, the router's weights go into the atoms and the kernel adds up the choices.
    linear = experts.down_proj_bias is None and experts.post_norm is None
    if linear and bias is None and limits is None and experts.is_swiglu:
        return _stages(_UP + _SWIGLU + _DOWN, *given, projected, len(hidden)).to(hidden.dtype)
    _stages(_UP, *given, projected, len(hidden))
    if bias is not None:
        _add_bias(projected, bias, starts, choices)
    atoms = experts.gate(torch.from_numpy(projected.reshape(len(choices), -1)))
    if linear:
        atoms = atoms * top_k_weights.reshape(-1, 1)
    if limits is not None:
        atoms = atoms * (torch.arange(atoms.shape[1]) < limits.reshape(-1, 1))
    outputs = _stages(_DOWN, *given, atoms.contiguous().numpy()[:, None], len(hidden) if linear else len(choices))
    return (outputs if linear else _finish(experts, outputs, top_k_index, top_k_weights)).to(hidden.dtype)
