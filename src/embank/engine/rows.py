"""A module's tables: each is named columns of equal length, the weights first."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.cache.settings import Cache
from embank.engine import kept_maps
from embank.engine.columns import Array, Columns, Update, load_column, view_of
from embank.engine.placement import Placement, outlasts_module
from embank.errors import ConfigError, UsageError
from embank.ids.finders import Finder
from embank.ids.learner import Learner
from embank.kernels import Backend, allocate, backend_for, rng
from embank.kernels.arrays import TABLE
from embank.kernels.rules import Column, Program, initializer
from embank.stores.metadata import WEIGHT, Field, InitSpec
from embank.table import DTYPES, Table


class Rows(Placement):
    """The tables that an engine trains: their columns, id maps and counts of steps.

    Attributes:
        resumable: Stored tables whose next optimizer may go on from the state that the store has.
        maps: The id map of each table that has one.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        device: torch.device,
        seed: int,
        weights: list[Tensor] | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(tables, seed, cache)
        self._use(device, self._backend_for(device))
        self.resumable = set(self.stored)
        self.columns = [Columns(weight) for weight in weights or self._new_weights()]
        self.steps, self.maps = self._new_steps(), self._new_maps()
        self._show_pinned()
        self._reopen_maps()

    def weight(self, table: int) -> Any:
        """A live view of the weights: a tensor or, for a table in a store, a `StoredColumn`."""
        self._expose(table)
        return view_of(self.columns[table].weight)

    def at_rest(self, table: int) -> Array:
        """`weight` without emptying a GPU's cache. Read a pinned table's rows inside `storage.exposed`."""
        return view_of(self.columns[table].weight)

    def state(self, table: int) -> dict[str, Any]:
        """The table's count of applied steps, and its optimizer's columns."""
        self._expose(table)
        columns = {name: view_of(column) for name, column in self.columns[table].state.items()}
        return {"step": view_of(self.steps[table]), **columns}

    def update_of(self, table: int) -> Update | None:
        return self.columns[table].update

    def program_of(self, table: int) -> Program | None:
        update = self.columns[table].update
        return update.rule.program(DTYPES.index(self.tables[table].dtype)) if update else None

    def held(self) -> object:
        caches = self.caches
        return [columns.weight for columns in self.columns], caches and caches.held(), self.changes, self.maps

    def check_maps(self) -> None:
        """Raises if a store has a table's rows, but could not give its id map back."""
        for table, one in self.maps.items() if self.stored else ():
            if isinstance(one, Learner) and one.progress.orphaned:
                raise UsageError(
                    f"table {self.tables[table].name!r} was reopened without its id map "
                    f"({self._unread.get(table, 'it was saved so')}). Use embank.load to bring back rows and map, or "
                    "reset_parameters() to start afresh"
                )

    def learners(self) -> dict[int, Learner]:
        """The maps that change in training, by table."""
        return {table: one for table, one in self.maps.items() if isinstance(one, Learner)}

    def lasting_maps(self) -> dict[int, Learner]:
        """The maps that are kept in their tables' stores."""
        return {n: one for n, one in self.learners().items() if n in self.stored and outlasts_module(self.tables[n])}

    def initialize(self, stored_too: bool = False) -> None:
        """Gives the weights their first values. `stored_too` also restarts stored tables and id maps."""
        self.will_change(range(len(self.tables)))
        for index, table in enumerate(self.tables if self._backend else ()):
            if index not in self.stored:
                self._expose(index)
                (rule, values), record = initializer(table.init), self._record(index)
                options = torch.tensor(values, dtype=torch.float64, device=self.device)
                record["options"] = options.data_ptr()
                self.backend.fill(record, rule.program(DTYPES.index(table.dtype)))
            elif stored_too and self.storage:
                self.storage.restart(index, WEIGHT, InitSpec.of(table, self.seed))
            if stored_too and index in self.maps:  # otherwise the maps were only just built
                self.maps[index].reset()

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
                self.columns[table].update = update
            self._show_pinned()
            self._version += 1

    def release(self, tables: Iterable[int]) -> None:
        """Frees the tables of their optimizer and its state. A finalizer calls this, so it leaves caches alone."""
        self._note_steps()
        for table in tables:
            self.columns[table] = Columns(self.columns[table].weight)
            self.steps[table].zero_()
        self._version += 1

    def trim(self) -> None:
        """Makes a GPU's cache let go of the state that `release` has freed."""
        with self._rearranging(self.pinned):
            self._show_pinned()

    def commit(self) -> None:
        """Commits the stored tables, with their optimizer state, counts of steps and id maps."""
        if self.storage and self.stored:
            with self.storage.flushed():
                self._note_steps()
                for table, one in self.lasting_maps().items():
                    kept_maps.keep(self.storage.shelf_of[table], self.tables[table].name, one)
                for shelf in self.storage.shelves:
                    if shelf.changed:
                        shelf.commit()

    def abandon(self) -> None:
        """Stops the stores from taking rows or committing. Followers of the changes can read the rows once more."""
        for cursor in self.cursors:
            cursor.before_close()
        if self.storage:
            for table in self.stored:
                self.storage.abandon(table, "these tables were closed without a commit")

    def move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype], keep_values: bool) -> None:
        """Moves all columns. Without `keep_values`, they start afresh. The meta device commits and closes stores."""
        lasting = [table for table in self.tables if outlasts_module(table)]
        if self._backend and (changed := [table.name for table in lasting if dtypes[table.dtype] != table.dtype]):
            raise ConfigError(f"table {changed[0]!r} is in a store, so its dtype cannot change")
        self.will_change(range(len(self.tables)) if device.type != "meta" else ())
        if self.changes:
            self.changes.collect()
        old, before = dict(vars(self)), self.columns
        with self._rearranging(range(len(self.tables))):
            if device.type == "meta":
                self.commit()
            else:
                self._note_steps()
        for cursor in self.cursors if device.type == "meta" else ():
            cursor.before_close()
        try:
            self.tables = tuple(replace(table, dtype=dtypes[table.dtype]) for table in self.tables)
            self._version = self.version + 1
            self._use(device, self._backend_for(device))
            self.resumable = {t for t in self.stored if not keep_values or t in old["resumable"] or before[t].update}
            self.columns, self.steps = [Columns(weight) for weight in self._new_weights()], self._new_steps()
            self.maps = self._new_maps()
            self._show_pinned()
            if self.changes:
                self._record_changes(self.changes.cursors)
            for update in {columns.update for columns in before if columns.update}:
                self.assign([index for index, columns in enumerate(before) if columns.update is update], update)
            if not keep_values:
                self.initialize()
                self._reopen_maps()
            elif self._backend:
                self.steps.copy_(old["steps"])
                for index, one in self.maps.items():
                    one.load(old["maps"][index].state())
                for table, source, target in zip(self.tables, before, self.columns, strict=True):
                    if not outlasts_module(table):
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
            caches.describe(table, records[table], list(self.columns[table].used()))
        if self.maps:  # then every id passes through `rows_of`
            records["id_space"] = [table.rows for table in self.tables]
            for table, one in self.maps.items():
                one.describe(records[table])
        return records

    def _record(self, index: int) -> np.ndarray:
        table, columns, records = self.tables[index], self.columns[index], np.zeros(1, TABLE)
        record, arrays = records[0], [array for array in columns.used().values() if isinstance(array, Tensor)]
        record["rows"], record["dim"], record["dtype"] = table.rows, table.dim, DTYPES.index(table.dtype)
        record["key"], record["step"] = rng.table_key(self.seed, table.name), self.steps.data_ptr() + 8 * index
        record["first_id"], record["id_gap"] = table.numbering[0], table.numbering[1] - 1
        record["options"] = columns.update.options.data_ptr() if columns.update else 0
        if self.changes and index in self.changes.flags:
            record["changed"] = self.changes.flags[index].data_ptr()
        record["columns"][: len(arrays)] = [array.data_ptr() for array in arrays]
        record["strides"][: len(arrays)] = [array.stride(0) * array.itemsize for array in arrays]
        return records

    def _backend_for(self, device: torch.device) -> Backend | None:
        return None if device.type == "meta" else backend_for(device, sum(len(table.poolings) for table in self.tables))

    def _new_maps(self) -> dict[int, Finder]:
        return {n: t.ids.build(t.rows, self.device, self._backend) for n, t in enumerate(self.tables) if t.ids}

    def _reopen_maps(self) -> None:
        self._unread: dict[int, str] = {}  # by table, why its map could not be read
        for table, one in self.lasting_maps().items():
            assert self.storage
            shelf, name = self.storage.shelf_of[table], self.tables[table].name
            if table in self.storage.reopened and (problem := kept_maps.restore(shelf, name, one)):
                self._unread[table], one.progress.orphaned = problem, 1

    def _new_steps(self) -> Tensor:
        return allocate(self._backend, [((len(self.tables),), torch.int64)])[0].zero_()

    def _new_weights(self) -> list[Array]:
        return self._allocate([(n, WEIGHT, ((t.rows, t.dim), t.dtype)) for n, t in enumerate(self.tables)])

    def _add_state(self, wanted: list[tuple[int, Column]]) -> None:
        missing = [
            (table, column)
            for table, column in wanted
            if getattr(self.columns[table].state.get(column.name), "shape", None) != column.shape(self.tables[table])
        ]
        shapes = [(table, column.name, (column.shape(self.tables[table]), torch.float32)) for table, column in missing]
        for (table, column), array in zip(missing, self._allocate(shapes), strict=True):
            self.columns[table].state[column.name] = array.fill_(column.initial) if isinstance(array, Tensor) else array
            self.columns[table].initials[column.name] = column.initial

    def _lay_out(self, table: int, update: Update) -> None:
        """Gives a stored table the columns of `update`."""
        assert self.storage
        entry, dim, afresh = self.storage.entry(table), self.tables[table].dim, False
        if self.columns[table].update is not update:
            afresh = table not in self.resumable or entry.optimizer != update.kind
            entry.optimizer, entry.step = update.kind, 0 if afresh else entry.step
            self.steps[table].fill_(entry.step)
            self.resumable.discard(table)
        state = [Field(one.name, 4 if one.per_row else 4 * dim, one.initial) for one in update.rule.columns[1:]]
        self.storage.lay_out(table, state, afresh)

    def _note_steps(self) -> None:
        """Copies the counts of steps to the stores' entries, for the next commit."""
        if self.storage and (trained := [table for table in self.stored if self.columns[table].update]):
            steps = self.steps.tolist()
            for table in trained:
                entry = self.storage.entry(table)
                self.storage.shelf_of[table].changed |= entry.step != steps[table]
                entry.step = steps[table]

    def _show_pinned(self) -> None:
        """Tells the storage which columns a GPU's cache has to cover."""
        if self.storage:
            self.storage.pinned = {table: list[Any](self.columns[table].used().values()) for table in self.pinned}
