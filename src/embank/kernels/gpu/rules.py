"""The GPU's rule compiler: it turns a `Program` into Triton functions, which kernels take as constexpr arguments."""

import hashlib
import linecache
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from embank.kernels.gpu import common
from embank.kernels.gpu.cache import slot_of
from embank.kernels.rules import Node, Program
from embank.kernels.symbolic import Level

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift": "{} >> {}",
    "less": "{} < {}",
    "at_most": "{} <= {}",
    "equal": "{} == {}",
    "unequal": "{} != {}",
    "where": "tl.where({}, {}, {})",
    "sqrt": "tl.sqrt({})",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "bits_of": "{}.to(tl.uint32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True)",
    "to_float": "{}.to(tl.float32)",
    "total": "tl.sum(tl.where(mask, {}, 0.0), 1, keep_dims=True)",
    "gradient": "gradient",
    "column": "column.to(tl.uint32)",
    "id_low": "row.to(tl.uint32)",
    "id_high": "(row >> 32).to(tl.uint32)",
    "key_low": "tl.load(table + KEY, live).to(tl.uint32)",
    "key_high": "(tl.load(table + KEY, live) >> 32).to(tl.uint32)",
    "step_low": "tl.load(tl.load(table + STEP, live).to(tl.pointer_type(tl.int64)), live).to(tl.uint32)",
    "step": "step.to(tl.float64)",
    "dim": "tl.load(table + DIM).to(tl.float64)",
}
_EXACT = {**_EXPRESSIONS, "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # slower, and rounded as on a CPU


class RowFunctions(NamedTuple):
    """A rule in two halves, so that its loads are in flight while the gradient is summed."""

    fetch: Any
    finish: Any


class UsedFields(NamedTuple):
    """Which of the `TABLE` fields of these names any of the tables has. Code for the others is left out."""

    sets: bool
    ids: bool
    changed: bool
    first_id: bool
    id_gap: bool


@cache
def table_function(program: Program) -> tuple[Any, int]:
    """Returns the function that computes a table's constants for one step, in float64, and their number.

    That includes the first, which says whether the table is updated.
    """
    lines = ["options = tl.load(table + OPTIONS).to(tl.pointer_type(tl.float64))"]
    for index, node in enumerate(program.nodes):
        if node.level <= Level.TABLE and not node.integer:
            lines.append(f"v{index} = {_expression(node, 'float64')}")
    lines += [f"tl.store(constants + {1 + n}, v{index}.to(tl.float32))" for n, index in enumerate(program.constants())]
    return _define("table, step, constants", lines), 1 + len(program.constants())


@cache
def row_functions(
    program: Program, strides: tuple[int, ...], aligns: tuple[int, ...], uses: UsedFields, exact: bool
) -> RowFunctions:
    """Returns the rule for a tile of rows, whose columns have these strides and alignments in bytes."""
    nodes = list(enumerate(program.nodes))
    loads = [(index, node) for index, node in nodes if node.op == "load"]
    per_row = {node.detail: node.level == Level.ROW for _, node in loads} | {c: one for c, one, _ in program.stores}
    types = {column: f"tl.{common.TYPES[0 if column else program.dtype]}" for column in per_row}
    masks = {column: "live" if one else "mask" for column, one in per_row.items()}
    fetched = ", ".join(["live", *(f"p{column}" for column in per_row), *(f"v{index}" for index, _ in loads)])

    fetch = ["held = slot_of(table, slot, live, True)", "slot = tl.where(held < 0, slot, held)"] if uses.sets else []
    columns = "tl.where(held < 0, COLUMNS, CACHED)" if uses.sets else "COLUMNS"
    for column, one in per_row.items():
        address = f"tl.load(table + {columns} + {column}, live) + base + slot * {strides[column]}"
        fetch.append(f"p{column} = ({address}).to(tl.pointer_type({types[column]}))")
        if not one:
            fetch.append(f"p{column} = row_pointers(p{column}, column, {aligns[column]})")
    fetch += [f"v{index} = tl.load(p{node.detail}, {masks[node.detail]}, other=0.0)" for index, node in loads]

    finish = [f"{fetched}, = fetched", *(f"v{index} = v{index}.to(tl.float32)" for index, _ in loads)]
    finish += [f"v{index} = tl.load(constants + {1 + n}, live)" for n, index in enumerate(program.constants())]
    if uses.changed:
        finish.append("changed = tl.load(table + CHANGED, live, other=0)")
        finish.append("tl.store(changed.to(tl.pointer_type(tl.int8)) + row, 1, changed != 0)")
    if uses.ids and program.is_random():
        finish.append("ids = tl.load(table + SLOT_IDS, live, other=0)")
        finish.append("row = tl.load(ids.to(tl.pointer_type(tl.int64)) + row, ids != 0, other=row)")
    if (uses.first_id or uses.id_gap) and program.is_random():
        finish.append("row = tl.load(table + ID_ORIGIN, live) + row * (1 + tl.load(table + ID_GAP, live))")
    for index, node in nodes:
        if node.level != Level.TABLE and node.op != "load":
            finish.append(f"v{index} = {_expression(node, 'float32', _EXACT if exact else _EXPRESSIONS)}")
    if any(node.level == Level.ROW for _, node in loads):
        finish.append("tl.debug_barrier()")  # every warp has read a row's state before one replaces it
    finish += [
        f"tl.store(p{column}, v{index}.to({types[column]}), {masks[column]})" for column, _, index in program.stores
    ]
    return RowFunctions(
        _define("table, base, slot, column, live, mask", [*fetch, f"return {fetched},"]),
        _define("fetched, table, constants, row, column, mask, gradient", finish),
    )


def _expression(node: Node, floats: str, expressions: dict[str, str] = _EXPRESSIONS) -> str:
    if node.op == "literal":
        value = node.detail & 0xFFFFFFFF if node.integer else f"float('{node.detail!r}')"
        return f"tl.full([], {value}, tl.{'uint32' if node.integer else floats})"
    if node.op == "option":
        return f"tl.load(options + {node.detail})"
    return expressions[node.op].format(*(f"v{arg}" for arg in node.args))


def _define(parameters: str, lines: list[str]) -> Any:
    # The text holds numbers and the names above, and nothing that a user wrote.
    source = f"def rule({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"rule_{hashlib.blake2b(source.encode(), digest_size=8).hexdigest()}"
    source, file = source.replace("rule", name, 1), f"<embank {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    scope = {**vars(common), "tl": tl, "slot_of": slot_of, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
