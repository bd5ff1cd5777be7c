"""Reading rows of packed matrices on a CPU, 16 values at a time. `packing.py` describes the bytes."""

import contextlib
from collections.abc import Iterator, Sequence

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Array as ArrayType
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic
from torch import Tensor

from .cpu_threads import Array, kernel, launch
from .cpu_vectors import Intrinsic, addressing, broadcast
from .packing import BLOCK, BLOCK_BYTES, SCALE_BYTES

_LANES = BLOCK // 2
_BYTES, _WORDS, _FLOATS = (ir.VectorType(kind, _LANES) for kind in (ir.IntType(8), ir.IntType(32), ir.FloatType()))
_FUSED = ["contract", "reassoc"]
#: The value of each float16, by its bits. Not every processor has an instruction for that.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class _Row:
    """Emits the code that goes through a packed row, beside a row of floats. The arguments are an intrinsic's first."""

    def __init__(
        self, context: BaseContext, b: ir.IRBuilder, types: Sequence[ArrayType], values: Sequence[ir.Value]
    ) -> None:
        self.b, (matrix, row, floats, line, halves) = b, values[:5]
        zero = row.type(0)
        _, self.blocks, self.block_bytes = cgutils.unpack_tuple(
            b, context.make_array(types[0])(context, b, matrix).shape
        )
        self.bytes = addressing(context, b, types[0], matrix)(row, zero, zero)
        self.floats = b.bitcast(addressing(context, b, types[2], floats)(line, zero), _FLOATS.as_pointer())
        self.halves = addressing(context, b, types[4], halves)

    def each_block(self) -> Iterator[tuple[ir.Value, list[tuple[ir.Value, ir.Value]]]]:
        """In a loop for each type: the scale and, for each half of the block, its codes and its floats' address."""
        b, index = self.b, self.blocks.type
        for kind, size in BLOCK_BYTES.items():
            with contextlib.ExitStack() as scopes:
                scopes.enter_context(b.if_then(b.icmp_signed("==", self.block_bytes, index(size))))
                block = scopes.enter_context(cgutils.for_range(b, self.blocks)).index
                start = b.gep(self.bytes, [b.mul(block, index(size))])
                scale = b.load(self.halves(b.zext(self._load(start, 0, ir.IntType(16)), index)))
                places = [b.gep(self.floats, [b.add(b.add(block, block), index(half))]) for half in range(2)]
                yield scale, list(zip(self._codes(start, kind), places, strict=True))

    def _codes(self, start: ir.Value, kind: str) -> list[ir.Value]:
        b = self.b
        if kind == "Q8_0":
            halves = [b.sext(self._load(start, SCALE_BYTES + at, _BYTES), _WORDS) for at in (0, _LANES)]
        else:
            pairs = b.zext(self._load(start, SCALE_BYTES, _BYTES), _WORDS)
            halves = [b.sub(half, _WORDS(8)) for half in (b.and_(pairs, _WORDS(15)), b.lshr(pairs, _WORDS(4)))]
        return [b.sitofp(half, _FLOATS) for half in halves]

    def _load(self, start: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        address = self.b.gep(start, [self.blocks.type(offset)])
        return self.b.load(self.b.bitcast(address, kind.as_pointer()), align=1)


@intrinsic
def dot_row(typing_context: object, matrix: ArrayType, row: Type, x: ArrayType, line: Type, halves: Type) -> Intrinsic:
    """`matrix[row] @ x[line]`."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        total = cgutils.alloca_once_value(b, _FLOATS(None))
        for scale, parts in _Row(context, b, signature.args, values).each_block():
            low, high = (b.fmul(codes, b.load(place, align=4), flags=_FUSED) for codes, place in parts)
            term = b.fmul(b.fadd(low, high, flags=_FUSED), broadcast(b, scale, _LANES), flags=_FUSED)
            b.store(b.fadd(b.load(total), term, flags=_FUSED), total)
        lanes = b.load(total)
        while (count := lanes.type.count // 2) > 0:
            picks = (ir.VectorType(ir.IntType(32), count)(list(range(at, at + count))) for at in (0, count))
            lanes = b.fadd(*(b.shuffle_vector(lanes, lanes, pick) for pick in picks))
        return b.extract_element(lanes, ir.IntType(32)(0))

    return numba.float32(matrix, numba.intp, x, numba.intp, halves), generate


@intrinsic
def add_row(
    typing_context: object, matrix: ArrayType, row: Type, out: ArrayType, line: Type, halves: Type, factor: Type
) -> Intrinsic:
    """`out[line] += factor * matrix[row]`."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        for scale, parts in _Row(context, b, signature.args, values).each_block():
            factor = broadcast(b, b.fmul(scale, values[5]), _LANES)
            for codes, place in parts:
                term = b.fmul(codes, factor, flags=_FUSED)
                b.store(b.fadd(b.load(place, align=4), term, flags=_FUSED), place, align=4)

    return numba.void(matrix, numba.intp, out, numba.intp, halves, numba.float32), generate


@kernel(parallel=True, nogil=True)
def _unpack(parts: int, matrix: Array, out: Array) -> None:
    for row in numba.prange(len(matrix)):
        out[row] = 0
        add_row(matrix, row, out, row, HALVES, np.float32(1))


@kernel(parallel=True, nogil=True)
def _multiply(parts: int, matrix: Array, x: Array, out: Array) -> None:
    for row in numba.prange(len(matrix)):
        for line in range(len(x)):
            out[line, row] = dot_row(matrix, row, x, line, HALVES)


def unpack(packed: Tensor) -> Tensor:
    out = np.empty((len(packed), packed.shape[1] * BLOCK), np.float32)
    launch(_unpack, packed.numpy(), out)
    return torch.from_numpy(out)


def multiply(x: Tensor, packed: Tensor) -> Tensor:
    """`x @ unpack(packed).T`, for a few rows of whole blocks."""
    rows = x.detach().float().contiguous().numpy().reshape(-1, packed.shape[1] * BLOCK)
    out = np.empty((len(rows), len(packed)), np.float32)
    launch(_multiply, packed.numpy(), rows, out)
    return torch.from_numpy(out.reshape(*x.shape[:-1], -1)).to(x.dtype)
