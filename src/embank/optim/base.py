"""The base of all table optimizers: `torch.optim.Optimizer`'s interface over the trainer's fused step."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from embank._util.threads import between_calls, uninterrupted
from embank._util.torch_internals import (
    eager,
    is_step_observed,
    modes_off,
    optimizer_load_hooks,
    plain_state_dict,
    unhooked,
)
from embank.engine.handles import OWN_HOOKS
from embank.engine.loss_scaling import SCALED
from embank.engine.trainer import Trainer, link
from embank.errors import ConfigError, UsageError
from embank.kernels.rules import Row
from embank.kernels.symbolic import maximum, minimum, norm, where
from embank.modules.bags import trainers_of
from embank.optim.groups import Group, check_free, check_options, find_tables
from embank.tables.placement import trim
from embank.tables.sharding import Part
from embank.tables.stored_column import load_column

Tables = Iterable[str] | Iterable[Mapping[str, Any]] | None

_LABELS = {"tables", "params", "name", "initial_lr"}  # keys of a group that are not options
_retired = attrgetter("retired")


class StateView(dict[Any, Any]):
    """A dict of live optimizer state. Assigning to an entry copies the values in, and none can be removed."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UsageError(
            "the entries of optimizer.state keep their names and shapes. Change its tensors in place, use "
            "load_state_dict(), or close() this optimizer and make a new one to start afresh"
        )

    clear = pop = popitem = __delitem__ = __ior__ = _refuse

    def __setitem__(self, key: Any, value: Any) -> None:
        if (live := self.get(key)) is None and not isinstance(key, str):
            super().__setitem__(key, value)  # a wrapper's own parameter, as in TorchRec's WarmupOptimizer
        elif isinstance(live, dict) and isinstance(value, Mapping) and live.keys() == value.keys():
            live.update(value)
        elif not hasattr(live, "shape") or getattr(value, "shape", None) != live.shape:  # type: ignore[union-attr]
            self._refuse()
        elif value is not live:
            load_column(live, value)  # type: ignore[arg-type]

    def update(self, *arguments: Any, **named: Any) -> None:
        for key, value in dict(*arguments, **named).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TableOptimizer(torch.optim.Optimizer):
    """The base of the optimizers for tables. A `step()` updates each row that has a gradient once.

    Other rows are not touched. A subclass passes its options as `defaults` and defines `rule`.

    Args:
        model: An `EmbeddingBags`, or any module that holds some.
        tables: Names, or parameter groups such as `{"tables": ["user"], "lr": 0.1}`. By default, all tables.
        clip_value: Clamps each element of a row's summed gradient to ±`clip_value`.
        max_norm: After its update, scales a row down to this L2 norm if it is longer.
        maximize: Ascends the gradient.
        in_backward: Updates rows during each backward pass, as FBGEMM does.
    """

    trains_tables = True
    earlier_options: Mapping[str, Any] = MappingProxyType({})  # for saved groups from before an option existed

    def __init__(
        self,
        model: nn.Module,
        defaults: Mapping[str, Any],
        *,
        tables: Tables = None,
        clip_value: float | None = None,
        max_norm: float | None = None,
        maximize: bool = False,
        in_backward: bool = False,
    ) -> None:
        trainers = trainers_of(model)
        if not trainers:
            raise ConfigError(f"{type(model).__name__} holds no embank tables")
        if isinstance(tables, str | Mapping):
            raise ConfigError(f"tables must be a list of names or of groups, not {tables!r}")
        entries: list[Any] = [] if tables is None else list(tables)
        if not entries or not all(isinstance(entry, Mapping) for entry in entries):
            entries = [{"tables": None if tables is None else entries}]
        shared = {"clip_value": clip_value, "max_norm": max_norm, "maximize": maximize}
        self._set_up(trainers, {**defaults, **shared}, entries, in_backward)
        link(trainers.values())

    def _set_up(
        self, trainers: dict[str, Trainer], defaults: dict[str, Any], groups: list[Any], in_backward: bool
    ) -> None:
        self._trainers, self.in_backward, self.has_stepped = trainers, in_backward, in_backward
        self._groups: list[Group] = []
        self.members: dict[Trainer, frozenset[int]] = {}  # its tables, by trainer
        # With in_backward, training goes on even if the caller keeps no reference to the optimizer.
        if not in_backward:
            weakref.finalize(self, _detach, self._groups).atexit = False
        # Nothing is taken from an older optimizer until every group has proved sound.
        self._checked: list[Group] | None = []
        super().__init__(groups, defaults)
        checked, self._checked = self._checked, None
        for group in checked:
            self._attach(group)

    def rule(self, row: Row, *args: Any, **options: Any) -> None:
        """The update of one row, as plain arithmetic. It is traced once and compiled. See docs/optimizers.md."""
        raise NotImplementedError

    def check(self, options: Mapping[str, Any]) -> None:
        """Raises `ConfigError` unless a group's options make sense. By default, no number may be negative."""
        check_options(options)

    def follow_write(self, trainer: Trainer, table: int, batches: Iterable[Tensor]) -> None:
        """Brings the state of rows that were written into line with them. Most rules have nothing to do."""

    def follow_load(self, trainer: Trainer, table: int) -> None:
        """Likewise for a table whose weights were loaded without their state."""

    def full_rule(self, row: Row, options: dict[str, Any]) -> None:
        """`rule`, with the options that every optimizer has applied before and after it."""
        clip_value, max_norm = options.pop("clip_value"), options.pop("max_norm")
        if clip_value is not None:
            row.grad = minimum(maximum(row.grad, -clip_value), clip_value)
        if options.pop("maximize"):
            row.grad = -row.grad
        self.rule(row, **options)
        if max_norm is not None:
            length = norm(row.weight)
            row.weight = row.weight * where(length > max_norm, max_norm / length, 1)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds tables with options of their own, as in `{"tables": ["user"], "lr": 0.1}`."""
        if unknown := sorted(param_group.keys() - self.defaults.keys() - _LABELS):
            raise ConfigError(f"{type(self).__name__} has no option {unknown[0]!r}; it has {list(self.defaults)}")
        options = {name: param_group.get(name, default) for name, default in self.defaults.items()}
        self.check(options)
        found = find_tables(self._trainers, param_group)
        members = {
            trainer: frozenset(t for e, t in found if e is trainer) for trainer in dict.fromkeys(e for e, _ in found)
        }
        for trainer, tables in members.items():
            check_free(trainer, tables, [*self._groups, *(self._checked or ())])
        labels = {
            "params": [trainer.handles[table] for trainer, table in found],
            "tables": [trainer.tables.declared[table].name for trainer, table in found],
        }
        group = Group({**param_group, **options, **labels}, members, self)
        if self._checked is None:
            self._attach(group)
        else:
            self._checked.append(group)

    def _attach(self, group: Group) -> None:
        group.attach(self.in_backward)
        self._groups.append(group)
        self.param_groups.append(group)
        for trainer, tables in group.members.items():
            tables |= self.members.get(trainer, frozenset())
            self.members[trainer] = trainer.all_tables if tables == trainer.all_tables else tables

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler reads this just before it steps. It then leaves skipping to the kernels, and never waits.
        if self.in_backward:
            raise UsageError(SCALED)
        return True

    @unhooked
    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients so far, and consumes them."""
        if is_step_observed(self, OWN_HOOKS):
            return _observed_step(self, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @uninterrupted
    def _update(self) -> None:
        self._check_groups()
        self.has_stepped = True
        found_inf, scale = self.__dict__.get("found_inf"), self.__dict__.get("grad_scale")
        skip = found_inf if isinstance(found_inf, Tensor) else None  # it is a plain 0 if there was no gradient to check
        for trainer, tables in self.members.items():
            trainer.step(tables, skip, scale)

    def _check_groups(self) -> None:
        if len(self.param_groups) != len(self._groups):
            raise UsageError("param_groups was changed by hand: use add_param_group(), or freeze a table")
        for index, group in enumerate(self._groups):
            if self.param_groups[index] is not group:
                group.update({key: value for key, value in self.param_groups[index].items() if key != "params"})
                self.param_groups[index] = group
            elif group.has_tensors:
                group.send()
            if not group.updates or any(map(_retired, group.updates.values())):
                group.check_attached()

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients."""
        for trainer, tables in self.members.items():
            trainer.zero_grad(tables)

    def close(self) -> None:
        """Frees the optimizer's state, and leaves its tables free for another optimizer."""
        _detach(self._groups)
        for trainer in self.members:
            trim(trainer.tables)

    def _tables(self) -> list[tuple[Trainer, int]]:
        places = {id(h): (trainer, table) for trainer in self.members for table, h in enumerate(trainer.handles)}
        return [places[id(handle)] for group in self._groups for handle in group["params"]]

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, Any]:
        """Live views of each table's state, by its handle. Change them in place."""
        return StateView((handle, StateView(one)) for group in self._groups for handle, one in group.state().items())

    @state.setter
    def state(self, state: Mapping[Tensor, Any]) -> None:
        if state or self._groups:  # torch's constructor assigns an empty one
            raise UsageError("the state of a table optimizer cannot be replaced: use load_state_dict()")

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raises `ConfigError` unless `load_state_dict` would accept `state_dict`. Changes nothing."""
        self._check_groups()
        saved_groups, tables = state_dict.get("param_groups", []), iter(self._tables())
        if (saved := [group.get("tables") for group in saved_groups]) != (own := [g["tables"] for g in self._groups]):
            raise ConfigError(f"the saved optimizer has groups of tables {saved}, and this one {own}")
        for group, saved_group in zip(self._groups, saved_groups, strict=True):
            if saved_group.get("rule") != type(self).__name__:
                raise ConfigError(
                    f"the saved optimizer is {saved_group.get('rule')}, and this one {type(self).__name__}"
                )
            columns = group.trace({**group, **self.earlier_options, **saved_group}).columns[1:]
            for number, (trainer, index) in zip(saved_group["params"], tables, strict=False):
                table, state = trainer.tables.whole_tables[index], state_dict["state"].get(number, {})
                column_of = {column.name: column.shape(trainer.tables.declared[index]) for column in columns}
                for name, shape in {"step": (), **{column.name: column.shape(table) for column in columns}}.items():
                    if isinstance(state.get(name), Part) and name in column_of:
                        _own_column(trainer, index, state[name], torch.empty(column_of[name], device="meta"))
                    elif (found := getattr(state.get(name), "shape", None)) != shape:
                        raise ConfigError(f"table {table.name!r} needs state {name!r} of shape {shape}, not {found}")

    def state_dict(self) -> dict[str, Any]:
        for trainer in self.members:
            trainer.tables.synchronize()
            trainer.follow_loads()
        state_dict = plain_state_dict(self)
        states = state_dict["state"] = {number: dict(view) for number, view in state_dict["state"].items()}
        if any(trainer.tables.sharding for trainer in self.members):
            for number, (trainer, table) in enumerate(self._tables()):
                if sharding := trainer.tables.sharding:
                    states[number] |= {k: sharding.part(table, v) for k, v in states[number].items() if k != "step"}
        for group in state_dict["param_groups"]:
            group["rule"] = type(self).__name__
        return state_dict

    @between_calls
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies options and state in. Nothing changes unless all of it fits."""
        before, after = optimizer_load_hooks(self)
        for hook in before:
            state_dict = hook(self, state_dict) or state_dict
        self.check_state_dict(state_dict)
        for group, saved in zip(self._groups, state_dict["param_groups"], strict=True):
            options = {**self.earlier_options, **saved}
            group.update({key: _own(options[key], group.get(key)) for key in options if key not in ("params", "rule")})
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        for number, (trainer, table) in zip(numbers, self._tables(), strict=True):
            for name, column in trainer.tables.optimizer_state(table).items():
                if (saved := state_dict["state"][number].get(name)) is not None:
                    load_column(column, saved if name == "step" else _own_column(trainer, table, saved, column))
        for trainer, tables in self.members.items():
            trainer.note_load(tables, of_state=True)
        for post_hook in after:
            post_hook(self)

    def __copy__(self) -> "TableOptimizer":
        raise UsageError("a table has one optimizer: copy the model and the optimizer together with copy.deepcopy")

    def __getstate__(self) -> dict[str, Any]:
        groups = [{**self.defaults, "params": group["params"]} for group in self._groups]
        return {"set_up": (self._trainers, self.defaults, groups, self.in_backward), "state_dict": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(*state["set_up"])
        self.load_state_dict(state["state_dict"])


# torch wraps every step to run hooks and mark the profile. That adds over 5% to a small step, so it is used only
# when someone is there to see it.
_observed_step = torch.optim.Optimizer.profile_hook_step(TableOptimizer._step)


def _detach(groups: list[Group]) -> None:
    with modes_off():  # the garbage collector may call this in the middle of torch.compile's work
        for group in groups:
            group.detach()


def _own_column(trainer: Trainer, table: int, saved: Any, column: Any) -> Any:
    try:
        return trainer.tables.sharding.own(table, saved, column) if trainer.tables.sharding else saved
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _own(saved: Any, current: Any) -> Any:
    """A saved option that shares nothing with its source. A tensor stays in place, where a CUDA graph reads it."""
    if isinstance(current, Tensor) and saved is not None:
        return current.copy_(torch.as_tensor(saved))
    return saved.clone() if isinstance(saved, Tensor) else saved
