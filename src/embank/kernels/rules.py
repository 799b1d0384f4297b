"""The rule tracer: it runs an optimizer's formula once on symbolic values, and gives a `Program` to compile."""

from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

from embank.errors import ConfigError
from embank.init import Init
from embank.kernels import rng
from embank.kernels.arrays import MAX_COLUMNS
from embank.kernels.symbolic import Level, Operand, Value, as_value, floor, is_condition, total, where
from embank.table import DTYPES, Table

LAST_STEP = "last_step"  # the state behind `Row.idle`, which is 0 until a row's first update
_PERIOD = 2**24  # float32 counts exactly up to here


class Column(NamedTuple):
    """One array of a table: the weights, or a piece of optimizer state."""

    name: str
    per_row: bool = False
    initial: float = 0.0

    def shape(self, table: Table) -> tuple[int, ...]:
        return (table.rows,) if self.per_row else (table.rows, table.dim)


class Option(Value):
    """A hyperparameter, which may change between steps without recompiling. `if option:` tests its value."""

    def __init__(self, index: int, value: float) -> None:
        super().__init__("option", (), Level.TABLE, detail=index)
        self.value = value

    def __bool__(self) -> bool:
        return bool(self.value)


class Row:
    """What a rule sees of one row. Assign to `weight` to change it.

    Attributes:
        weight: The row.
        grad: The sum of its gradients.
        step: The number of this update, counted per table from 1.
    """

    def __init__(self) -> None:
        self.weight: Value = Value("load", (), Level.ELEMENT, detail=0)
        self.grad = Value("gradient", (), Level.ELEMENT)
        self.step = Value("step", (), Level.TABLE)
        self._columns = [Column("weight")]
        self._states: dict[str, Value] = {}
        self._loads: dict[str, Value] = {}  # the states as they were before this update

    @property
    def idle(self) -> Value:
        """How many steps have passed this row by since its last update, or else since the first. It takes one state."""
        self.state(LAST_STEP, per_row=True)
        last, now = self._loads[LAST_STEP], stamp_of(self.step)
        self.store(**{LAST_STEP: now})
        passed = now - 1 - last
        passed = where(last == 0, self.step - 1, where(passed < 0, passed + _PERIOD, passed))
        return where(passed > self.step - 1, 0, passed)  # the count of steps was set back

    def state(self, name: str, *, per_row: bool = False, initial: float | Option = 0.0) -> Value:
        """fp32 state that lasts between steps: one number per element, or per row."""
        if name not in self._states:
            if name in ("weight", "step") or len(self._columns) == MAX_COLUMNS:
                raise ConfigError(f"a rule has up to {MAX_COLUMNS - 1} states, none named 'weight' or 'step'")
            if not isinstance(initial, Option | Real):
                raise ConfigError(f"state {name!r} must start at a number, not {initial!r}")
            level = Level.ROW if per_row else Level.ELEMENT
            self._states[name] = self._loads[name] = Value("load", (), level, detail=len(self._columns))
            self._columns.append(Column(name, per_row, initial.value if isinstance(initial, Option) else initial))
        return self._states[name]

    def store(self, **states: Operand) -> None:
        """Gives states their new values."""
        for name, operand in states.items():
            if name not in self._states:
                raise ConfigError(f"call row.state({name!r}) before storing to it")
            value = as_value(operand)
            if value.level == Level.ELEMENT and any(c.per_row and c.name == name for c in self._columns):
                raise ConfigError(f"state {name!r} holds one number per row: reduce it with mean() or total()")
            self._states[name] = value


def stamp_of(step: Any) -> Any:
    """A step, symbolic or not, as `LAST_STEP` holds it: after `_PERIOD` comes 1 again."""
    periods = (step - 1) / _PERIOD
    return step - _PERIOD * (floor(periods) if isinstance(step, Value) else max(int(periods), 0))


class Node(NamedTuple):
    """One operation of a `Program`. `args` are indices of earlier nodes, and the rest is as in `Value`."""

    op: str
    args: tuple[int, ...]
    level: int
    integer: bool
    detail: Any


class Program(NamedTuple):
    """A traced rule as a flat list of operations. Equal rules give equal programs, which key the compiled code.

    Attributes:
        nodes: Operations, each after its arguments.
        stores: For each column that changes: its index, whether it is per row, and the node to store.
        dtype: Of column 0, as an index into `DTYPES`. State is always fp32.
    """

    nodes: tuple[Node, ...]
    stores: tuple[tuple[int, bool, int], ...]
    dtype: int

    def is_random(self) -> bool:
        """Whether it draws random numbers, and so needs each row's id."""
        return any(node.op == "id_low" for node in self.nodes)

    def constants(self) -> list[int]:
        """Returns the indices of the per-table nodes that per-row work reads."""
        used = {arg for node in self.nodes if node.level > Level.TABLE for arg in node.args}
        used.update(node for _, _, node in self.stores)
        return sorted(index for index in used if self.nodes[index].level == Level.TABLE)


class Rule:
    """The trace of an update rule, `formula(row)`. With `rounding`, 16-bit weights round stochastically."""

    def __init__(self, formula: Callable[[Row], Any], rounding: bool = True) -> None:
        row = Row()
        formula(row)
        self.columns, self.counts_idle_steps = tuple(row._columns), LAST_STEP in row._states
        results = [as_value(result) for result in (row.weight, *row._states.values())]
        self._results = {
            index: where(value, 1, 0) if is_condition(value) else value
            for index, value in enumerate(results)
            if (value.op, value.detail) != ("load", index)
        }
        self._rounding = rounding
        self._programs: dict[int, Program] = {}

    def program(self, dtype: int) -> Program:
        """Returns this rule's program for weights of type `DTYPES[dtype]`."""
        if dtype not in self._programs:
            results = dict(self._results)
            if self._rounding and 0 in results:
                results[0] = rng.round_stochastically(results[0], DTYPES[dtype])
            self._programs[dtype] = _flatten(results, self.columns, dtype)
        return self._programs[dtype]


def _flatten(results: Mapping[int, Value], columns: tuple[Column, ...], dtype: int) -> Program:
    nodes: dict[Node, int] = {}
    visited: dict[int, int] = {}

    def visit(value: Value) -> int:
        if id(value) not in visited:
            node = Node(value.op, tuple(map(visit, value.args)), int(value.level), value.integer, value.detail)
            visited[id(value)] = nodes.setdefault(node, len(nodes))
        return visited[id(value)]

    stores = tuple((index, columns[index].per_row, visit(value)) for index, value in results.items())
    return Program(tuple(nodes), stores, dtype)


def initializer(init: Init | None) -> tuple[Rule, list[float]]:
    """Returns the rule that gives rows their initial values, and its two options."""
    assert init is not None
    kind: Any = type(init)
    return _initializer(kind), [*init.values, 0.0][:2]


@cache
def _initializer(kind: type[Init]) -> Rule:
    def formula(row: Row) -> None:
        row.weight = rng.initial_value(kind(), Option(0, 0.0), Option(1, 0.0))

    return Rule(formula, rounding=False)


def _copy_gradient(row: Row) -> None:
    row.weight = row.grad


def _square_gradient(row: Row) -> None:
    row.state("square", per_row=True)
    row.store(square=total(row.grad * row.grad))


GRADIENT = Rule(_copy_gradient).program(0)  # writes each row's gradient to column 0
SQUARE = Rule(_square_gradient).program(0)  # writes its squared norm to column 1
