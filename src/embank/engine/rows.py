"""A module's tables: each is named columns of equal length, the weights first."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.batch import as_indices
from embank.cache.settings import Cache
from embank.engine.changes import Changes, Cursor
from embank.engine.stored_column import StoredColumn
from embank.errors import BatchError, ConfigError, IdError, UsageError
from embank.kernels import Backend, backend_for, noise
from embank.kernels.arrays import TABLE
from embank.kernels.rules import Column, Program, Rule, initializer
from embank.stores import Host
from embank.stores.entries import WEIGHT, Field, Recipe
from embank.table import DTYPES, MAX_ROWS, Table

if TYPE_CHECKING:
    from embank.cache.caches import Caches
    from embank.engine.storage import Storage

Array = Tensor | StoredColumn
_Shape = tuple[tuple[int, ...], torch.dtype]


@dataclass(eq=False)
class Update:
    """How some tables of one module are trained.

    Attributes:
        options: The rule's options as float64, on the tables' device, where a CUDA graph can follow them.
        owner: The optimizer.
        kind: The name of its class.
        in_backward: If each backward pass ends in a step: a call that first brings the options up to date.
        retired: The state of tables that a newer optimizer took over. It lasts as long as the older one.
    """

    rule: Rule
    options: Tensor
    owner: weakref.ref[Any]
    kind: str
    in_backward: Callable[[], None] | None = None
    retired: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass(eq=False)
class _Columns:
    weight: Array
    state: dict[str, Array] = field(default_factory=dict)
    update: Update | None = None

    def used(self) -> dict[str, Array]:
        """Those that kernels work on, in their order."""
        names = [column.name for column in self.update.rule.columns[1:]] if self.update else []
        return {WEIGHT: self.weight, **{name: self.state[name] for name in names}}


class Rows:
    """Owns the memory that kernels address. `version` changes whenever an address or a rule does.

    Attributes:
        stored: The tables whose columns are in a store.
        pinned: Those whose columns are in host memory that a GPU reads.
        resumable: Stored tables whose next optimizer may go on from the state that the store has.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        device: torch.device,
        seed: int,
        weights: list[Tensor] | None = None,
        cache: Cache | None = None,
    ) -> None:
        self.tables, self.seed, self.cache, self._version = tuple(tables), seed, cache, 0
        self._index = {table.name: index for index, table in enumerate(tables)}
        self.storage: Storage | None = None
        self.changes: Changes | None = None
        self._use(device)
        self.resumable = set(self.stored)
        self._columns = [_Columns(weight) for weight in weights or self._new_weights()]
        self.steps = self._new_steps()
        self._show_pinned()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError("these tables are on the meta device: call module.to_empty(device=...) first")
        return self._backend

    @property
    def version(self) -> int:
        return self._version + self.storage.version if self.storage else self._version

    @property
    def caches(self) -> "Caches | None":
        return self.storage.caches if self.storage else None

    def index(self, name: str) -> int:
        if name not in self._index:
            raise ConfigError(f"there is no table {name!r}; the tables are {list(self._index)}")
        return self._index[name]

    def weight(self, table: int) -> Any:
        """A live view of the weights: a tensor or, for a table in a store, a `StoredColumn`."""
        self._expose(table)
        return _alias(self._columns[table].weight)

    def at_rest(self, table: int) -> Array:
        """The same without emptying a GPU's cache, so read a pinned table's rows inside `storage.exposed`."""
        return _alias(self._columns[table].weight)

    def state(self, table: int) -> dict[str, Any]:
        """The table's count of applied steps, and its optimizer's columns."""
        self._expose(table)
        columns = {name: _alias(column) for name, column in self._columns[table].state.items()}
        return {"step": _alias(self.steps[table]), **columns}

    def update_of(self, table: int) -> Update | None:
        return self._columns[table].update

    def program_of(self, table: int) -> Program | None:
        update = self._columns[table].update
        return update.rule.program(DTYPES.index(self.tables[table].dtype)) if update else None

    def held(self) -> object:
        caches = self.caches
        return [columns.weight for columns in self._columns], caches and caches.held(), self.changes

    def watch(self, cursor: Cursor) -> None:
        """Has `cursor` follow all changes from now on. A GPU must have finished its steps."""
        self.will_change()
        if self.changes:
            self.changes.collect()
        else:
            self._record_changes([])
        assert self.changes
        self.changes.cursors = [*self.changes.cursors, cursor]

    def unwatch(self, cursor: Cursor) -> None:
        if self.changes:
            self.changes.cursors = [other for other in self.changes.cursors if other is not cursor]
            if not self.changes.cursors:
                self.changes, self._version = None, self._version + 1
                if self.storage:
                    self.storage.record_changes(False)

    def will_change(self, replaced: Iterable[int] = ()) -> None:
        """Comes before every change to rows. `replaced` are the tables of which any row may change unrecorded."""
        if self.changes:
            self.changes.prepare()
            for table in replaced:
                self.changes.note(table, None)

    def _record_changes(self, cursors: list[Cursor]) -> None:
        own = [table for table in range(len(self.tables)) if table not in self.stored and self._backend]
        flags = [array.zero_() for array in self._memory([((self.tables[table].rows,), torch.bool) for table in own])]
        self.changes = Changes(dict(zip(own, flags, strict=True)), self.storage.take_changed if self.storage else list)
        self.changes.cursors, self._version = cursors, self._version + 1
        if self.storage:
            self.storage.record_changes(True)

    def read(self, name: str, ids: Any) -> Tensor:
        table, ids = self.index(name), self._checked(name, ids)
        with self._exposed(table, ids, changing=False):
            weight = self._columns[table].weight
            return (weight.index_select(0, ids) if isinstance(weight, Tensor) else weight[ids]).to(self.device)

    def write(self, name: str, ids: Any, values: Any) -> None:
        table, ids = self.index(name), self._checked(name, ids)
        weight = self._columns[table].weight
        values = torch.as_tensor(values).detach().to(weight.device, weight.dtype)
        if values.shape != (len(ids), weight.shape[1]):
            raise BatchError(
                f"table {name!r} needs values of shape {(len(ids), weight.shape[1])}, not {tuple(values.shape)}"
            )
        if not (ids.diff() > 0).all():
            # Of an id's several values the last one counts, which a parallel scatter would leave to chance.
            ids, order = ids.sort(stable=True)
            last = ids.diff(append=ids.new_full((1,), -1)) != 0
            ids, values = ids[last], values[order[last]]
        if self.changes:
            self.will_change()
            self.changes.note(table, ids.cpu().numpy().copy())
        with self._exposed(table, ids, changing=True):
            if isinstance(weight, Tensor):
                weight.index_copy_(0, ids, values)
            else:
                weight[ids] = values

    def initialize(self, stored_too: bool = False) -> None:
        """Gives every weight the first value that the seed and its table's `init` define."""
        self.will_change(range(len(self.tables)))
        for index, table in enumerate(self.tables if self._backend else ()):
            if index not in self.stored:
                self._expose(index)
                (rule, values), record = initializer(table.init), self._record(index)
                options = torch.tensor(values, dtype=torch.float64, device=self.device)
                record["options"] = options.data_ptr()
                self.backend.fill(record, rule.program(DTYPES.index(table.dtype)))
            elif stored_too and self.storage:
                self.storage.restart(index, WEIGHT, Recipe.of(table, self.seed))

    def reseed(self, seed: int) -> None:
        self.will_change()
        self.seed, self._version = seed, self._version + 1

    def assign(self, tables: Iterable[int], update: Update) -> None:
        """Has `update` train `tables`. State that they already hold is kept, and the rest is added."""
        tables = list(tables)
        with self._rearranging(tables):
            for table in self.stored.intersection(tables):
                self._lay_out(table, update)
            self._add_state([(table, column) for table in tables for column in update.rule.columns[1:]])
            for table in tables:
                self._columns[table].update = update
            self._show_pinned()
            self._version += 1

    def release(self, tables: Iterable[int]) -> None:
        """Frees the tables of their optimizer and its state. A finalizer calls this, so it leaves caches alone."""
        self._note_steps()
        for table in tables:
            self._columns[table] = _Columns(self._columns[table].weight)
            self.steps[table].zero_()
        self._version += 1

    def trim(self) -> None:
        """Has a GPU's cache let go of the state that `release` has freed."""
        with self._rearranging(self.pinned):
            self._show_pinned()

    def commit(self) -> None:
        """Makes the stored tables last as they are now, with their state and their count of steps."""
        if self.storage and self.stored:
            with self.storage.flushed():
                self._note_steps()
                for shelf in self.storage.shelves:
                    if shelf.changed:
                        shelf.commit()

    def move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype], keep_values: bool) -> None:
        """Moves all columns. Without `keep_values`, they start afresh. The meta device commits and closes stores."""
        lasting = [table for table in self.tables if not isinstance(table.storage, Host | None)]
        if self._backend and (changed := [table.name for table in lasting if dtypes[table.dtype] != table.dtype]):
            raise ConfigError(f"table {changed[0]!r} is in a store, so its dtype cannot change")
        self.will_change(range(len(self.tables)) if device.type != "meta" else ())
        if self.changes:
            self.changes.collect()
        old, before = dict(vars(self)), self._columns
        with self._rearranging(range(len(self.tables))):
            self.commit() if device.type == "meta" else self._note_steps()
        for cursor in self.changes.cursors if self.changes and device.type == "meta" else ():
            cursor.before_close()
        try:
            self.tables = tuple(replace(table, dtype=dtypes[table.dtype]) for table in self.tables)
            self._version = self.version + 1
            self._use(device)
            self.resumable = {t for t in self.stored if not keep_values or t in old["resumable"] or before[t].update}
            self._columns, self.steps = [_Columns(weight) for weight in self._new_weights()], self._new_steps()
            self._show_pinned()
            if self.changes:
                self._record_changes(self.changes.cursors)
            for update in {columns.update for columns in before if columns.update}:
                self.assign([index for index, columns in enumerate(before) if columns.update is update], update)
            if not keep_values:
                self.initialize()
            elif self._backend:
                self.steps.copy_(old["steps"])
                for table, source, target in zip(self.tables, before, self._columns, strict=True):
                    if isinstance(table.storage, Host | None):
                        load_column(target.weight, source.weight)
                        for name, column in target.state.items():
                            load_column(column, source.state[name])
        except BaseException:
            if self.storage and self.storage is not old["storage"]:
                self.storage.close(but=old["storage"])
            vars(self).update(old)
            raise
        if old["storage"]:
            old["storage"].close(but=self.storage)
        for update in {columns.update for columns in before if columns.update}:
            update.options = self.new_options(len(update.options), update.options)
        self._version += 1

    def new_options(self, count: int, values: Tensor | None = None) -> Tensor:
        # Tables on the meta device keep real options, so that they survive `to_empty`.
        with torch.inference_mode(False):
            options = torch.zeros(count, dtype=torch.float64, device=self.device if self._backend else "cpu")
            return options if values is None else options.copy_(values)

    def records(self) -> np.ndarray:
        """The tables as kernels see them."""
        records, caches = np.concatenate([self._record(table) for table in range(len(self.tables))]), self.caches
        for table in self.stored | self.pinned if caches else ():
            assert caches
            caches.describe(table, records[table], list(self._columns[table].used()))
        return records

    def _record(self, index: int) -> np.ndarray:
        table, columns, records = self.tables[index], self._columns[index], np.zeros(1, TABLE)
        record, arrays = records[0], [array for array in columns.used().values() if isinstance(array, Tensor)]
        record["rows"], record["dim"], record["dtype"] = table.rows, table.dim, DTYPES.index(table.dtype)
        record["key"], record["step"] = noise.table_key(self.seed, table.name), self.steps.data_ptr() + 8 * index
        record["options"] = columns.update.options.data_ptr() if columns.update else 0
        if self.changes and index in self.changes.flags:
            record["changed"] = self.changes.flags[index].data_ptr()
        record["columns"][: len(arrays)] = [array.data_ptr() for array in arrays]
        record["strides"][: len(arrays)] = [array.stride(0) * array.itemsize for array in arrays]
        return records

    def _use(self, device: torch.device) -> None:
        """Decides where each table lives. On a CPU, host memory without a cache is just its own."""
        features = sum(len(table.poolings) for table in self.tables)
        self._backend = backend = None if device.type == "meta" else backend_for(device, features)
        self.device = torch.empty(0, device=device).device  # with its index filled in
        away = frozenset(index for index, table in enumerate(self.tables) if backend and table.storage is not None)
        on_host = frozenset(table for table in away if isinstance(self.tables[table].storage, Host))
        self.pinned = on_host if backend and backend.reaches_host else frozenset()
        self.stored = away - self.pinned if self.cache else away - on_host
        for index, table in enumerate(self.tables if backend else ()):
            if table.rows > MAX_ROWS and index not in self.stored:
                raise ConfigError(f"table {table.name!r} would lie whole in memory, so it can have {MAX_ROWS:,} rows")
        earlier, self.storage = self.storage, None
        if backend and (self.stored or self.pinned):
            from embank.engine.storage import Storage  # which imports Numba

            stored = sorted(self.stored)
            self.storage = Storage(self.tables, stored, backend, self.device, self.cache, self.seed, earlier)

    def _allocate(self, wanted: list[tuple[int, str, _Shape]]) -> list[Array]:
        """A column of the given name and shape for each table."""
        columns: dict[int, Array] = {}
        for on_host in (False, True):
            own = [n for n, (t, _, _) in enumerate(wanted) if t not in self.stored and (t in self.pinned) == on_host]
            columns.update(zip(own, self._memory([wanted[n][2] for n in own], on_host), strict=True))
        for number, (table, name, shape) in enumerate(wanted):
            if self.storage and table in self.stored:
                columns[number] = StoredColumn(self.storage, table, name, *shape)
        return [columns[number] for number in range(len(wanted))]

    def _memory(self, shapes: list[_Shape], on_host: bool = False) -> list[Tensor]:
        with torch.inference_mode(False):
            if self._backend is None:
                return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]
            return self._backend.allocate(shapes, on_host)

    def _new_steps(self) -> Tensor:
        return self._memory([((len(self.tables),), torch.int64)])[0].zero_()

    def _new_weights(self) -> list[Array]:
        return self._allocate([(n, WEIGHT, ((t.rows, t.dim), t.dtype)) for n, t in enumerate(self.tables)])

    def _add_state(self, wanted: list[tuple[int, Column]]) -> None:
        missing = [
            (table, column)
            for table, column in wanted
            if getattr(self._columns[table].state.get(column.name), "shape", None) != column.shape(self.tables[table])
        ]
        shapes = [(table, column.name, (column.shape(self.tables[table]), torch.float32)) for table, column in missing]
        for (table, column), array in zip(missing, self._allocate(shapes), strict=True):
            self._columns[table].state[column.name] = (
                array.fill_(column.initial) if isinstance(array, Tensor) else array
            )

    def _lay_out(self, table: int, update: Update) -> None:
        """Gives a stored table the columns of `update`."""
        assert self.storage
        entry, dim, afresh = self.storage.entry(table), self.tables[table].dim, False
        if self._columns[table].update is not update:
            afresh = table not in self.resumable or entry.optimizer != update.kind
            entry.optimizer, entry.step = update.kind, 0 if afresh else entry.step
            self.steps[table].fill_(entry.step)
            self.resumable.discard(table)
        state = [Field(one.name, 4 if one.per_row else 4 * dim, one.initial) for one in update.rule.columns[1:]]
        self.storage.lay_out(table, state, afresh)

    def _note_steps(self) -> None:
        if self.storage and (trained := [table for table in self.stored if self._columns[table].update]):
            steps = self.steps.tolist()
            for table in trained:
                entry = self.storage.entry(table)
                self.storage.shelf_of[table].changed |= entry.step != steps[table]
                entry.step = steps[table]

    def _show_pinned(self) -> None:
        if self.storage:
            self.storage.pinned = {table: list[Any](self._columns[table].used().values()) for table in self.pinned}

    def _rearranging(self, tables: Iterable[int]) -> AbstractContextManager[None]:
        if not self.storage or (self.stored | self.pinned).isdisjoint(tables):
            return nullcontext()
        if self.changes:
            self.will_change()
            self.changes.collect()
        return self.storage.rearranging()

    def _expose(self, table: int) -> None:
        if self.storage and table in self.pinned:
            self.storage.expose()

    def _exposed(self, table: int, ids: Tensor, changing: bool) -> AbstractContextManager[None]:
        return self.storage.exposed(table, ids, changing) if self.storage and table in self.pinned else nullcontext()

    def _checked(self, name: str, ids: Any) -> Tensor:
        index = self.index(name)
        ids, rows = as_indices("ids", ids).to(self._columns[index].weight.device, torch.int64), self.tables[index].rows
        bad = (ids < 0) | (ids >= rows)
        if bad.any():
            at = int(bad.nonzero()[0])
            raise IdError(f"id {int(ids[at])} at position {at} is outside table {name!r}, which has {rows} rows")
        return ids


def load_column(column: Array, source: Any) -> None:
    """Copies in a value of a state dict: a tensor, or an object with `shape` that streams itself by `copy_into`."""
    if isinstance(column, StoredColumn):
        column.copy_(source)
    elif isinstance(source, Tensor):
        column.copy_(source.detach())
    else:
        source.copy_into(column)


def _alias(column: Array) -> Array:
    return column if isinstance(column, StoredColumn) else alias(column)


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that nothing a caller does can move the original."""
    return tensor if tensor.is_meta else torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
