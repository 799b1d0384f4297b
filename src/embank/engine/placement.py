"""Where a module's tables live, and who must be told before their rows change."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from embank.cache.settings import Cache
from embank.engine.changes import Changes, Cursor
from embank.engine.columns import Array
from embank.engine.memory import Memory
from embank.engine.stored_column import StoredColumn
from embank.errors import ConfigError
from embank.kernels import Backend, Shape, allocate, resolved
from embank.stores import Host
from embank.table import MAX_ROWS, Table

if TYPE_CHECKING:
    from embank.cache.caches import Caches
    from embank.engine.storage import Storage


class Placement(Memory):
    """The part of `Rows` that knows of devices and stores. `version` changes with any address or rule.

    Attributes:
        stored: The tables whose columns are in a store.
        pinned: Those whose columns are in host memory that a GPU reads.
    """

    def __init__(self, tables: Sequence[Table], seed: int, cache: Cache | None) -> None:
        self.tables, self.seed, self.cache, self._version = tuple(tables), seed, cache, 0
        self.storage: Storage | None = None
        self.changes: Changes | None = None

    @property
    def version(self) -> int:
        return self._version + self.storage.version if self.storage else self._version

    @property
    def caches(self) -> "Caches | None":
        return self.storage.caches if self.storage else None

    @property
    def cursors(self) -> list[Cursor]:
        """One for each follower of the changes."""
        return self.changes.cursors if self.changes else []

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
        """Call it before every change to rows. In the tables `replaced`, any row may change unrecorded."""
        if self.changes:
            self.changes.prepare()
            for table in replaced:
                self.changes.note(table, None)

    def _record_changes(self, cursors: list[Cursor]) -> None:
        own = [table for table in range(len(self.tables)) if table not in self.stored and self._backend]
        shapes: list[Shape] = [((self.tables[table].rows,), torch.bool) for table in own]
        flags = [array.zero_() for array in allocate(self._backend, shapes)]
        self.changes = Changes(dict(zip(own, flags, strict=True)), self.storage.take_changed if self.storage else list)
        self.changes.cursors, self._version = cursors, self._version + 1
        if self.storage:
            self.storage.record_changes(True)

    def _use(self, device: torch.device, backend: Backend | None) -> None:
        """Decides where each table lives. On a CPU, a `Host` table without a cache is a plain one."""
        self._backend, self.device = backend, resolved(device)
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

    def _allocate(self, wanted: list[tuple[int, str, Shape]]) -> list[Array]:
        """A column of the given name and shape for each table."""
        columns: dict[int, Array] = {}
        for on_host in (False, True):
            own = [n for n, (t, _, _) in enumerate(wanted) if t not in self.stored and (t in self.pinned) == on_host]
            columns.update(zip(own, allocate(self._backend, [wanted[n][2] for n in own], on_host), strict=True))
        for number, (table, name, shape) in enumerate(wanted):
            if self.storage and table in self.stored:
                columns[number] = StoredColumn(self.storage, table, name, *shape)
        return [columns[number] for number in range(len(wanted))]

    def _rearranging(self, tables: Iterable[int]) -> AbstractContextManager[None]:
        """A context in which the columns of `tables` can be replaced, as no cache holds their rows."""
        if not self.storage or (self.stored | self.pinned).isdisjoint(tables):
            return nullcontext()
        if self.changes:
            self.will_change()
            self.changes.collect()
        return self.storage.rearranging()

    def _expose(self, table: int) -> None:
        if self.storage and table in self.pinned:
            self.storage.expose()

    def exposed(self, table: int, ids: Tensor, changing: bool) -> AbstractContextManager[None]:
        """A context in which these rows of a pinned table are current in host memory. See `Storage.exposed`."""
        return self.storage.exposed(table, ids, changing) if self.storage and table in self.pinned else nullcontext()


def outlasts_module(table: Table) -> bool:
    """Whether its rows are in a store that is still there after the module has gone."""
    return not isinstance(table.storage, Host | None)
