"""The columns of a table that was saved in shards, and the rows of them that one process takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embank.checkpoint.stores import DenseColumn, SavedColumn
from embank.engine.stored_column import LazyColumn, RecordColumn
from embank.formats.tensor_file import FileTensor
from embank.kernels.arrays import prefix_sums
from embank.stores.metadata import StoredTable

FRESH, UNUSED = -1, -2  # in place of a saved row: one that starts afresh, and one that no id has

Fresh = Callable[[np.ndarray], np.ndarray]


class Picked(LazyColumn):
    """Some `rows` of the `shards`, which are counted one after another. Verify their files first.

    Attributes:
        fresh: Gives the bytes of those of its own rows that are `FRESH`.
    """

    def __init__(
        self,
        shards: Sequence[FileTensor | SavedColumn],
        rows: range | np.ndarray | None = None,
        fresh: Fresh | None = None,
        numbering: tuple[int, int] = (0, 1),
    ) -> None:
        if len({(shard.shape[1:], shard.dtype) for shard in shards if shard.shape}) != 1:
            raise ValueError("its shards are not alike")
        self.shards, self._bounds = list(shards), prefix_sums(np.array([shard.shape[0] for shard in shards]))
        self._columns: list[Any] = [DenseColumn(shard) if isinstance(shard, FileTensor) else shard for shard in shards]
        self._rows, self._fresh, self._numbering = range(self._bounds[-1]) if rows is None else rows, fresh, numbering
        LazyColumn.__init__(self, shards[0].name, (len(self._rows), *shards[0].shape[1:]), shards[0].dtype)

    @property
    def needed(self) -> list[int]:
        """The shards that it reads."""
        rows = self._rows
        if isinstance(rows, range):
            return np.flatnonzero((self._bounds[:-1] < rows.stop) & (self._bounds[1:] > rows.start)).tolist()
        return list(range(len(self.shards)))

    def read(self, ids: np.ndarray) -> np.ndarray:
        rows = ids + self._rows.start if isinstance(self._rows, range) else self._rows[ids]
        result = np.zeros((len(ids), self.shape[1:].numel() * self.dtype.itemsize), np.uint8)
        order = rows.argsort(kind="stable")
        ends = rows[order].searchsorted(self._bounds)
        for shard in np.flatnonzero(np.diff(ends)):
            places = order[ends[shard] : ends[shard + 1]]
            result[places] = self._columns[shard].read(rows[places] - self._bounds[shard])
        if self._fresh and (fresh := rows == FRESH).any():
            result[fresh] = self._fresh(ids[fresh])
        return result


class PickedRecords(Picked, RecordColumn):
    """The same from stores, so that only written rows need to move."""

    @property
    def entry(self) -> StoredTable:
        entry, (first_id, id_step) = self._columns[0].entry, self._numbering
        return replace(entry, rows=len(self), init=entry.init._replace(first_id=first_id, id_step=id_step))

    def _written(self) -> Iterator[np.ndarray]:
        if not isinstance(rows := self._rows, range):
            yield np.flatnonzero(rows != UNUSED)
            return
        for shard in self.needed:
            for ids in self._columns[shard].written():
                own = np.sort(ids.numpy()) + (self._bounds[shard] - rows.start)
                yield own[(own >= 0) & (own < len(rows))]


def picked(shards: Sequence[Any], *choice: Any) -> Picked:
    if not all(isinstance(shard, FileTensor | SavedColumn) for shard in shards):
        raise ValueError("a shard is no tensor")
    return (PickedRecords if all(isinstance(shard, SavedColumn) for shard in shards) else Picked)(shards, *choice)


def shards_of(column: Any) -> list[Any]:
    return column.shards if isinstance(column, Picked) else [column]
