"""Records which rows have changed, for any number of followers. Nothing is recorded while there is none.

An update sets one byte for each row that it writes. In a store, whose ids are too many for that, the cache keeps the
flag with the slot. `write` and its like name their rows themselves.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import new_lock
from embank.cache.caches import CacheSet
from embank.cache.id_set import IdSet
from embank.kernels import Backend, Shape, allocate
from embank.tables.storage import Location, TableStorage

Hook = Callable[[], object]


class Cursor:
    """The changes that one follower, such as a publisher, has yet to take, and the calls that it wants.

    Args:
        before_change: Called before any row changes or moves. It may wait for a copy of the rows to end.
        after_step: Called once every optimizer of a step has run.
        before_backward: Called before a lookup's gradient is kept, and so before any optimizer's next step.
        before_close: Called when the rows are about to be freed, and can still be read.
        purge: Called to have it remove all that it has kept of earlier rows.

    Attributes:
        is_reading: Says whether it may go on reading rows after `before_change`, as a snapshot's scan does.
    """

    def __init__(
        self,
        before_change: Hook,
        after_step: Hook,
        before_close: Hook = lambda: None,
        before_backward: Hook = lambda: None,
        purge: Hook = lambda: None,
    ) -> None:
        self.before_change, self.after_step = before_change, after_step
        self.before_close, self.before_backward, self.purge = before_close, before_backward, purge
        self.is_reading: Callable[[], bool] = lambda: False
        self.rows: dict[int, IdSet | None] = {}  # by table; None stands for all of its rows


class ChangeLog:
    """The record of one `TableSet`'s changes. It gives each table that is not in a store its byte per row."""

    def __init__(self, storages: Sequence[TableStorage], backend: Backend | None, caches: CacheSet | None) -> None:
        self.cursors: list[Cursor] = []
        self._caches, self._lock = caches, new_lock()
        self._flagged = {n: one for n, one in enumerate(storages) if backend and one.location is not Location.STORE}
        shapes: list[Shape] = [((storage.table.rows,), torch.bool) for storage in self._flagged.values()]
        for storage, flags in zip(self._flagged.values(), allocate(backend, shapes), strict=True):
            storage.changed = flags.zero_()
        if caches:
            caches.record_changes(True)

    def close(self) -> None:
        for storage in self._flagged.values():
            storage.changed = None
        if self._caches:
            self._caches.record_changes(False)

    def note(self, table: int, rows: np.ndarray | None, rising: bool = False) -> None:
        """Records these rows of a table, or all if None. `rising` promises that they are sorted and distinct."""
        with self._lock:
            for cursor in self.cursors:
                if rows is None:
                    cursor.rows[table] = None
                elif (own := cursor.rows.setdefault(table, IdSet())) is not None:
                    own.add(rows, rising)

    def collect(self) -> None:
        """Moves the flags to the cursors. No update may run meanwhile, and on a GPU it waits for the current stream."""
        with self._lock:
            for table, storage in self._flagged.items():
                if (flags := storage.changed) is not None and len(rows := _take_set(flags)):
                    self.note(table, rows, rising=True)
            for table, rows in self._caches.take_changed() if self._caches else ():
                self.note(table, rows, rising=True)

    def take(self, cursor: Cursor) -> dict[int, np.ndarray | None]:
        """For each table that has changed since the last call: its sorted rows, or None for all. See `collect`."""
        with self._lock:
            self.collect()
            taken, cursor.rows = cursor.rows, {}
        return {table: None if rows is None else rows.sorted() for table, rows in sorted(taken.items())}


def _take_set(flags: Tensor) -> np.ndarray:
    if flags.is_cpu:  # torch would start a team of threads, which a background thread must not
        rows = np.flatnonzero(array := flags.numpy())
        array[rows] = False
        return rows
    there = torch.nonzero(flags)[:, 0]
    flags.index_fill_(0, there, False)
    return there.cpu().numpy()
