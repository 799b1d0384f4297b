"""Symbolic arithmetic for update rules: operators record an expression graph, which every back end can compile."""

import math
from enum import IntEnum
from typing import Any, Union

from embank.errors import ConfigError

Operand = Union["Value", float, int]


class Level(IntEnum):
    """How often a value varies. A back end computes it no more often than that."""

    LITERAL = 0
    TABLE = 1  # once per table and step, in float64
    ROW = 2
    ELEMENT = 3


class Value:
    """A node of the graph: a float32, or a wrapping uint32 where `integer` is set, that a kernel will compute."""

    def __init__(
        self, op: str, args: tuple["Value", ...], level: Level, integer: bool = False, detail: Any = None
    ) -> None:
        self.op, self.args, self.level, self.integer, self.detail = op, args, level, integer, detail

    def __add__(self, other: Operand) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return apply("div", other, self)

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __pow__(self, exponent: Operand) -> "Value":
        if isinstance(exponent, Value) or exponent not in (0.5, 1, 2, 3, 4):
            return exp(log(self) * exponent)
        return sqrt(self) if exponent == 0.5 else math.prod([self] * (int(exponent) - 1), start=self)

    def __rpow__(self, base: float) -> "Value":
        return exp(self * math.log(base))

    def __lt__(self, other: Operand) -> "Value":
        return apply("less", self, other, least=Level.ROW)

    def __gt__(self, other: Operand) -> "Value":
        return apply("less", other, self, least=Level.ROW)

    def __le__(self, other: Operand) -> "Value":
        return apply("at_most", self, other, least=Level.ROW)

    def __ge__(self, other: Operand) -> "Value":
        return apply("at_most", other, self, least=Level.ROW)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("equal", self, other, least=Level.ROW)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("unequal", self, other, least=Level.ROW)

    def __and__(self, other: Operand) -> "Value":
        return apply("and", self, other)

    def __or__(self, other: Operand) -> "Value":
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> "Value":
        return apply("xor", self, other)

    def __rshift__(self, other: Operand) -> "Value":
        return apply("shift", self, other)

    def __bool__(self) -> bool:
        raise ConfigError("a rule cannot branch on a computed value: use where(condition, a, b)")

    __radd__, __rmul__ = __add__, __mul__
    __hash__ = object.__hash__


CONDITIONS = ("less", "at_most", "equal", "unequal")


def is_condition(value: Operand) -> bool:
    """Whether `value` is a comparison, or several joined by `&`, `|` or `^`."""
    if not isinstance(value, Value):
        return False
    return value.op in CONDITIONS or (value.op in ("and", "or", "xor") and is_condition(value.args[0]))


def as_value(operand: Operand, integer: bool = False) -> Value:
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, int | float):
        raise ConfigError(f"a rule works on its row, its options and plain numbers, not on {operand!r}")
    return Value("literal", (), Level.LITERAL, integer, int(operand) if integer else float(operand))


def apply(op: str, *operands: Operand, least: Level = Level.TABLE) -> Value:
    if op not in ("and", "or", "xor"):
        operands = tuple(where(x, 1, 0) if is_condition(x) else x for x in operands)
    integer = any(isinstance(x, Value) and x.integer for x in operands)
    args = tuple(as_value(x, integer) for x in operands)
    return Value(op, args, max(least, Level.ROW if integer else least, *(arg.level for arg in args)), integer)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where the comparison `condition` holds, else `b`."""
    if not is_condition(condition):
        raise ConfigError("where() needs a comparison as its condition")
    choice = apply("where", a, b, least=as_value(condition).level)
    choice.args = (as_value(condition), *choice.args)
    return choice


def sqrt(x: Operand) -> Value:
    return apply("sqrt", x)


def exp(x: Operand) -> Value:
    return apply("exp", x)


def log(x: Operand) -> Value:
    return apply("log", x)


def floor(x: Operand) -> Value:
    return apply("floor", x)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


def total(x: Operand) -> Value:
    """The sum over a row's elements."""
    return Value("total", apply("total", x).args, Level.ROW)


def mean(x: Operand) -> Value:
    """The mean over a row's elements."""
    return total(x) * (1 / Value("dim", (), Level.TABLE))


def norm(x: Value) -> Value:
    """The L2 norm over a row's elements."""
    return sqrt(total(x * x))


def bits_of(x: Value) -> Value:
    return Value("bits_of", (x,), max(x.level, Level.ROW), integer=True)


def from_bits(x: Value) -> Value:
    return Value("from_bits", (x,), x.level)


def to_float(x: Value) -> Value:
    """An integer below 2**31 as a float."""
    return Value("to_float", (x,), x.level)
