"""Triton kernels for compact experts.

A pair is one of a token's `TOP_K` choices, and a tile is up to `ROWS` pairs that chose the same expert. A program
multiplies one tile by `COLUMNS` columns of that expert's matrix and writes rows that no other program writes, so
results repeat exactly. Pairs that chose no expert form a last group, of width 0.
"""

import triton
import triton.language as tl

from . import packing

#: Up to this many pairs, programs find their tiles in the routing itself, and `group` need not run.
FEW_PAIRS = tl.constexpr(64)
#: Rows of activations are padded to a multiple of this, so that any width is read in whole vectors.
PADDING = tl.constexpr(16)
_BLOCK, _SCALE_BYTES = tl.constexpr(packing.BLOCK), tl.constexpr(packing.SCALE_BYTES)


@triton.jit
def _weights(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, HIDDEN: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """`matrix[row, column]`, and zeros outside the mask. `BYTES` is the size of a packed block, or 0."""
    if BYTES == 0:
        values = tl.load(matrix + row * HIDDEN + column, mask, 0.0)
    else:
        block = matrix + (row * ((HIDDEN + _BLOCK - 1) // _BLOCK) + column // _BLOCK) * BYTES
        bits = tl.load(block, mask, 0).to(tl.uint16) | (tl.load(block + 1, mask, 0).to(tl.uint16) << 8)
        if BYTES == _SCALE_BYTES + _BLOCK:
            codes = tl.load(block + _SCALE_BYTES + column % _BLOCK, mask, 0).to(tl.int8, bitcast=True)
        else:
            pairs = tl.load(block + _SCALE_BYTES + column % (_BLOCK // 2), mask, 0).to(tl.int32)
            codes = tl.where(column % _BLOCK < _BLOCK // 2, pairs & 15, pairs >> 4) - 8
        values = codes.to(tl.float32) * bits.to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _choices(index: tl.tensor, pair: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The group of each pair, or -1 past the last pair."""
    choice = tl.load(index + pair, pair < pairs, 0)
    choice = tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)
    return tl.where(pair < pairs, choice, -1)


@triton.jit
def _members(groups: tl.tensor, expert: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """`groups` holds the size of each group, and then for each group room to list every pair."""
    return groups + EXPERTS + 1 + expert.to(tl.int64) * pairs


@triton.jit(do_not_specialize=["pairs"])
def group(index: tl.tensor, groups: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Each program lists the pairs of one group."""
    expert = tl.program_id(0)
    members = _members(groups, expert, pairs, EXPERTS)
    count = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (_choices(index, pair, pairs, EXPERTS) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        count += tl.sum(mine)
    tl.store(groups + expert, count)


@triton.jit
def _find_tile(
    tile: tl.tensor,
    index: tl.tensor,
    groups: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """The tile's expert, its pairs, and how many of them are real. The grid has spare tiles, which have none."""
    row = tl.arange(0, ROWS)
    if GROUPS:
        each = tl.arange(0, GROUPS)
        tiles = tl.cdiv(tl.load(groups + each, each <= EXPERTS, 0), ROWS)
        earlier = (tl.cumsum(tiles, 0) <= tile) & (each < EXPERTS)
        expert = tl.sum(earlier.to(tl.int32))
        first = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
        count = tl.load(groups + expert) - first
        pair = tl.load(_members(groups, expert, pairs, EXPERTS) + first + row, row < count, 0)
    else:  # there is a tile for each pair, and every ROWS-th pair of a group takes those that follow it
        each = tl.arange(0, FEW_PAIRS)
        expert = _choices(index, tile, pairs, EXPERTS)
        mine = _choices(index, each, pairs, EXPERTS) == expert
        first = tl.sum((mine & (each < tile)).to(tl.int32))
        count = tl.where(first % ROWS == 0, tl.sum(mine.to(tl.int32)) - first, 0)
        rank = tl.where(mine, tl.cumsum(mine.to(tl.int32), 0) - 1 - first, -1)
        pair = tl.sum(tl.where(rank[None, :] == row[:, None], each[None, :], 0), 1)
    return expert, pair.to(tl.int64), count


@triton.jit
def _atoms_of(starts: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tuple:
    """The expert's first atom, its width and its padded width."""
    start = tl.load(starts + expert)
    width = tl.load(starts + tl.minimum(expert + 1, EXPERTS)) - start
    return start.to(tl.int64), width, (width + PADDING - 1) // PADDING * PADDING


@triton.jit(do_not_specialize=["pairs"])
def up(
    hidden: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    groups: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    widest: tl.tensor,
    HIDDEN: tl.constexpr,
    BYTES: tl.constexpr,
    TOP_K: tl.constexpr,
    HALVES: tl.constexpr,
    SWIGLU: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write each pair's projection, [pairs, HALVES, widest], or with `SWIGLU` its activations, [pairs, widest]."""
    ATOMS: tl.constexpr = COLUMNS // HALVES
    blocks = tl.cdiv(widest, ATOMS)
    expert, pair, count = _find_tile(tl.program_id(0) // blocks, index, groups, pairs, EXPERTS, GROUPS, ROWS)
    start, width, padded = _atoms_of(starts, expert, EXPERTS)
    first = tl.program_id(0) % blocks * ATOMS
    if (count <= 0) | (first >= width):
        return
    real = (tl.arange(0, ROWS) < count)[:, None]
    # Gate and up rows alternate, so one product makes both, and one thread holds both values of an atom.
    column, step = tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    exists = first + column // HALVES < width
    source = HALVES * start + column % HALVES * width + first + column // HALVES
    left = hidden + (pair // TOP_K)[:, None] * HIDDEN + step[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, HIDDEN, DEPTH):
        inside = (step < HIDDEN - done) | (HIDDEN % DEPTH == 0)
        x = tl.load(left + done, real & inside[None, :], 0.0)
        w = _weights(matrix, source[None, :], done + step[:, None], exists[None, :] & inside[:, None], HIDDEN, BYTES)
        total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + source, exists, 0.0).to(tl.float32)[None, :]
    atom = (first + tl.arange(0, ATOMS))[None, :]
    wanted = real & (atom < padded)
    target = out + pair[:, None] * widest * (1 if SWIGLU else HALVES) + atom
    if HALVES == 1:
        tl.store(target, total, wanted)
    else:
        gate, value = tl.split(tl.reshape(total, (ROWS, ATOMS, 2)))
        if SWIGLU:
            tl.store(target, gate * tl.sigmoid(gate) * value, wanted)
        else:
            tl.store(target, gate, wanted)
            tl.store(target + widest, value, wanted)


@triton.jit(do_not_specialize=["pairs"])
def down(
    atoms: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    groups: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    widest: tl.tensor,
    HIDDEN: tl.constexpr,
    BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write each pair's output times its router weight, [pairs, HIDDEN]."""
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    expert, pair, count = _find_tile(tl.program_id(0) // BLOCKS, index, groups, pairs, EXPERTS, GROUPS, ROWS)
    if count <= 0:
        return
    start, width, padded = _atoms_of(starts, expert, EXPERTS)
    real = (tl.arange(0, ROWS) < count)[:, None]
    weight = tl.load(weights + pair, pair < tl.where(expert < EXPERTS, pairs, 0), 0.0).to(tl.float32)
    column, step = (tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.arange(0, DEPTH)
    inside = (column < HIDDEN) | (HIDDEN % COLUMNS == 0)
    left = atoms + pair[:, None] * widest + step[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, width, DEPTH):
        x = tl.load(left + done, real & (done + step < padded)[None, :], 0.0)
        w = _weights(
            matrix, start + done + step[:, None], column, (done + step < width)[:, None] & inside, HIDDEN, BYTES
        )
        total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
    if bias is not None:
        place = expert * HIDDEN + column
        total += tl.load(bias + place, inside & (place < EXPERTS * HIDDEN), 0.0).to(tl.float32)
    tl.store(out + pair[:, None] * HIDDEN + column, total * weight[:, None], real & inside)
