"""The machine instructions that numba has no Python for."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

#: The length of the rows that `combine_rows` adds up in registers.
LANES = 32
_WORD, _FLOAT = ir.IntType(32), ir.FloatType()


def _scalar(signature: Any, emit: Callable[[Any, Any], Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda context, builder, _, arguments: emit(builder, arguments[0])


@intrinsic
def widen(typing_context: Any, bits: Any) -> Any:
    """An fp32 as it is; an integer as the bf16 whose bits it holds."""
    if bits == numba.float32:
        return _scalar(bits(bits), lambda b, value: value)
    return _scalar(numba.float32(numba.uint32), lambda b, word: b.bitcast(b.shl(word, _WORD(16)), _FLOAT))


def _addressing(context: Any, builder: Any, kind: Any, value: Any) -> Callable[..., Any]:
    """A function from indices to the address of that element of an array."""
    array = context.make_array(kind)(context, builder, value)
    return lambda *indices: cgutils.get_item_pointer(context, builder, kind, array, indices)


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.bitcast(address, kind.as_pointer()), align=4)


def _store(b: Any, vector: Any, address: Any) -> None:
    b.store(vector, b.bitcast(address, vector.type.as_pointer()), align=4)


def _spread(b: Any, address: Any, kind: Any) -> Any:
    """A vector full of one value."""
    vector = b.insert_element(kind(None), b.load(address), _WORD(0))
    return b.shuffle_vector(vector, vector, ir.VectorType(_WORD, kind.count)(None))


@intrinsic
def combine_rows(
    typing_context: Any, x: Any, picks: Any, values: Any, out: Any, row: Any, first: Any, last: Any
) -> Any:
    """`out[row] = values[first:last] @ x[picks[first:last]]`, for fp32 rows of `LANES`."""

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        x, picks, values, out = (_addressing(context, b, *p) for p in zip(signature.args[:4], arguments, strict=False))
        (row, first, last), kind = arguments[4:], ir.VectorType(_FLOAT, LANES)
        total = cgutils.alloca_once_value(b, kind(None))
        with cgutils.for_range(b, last, start=first) as loop:
            line = _load(b, x(b.sext(b.load(picks(loop.index)), row.type), row.type(0)), kind)
            term = b.fmul(_spread(b, values(loop.index), kind), line, flags=["contract"])
            b.store(b.fadd(b.load(total), term, flags=["contract"]), total)
        _store(b, b.load(total), out(row, row.type(0)))

    return numba.void(x, picks, values, out, numba.intp, numba.intp, numba.intp), generate


@intrinsic
def pair_at(typing_context: Any, matrix: Any, row: Any, i: Any) -> Any:
    """Two values of a row as fp32, at the least cost: the two bf16 of a uint32, or one fp32 from each half."""
    result = numba.types.UniTuple(numba.float32, 2)

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        at, (row, i) = _addressing(context, b, matrix, arguments[0]), arguments[1:]
        first = b.load(at(row, i))
        if matrix.dtype == numba.float32:
            length = b.extract_value(context.make_array(matrix)(context, b, arguments[0]).shape, 1)
            return context.make_tuple(b, result, [first, b.load(at(row, b.add(i, b.lshr(length, i.type(1)))))])
        halves = b.shl(first, _WORD(16)), b.and_(first, _WORD(0xFFFF0000))
        return context.make_tuple(b, result, [b.bitcast(half, _FLOAT) for half in halves])

    return result(matrix, numba.intp, numba.intp), generate
