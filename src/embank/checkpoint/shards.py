"""Values that were saved in pieces, a table's shards or a DTensor's chunks, and resharding a table as it is loaded."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embank.formats.tensor_file import FileTensor
from embank.ids.state import SavedMap
from embank.ids.trainable import NEW_ROW, UNUSED_ROW, TrainableIdIndex
from embank.kernels.arrays import CONTIGUOUS, prefix_sums
from embank.stores.metadata import WEIGHT, InitSpec, StoredTable
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import ShardSpec
from embank.tables.table_set import TableSet

Fresh = Callable[[np.ndarray], np.ndarray]


class Mismatch(Exception):
    """Why a checkpoint does not fit. `load` adds the path."""


class FileRows(RowSource):
    """A column of a table that was saved from memory. Verify its file first."""

    def __init__(self, tensor: FileTensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def read(self, rows: np.ndarray) -> np.ndarray:
        tensor = self._tensor
        if rows[-1] - rows[0] + 1 == len(rows):
            values = np.empty((len(rows), tensor.nbytes // len(self)), np.uint8)
            tensor.file.shared.read_into(values.ravel(), tensor.offset + int(rows[0]) * values.shape[1])
            return values
        # Mapped anew each time, so that the pages read so far do not count against the process.
        pages = mmap.mmap(tensor.file.shared.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, tensor.nbytes, tensor.offset).reshape(len(self), -1).take(rows, 0)


def saved_rows(column: FileTensor | RowSource) -> RowSource:
    return FileRows(column) if isinstance(column, FileTensor) else column


class ShardedRows(RowSource):
    """A column's saved `shards`, one after another, or the selection `rows` of them. Verify their files first.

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
        self._sources = list(map(saved_rows, shards))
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
        """The numbers of the shards that it reads."""
        rows = self._rows
        if isinstance(rows, range):
            return np.flatnonzero((self._bounds[:-1] < rows.stop) & (self._bounds[1:] > rows.start)).tolist()
        return list(range(len(self.shards)))

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.read_beside(rows, {})

    def read_beside(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        saved = rows + self._rows.start if isinstance(self._rows, range) else self._rows[rows]
        result = np.zeros((len(rows), self.shape[1:].numel() * self.dtype.itemsize), np.uint8)
        order = saved.argsort(kind="stable")
        ends = saved[order].searchsorted(self._bounds)
        for shard in np.flatnonzero(np.diff(ends)):
            positions = order[ends[shard] : ends[shard + 1]]
            result[positions] = self._sources[shard].read_beside(saved[positions] - self._bounds[shard], fetched)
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


class Resharder:
    """Picks this process's rows out of a saved table, however that was sharded, and moves its id map along.

    `weights` and `id_map` are the checkpoint's values, unread. `init` gives the first values that it was saved with.
    """

    def __init__(self, tables: TableSet, table: int, weights: Any, id_map: Mapping[str, Any], init: InitSpec) -> None:
        self._storage, self._id_map, self.init = tables.storage(table), id_map, init
        sharding, self._own = tables.sharding, tables.declared[table]
        self._spec = sharding.specs[table] if sharding else ShardSpec(self._own, 1)
        self._shard, self._count = sharding.shards[table] if sharding else 0, len(shards_of(weights))
        self._sizes = tuple(shard.shape[0] for shard in shards_of(weights) if getattr(shard, "shape", None))
        self._is_alike = self._sizes == tuple(np.diff(self._spec.bounds))

    def other_division(self) -> ShardSpec | None:
        """How the table must be divided to keep all saved rows, unless it is so already."""
        spec = self._spec
        if spec.rule == CONTIGUOUS or spec.count == 1 or self._is_alike or sum(self._sizes) != spec.table.rows:
            return None
        if self._count == spec.count:
            return replace(spec, sizes=self._sizes)
        old = ShardSpec(spec.table, self._count)
        with self._saved_map() as saved:
            shards = (spec.locate(old.whole_ids(shard, ids))[0] for shard, ids in enumerate(saved.held_ids()))
            wanted = spec.holding(np.sum([own.bincount(minlength=spec.count).numpy() for own in shards], 0).tolist())
        return None if np.array_equal(wanted.bounds, spec.bounds) else wanted

    def column(self, name: str, saved: Any) -> Any:
        """Its rows of the weights, or of some optimizer state. What does not fit is left for the caller to refuse."""
        if getattr(saved, "shape", ())[:1] != (self._spec.table.rows,):
            return saved
        shards = shards_of(saved)
        if self._is_alike and len(shards) == self._spec.count:
            column = shards[self._shard]
            shards = [column]
        elif self._spec.rule == CONTIGUOUS:
            column = ShardedRows(shards, self._spec.rows(self._shard), None, self._own.numbering)
            shards = [shards[shard] for shard in column.needed]
        else:
            column = ShardedRows(shards, self._resharded[0], self._fresh(name), self._own.numbering)
        for shard in shards:
            if isinstance(shard, StoreRows):
                cast(Any, shard.store).open()  # a rank indexes only the `SavedStore`s that it reads
        return column

    def id_map(self, prefix: str) -> dict[str, Any]:
        """Its arrays of the id map, by state-dict key."""
        return {
            f"{prefix}{label}.{name}": self._map_array(name, saved)
            for label, arrays in self._id_map.items()
            for name, saved in arrays.items()
        }

    def _map_array(self, name: str, saved: Any) -> Any:
        if self._spec.rule == CONTIGUOUS:
            return saved
        return shards_of(saved)[self._shard] if self._is_alike else self._resharded[1][name]

    @cached_property
    def _resharded(self) -> tuple[np.ndarray, Mapping[str, Any], np.ndarray]:
        """The saved row of each of its own, its id map's state, and each row's id."""
        index, new, old = self._storage.index, self._spec, ShardSpec(self._spec.table, self._count)
        assert isinstance(index, TrainableIdIndex)

        def localize(shard: int, ids: Tensor) -> tuple[Tensor, Tensor]:
            shards, ids = new.locate(old.whole_ids(shard, ids))
            return shards == self._shard, ids

        with self._saved_map() as saved:
            return index.reshard(saved.states(), localize, lambda total: new.share(total, self._shard))

    @contextlib.contextmanager
    def _saved_map(self) -> Iterator[SavedMap]:
        """A context for reading it, in which any flaw raises `Mismatch`."""
        index, table = self._storage.index, self._spec.table
        assert index
        arrays = {name: shards_of(array) for found in self._id_map.values() for name, array in found.items()}
        try:
            saved = SavedMap({index.label: arrays}, table.rows)
            if (id_space := getattr(saved.declared, "id_space", None)) != table.id_limit:
                raise ValueError(f"it was saved with {id_space} ids")
            yield saved
        except (ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise Mismatch(f"the id map of table {table.name!r} does not fit: {error}") from error

    def _fresh(self, name: str) -> Fresh:
        """What gives the first values of rows that an id did not have before."""
        if name == WEIGHT:
            init, ids = self.init, self._resharded[2]
            return lambda rows: init.weights(ids[rows])
        storage = self._storage
        width = storage.state[name].shape[1:].numel() if name in storage.state else 1
        return lambda rows: np.full((len(rows), width), storage.initials.get(name, 0), np.float32).view(np.uint8)


@dataclass(eq=False)
class ChunkedTensor:
    """A saved DTensor, as under FSDP. `chunks` are by their offsets, and fill `shape`."""

    shape: tuple[int, ...]
    chunks: dict[tuple[int, ...], FileTensor]

    def __post_init__(self) -> None:
        sizes = [math.prod(chunk.shape) for chunk in self.chunks.values()]
        inside = all(
            0 <= start <= whole - size
            for offsets, chunk in self.chunks.items()
            for start, size, whole in zip(offsets, chunk.shape, self.shape, strict=True)
        )
        alike = len({chunk.dtype for chunk in self.chunks.values()}) == 1
        if not (inside and alike and sum(sizes) == math.prod(self.shape) and self._form_a_grid()):
            raise ValueError("its chunks do not make up a tensor")

    def _form_a_grid(self) -> bool:
        """As those of a DTensor do. Then none overlap."""
        for axis in range(len(self.shape)):
            spans = sorted({(at[axis], at[axis] + chunk.shape[axis]) for at, chunk in self.chunks.items()})
            if any(end > start for (_, end), (start, _) in pairwise(spans)):
                return False
        return True

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.chunks.values())).dtype

    def read(self) -> Tensor:
        """A verified copy on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for offsets, chunk in self.chunks.items():
            box_of(tensor, offsets, chunk.shape).copy_(chunk.read())
        return tensor


def box_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
