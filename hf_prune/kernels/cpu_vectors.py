"""The machine instructions that numba has no Python for."""

from collections.abc import Callable, Sequence

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Array, Type
from numba.core.typing import Signature
from numba.extending import intrinsic

#: The length of the rows that `combine_rows` adds up in registers.
LANES = 32
_WORD, _FLOAT = ir.IntType(32), ir.FloatType()
_ROW = ir.VectorType(_FLOAT, LANES)
#: An intrinsic is called with its arguments' types, and returns its signature and a function that emits its code.
Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]]


@intrinsic
def widen(typing_context: object, bits: Type) -> Intrinsic:
    """An fp32 as it is; an integer as the bf16 whose bits it holds."""
    if bits == numba.float32:
        return bits(bits), lambda context, b, signature, values: values[0]
    return numba.float32(numba.uint32), lambda context, b, signature, values: _low_half(b, values[0])


def _low_half(b: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return b.bitcast(b.shl(word, _WORD(16)), _FLOAT)


def addressing(context: BaseContext, b: ir.IRBuilder, kind: Array, value: ir.Value) -> Callable[..., ir.Value]:
    """A function from indices to the address of that element of an array."""
    array = context.make_array(kind)(context, b, value)
    return lambda *indices: cgutils.get_item_pointer(context, b, kind, array, indices)


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    first = b.insert_element(ir.VectorType(_FLOAT, lanes)(None), value, _WORD(0))
    return b.shuffle_vector(first, first, ir.VectorType(_WORD, lanes)(None))


@intrinsic
def combine_rows(
    typing_context: object, x: Array, picks: Array, values: Array, out: Array, row: Type, first: Type, last: Type
) -> Intrinsic:
    """`out[row] = values[first:last] @ x[picks[first:last]]`, for fp32 rows of `LANES`."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]) -> None:
        x, picks, values, out = (addressing(context, b, *p) for p in zip(signature.args[:4], arguments, strict=False))
        row, first, last = arguments[4:]
        total = cgutils.alloca_once_value(b, _ROW(None))
        with cgutils.for_range(b, last, start=first) as loop:
            address = x(b.sext(b.load(picks(loop.index)), row.type), row.type(0))
            line = b.load(b.bitcast(address, _ROW.as_pointer()), align=4)
            term = b.fmul(broadcast(b, b.load(values(loop.index)), LANES), line, flags=["contract"])
            b.store(b.fadd(b.load(total), term, flags=["contract"]), total)
        b.store(b.load(total), b.bitcast(out(row, row.type(0)), _ROW.as_pointer()), align=4)

    return numba.void(x, picks, values, out, numba.intp, numba.intp, numba.intp), generate


@intrinsic
def pair_at(typing_context: object, matrix: Array, row: Type, i: Type) -> Intrinsic:
    """Two values of a row as fp32, at the least cost: the two bf16 of a uint32, or one fp32 from each half."""
    result = numba.types.UniTuple(numba.float32, 2)

    def generate(context: BaseContext, b: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        at, (row, i) = addressing(context, b, matrix, arguments[0]), arguments[1:]
        first = b.load(at(row, i))
        if matrix.dtype == numba.float32:
            length = b.extract_value(context.make_array(matrix)(context, b, arguments[0]).shape, 1)
            return context.make_tuple(b, result, [first, b.load(at(row, b.add(i, b.lshr(length, i.type(1)))))])
        return context.make_tuple(b, result, [_low_half(b, first), b.bitcast(b.and_(first, _WORD(0xFFFF0000)), _FLOAT)])

    return result(matrix, numba.intp, numba.intp), generate
