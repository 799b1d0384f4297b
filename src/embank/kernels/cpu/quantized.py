"""Kernels for quantized rows: pooling integer codes, and encoding floats with FBGEMM's rounding, to the bit.

A byte holds one, two or four codes, and the n-th codes of all bytes form a *plane*. Pooling sums each plane by itself,
which needs no shuffle, and sums the biases apart. The planes are interleaved, and the bias is added, once per bag.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from embank._util.threads import thread_count
from embank.kernels.cpu.intrinsics import BYTES, F32, I8, I32, I64, declare, invoke, least, parallel_for
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.simd import LANES, Piece, constant, each_piece, load, math, prefetch, splat, store
from embank.kernels.precisions import BITS, FP16, HEADER, INT8, has_codes, row_bytes
from embank.table import DTYPES


def each_run(builder: Any, dim: int, bits: int, emit: Callable[[Piece, Piece], Any]) -> None:
    """Calls `emit` with runs of a row's bytes, and the values that each holds. The last byte may hold fewer."""
    planes = 8 // bits
    whole, rest = divmod(dim, planes)
    each_piece(builder, whole, lambda run: emit(run, Piece(builder.mul(run.start, I64(planes)), run.lanes * planes)))
    if rest:
        emit(Piece(I64(whole), 1), Piece(I64(whole * planes), rest))


def codes_at(builder: Any, row: Any, run: Piece) -> Any:
    start = builder.gep(builder.inttoptr(row, BYTES), [builder.add(run.start, I64(HEADER))])
    return builder.bitcast(start, ir.VectorType(I8, run.lanes).as_pointer())


def pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _plane(builder: Any, run: Piece, values: Piece, plane: int) -> Piece:
    """Where the sum of a run's plane is kept."""
    return Piece(builder.add(values.start, I64(plane * run.lanes)), run.lanes)


@intrinsic(prefer_literal=True)
def add_codes(_: Any, row: Any, source: Any, bits: Any, factor: Any) -> Any:
    """Adds `factor` times the scaled codes of the row at address `source`. Returns `factor` times its bias."""
    width = bits.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        header = builder.fmul(load(builder, args[1], Piece(I64(0), 2), FP16), splat(builder, args[3], 2))
        scale, bias = (builder.extract_element(header, I32(lane)) for lane in range(2))

        def one(run: Piece, values: Piece) -> None:
            lanes = run.lanes
            packed = builder.zext(builder.load(codes_at(builder, args[1], run), align=1), ir.VectorType(I32, lanes))
            for plane in range(values.lanes // lanes):
                codes = builder.lshr(packed, constant(I32, plane * width, lanes))
                codes = builder.and_(codes, constant(I32, 2**width - 1, lanes))
                codes = builder.sitofp(codes, ir.VectorType(F32, lanes))
                sums = _plane(builder, run, values, plane)
                total = math(builder, "fmuladd", codes, splat(builder, scale, lanes), load(builder, args[0], sums))
                store(builder, total, args[0], sums)

        each_run(builder, row.dim, width, one)
        return bias

    return types.float32(row, types.int64, bits, types.float32), emit


@intrinsic(prefer_literal=True)
def put_codes(_: Any, row: Any, bias: Any, bits: Any, target: Any, dtype: Any, factor: Any) -> Any:
    """Writes `factor` times the sum of `bias` and a row from `add_codes` to address `target`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def one(run: Piece, values: Piece) -> None:
            lanes, planes = values.lanes, values.lanes // run.lanes
            sums = [load(builder, args[0], _plane(builder, run, values, plane)) for plane in range(planes)]
            sums += sums[:1] * (-planes % 4 if planes > 2 else 0)
            while len(sums) > 1:
                half, count = len(sums) // 2, sums[0].type.count
                order = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
                sums = [pick(builder, sums[n], sums[n + half], order) for n in range(half)]
            value = builder.fadd(pick(builder, sums[0], sums[0], list(range(lanes))), splat(builder, args[1], lanes))
            store(builder, builder.fmul(value, splat(builder, args[5], lanes)), args[3], values, dtype.literal_value)

        each_run(builder, row.dim, bits.literal_value, one)

    return types.void(row, types.float32, bits, types.int64, dtype, types.float32), emit


# The least magnitudes that round past fp32, fp16, bf16 and fp8. FBGEMM's fp8 stops at 240.
LIMITS = (float("inf"), 65520.0, 2.0**128 - 2.0**119, 248.0)

_TASK_ELEMENTS = 1 << 16
_AHEAD = 4096  # bytes to prefetch


def encode_rows(values: Tensor, precision: int, out: Tensor) -> int:
    """Encodes the rows of `values` into `out`, both contiguous. Returns how many the precision cannot hold."""
    rows, dim = values.shape
    kernel, share = _encode_kernel(dim, DTYPES.index(values.dtype), precision), _TASK_ELEMENTS // dim + 1
    return entry(_encode_all)(kernel, values.data_ptr(), out.data_ptr(), rows, share, thread_count())


def _encode_all(kernel: int, values: int, out: int, rows: int, share: int, threads: int) -> int:
    tasks = rows // share + 1
    return parallel_for(least(threads, tasks), tasks, _encode_share, (kernel, values, out, rows, share))


@helper
def _encode_share(task: int, kernel: int, values: int, out: int, rows: int, share: int) -> int:
    return invoke(kernel, (values, out, task * share, least((task + 1) * share, rows)))


@cache
def _encode_kernel(dim: int, dtype: int, precision: int) -> int:
    source_bytes, target_bytes = row_bytes(dim, dtype), row_bytes(dim, precision)

    def encode(values: int, out: int, row: int, last: int) -> int:
        refused = 0
        while row < last:
            prefetch(values + row * source_bytes + _AHEAD, source_bytes)
            refused += not _encode_row(values + row * source_bytes, out + row * target_bytes, dim, dtype, precision)
            row += 1
        return refused

    return address_of(encode, dim, dtype, precision)


@intrinsic(prefer_literal=True)
def _encode_row(_: Any, source: Any, target: Any, dim: Any, dtype: Any, precision: Any) -> Any:
    """Encodes one row, and returns whether the precision holds it."""
    size, kind = dim.literal_value, precision.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def values(piece: Piece) -> Any:
            return load(builder, args[0], piece, dtype.literal_value)

        low, high = _extremes(builder, size, values)
        if has_codes(kind):
            limited = _write_codes(builder, size, kind, values, low, high, args[1])
        else:
            each_piece(builder, size, lambda piece: store(builder, values(piece), args[1], piece, kind))
            limited = low, high
        limit = F32(LIMITS[FP16 if has_codes(kind) else kind])
        return builder.and_(*(builder.fcmp_ordered("<", math(builder, "fabs", value), limit) for value in limited))

    return types.boolean(types.int64, types.int64, dim, dtype, precision), emit


def _extremes(builder: Any, dim: int, values: Any) -> list[Any]:
    """A row's least and greatest value. They are compared as integers, among which a NaN lies past infinity."""

    def flipped(bits: Any) -> Any:
        sign = builder.ashr(bits, constant(I32, 31, bits.type.count))
        return builder.xor(bits, builder.lshr(sign, constant(I32, 1, bits.type.count)))

    lanes = min(LANES, 1 << dim.bit_length() - 1)
    ends = {"<": 2**31 - 1, ">": -(2**31)}
    best = {order: cgutils.alloca_once(builder, ir.VectorType(I32, lanes)) for order in ends}
    for order, start in ends.items():
        builder.store(constant(I32, start, lanes), best[order])

    def one(piece: Piece) -> None:
        keys = flipped(builder.bitcast(values(piece), ir.VectorType(I32, piece.lanes)))
        keys = pick(builder, keys, keys, [lane % piece.lanes for lane in range(lanes)])
        for order, cell in best.items():
            so_far = builder.load(cell)
            builder.store(builder.select(builder.icmp_signed(order, keys, so_far), keys, so_far), cell)

    each_piece(builder, dim, one)
    results = []
    for name, cell in zip(("smin", "smax"), best.values(), strict=True):
        reduce = declare(builder, f"llvm.vector.reduce.{name}.v{lanes}i32", I32, ir.VectorType(I32, lanes))
        results.append(builder.bitcast(flipped(splat(builder, builder.call(reduce, [builder.load(cell)]), 1)), F32))
    return results


def _write_codes(builder: Any, dim: int, precision: int, values: Any, low: Any, high: Any, row: Any) -> tuple[Any, Any]:
    """Writes a row's header and codes. Returns the scale and the bias, before they are narrowed to fp16."""
    bits = BITS[precision]
    top, planes = 2.0**bits - 1, 8 // bits

    def narrowed(value: Any) -> Any:
        return builder.fpext(builder.fptrunc(value, ir.HalfType()), F32)

    bias = low if precision == INT8 else narrowed(low)
    span = builder.fsub(high, bias)
    scale = exact_scale = builder.fdiv(span, F32(top))
    if precision == INT8:
        inverse = builder.fdiv(F32(top), builder.fadd(span, F32(1e-8)))
    else:
        scale = narrowed(scale)
        scale = builder.select(builder.fcmp_ordered("==", scale, F32(0)), F32(1), scale)
        inverse = builder.fdiv(F32(1), scale)
    store(builder, builder.insert_element(splat(builder, scale, 2), bias, I32(1)), row, Piece(I64(0), 2), FP16)

    def one(run: Piece, piece: Piece) -> None:
        lanes = piece.lanes
        value = builder.fmul(builder.fsub(values(piece), splat(builder, bias, lanes)), splat(builder, inverse, lanes))
        for order, bound in ((">", constant(F32, 0, lanes)), ("<", constant(F32, top, lanes))):
            value = builder.select(builder.fcmp_ordered(order, value, bound), value, bound)
        # Adding 2^23 rounds to an integer, ties to even, and leaves it in the low bits.
        words = builder.bitcast(builder.fadd(value, constant(F32, 2.0**23, lanes)), ir.VectorType(I32, lanes))
        codes = builder.trunc(words, ir.VectorType(I8, lanes))
        codes = pick(builder, codes, constant(I8, 0, lanes), [min(n, lanes) for n in range(run.lanes * planes)])
        group = ir.IntType(8 * planes)
        packed = groups = builder.bitcast(codes, ir.VectorType(group, run.lanes))
        for plane in range(1, planes):
            packed = builder.or_(packed, builder.lshr(groups, constant(group, plane * (8 - bits), run.lanes)))
        builder.store(builder.trunc(packed, ir.VectorType(I8, run.lanes)), codes_at(builder, row, run), align=1)

    each_run(builder, dim, bits, one)
    return exact_scale, low
