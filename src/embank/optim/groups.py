"""A parameter group of tables. It passes each change of an option on to the kernels at once."""

import gc
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.rows import Update
from embank.errors import ConfigError, UsageError
from embank.kernels.rules import Option, Row, Rule

# What each option may be, where it is more than "a number, not negative".
_BELOW_ONE = ("betas",)
_POSITIVE = ("clip_value", "max_norm")


def check_options(options: Mapping[str, Any]) -> None:
    for name, option in options.items():
        for value in option if isinstance(option, tuple | list) else [option]:
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ConfigError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}")
            elif isinstance(value, Real) and not (
                0 <= float(value) < math.inf
                and (name not in _BELOW_ONE or float(value) < 1)
                and (name not in _POSITIVE or float(value) > 0)
            ):
                raise ConfigError(f"{name}={option!r} is out of range")


class Group(dict[str, Any]):
    """Options, and `"params"` and `"tables"`. Since a change needs no `step()` to arrive, CUDA graphs follow it."""

    def __init__(self, entries: Mapping[str, Any], members: dict[Engine, frozenset[int]], owner: Any) -> None:
        super().__init__(entries)
        self.members, self._owner = members, weakref.ref(owner)
        self._names = tuple(owner.defaults)
        self._updates: dict[Engine, Update] = {}
        self._traced: Any = None
        self._sent: list[Any] = []
        self.has_tensors = False

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in self._names:
            self.send()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self.send()

    def __ior__(self, other: Any) -> "Group":  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def attach(self, in_backward: bool) -> None:
        """Becomes the optimizer of its tables."""
        values, shape = _flatten(self, self._names)
        rule = self.trace(self)
        for engine, tables in self.members.items():
            with engine.lock:
                engine.rows.release(tables)
                update = Update(rule, engine.rows.new_options(len(values)), self._owner, in_backward)
                engine.rows.assign(tables, update)
                engine.in_backward = engine.in_backward | tables if in_backward else engine.in_backward - tables
            self._updates[engine] = update
        self._traced, self._sent = shape, [None] * len(values)
        self.send()

    def detach(self) -> None:
        """Frees the state of the tables that are still this group's."""
        for engine, update in self._updates.items():
            tables = frozenset(table for table in self.members[engine] if engine.rows.update_of(table) is update)
            engine.rows.release(tables)
            engine.in_backward -= tables
        self._updates = {}

    def check_attached(self) -> None:
        for engine, tables in self.members.items():
            for table in sorted(tables):
                if engine not in self._updates or engine.rows.update_of(table) is not self._updates[engine]:
                    name = engine.rows.tables[table].name
                    raise UsageError(f"this optimizer was closed, or a newer one has taken over table {name!r}")

    def trace(self, options: Mapping[str, Any]) -> Rule:
        """The rule under `options`."""
        count = itertools.count()

        def symbolic(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(symbolic, value))
            return Option(next(count), _known(value)) if _is_number(value) else value

        formula: Callable[[Row, dict[str, Any]], None] = self._owner()._formula  # type: ignore[union-attr]
        return Rule(lambda row: formula(row, {name: symbolic(options[name]) for name in self._names}))

    def send(self) -> None:
        """Brings the kernels' options up to date. An option that turns on or off changes the rule."""
        if not self._updates or self._owner() is None:
            return
        values, shape = _flatten(self, self._names)
        if shape != self._traced:
            self.check_attached()
            rule = self.trace(self)
            for engine, update in self._updates.items():
                with engine.lock:
                    update.rule = rule
                    if len(update.options) != len(values):
                        update.options = engine.rows.new_options(len(values))
                    engine.rows.assign(self.members[engine], update)
            self._traced, self._sent = shape, [None] * len(values)
        self.has_tensors = False
        for index, value in enumerate(values):
            self.has_tensors |= isinstance(value, Tensor)
            if isinstance(value, Tensor) and not value.is_cpu:
                for update in self._updates.values():
                    update.options[index].copy_(value.detach().reshape(()))
                self._sent[index] = None
            elif (number := float(value)) != self._sent[index]:
                for update in self._updates.values():
                    update.options[index].fill_(number)
                self._sent[index] = number


def check_free(engine: Engine, tables: Iterable[int], claimant: Any) -> None:
    """A new optimizer may succeed one that has stepped. Two that are set up together are a mistake."""
    for table in sorted(tables):
        if _is_claimed(engine, table, claimant):
            gc.collect()  # the other one may be garbage in a cycle
            if _is_claimed(engine, table, claimant):
                raise ConfigError(
                    f"table {engine.rows.tables[table].name!r} already has an optimizer. Give each optimizer and "
                    "group its own tables=[...], or close() the other optimizer"
                )


def _is_claimed(engine: Engine, table: int, claimant: Any) -> bool:
    update = engine.rows.update_of(table)
    owner = update.owner() if update else None
    return owner is claimant or (owner is not None and not owner.has_stepped)


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Real) and not isinstance(value, bool))


def _known(value: Any) -> float:
    # A tensor may change unseen, so a rule must treat it as switched on.
    return math.nan if isinstance(value, Tensor) else float(value)


def _flatten(options: Mapping[str, Any], names: Iterable[str]) -> tuple[list[Any], list[Any]]:
    """The numbers among the options, and all about the options that a rule can branch on."""
    values, shape = [], []
    for name in names:
        option = options[name]
        for value in option if isinstance(option, tuple | list) else [option]:
            if number := _is_number(value):
                values.append(value)
            # No rule branches on lr, and warm-up often starts at 0.
            shape.append((name, number, name == "lr" or bool(_known(value)) if number else value))
    return values, shape
