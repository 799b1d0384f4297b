"""A parameter group of tables. It passes each change of an option on to the kernels at once."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from embank.engine.columns import Update
from embank.engine.engine import Engine
from embank.errors import UsageError
from embank.kernels.rules import Option, Row, Rule
from embank.optim.options import flatten, is_nan, is_number, traced_value


class Group(dict[str, Any]):
    """An entry of `param_groups`. A change reaches the kernels without a `step()`, so CUDA graphs follow it."""

    def __init__(self, entries: Mapping[str, Any], members: dict[Engine, frozenset[int]], owner: Any) -> None:
        super().__init__(entries)
        self.members, self._owner = members, weakref.ref(owner)
        self._names = tuple(owner.defaults)
        self._updates: dict[Engine, Update] = {}
        self._rule, self._traced = self.trace(self), flatten(self, self._names)[1]
        self._sent: list[Any] = []
        self.has_tensors = False

    def __setitem__(self, key: str, value: Any) -> None:
        self._check({key: value})
        super().__setitem__(key, value)
        if key in self._names:
            self.send()

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._check(changes := dict(*args, **kwargs))
        super().update(changes)
        self.send()

    def _check(self, changes: Mapping[str, Any]) -> None:
        # A schedule can end a rounding error below zero, and torch lets it.
        if (owner := self._owner()) and any(
            key in self._names and (key != "lr" or is_nan(changes[key])) for key in changes
        ):
            owner.check({name: changes.get(name, self[name]) for name in self._names})

    def __ior__(self, other: Any) -> "Group":  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def attach(self, in_backward: bool) -> None:
        """Takes its tables over from any earlier optimizer."""
        count = len(flatten(self, self._names)[0])
        for engine, tables in self.members.items():
            with engine.lock:
                for table in tables:
                    if (older := engine.rows.update_of(table)) and older.owner():
                        state = {} if table in engine.rows.stored else engine.rows.state(table)
                        older.retired[table] = {**state, "step": engine.rows.steps[table].clone()}
                engine.rows.release(tables)
                options, kind = engine.rows.new_options(count), type(self._owner()).__name__
                update = Update(self._rule, options, self._owner, kind, self.send if in_backward else None)
                engine.rows.assign(tables, update)
                engine.in_backward = engine.in_backward | tables if in_backward else engine.in_backward - tables
            self._updates[engine] = update
        self._sent = [None] * count
        self.send()

    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {
            engine.handles[table]: update.retired.get(table) or engine.rows.state(table)
            for engine, update in self._updates.items()
            for table in sorted(self.members[engine])
        }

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
        """Traces the optimizer's rule with these `options`."""
        count = itertools.count()

        def symbolic(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(symbolic, value))
            return Option(next(count), traced_value(value)) if is_number(value) else value

        formula: Callable[[Row, dict[str, Any]], None] = self._owner().full_rule  # type: ignore[union-attr]
        return Rule(lambda row: formula(row, {name: symbolic(options[name]) for name in self._names}))

    def send(self) -> None:
        """Brings the kernels' options up to date. An option that turns on or off changes the rule."""
        if not self._updates:
            return
        values, shape = flatten(self, self._names)
        if shape != self._traced and self._owner():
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
