"""Vector intrinsics that load, add and store whole rows. LLVM fits them to AVX-512, AVX2 or NEON.

A row lives on the stack. Up to `UNROLLED` elements, every access has a fixed offset, so LLVM keeps the whole
row in registers; a wider one is walked in a loop. A dim that is no multiple of 16 ends in shorter vectors,
so nothing is masked and nothing is read past a row's end.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from embank.kernels.cpu.intrinsics import BYTES, F32, I8, I32, I64, declare
from embank.kernels.precisions import BF16, FP8, FP16, FP32

LANES = 16
ITEM_SIZE = (4, 2, 2, 1)

UNROLLED = 128
_I16 = ir.IntType(16)


class RowType(types.Type):
    """Numba's type for a float32 row on the stack."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        super().__init__(f"Row{dim}")


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: RowType) -> None:
        super().__init__(manager, row, BYTES)


class Piece(NamedTuple):
    """One vector of a row: `lanes` elements from column `start`."""

    start: Any
    lanes: int


def each_piece(builder: Any, dim: int, emit: Callable[[Piece], Any]) -> None:
    done = 0
    if dim > UNROLLED:
        done = dim - dim % LANES
        with cgutils.for_range_slice(builder, I64(0), I64(done), I64(LANES)) as (start, _):
            emit(Piece(start, LANES))
    for lanes in (16, 8, 4, 2, 1):
        while dim - done >= lanes:
            emit(Piece(I64(done), lanes))
            done += lanes


def sum_of_pieces(builder: Any, dim: int, emit: Callable[[Piece], Any]) -> Any:
    """The sum of all lanes of `emit(piece)`, in an order that depends on `dim` alone."""
    sums: dict[int, Any] = {}
    for lanes in [LANES] * (dim >= LANES) + [n for n in (8, 4, 2, 1) if dim & n]:
        sums[lanes] = cgutils.alloca_once_value(builder, constant(F32, -0.0, lanes))

    def add(piece: Piece) -> None:
        builder.store(builder.fadd(builder.load(sums[piece.lanes]), emit(piece)), sums[piece.lanes])

    each_piece(builder, dim, add)
    total = None
    for lanes in (16, 8, 4, 2, 1):
        if total is not None:
            halves = (ir.Constant(ir.VectorType(I32, lanes), list(range(n, n + lanes))) for n in (0, lanes))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        if lanes in sums:
            part = builder.load(sums[lanes])
            total = part if total is None else builder.fadd(total, part)
    return builder.extract_element(total, I32(0))


def constant(kind: Any, value: float, lanes: int) -> Any:
    return ir.Constant(ir.VectorType(kind, lanes), [value] * lanes)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, constant(I32, 0, lanes))


def math(builder: Any, name: str, *args: Any) -> Any:
    """Calls `llvm.<name>` on floats, or on vectors of them."""
    kind = args[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
    return builder.call(declare(builder, f"llvm.{name}.{suffix}", kind, *[kind] * len(args)), args)


def _pointer_to(builder: Any, row: Any, piece: Piece, dtype: int) -> Any:
    start = row if row.type == BYTES else builder.inttoptr(row, BYTES)
    element = (F32, ir.HalfType(), _I16, I8)[dtype]
    element_at = builder.gep(start, [builder.mul(piece.start, I64(ITEM_SIZE[dtype]))])
    return builder.bitcast(element_at, ir.VectorType(element, piece.lanes).as_pointer())


def load(builder: Any, row: Any, piece: Piece, dtype: int = FP32) -> Any:
    """A piece of the row at a pointer or an address, as float32."""
    value = builder.load(_pointer_to(builder, row, piece, dtype), align=1)
    floats = ir.VectorType(F32, piece.lanes)
    if dtype == FP8:
        # The same bits in an fp16, whose exponent's bias is 8 more.
        words = builder.shl(builder.sext(value, ir.VectorType(_I16, piece.lanes)), constant(_I16, 7, piece.lanes))
        words = builder.and_(words, constant(_I16, ~0x4000, piece.lanes))
        halves = builder.bitcast(words, ir.VectorType(ir.HalfType(), piece.lanes))
        return builder.fmul(builder.fpext(halves, floats), constant(F32, 256, piece.lanes))
    if dtype == BF16:
        words = builder.zext(value, ir.VectorType(I32, piece.lanes))
        return builder.bitcast(builder.shl(words, constant(I32, 16, piece.lanes)), floats)
    return builder.fpext(value, floats) if dtype == FP16 else value


def store(builder: Any, value: Any, row: Any, piece: Piece, dtype: int = FP32) -> None:
    """Rounds to the nearest value of `dtype`, and stores."""
    lanes = piece.lanes
    if dtype == FP16:
        value = builder.fptrunc(value, ir.VectorType(ir.HalfType(), lanes))
    elif dtype == BF16:
        words, sixteen = builder.bitcast(value, ir.VectorType(I32, lanes)), constant(I32, 16, lanes)
        odd = builder.and_(builder.lshr(words, sixteen), constant(I32, 1, lanes))
        words = builder.lshr(builder.add(builder.add(words, constant(I32, 0x7FFF, lanes)), odd), sixteen)
        words = builder.select(builder.fcmp_unordered("uno", value, value), constant(I32, 0x7FC0, lanes), words)
        value = builder.trunc(words, ir.VectorType(_I16, lanes))
    elif dtype == FP8:
        value = _as_fp8(builder, value, lanes)
    builder.store(value, _pointer_to(builder, row, piece, dtype), align=1)


def _as_fp8(builder: Any, value: Any, lanes: int) -> Any:
    """For values in fp8's range. Adding 2^20 times a value's power of two rounds it to fp8's steps, and counts them."""
    words, size = ir.VectorType(I32, lanes), math(builder, "fabs", value)

    def number(n: int) -> Any:
        return constant(I32, n, lanes)

    exponent, lowest = builder.lshr(builder.bitcast(size, words), number(23)), number(127 - 6)
    exponent = builder.select(builder.icmp_signed(">", exponent, lowest), exponent, lowest)
    large = builder.bitcast(builder.shl(builder.add(exponent, number(20)), number(23)), value.type)
    steps = builder.bitcast(builder.fadd(size, large), words)
    code = builder.add(steps, builder.shl(builder.sub(exponent, lowest), number(3)))
    sign = builder.and_(builder.lshr(builder.bitcast(value, words), number(24)), number(0x80))
    return builder.trunc(builder.or_(code, sign), ir.VectorType(I8, lanes))


@intrinsic(prefer_literal=True)
def new_row(_: Any, dim: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            row = builder.alloca(ir.ArrayType(F32, dim.literal_value))
        row.align = 64
        return builder.bitcast(row, BYTES)

    return RowType(dim.literal_value)(dim), emit


@intrinsic
def clear(_: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        each_piece(builder, row.dim, lambda piece: store(builder, constant(F32, 0, piece.lanes), args[0], piece))

    return types.void(row), emit


@intrinsic(prefer_literal=True)
def add(_: Any, row: Any, source: Any, dtype: Any, factor: Any) -> Any:
    """Adds `factor` times the row at address `source`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def one(piece: Piece) -> None:
            term = load(builder, args[1], piece, dtype.literal_value), splat(builder, args[3], piece.lanes)
            store(builder, math(builder, "fmuladd", *term, load(builder, args[0], piece)), args[0], piece)

        each_piece(builder, row.dim, one)

    return types.void(row, types.int64, dtype, types.float32), emit


@intrinsic(prefer_literal=True)
def put(_: Any, row: Any, target: Any, dtype: Any, factor: Any) -> Any:
    """Writes `factor` times the row to address `target`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def one(piece: Piece) -> None:
            value = builder.fmul(load(builder, args[0], piece), splat(builder, args[3], piece.lanes))
            store(builder, value, args[1], piece, dtype.literal_value)

        each_piece(builder, row.dim, one)

    return types.void(row, types.int64, dtype, types.float32), emit


@intrinsic(prefer_literal=True)
def dot(_: Any, dim: Any, floats: Any, source: Any, dtype: Any) -> Any:
    """The dot product of the float32 row at address `floats` and the row at `source`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def product(piece: Piece) -> Any:
            return builder.fmul(load(builder, args[1], piece), load(builder, args[2], piece, dtype.literal_value))

        return sum_of_pieces(builder, dim.literal_value, product)

    return types.float32(dim, types.int64, types.int64, dtype), emit


def emit_prefetch(builder: Any, address: Any, size: int, write: bool = False) -> None:
    """Prefetches the cache lines of `size` bytes. Past the first 2 KiB, the hardware's own prefetcher takes over."""
    hint = declare(builder, "llvm.prefetch.p0", ir.VoidType(), BYTES, I32, I32, I32)
    offsets = list(range(0, min(size, 2048), 64))
    if size % 64 > gcd(size, 64):
        offsets.append(size - 1)  # such a row can straddle one more line
    for offset in offsets:
        builder.call(
            hint, [builder.gep(builder.inttoptr(address, BYTES), [I64(offset)]), I32(int(write)), I32(3), I32(1)]
        )


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, size: Any) -> Any:
    return types.void(types.int64, size), lambda c, b, s, a: emit_prefetch(b, a[0], size.literal_value)
