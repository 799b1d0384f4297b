"""A module's tables in memory: each is named columns of equal length, the weights first."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import BatchError, ConfigError, IdError, UsageError
from embank.kernels import Backend, backend_for, noise
from embank.kernels.arrays import TABLE
from embank.kernels.rules import Column, Program, Rule, initializer
from embank.table import DTYPES, Table


@dataclass(eq=False)
class Update:
    """How some tables of one module are trained.

    Attributes:
        options: The rule's options as float64, on the tables' device, where a CUDA graph can follow them.
        owner: The optimizer.
        in_backward: If each backward pass ends in a step: a call that first brings the options up to date.
        retired: The state of tables that a newer optimizer took over. It lasts as long as the older one.
    """

    rule: Rule
    options: Tensor
    owner: weakref.ref[Any]
    in_backward: Callable[[], None] | None = None
    retired: dict[int, dict[str, Tensor]] = field(default_factory=dict)


@dataclass(eq=False)
class _Columns:
    weight: Tensor
    state: dict[str, Tensor] = field(default_factory=dict)
    update: Update | None = None


class Rows:
    """Owns the memory that kernels address. `version` changes whenever an address or a rule does."""

    def __init__(
        self, tables: Sequence[Table], device: torch.device, seed: int, weights: list[Tensor] | None = None
    ) -> None:
        self.tables, self.seed, self.version = tuple(tables), seed, 0
        self._index = {table.name: index for index, table in enumerate(tables)}
        self._use(device)
        self._columns = [_Columns(weight) for weight in weights or self._allocate_weights()]
        self.steps = self._new_steps()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError("these tables are on the meta device: call module.to_empty(device=...) first")
        return self._backend

    def index(self, name: str) -> int:
        if name not in self._index:
            raise ConfigError(f"there is no table {name!r}; the tables are {list(self._index)}")
        return self._index[name]

    def weight(self, table: int) -> Tensor:
        return _alias(self._columns[table].weight)

    def state(self, table: int) -> dict[str, Tensor]:
        """The table's count of applied steps, and its optimizer's columns."""
        columns = {name: _alias(column) for name, column in self._columns[table].state.items()}
        return {"step": _alias(self.steps[table]), **columns}

    def update_of(self, table: int) -> Update | None:
        return self._columns[table].update

    def program_of(self, table: int) -> Program | None:
        update = self._columns[table].update
        return update.rule.program(DTYPES.index(self.tables[table].dtype)) if update else None

    def held(self) -> object:
        return [columns.weight for columns in self._columns]

    def read(self, name: str, ids: Any) -> Tensor:
        return self._columns[self.index(name)].weight.index_select(0, self._checked(name, ids))

    def write(self, name: str, ids: Any, values: Any) -> None:
        weight, ids = self._columns[self.index(name)].weight, self._checked(name, ids)
        values = torch.as_tensor(values).detach().to(weight)
        if values.shape != (len(ids), weight.shape[1]):
            raise BatchError(
                f"table {name!r} needs values of shape {(len(ids), weight.shape[1])}, not {tuple(values.shape)}"
            )
        if not (ids.diff() > 0).all():
            # Of an id's several values the last one counts, which a parallel scatter would leave to chance.
            ids, order = ids.sort(stable=True)
            last = ids.diff(append=ids.new_full((1,), -1)) != 0
            ids, values = ids[last], values[order[last]]
        weight.index_copy_(0, ids, values)

    def initialize(self) -> None:
        """Gives every weight the first value that the seed and its table's `init` define."""
        if self._backend is None:
            return
        records = self.records()
        for index, table in enumerate(self.tables):
            rule, values = initializer(table.init)
            options = torch.tensor(values, dtype=torch.float64, device=self.device)
            records["options"][index] = options.data_ptr()
            self._backend.fill(records[index : index + 1], rule.program(DTYPES.index(table.dtype)))

    def reseed(self, seed: int) -> None:
        self.seed, self.version = seed, self.version + 1

    def assign(self, tables: Iterable[int], update: Update) -> None:
        """Has `update` train `tables`. State that they already hold is kept, and the rest is added."""
        tables = list(tables)
        self._add_state([(table, column) for table in tables for column in update.rule.columns[1:]])
        for table in tables:
            self._columns[table].update = update
        self.version += 1

    def release(self, tables: Iterable[int]) -> None:
        """Frees the tables of their optimizer and its state."""
        for table in tables:
            self._columns[table] = _Columns(self._columns[table].weight)
            self.steps[table].zero_()
        self.version += 1

    def move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype], keep_values: bool) -> None:
        """Moves all columns. Without `keep_values`, they start afresh."""
        old = dict(vars(self))
        try:
            self.tables = tuple(replace(table, dtype=dtypes[table.dtype]) for table in self.tables)
            self._use(device)
            before, self._columns = self._columns, [_Columns(weight) for weight in self._allocate_weights()]
            for update in {columns.update for columns in before if columns.update}:
                self.assign([index for index, columns in enumerate(before) if columns.update is update], update)
        except BaseException:
            vars(self).update(old)
            raise
        self.steps = self._new_steps().copy_(self.steps) if keep_values else self._new_steps()
        for source, target in zip(before, self._columns, strict=True):
            if source.update:
                source.update.options = self.new_options(len(source.update.options), source.update.options)
            if keep_values:
                target.weight.copy_(source.weight)
                for name, column in target.state.items():
                    column.copy_(source.state[name])
        if not keep_values:
            self.initialize()
        self.version += 1

    def new_options(self, count: int, values: Tensor | None = None) -> Tensor:
        # Tables on the meta device keep real options, so that they survive `to_empty`.
        with torch.inference_mode(False):
            options = torch.zeros(count, dtype=torch.float64, device=self.device if self._backend else "cpu")
            return options if values is None else options.copy_(values)

    def records(self) -> np.ndarray:
        """The tables as kernels see them."""
        records = np.zeros(len(self.tables), TABLE)
        for index, (table, columns) in enumerate(zip(self.tables, self._columns, strict=True)):
            record, arrays = records[index], [columns.weight]
            record["rows"], record["dim"], record["dtype"] = table.rows, table.dim, DTYPES.index(table.dtype)
            record["key"], record["step"] = noise.table_key(self.seed, table.name), self.steps.data_ptr() + 8 * index
            if columns.update:
                record["options"] = columns.update.options.data_ptr()
                arrays += [columns.state[column.name] for column in columns.update.rule.columns[1:]]
            record["columns"][: len(arrays)] = [array.data_ptr() for array in arrays]
            record["strides"][: len(arrays)] = [array.stride(0) * array.itemsize for array in arrays]
        return records

    def _use(self, device: torch.device) -> None:
        features = sum(len(table.poolings) for table in self.tables)
        self._backend = None if device.type == "meta" else backend_for(device, features)
        self.device = torch.empty(0, device=device).device  # with its index filled in

    def _allocate(self, shapes: list[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
        with torch.inference_mode(False):
            if self._backend is None:
                return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]
            return self._backend.allocate(shapes)

    def _new_steps(self) -> Tensor:
        return self._allocate([((len(self.tables),), torch.int64)])[0].zero_()

    def _allocate_weights(self) -> list[Tensor]:
        return self._allocate([((table.rows, table.dim), table.dtype) for table in self.tables])

    def _add_state(self, wanted: list[tuple[int, Column]]) -> None:
        missing = [
            (table, column)
            for table, column in wanted
            if getattr(self._columns[table].state.get(column.name), "shape", None) != column.shape(self.tables[table])
        ]
        shapes = [(column.shape(self.tables[table]), torch.float32) for table, column in missing]
        for (table, column), array in zip(missing, self._allocate(shapes), strict=True):
            self._columns[table].state[column.name] = array.fill_(column.initial)

    def _checked(self, name: str, ids: Any) -> Tensor:
        ids, rows = as_indices("ids", ids).to(self.device, torch.int64), self.tables[self.index(name)].rows
        bad = (ids < 0) | (ids >= rows)
        if bad.any():
            at = int(bad.nonzero()[0])
            raise IdError(f"id {int(ids[at])} at position {at} is outside table {name!r}, which has {rows} rows")
        return ids


def load_column(column: Tensor, source: Any) -> None:
    """Copies in a value of a state dict: a tensor, or an object with `shape` that streams itself by `copy_into`."""
    if isinstance(source, Tensor):
        column.copy_(source.detach())
    else:
        source.copy_into(column)


def _alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that nothing a caller does can move the original."""
    return tensor if tensor.is_meta else torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
