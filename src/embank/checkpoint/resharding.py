"""Fits a saved table to a live one, which may have other shards, more rows or, in a warm start, any size and id map."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embank.checkpoint.shards import FileRows, Mismatch, ShardedRows, saved_rows, shards_of
from embank.ids import Dynamic, Hashed, Pruned
from embank.ids.resizing import Fitted, HeldIds, RowMoves, adopted, check_sightings, held_in, resized
from embank.ids.state import SavedMap
from embank.ids.trainable import NEW_ROW, UNUSED_ROW, TrainableIdIndex
from embank.kernels.arrays import CONTIGUOUS
from embank.stores.metadata import WEIGHT, InitSpec, StoredTable
from embank.table import DTYPES, Table
from embank.tables.row_source import RowSource, StoreRows, bytes_of
from embank.tables.sharding import ShardSpec
from embank.tables.table_set import TableSet

Start = InitSpec | float


class MovedRows(RowSource):
    """A column of `count` rows that `moves` takes from `source`. It has the dtype of `fresh`, or float32.

    Args:
        fresh: Gives the rows that `moves` names as `NEW_ROW`.
        start: Gives those that it does not name, and the unwritten rows of `source` too. Without it, `fresh` gives the
            former, and all kept rows count as written.
    """

    def __init__(self, source: RowSource, count: int, moves: RowMoves, fresh: Start, start: Start | None) -> None:
        dtype = DTYPES[fresh.dtype] if isinstance(fresh, InitSpec) else torch.float32
        super().__init__((count, *source.shape[1:]), dtype)
        self._source, self._moves, self._fresh = source, moves, fresh
        self._start, self._is_sparse = fresh if start is None else start, start is not None

    @property
    def start(self) -> Start:
        return self._start

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.read_beside(rows, {})

    def read_beside(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        moves = self._moves
        span = slice(*moves.rows.searchsorted([rows[0], rows[-1] + 1]))
        if span.start == span.stop and rows[-1] < moves.kept:
            return self._saved(rows, fetched)
        if span.start == span.stop and rows[0] >= moves.kept:
            return self._first(self._start, rows)
        sources, ids = np.where(rows < moves.kept, rows, UNUSED_ROW), rows.copy()
        if span.start < span.stop:
            at = moves.rows.searchsorted(rows).clip(max=span.stop - 1)
            named = moves.rows[at] == rows
            sources[named], ids[named] = moves.sources[at[named]], moves.ids[at[named]]
        result = np.empty((len(rows), self.shape[1:].numel() * self.dtype.itemsize), np.uint8)
        for mark, start in (UNUSED_ROW, self._start), (NEW_ROW, self._fresh):
            if len(at := np.flatnonzero(sources == mark)):
                result[at] = self._first(start, (ids if mark == NEW_ROW else rows)[at])
        if len(at := np.flatnonzero(sources >= 0)):
            at = at[sources[at].argsort(kind="stable")]
            result[at] = self._saved(sources[at], fetched)
        return result

    def copy_into(self, tensor: Tensor) -> None:
        tensor, moves, done = tensor.detach(), self._moves, 0
        if isinstance(self._source, FileRows) and self._source.dtype == tensor.dtype:
            self._source.fill_first(tensor[: (done := moves.kept)])
        for rows, values in self.chunks(self.batches(moves.rows[moves.rows < done])):
            tensor[torch.from_numpy(rows)] = self._as_tensor(values, self.dtype).to(tensor)
        for span in self._spans(len(self) - done):
            rows = np.arange(done + span.start, done + span.stop)
            tensor[done:][span].copy_(self._as_tensor(self.read(rows), self.dtype))

    def _saved(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        values, dtype = self._source.read_beside(rows, fetched), self._source.dtype
        return values if dtype == self.dtype else bytes_of(self._as_tensor(values, dtype).to(self.dtype))

    def _first(self, start: Start, ids: np.ndarray) -> np.ndarray:
        if isinstance(start, InitSpec):
            return start.weights(ids)
        return np.full((len(ids), self.shape[1:].numel()), start, np.float32).view(np.uint8)

    def _as_tensor(self, values: np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).view(dtype).view(-1, *self.shape[1:])

    def _written(self) -> Iterator[np.ndarray]:
        moves = self._moves
        every = (np.arange(span.start, span.stop) for span in self._spans(moves.kept))
        for rows in self._source.written_rows() if moves.kept and self._is_sparse else every:
            rows = rows[rows < moves.kept]
            if len(rows) and len(moves.rows):
                rows = rows[moves.rows[moves.rows.searchsorted(rows).clip(max=len(moves.rows) - 1)] != rows]
            yield rows
        yield moves.rows

    def _spans(self, count: int) -> Iterator[slice]:
        return self._source._spans(count)


class Resharder:
    """Picks this process's rows out of a saved table, however that was sharded, and moves its id map along.

    `weights` and `id_map` are the checkpoint's values, unread.

    Args:
        init: Gives the first values of the rows that the checkpoint lacks.
        by_id: Lets the saved table have any number of rows, dtype and id map. Otherwise it can only have fewer rows.
    """

    def __init__(
        self, tables: TableSet, table: int, weights: Any, id_map: Mapping[str, Any], init: InitSpec, by_id: bool = False
    ) -> None:
        self._storage, self._weights, self._id_map, self.init = tables.storage(table), weights, id_map, init
        sharding, self._own, self._by_id = tables.sharding, tables.declared[table], by_id
        spec = self._spec = sharding.specs[table] if sharding else ShardSpec(self._own, 1)
        self._shard, self._count = sharding.shards[table] if sharding else 0, len(shards_of(weights))
        self._sizes = tuple(shard.shape[0] for shard in shards_of(weights) if getattr(shard, "shape", None))
        self._rows = sum(self._sizes)
        self._is_alike = self._sizes == tuple(np.diff(spec.bounds)) and not by_id
        grows = 0 < self._rows < spec.table.rows and not isinstance(spec.table.ids, Hashed)
        self._fits = by_id or grows or self._rows == spec.table.rows

    def other_division(self) -> ShardSpec | None:
        """How the table must be divided to keep all saved rows, or the most, unless it is so already."""
        spec = self._spec
        if spec.rule == CONTIGUOUS or spec.count == 1 or self._is_alike or not self._fits:
            return None
        with self._reading_map():
            if self._has_same_map and self._count == spec.count and self._rows <= spec.table.rows:
                wanted = spec.holding(self._sizes)
            else:
                wanted = spec.holding_most(self._counts) if self._by_id else spec.holding(self._counts)
        return None if np.array_equal(wanted.bounds, spec.bounds) else wanted

    def column(self, name: str, saved: Any) -> Any:
        """Its rows of the weights, or of some optimizer state. What does not fit is left for the caller to refuse."""
        if not self._fits or getattr(saved, "shape", ())[:1] != (self._rows,):
            return saved
        shards, moves = shards_of(saved), None if self._is_alike else self.fitted.moves
        if moves is None or (self._has_same_map and self._spec.rule != CONTIGUOUS and self._count == self._spec.count):
            column = shards[self._shard]
            shards = [column]
        elif len(shards) == 1 and self._own.numbering == (0, 1):
            column = saved
        else:
            column = ShardedRows(shards, self._block, self._own.numbering)
            shards = [shards[shard] for shard in column.needed]
        _open(shards)
        if moves is None or not (self._by_id or column.dtype == (self._own.dtype if name == WEIGHT else torch.float32)):
            return column
        source, count = saved_rows(column), self._own.rows
        is_in_place = moves.kept and not len(moves.rows) and len(source) <= count
        if isinstance(source, StoreRows) and is_in_place and not self._by_id:  # then a Disk can link the saved files
            return StoreRows(source.store, source.table, source.name, (count, *source.shape[1:]), source.dtype)
        fresh: Start = self.init if name == WEIGHT else self._storage.initials.get(name, 0.0)
        return MovedRows(source, count, moves, fresh, self._start_of(source))

    def id_map(self, prefix: str) -> dict[str, Any]:
        """Its arrays of the id map, by state-dict key."""
        return {
            f"{prefix}{label}.{name}": self._map_array(name, saved)
            for label, arrays in self._id_map.items()
            for name, saved in arrays.items()
        }

    @cached_property
    def fitted(self) -> Fitted:
        """Its id map's state, where its rows come from, and how many of the ids that are its own find no row."""
        spec, index = self._spec, self._storage.index
        if (block := self._block) is not None:
            return Fitted({}, RowMoves(len(block)), max(0, self._rows - spec.table.rows) * (self._shard == 0))
        with self._reading_map():
            if not (self._has_same_map and isinstance(index, TrainableIdIndex)):
                return self._by_ids()
            if self._count == spec.count:
                [arrays] = self._id_map.values()
                saved = {name: shards_of(one)[self._shard].read() for name, one in arrays.items()}
                if not self._by_id:
                    check_sightings(self._own, saved, spec.count)
                fitted = resized(index, saved)
                return fitted.without_free_end() if self._by_id else fitted
            sources, state, ids = index.reshard(self._saved_map.states(), self._localize, self._share)
            rows = np.flatnonzero(sources != UNUSED_ROW)
            dropped = self._counts[self._shard] - int((sources >= 0).sum()) if self._by_id else 0
            return Fitted(state, RowMoves(0, rows, sources[rows], ids[rows]), dropped)

    def _by_ids(self) -> Fitted:
        """For a saved table with another kind of id map, or another id space."""
        parts, outside, index = [], 0, self._storage.index
        for held, shards in self._held():
            parts.append(held.only(shards == self._shard))
            outside += int((shards < 0).sum()) * (self._shard == 0)
        ids, rows, ranks = map(torch.cat, zip(*(part[:3] for part in parts), strict=True))
        rows, order = rows.sort()  # a store lists its rows in any order
        held = HeldIds(ids[order], rows, ranks[order], parts[0].are_uses)
        if isinstance(index, TrainableIdIndex):
            state, moves, dropped = adopted(index, held)
            return Fitted(state, moves, dropped + outside)
        ids, order = held.ids.sort()
        return Fitted({}, RowMoves(0, ids.numpy(), rows[order].numpy(), ids.numpy()), outside)

    def _held(self) -> Iterator[tuple[HeldIds, Tensor]]:
        """Batches of saved ids as their new shards know them, and those shards: -1 for an id that the table lacks."""
        for held in self._whole_ids():
            limit, padding_id = self._spec.table.id_limit, self._spec.table.padding_id
            held = held if padding_id is None else held.only(held.ids != padding_id)
            inside = (held.ids >= 0) & (held.ids < limit) if limit else torch.ones_like(held.ids, dtype=torch.bool)
            shards, ids = self._spec.locate(held.ids * inside)
            yield held._replace(ids=ids), shards.masked_fill(~inside, -1)

    def _whole_ids(self) -> Iterator[HeldIds]:
        if isinstance(self._saved_map.declared, Pruned | Dynamic):
            for shard, state in enumerate(self._saved_map.states()):
                held, first = held_in(state), sum(self._sizes[:shard])
                yield held._replace(ids=self._saved_spec.whole_ids(shard, held.ids), rows=held.rows + first)
            return
        _open(shards_of(self._weights))
        for rows in (torch.arange(0, device="cpu"), *saved_rows(self._weights).written()):  # no other was ever trained
            yield HeldIds(rows, rows, torch.ones_like(rows, dtype=torch.int32))

    @cached_property
    def _counts(self) -> list[int]:
        """How many of the saved ids belong to each shard."""
        counts = (shards[shards >= 0].bincount(minlength=self._spec.count) for _, shards in self._held())
        return cast(Tensor, sum(counts)).tolist()

    @cached_property
    def _block(self) -> range | None:
        """The saved rows that are its own, if on both sides a row's number says which id it has."""
        if self._spec.rule != CONTIGUOUS or not self._has_same_map:
            return None
        own = self._spec.rows(self._shard)
        return range(min(own.start, self._rows), min(own.stop, self._rows))

    def _start_of(self, source: RowSource) -> Start | None:
        """A saved store has only the rows that were written. If it can, its initializer goes on giving the others."""
        if not self._by_id or (start := source.start) is None:
            return source.start
        if self._block is None or (isinstance(start, InitSpec) and self.init.other_file(start)):
            return None
        if isinstance(start, InitSpec):
            return start._replace(dtype=self.init.dtype, file=self.init.file or start.file)
        return start

    def _map_array(self, name: str, saved: Any) -> Any:
        if self._spec.rule == CONTIGUOUS or not self._fits:
            return saved
        return shards_of(saved)[self._shard] if self._is_alike else self.fitted.state[name]

    def _localize(self, shard: int, ids: Tensor) -> tuple[Tensor, Tensor]:
        shards, ids = self._spec.locate(self._saved_spec.whole_ids(shard, ids))
        return shards == self._shard, ids

    def _share(self, total: int) -> int:
        return self._spec.share(total, self._shard)

    @cached_property
    def _saved_map(self) -> SavedMap:
        found = {label: {name: shards_of(one) for name, one in own.items()} for label, own in self._id_map.items()}
        return SavedMap(found, self._rows)

    @cached_property
    def _saved_spec(self) -> ShardSpec:
        return ShardSpec(Table(self._own.name, self._rows, 1, ids=self._saved_map.declared), self._count)

    @cached_property
    def _has_same_map(self) -> bool:
        """Whether the saved id map differs at most in its number of rows and its options."""
        with self._reading_map():
            saved, own = (ids and ids.describe(0) for ids in (self._saved_map.declared, self._spec.table.ids))
            if saved != own and not self._by_id:
                raise ValueError(f"it was saved with {saved and saved['id_space']} ids")
        return saved == own

    @contextlib.contextmanager
    def _reading_map(self) -> Iterator[None]:
        """A context in which any flaw raises `Mismatch`."""
        try:
            yield
        except (ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise Mismatch(f"the id map of table {self._own.name!r} does not fit: {error}") from error


def _open(shards: list[Any]) -> None:
    """A rank indexes only the `SavedStore`s that it reads."""
    for shard in shards:
        if isinstance(shard, StoreRows):
            cast(Any, shard.store).open()
