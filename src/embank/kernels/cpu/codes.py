"""Pools rows of integer codes.

A vector of bytes holds one, two or four planes of codes. Each plane is summed by itself, which needs no shuffle, and
the biases are summed apart. The planes are interleaved, and the bias is added, once per bag.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from embank.kernels.cpu.raw import BYTES, F32, I8, I32, I64
from embank.kernels.cpu.simd import Piece, constant, each_piece, load, math, splat, store
from embank.kernels.precisions import FP16, HEADER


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
                codes = builder.sitofp(builder.and_(codes, constant(I32, 2**width - 1, lanes)), _floats(lanes))
                place = _plane(builder, run, values, plane)
                total = math(builder, "fmuladd", codes, splat(builder, scale, lanes), load(builder, args[0], place))
                store(builder, total, args[0], place)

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


def _floats(lanes: int) -> Any:
    return ir.VectorType(F32, lanes)
