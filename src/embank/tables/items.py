"""A table's ids with their rows, chunk by chunk, from a module or a checkpoint. Exports and searches iterate them."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import uninterrupted
from embank.errors import UsageError
from embank.hashing.mixing import ids_hashed_to
from embank.ids import Hashed
from embank.ids.index import RemapIndex
from embank.ids.state import IdReader
from embank.stores.metadata import InitSpec, chunks
from embank.table import Table
from embank.tables.row_source import RowSource, bytes_of
from embank.tables.storage import Location
from embank.tables.table_set import TableSet, check_has_rows

CHUNK = 16 << 20  # bytes of rows, counted as float32

Chunk = tuple[Tensor, Tensor]  # int64 ids, and a row for each


class LiveItems:
    """The chunks of one table of a module. Each is read under the lookups' lock, and between two the table may change.

    A sharded table gives this rank's rows. It has as many chunks on every rank, so that a loop over them may make
    collective calls, and some of them are empty.

    Args:
        current: Gives the module's table set, which may be replaced meanwhile.
        size: The most bytes in a chunk.
        copy: Without it, a chunk's rows may be the table's own memory.
        decode: Gives the values of a quantized table's rows.
        changed: Leaves out the rows that are as `FromFile` gave them.
    """

    def __init__(
        self,
        current: Callable[[], TableSet],
        name: str,
        size: int,
        copy: bool,
        decode: Callable[[TableSet, int, Tensor], Tensor] | None = None,
        changed: bool = False,
    ) -> None:
        self._current, self._copy, self._decode, tables = current, copy, decode, current()
        self._table = table = tables.number(name)
        check_has_rows(tables.device)
        self._rows, self._step = tables.declared[table].rows, _rows_per_chunk(tables.declared[table], size)
        self._is_sharded = tables.sharding is not None
        self._init = _pretrained_start(tables, table) if changed else None
        self._listed: np.ndarray | None = None  # the only rows that can have changed
        if changed and tables.storage(table).location is Location.STORE and not tables.index(table):
            with tables.lookup_lock:
                tables.synchronize()
                self._listed = tables.written_rows()[table]
        if sharding := tables.sharding:
            self._end = int(np.diff(sharding.specs[table].bounds).max())
        else:
            with tables.lookup_lock:
                self._end = _extent(tables, table)

    def __iter__(self) -> Iterator[Chunk]:
        for start in range(0, self._end, self._step):
            ids, rows = self._chunk(start)
            if self._init:
                ids, rows = _differing(self._init, ids, rows)
            if len(ids) or self._is_sharded:
                yield ids, rows

    @uninterrupted
    def _chunk(self, start: int) -> Chunk:
        with self._current().lookup_lock:
            return self._read(self._current(), start)

    def _read(self, tables: TableSet, start: int) -> Chunk:
        table, sharding = self._table, tables.sharding
        check_has_rows(tables.device)
        if tables.declared[table].rows != self._rows:
            raise UsageError(f"table {tables.declared[table].name!r} was resized while its items were read")
        tables.check_usable()
        is_held = not sharding or (table in sharding.shards and table not in sharding.copies)
        end = min(start + self._step, _extent(tables, table)) if is_held else 0
        span, index = slice(min(start, end), end), tables.index(table)
        ids = torch.arange(span.start, span.stop, device=tables.device)
        rows: Tensor | slice = span
        used = None
        if (listed := self._listed) is not None:
            ids = rows = torch.from_numpy(listed[slice(*listed.searchsorted([span.start, end]))].copy()).to(ids.device)
        elif isinstance(index, RemapIndex) and index.shares_rows:
            used = (rows := index.find(ids)) >= 0
        elif index:
            ids, used = index.row_ids(span, latest=True)
        if sharding:
            ids = sharding.specs[table].whole_ids(sharding.shards.get(table, 0), ids)
        ids, kept = _named(tables.whole_tables[table], ids, used)
        if kept is not None:
            rows = kept + span.start if isinstance(rows, slice) else rows[kept]
        values = tables.read_rows(table, rows)
        if self._decode:
            return ids, self._decode(tables, table, values)
        is_view = isinstance(rows, slice) and tables.storage(table).location is Location.DEVICE
        return ids, values.clone() if self._copy and is_view else values


class SavedItems(Iterator[Chunk]):
    """The chunks of a table in a checkpoint.

    Args:
        row_ids: Gives the ids of the rows, if they have ids of their own.
        init: Leaves out the rows that are as this gives them.
    """

    def __init__(self, table: Table, rows: RowSource, row_ids: IdReader | None, init: InitSpec | None = None) -> None:
        self.table, self._source, self._row_ids, self._init = table, rows, row_ids, init
        self._chunks = self._read()

    def count(self) -> int:
        """How many ids there are in all chunks."""
        if self._init or self._row_ids:
            return self._counted
        padding_id = None if self.table.ids else self.table.padding_id
        return self.table.rows - (padding_id is not None and 0 <= padding_id < self.table.rows)

    @cached_property
    def _counted(self) -> int:
        if self._row_ids and not self._init:
            return sum(len(_named(self.table, *self._row_ids(span))[0]) for span in chunks(self.table.rows, 8))
        return sum(len(ids) for ids, _ in self._read())

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def _read(self) -> Iterator[Chunk]:
        source, batches = self._source, self._source.all_rows()
        if self._init and source.start == self._init and not self._row_ids:
            batches = source.batches(np.sort(np.concatenate([np.empty(0, np.int64), *source.written_rows()])))
        for rows in batches:
            span = slice(int(rows[0]), int(rows[-1]) + 1)
            ids, used = self._row_ids(span) if self._row_ids else (torch.from_numpy(rows), None)
            ids, kept = _named(self.table, ids, used)
            if len(ids):
                values = source.read(rows if kept is None else rows[kept.numpy()])
                chunk = ids, torch.from_numpy(np.require(values, None, ["C", "W", "O"])).view(source.dtype)
                chunk = _differing(self._init, *chunk) if self._init else chunk
                if len(chunk[0]):
                    yield chunk


def not_pretrained(name: str) -> UsageError:
    return UsageError(f"only a table that trains from FromFile can give its changed rows alone, and {name!r} does not")


def _pretrained_start(tables: TableSet, table: int) -> InitSpec:
    """What gives the whole table's first rows, by id."""
    storage = tables.storage(table)
    is_stores = storage.location is Location.STORE and not storage.index
    if storage.is_quantized or not (init := storage.in_store.stored.init if is_stores else storage.init).file:
        raise not_pretrained(storage.table.name)
    return deepcopy(init._replace(first_id=0, id_step=1))  # which keeps the file open no longer than the iteration


def _differing(init: InitSpec, ids: Tensor, rows: Tensor) -> Chunk:
    if not len(ids):
        return ids, rows
    differs = (bytes_of(rows.cpu().contiguous()) != init.weights(ids.cpu().numpy())).any(axis=1)
    kept = torch.from_numpy(np.flatnonzero(differs)).to(ids.device)
    return ids[kept], rows[kept]


def _named(table: Table, ids: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The ids by which a user knows some rows, and the positions of the rows that have one, unless all do."""
    if isinstance(table.ids, Hashed):  # its rows count as their own ids, but only a real id can be written back
        return torch.from_numpy(ids_hashed_to(ids.cpu().numpy(), table.rows)).to(ids.device), None
    if table.padding_id is not None:
        used = ids != table.padding_id if used is None else used & (ids != table.padding_id)
    if used is None or used.all():
        return ids, None
    kept = used.nonzero()[:, 0]
    return ids[kept], kept


def _extent(tables: TableSet, table: int) -> int:
    """How many rows there are to go through, or ids if several of those share a row."""
    index = tables.index(table)
    return index.id_space if isinstance(index, RemapIndex) and index.shares_rows else len(tables.own_column(table))


def _rows_per_chunk(table: Table, size: int) -> int:
    return max(1, size // (4 * max(table.dim, 16)))
