"""A parameter group of tables: which tables it names, and how its options reach the kernels."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from embank.engine.trainer import Trainer
from embank.errors import ConfigError, UsageError
from embank.kernels.rules import Option, Row, Rule
from embank.tables.placement import assign, new_options
from embank.tables.storage import Update


class Group(dict[str, Any]):
    """An entry of `param_groups`. A change reaches the kernels without a `step()`, so CUDA graphs follow it."""

    def __init__(self, entries: Mapping[str, Any], members: dict[Trainer, frozenset[int]], owner: Any) -> None:
        super().__init__(entries)
        self.members, self._owner = members, weakref.ref(owner)
        self._names = tuple(owner.defaults)
        self.updates: dict[Trainer, Update] = {}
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
        for trainer, tables in self.members.items():
            options, kind = new_options(trainer.tables, count), type(self._owner()).__name__
            update = Update(self._rule, options, self._owner, kind, self.send if in_backward else None)
            trainer.attach(tables, update)
            self.updates[trainer] = update
        self._sent = [None] * count
        self.send()

    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {
            trainer.handles[table]: update.retired.get(table) or trainer.tables.optimizer_state(table)
            for trainer, update in self.updates.items()
            for table in sorted(self.members[trainer])
        }

    def detach(self) -> None:
        """Frees the state of the tables that are still this group's."""
        for trainer, update in self.updates.items():
            trainer.detach(update)
        self.updates = {}

    def check_attached(self) -> None:
        for trainer, tables in self.members.items():
            if (update := self.updates.get(trainer)) is None or update.retired:
                name = trainer.tables.declared[min(update.retired if update else tables)].name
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
        if not self.updates:
            return
        values, shape = flatten(self, self._names)
        if shape != self._traced and self._owner():
            self.check_attached()
            rule = self.trace(self)
            for trainer, update in self.updates.items():
                with trainer.lock:
                    update.rule = rule
                    if len(update.options) != len(values):
                        update.options = new_options(trainer.tables, len(values))
                    assign(trainer.tables, self.members[trainer], update)
            self._traced, self._sent = shape, [None] * len(values)
        self.has_tensors = False
        for index, value in enumerate(values):
            self.has_tensors |= isinstance(value, Tensor)
            if isinstance(value, Tensor) and not value.is_cpu:
                for update in self.updates.values():
                    update.options[index].copy_(value.detach().reshape(()))
                self._sent[index] = None
            elif (number := float(value)) != self._sent[index]:
                for update in self.updates.values():
                    update.options[index].fill_(number)
                self._sent[index] = number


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


def is_number(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Real) and not isinstance(value, bool))


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def traced_value(value: Any) -> float:
    # A tensor may change unseen, so a rule must treat it as switched on.
    return math.nan if isinstance(value, Tensor) else float(value)


def flatten(options: Mapping[str, Any], names: Iterable[str]) -> tuple[list[Any], list[Any]]:
    """The options' numbers, and a signature of all that a rule can branch on. A new one needs a new trace."""
    values, shape = [], []
    for name in names:
        option = options[name]
        for value in option if isinstance(option, tuple | list) else [option]:
            if number := is_number(value):
                values.append(value)
            # No rule branches on lr, and warm-up often starts at 0.
            shape.append((name, number, name == "lr" or bool(traced_value(value)) if number else value))
    return values, shape


def find_tables(trainers: Mapping[str, Trainer], group: Mapping[str, Any]) -> list[tuple[Trainer, int]]:
    """A group's tables. A name may be qualified by its module's path, and a handle stands for its table."""
    known: dict[Any, list[tuple[Trainer, int]]] = {None: []}
    for path, trainer in trainers.items():
        for index, table in enumerate(trainer.tables.declared):
            for key in {
                None,
                table.name,
                f"{path}.{table.name}".replace("_orig_mod.", ""),
                id(trainer.handles[index]),
            }:
                known.setdefault(key, []).append((trainer, index))
    if "tables" not in group and "params" not in group:
        raise ConfigError(f'a group needs "tables": a list of names. It has {list(group)}')
    wanted = group["params"] if "params" in group else group["tables"]
    if wanted is None:
        return known[None]
    keys = [
        id(key) if isinstance(key, Tensor) else key
        for key in ([wanted] if isinstance(wanted, str | Tensor) else wanted)
    ]
    names = [table.name for trainer in trainers.values() for table in trainer.tables.declared]
    for key in keys or [[]]:
        if not isinstance(key, str | int) or key not in known:
            shown = "a dense parameter" if isinstance(key, int) else repr(key)
            raise ConfigError(f"{shown} does not name a table; the tables are {names}")
    return list(dict.fromkeys(entry for key in keys for entry in known[key]))


def check_free(trainer: Trainer, tables: frozenset[int], siblings: Iterable[Group]) -> None:
    """Refuses tables that another optimizer has and has never stepped: two set up together are a mistake."""
    taken = {table for group in siblings for table in group.members.get(trainer, ())}
    for table in sorted(tables):
        if table in taken or _awaits_first_step(trainer, table):
            raise ConfigError(
                f"table {trainer.tables.declared[table].name!r} already has an optimizer. Give each optimizer and "
                "group its own tables=[...], or close() the other optimizer"
            )


def _awaits_first_step(trainer: Trainer, table: int) -> bool:
    update = trainer.update_of(table)
    owner = update.optimizer() if update else None
    return owner is not None and not owner.has_stepped
