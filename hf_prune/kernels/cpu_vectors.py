"""The machine instructions that numba has no Python for."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

#: The rows and columns of the result that `add_tile` holds in registers.
TILE_ROWS, TILE_COLUMNS = 4, 16
#: The length of the rows that `combine_rows` adds up in registers.
LANES = 32
_SHORT, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_SHORTS, _WORDS, _FLOATS = ir.VectorType(_SHORT, 16), ir.VectorType(_WORD, 8), ir.VectorType(_FLOAT, 8)


def _scalar(signature: Any, emit: Callable[[Any, Any], Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda context, builder, _, arguments: emit(builder, arguments[0])


@intrinsic
def widen(typing_context: Any, bits: Any) -> Any:
    """An fp32 as it is; an integer as the bf16 whose bits it holds."""
    if bits == numba.float32:
        return _scalar(bits(bits), lambda b, value: value)
    return _scalar(numba.float32(numba.uint32), lambda b, word: b.bitcast(b.shl(word, _WORD(16)), _FLOAT))


@intrinsic
def narrow(typing_context: Any, value: Any) -> Any:
    """The bits of the nearest bf16, with ties to even."""

    def emit(b: Any, value: Any) -> Any:
        bits = b.bitcast(value, _WORD)
        half = b.add(b.and_(b.lshr(bits, _WORD(16)), _WORD(1)), _WORD(0x7FFF))
        return b.trunc(b.lshr(b.add(bits, half), _WORD(16)), _SHORT)

    return _scalar(numba.uint16(numba.float32), emit)


@intrinsic
def nearest(typing_context: Any, value: Any) -> Any:
    """The bits of the nearest int16. Adding 1.5 x 2**23 leaves them at the end of an fp32."""
    return _scalar(
        numba.uint16(numba.float32),
        lambda b, x: b.trunc(b.bitcast(b.fadd(x, _FLOAT(1.5 * 2**23), flags=["contract"]), _WORD), _SHORT),
    )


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


@intrinsic
def prefetch(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to fetch `matrix[row, column]` into the cache. It may lie outside the matrix."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _addressing(context, builder, matrix, arguments[0])(*arguments[1:]), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _WORD(0), _WORD(2), _WORD(1)])

    return numba.void(matrix, numba.intp, numba.intp), generate


@intrinsic
def add_tile(
    typing_context: Any, x: Any, x_steps: Any, panels: Any, steps: Any, sums: Any, row: Any, panel: Any, pairs: Any
) -> Any:
    """Add `x[row : row + TILE_ROWS] @ panels[panel]`, times the steps of both, to its place in `sums`. It needs AVX2.

    Each int32 of `x`, [rows, depth], and of a panel, [depth, TILE_COLUMNS], holds two int16. The first `pairs` count.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        x, x_steps, panels, steps, sums = (
            _addressing(context, b, *p) for p in zip(signature.args[:5], arguments, strict=False)
        )
        row, panel, pairs = arguments[5:]
        rows, halves = [b.add(row, row.type(i)) for i in range(TILE_ROWS)], [row.type(0), row.type(8)]
        kind = ir.FunctionType(_WORDS, [_SHORTS, _SHORTS])
        multiply = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.avx2.pmadd.wd")

        totals = [[cgutils.alloca_once_value(b, _WORDS(None)) for _ in halves] for _ in rows]
        with cgutils.for_range(b, pairs) as loop:
            right = [_load(b, panels(panel, loop.index, half), _SHORTS) for half in halves]
            for i, line in zip(rows, totals, strict=True):
                left = b.bitcast(_spread(b, x(i, loop.index), _WORDS), _SHORTS)
                for total, column in zip(line, right, strict=True):
                    b.store(b.add(b.load(total), b.call(multiply, [left, column])), total)
        for i, line in zip(rows, totals, strict=True):
            for total, half in zip(line, halves, strict=True):
                column = b.add(b.mul(panel, row.type(TILE_COLUMNS)), half)
                value = b.fmul(b.sitofp(b.load(total), _FLOATS), _load(b, steps(column), _FLOATS))
                value = b.fadd(b.fmul(value, _spread(b, x_steps(i), _FLOATS)), _load(b, sums(i, column), _FLOATS))
                _store(b, value, sums(i, column))

    return numba.void(x, x_steps, panels, steps, sums, numba.intp, numba.intp, numba.intp), generate
