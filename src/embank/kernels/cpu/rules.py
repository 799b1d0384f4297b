"""The CPU's rule compiler: intrinsics that emit a `Program` as LLVM vector code."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from embank.kernels.arrays import MAX_COLUMNS, TABLE
from embank.kernels.cpu import simd
from embank.kernels.cpu.intrinsics import F32, I32, I64, pointer
from embank.kernels.cpu.jit import digest, helper
from embank.kernels.cpu.simd import FP32, ITEM_SIZE, Piece
from embank.kernels.rules import Node, Program
from embank.kernels.symbolic import Level

_F64 = ir.DoubleType()
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "shift": "lshr"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}
_COMPARE = {"less": "<", "at_most": "<=", "equal": "==", "unequal": "!="}
_MATH = {"sqrt": "sqrt", "abs": "fabs", "floor": "floor", "exp": "exp", "log": "log"}

# What `load_table` returns, all as int64: column addresses, strides, these four words, then the constants' bits.
_STRIDES = MAX_COLUMNS
_KEY, _FIRST_ID, _ID_STEP, _STEP, _CONSTANTS = range(2 * MAX_COLUMNS, 2 * MAX_COLUMNS + 5)

_programs: dict[str, Program] = {}


@cache
def name_of(program: Program) -> str:
    """Returns a string by which a kernel can pass `program` to the intrinsics below."""
    name = digest(program)
    _programs[name] = program
    return name


@helper
def id_of(table: Any, row: int) -> int:
    return pointer(table.ids, np.int64)[row] if table.ids else row


def _like(example: Any, kind: Any) -> Any:
    return ir.VectorType(kind, example.type.count) if isinstance(example.type, ir.VectorType) else kind


def _operate(builder: Any, node: Node, args: list[Any], integers: bool) -> Any:
    op = node.op
    if op in _BITWISE:
        return getattr(builder, _BITWISE[op])(*args)
    if op in _COMPARE:
        floats = builder.fcmp_unordered if op == "unequal" else builder.fcmp_ordered
        return (builder.icmp_unsigned if integers else floats)(_COMPARE[op], *args)
    if op in _MATH:
        return simd.math(builder, _MATH[op], *args)
    if op == "where":
        return builder.select(*args)
    if op in ("bits_of", "from_bits"):
        return builder.bitcast(args[0], _like(args[0], I32 if node.integer else F32))
    if op == "to_float":
        return builder.sitofp(args[0], _like(args[0], F32))
    return getattr(builder, (_INTEGER if integers else _FLOAT)[op])(*args)


@intrinsic(prefer_literal=True)
def load_table(_: Any, name: Any, table: Any, base: Any) -> Any:
    """Reads what a rule needs of the `TABLE` record at address `table`, and computes its per-table constants."""
    program = _programs[name.literal_value]
    result = types.UniTuple(types.int64, _CONSTANTS + len(program.constants()))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def read(address: Any, index: int = 0, kind: Any = I64) -> Any:
            return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [I64(index)]))

        def field(name: str, index: int = 0) -> Any:
            return read(args[1], TABLE.fields[name][1] // 8 + index)  # type: ignore[index]

        step = read(field("step")) if any(node.op.startswith("step") for node in program.nodes) else I64(0)
        values: dict[int, Any] = {}
        for index, node in enumerate(program.nodes):
            if node.level > Level.TABLE or node.integer:
                continue
            if node.op == "literal":
                values[index] = _F64(node.detail)
            elif node.op == "option":
                values[index] = read(field("options"), node.detail, _F64)
            elif node.op in ("step", "dim"):
                values[index] = builder.sitofp(step if node.op == "step" else field("dim"), _F64)
            else:
                values[index] = _operate(builder, node, [values[arg] for arg in node.args], False)
        constants = [builder.bitcast(builder.fptrunc(values[index], F32), I32) for index in program.constants()]
        return context.make_tuple(
            builder,
            result,
            [
                *(builder.add(field("columns", column), args[2]) for column in range(MAX_COLUMNS)),
                *(field("strides", column) for column in range(MAX_COLUMNS)),
                field("key"),
                field("first_id"),
                builder.add(field("id_gap"), I64(1)),
                step,
                *(builder.zext(bits, I64) for bits in constants),
            ],
        )

    return result(name, types.int64, types.int64), emit


class _Emitter:
    """Emits a program for one row. Each `total` is a pass over the row, and a last pass stores."""

    def __init__(self, builder: Any, name: Any, dim: int, loaded: Any, slot: Any) -> None:
        self.builder, self.program, self.dim = builder, _programs[name.literal_value], dim
        self.loaded, self.slot = cgutils.unpack_tuple(builder, loaded), slot
        self.scalars: dict[int, Any] = {}
        self.vectors: dict[tuple[int, str], Any] = {}

    def address(self, column: int) -> Any:
        return self.builder.add(self.loaded[column], self.builder.mul(self.slot, self.loaded[_STRIDES + column]))

    def dtype(self, column: int) -> int:
        return FP32 if column else self.program.dtype

    def prefetch(self) -> None:
        nodes = self.program.nodes
        columns = {(node.detail, node.level == Level.ROW) for node in nodes if node.op == "load"}
        for column, per_row in sorted(columns | {store[:2] for store in self.program.stores}):
            size = 4 if per_row else self.dim * ITEM_SIZE[self.dtype(column)]
            simd.emit_prefetch(self.builder, self.address(column), size, write=True)

    def run(self, gradient: Any, row_id: Any, first_column: Any) -> None:
        builder = self.builder
        self.gradient, self.first_column = gradient, first_column
        row_id = builder.add(builder.mul(row_id, self.loaded[_ID_STEP]), self.loaded[_FIRST_ID])
        self.words = {"id": row_id, "key": self.loaded[_KEY], "step": self.loaded[_STEP]}
        for index, bits in zip(self.program.constants(), self.loaded[_CONSTANTS:], strict=True):
            self.scalars[index] = builder.bitcast(builder.trunc(bits, I32), F32)
        for index, node in enumerate(self.program.nodes):
            if node.level in (Level.LITERAL, Level.ROW):
                self.scalars[index] = self.scalar(node)

        def store(piece: Piece) -> None:
            # All loads of a piece come before its stores.
            results = [(c, self.vector(n, piece)) for c, per_row, n in self.program.stores if not per_row]
            for column, value in results:
                simd.store(builder, value, self.address(column), piece, self.dtype(column))

        simd.each_piece(builder, self.dim, store)
        for column, per_row, index in self.program.stores:
            if per_row:
                builder.store(self.scalars[index], builder.inttoptr(self.address(column), F32.as_pointer()))

    def scalar(self, node: Node) -> Any:
        builder = self.builder
        if node.op == "literal":
            return I32(node.detail & 0xFFFFFFFF) if node.integer else builder.fptrunc(_F64(node.detail), F32)
        if node.op == "load":
            return builder.load(builder.inttoptr(self.address(node.detail), F32.as_pointer()))
        if node.op == "total":
            return simd.sum_of_pieces(builder, self.dim, lambda piece: self.vector(node.args[0], piece))
        if not node.args:
            word, half = node.op.split("_")
            return builder.trunc(builder.lshr(self.words[word], I64(32 if half == "high" else 0)), I32)
        return self.operate(node, [self.scalars[arg] for arg in node.args])

    def vector(self, index: int, piece: Piece) -> Any:
        # A fixed piece has the same name in every pass, so its values are shared. A loop's counter does not.
        key = index, piece.start.get_reference()
        if key not in self.vectors:
            self.vectors[key] = self.new_vector(index, piece)
        return self.vectors[key]

    def new_vector(self, index: int, piece: Piece) -> Any:
        builder, node = self.builder, self.program.nodes[index]
        if node.level < Level.ELEMENT:
            return simd.splat(builder, self.scalars[index], piece.lanes)
        if node.op == "gradient":
            return simd.load(builder, self.gradient, piece)
        if node.op == "load":
            return simd.load(builder, self.address(node.detail), piece, self.dtype(node.detail))
        if node.op == "column":
            first = simd.splat(builder, builder.trunc(builder.add(self.first_column, piece.start), I32), piece.lanes)
            return builder.add(first, ir.Constant(first.type, list(range(piece.lanes))))
        return self.operate(node, [self.vector(arg, piece) for arg in node.args])

    def operate(self, node: Node, args: list[Any]) -> Any:
        return _operate(self.builder, node, args, self.program.nodes[node.args[-1]].integer)


@intrinsic(prefer_literal=True)
def run_rule(_: Any, name: Any, gradient: Any, loaded: Any, slot: Any, row_id: Any, first_column: Any) -> Any:
    """Applies a rule to the row whose columns are at index `slot`. `row_id` keys its random numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _Emitter(builder, name, gradient.dim, args[2], args[3]).run(args[1], args[4], args[5])

    return types.void(name, gradient, loaded, types.int64, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def prefetch_columns(_: Any, name: Any, row: Any, loaded: Any, slot: Any) -> Any:
    """Prefetches all that `run_rule` will touch at index `slot`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _Emitter(builder, name, row.dim, args[2], args[3]).prefetch()

    return types.void(name, row, loaded, types.int64), emit
