"""A table that was saved in shards, and the rows of it that one process takes, however it is divided now."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from embank.checkpoint.stores import FileRows, SavedStore
from embank.formats.tensor_file import FileTensor
from embank.ids.state import SavedMap
from embank.ids.trainable import NEW_ROW, UNUSED_ROW, TrainableIdIndex
from embank.kernels.arrays import CONTIGUOUS, prefix_sums
from embank.stores.metadata import WEIGHT, InitSpec
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import ShardSpec
from embank.tables.table_set import TableSet

Fresh = Callable[[np.ndarray], np.ndarray]


class Mismatch(Exception):
    """Why a checkpoint does not fit. `load` adds the path."""


class ShardedRows(RowSource):
    """Some `rows` of saved `shards`, which are counted one after another. Verify their files first.

    Args:
        fresh: Gives the bytes of those of its own rows that are `NEW_ROW`.
        numbering: As in `Table.numbering`, for the rows that a store never had.
    """

    def __init__(
        self,
        shards: Sequence[Any],
        rows: range | np.ndarray | None = None,
        fresh: Fresh | None = None,
        numbering: tuple[int, int] = (0, 1),
    ) -> None:
        if not all(isinstance(shard, FileTensor | StoreRows) for shard in shards):
            raise ValueError("a shard is no tensor")
        if len({(shard.shape[1:], shard.dtype) for shard in shards if shard.shape}) != 1:
            raise ValueError("its shards are not alike")
        self.shards, self._bounds = list(shards), prefix_sums(np.array([shard.shape[0] for shard in shards]))
        self._sources = [FileRows(shard) if isinstance(shard, FileTensor) else shard for shard in shards]
        self._rows, self._fresh, self._numbering = range(self._bounds[-1]) if rows is None else rows, fresh, numbering
        super().__init__((len(self._rows), *shards[0].shape[1:]), shards[0].dtype)

    @property
    def start(self) -> InitSpec | float | None:
        if any(source.start is None for source in self._sources):
            return None
        start, (first_id, id_step) = self._sources[0].start, self._numbering
        return start._replace(first_id=first_id, id_step=id_step) if isinstance(start, InitSpec) else start

    @property
    def needed(self) -> list[int]:
        """The shards that it reads."""
        rows = self._rows
        if isinstance(rows, range):
            return np.flatnonzero((self._bounds[:-1] < rows.stop) & (self._bounds[1:] > rows.start)).tolist()
        return list(range(len(self.shards)))

    def read(self, rows: np.ndarray) -> np.ndarray:
        saved = rows + self._rows.start if isinstance(self._rows, range) else self._rows[rows]
        result = np.zeros((len(rows), self.shape[1:].numel() * self.dtype.itemsize), np.uint8)
        order = saved.argsort(kind="stable")
        ends = saved[order].searchsorted(self._bounds)
        for shard in np.flatnonzero(np.diff(ends)):
            positions = order[ends[shard] : ends[shard + 1]]
            result[positions] = self._sources[shard].read(saved[positions] - self._bounds[shard])
        if self._fresh and (fresh := saved == NEW_ROW).any():
            result[fresh] = self._fresh(rows[fresh])
        return result

    def _written(self) -> Iterator[np.ndarray]:
        if not isinstance(rows := self._rows, range):
            yield np.flatnonzero(rows != UNUSED_ROW)
            return
        for shard in self.needed:
            for written in self._sources[shard].written_rows():
                own = written + (self._bounds[shard] - rows.start)
                yield own[(own >= 0) & (own < len(rows))]

    def _spans(self, count: int) -> Iterator[slice]:
        return self._sources[0]._spans(count)


def shards_of(column: Any) -> list[Any]:
    return column.shards if isinstance(column, ShardedRows) else [column]


class Share:
    """This process's share of a saved table. `weights` and `saved_map` are the checkpoint's values, unread."""

    def __init__(self, tables: TableSet, table: int, weights: Any, saved_map: Mapping[str, Any], seed: int) -> None:
        self._storage, self._saved_map, self._seed = tables.storage(table), saved_map, seed
        sharding, self._own = tables.sharding, tables.declared[table]
        self._split = sharding.specs[table] if sharding else ShardSpec(self._own, 1)
        self._shard, self._count = sharding.shards[table] if sharding else 0, len(shards_of(weights))

    def column(self, name: str, saved: Any) -> Any:
        """Of the weights, or of a column of the optimizer's. What does not fit is left for the caller to refuse."""
        if getattr(saved, "shape", ())[:1] != (self._split.table.rows,):
            return saved
        shards = shards_of(saved)
        if len(shards) == self._split.count:
            column = shards[self._shard]
            shards = [column]
        elif self._split.rule == CONTIGUOUS:
            column = ShardedRows(shards, self._split.rows(self._shard), None, self._own.numbering)
            shards = [shards[shard] for shard in column.needed]
        else:
            column = ShardedRows(shards, self._resharded[0], self._fresh(name), self._own.numbering)
        for shard in shards:
            if isinstance(shard, StoreRows) and isinstance(shard.store, SavedStore):
                shard.store.open()
        return column

    def map_array(self, name: str) -> Any:
        saved = self._saved_map[name]
        if self._split.rule == CONTIGUOUS:
            return saved
        return shards_of(saved)[self._shard] if self._count == self._split.count else self._resharded[1][name]

    @cached_property
    def _resharded(self) -> tuple[np.ndarray, Mapping[str, Any], np.ndarray]:
        """The saved row of each of its own, its id map's state, and each row's id."""
        index, new, old = self._storage.index, self._split, ShardSpec(self._split.table, self._count)
        assert isinstance(index, TrainableIdIndex)

        def localize(shard: int, ids: Tensor) -> tuple[Tensor, Tensor]:
            shards, ids = new.locate(old.whole_ids(shard, ids))
            return shards == self._shard, ids

        try:
            saved = SavedMap(
                {index.label: {name: shards_of(one) for name, one in self._saved_map.items()}}, new.table.rows
            )
            if (id_space := getattr(saved.declared, "id_space", None)) != new.table.id_limit:
                raise ValueError(f"it was saved with {id_space} ids")
            return index.reshard(saved.states(), localize, lambda total: new.share(total, self._shard))
        except (ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise Mismatch(f"the id map of table {self._own.name!r} does not fit: {error}") from error

    def _fresh(self, name: str) -> Fresh:
        if name == WEIGHT:
            init, ids = InitSpec.of(self._own, self._seed), self._resharded[2]
            return lambda rows: init.weights(ids[rows])
        storage = self._storage
        width = storage.state[name].shape[1:].numel() if name in storage.state else 1
        return lambda rows: np.full((len(rows), width), storage.initials.get(name, 0), np.float32).view(np.uint8)
