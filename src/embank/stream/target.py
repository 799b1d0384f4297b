"""A replica's tables: making them, and writing blocks to them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.errors import EmbankError, StreamError
from embank.ids import Finder
from embank.kernels import cpu
from embank.serving.codec import encode
from embank.serving.lazy import Unwritten, pieces
from embank.serving.placing import place
from embank.serving.prefetcher import Offloading
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable, owned
from embank.stream.log_reader import RowIds
from embank.stream.message import RowBlock
from embank.stream.metadata import Description, StreamedTable

_Pair = tuple[np.ndarray, np.ndarray]  # rows, and their bytes

_CACHED_BYTES = 4 << 20  # that a processor's caches can be expected to keep


class TooLargeError(EmbankError, MemoryError):
    """A log's tables do not fit in the replica's memory."""


class _Awaited(Unwritten):
    """A table before its snapshot's rows."""

    def __init__(self, table: StreamedTable) -> None:
        super().__init__(table.rows, table.dim, table.precision, table.start)
        self._all_come = table.is_sent_whole

    def copy_into(self, tensor: Tensor) -> None:
        for rows, values in () if self._all_come else pieces(self, all_rows=True):
            span = tensor[rows[0] : rows[-1] + 1]
            np.copyto(span.numpy(), values) if span.is_cpu else span.copy_(torch.from_numpy(values))


def blank(
    description: Description,
    device: torch.device,
    settings: Settings,
    offloading: Offloading,
    current: QuantizedRows | None = None,
) -> QuantizedReader:
    """Tables that are ready for a snapshot's rows."""
    with _allocating(description, offloading):
        sources = [_blank(table) for table in description.tables]
        return QuantizedReader(place(sources, device, offloading, current), settings)


def blank_row_ids(description: Description, reader: QuantizedReader) -> dict[int, RowIds]:
    """For each table whose rows change hands, by its number: owners in which no row is taken yet."""
    with _allocating(description, reader.rows.offloading):
        return {number: RowIds.none(table.rows) for number, table in enumerate(description.tables) if table.has_row_ids}


@contextlib.contextmanager
def _allocating(description: Description, offloading: Offloading) -> Iterator[None]:
    """Turns a lack of memory into an error that names the table which needs the most."""

    def size(table: StreamedTable) -> int:
        rows = 0 if offloading.covers(table.name) else table.rows * table.width
        return rows + (4 * (table.ids["id_space"] or 0) + 8 * table.rows if table.ids and table.has_row_ids else 0)

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch has no class for it.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        table = max(description.tables, key=size)
        raise TooLargeError(
            f"the log's tables do not fit in memory. Table {table.name!r} needs the most, at least "
            f"{size(table) / 2**30:,.1f} GiB for {table.rows:,} rows{' and their id map' * table.has_row_ids}: {error}"
        ) from None


def _blank(table: StreamedTable) -> QuantizedTable:
    if not table.has_row_ids:
        return QuantizedTable(table.declared, table.precision, _Awaited(table))
    nobody = torch.zeros(1, dtype=torch.int64, device="cpu").expand(table.rows)
    return owned(table.declared, table.precision, _Awaited(table), nobody, nobody.bool())


def successor(reader: QuantizedReader, description: Description) -> QuantizedReader:
    """`blank` tables to replace those of `reader`. Sizes and precisions may differ, but not features or dims."""
    rows = reader.rows
    own = [(one.table.name, one.table.dim, list(one.table.poolings.items()), one.kind) for one in rows.stored]
    new = [(one.name, one.dim, list(one.features.items()), one.ids and one.ids["kind"]) for one in description.tables]
    if (own, reader.settings.joined) != (new, description.settings.joined):
        raise StreamError("the log now has other tables, features, dims or id maps: start a new Replica")
    return blank(description, rows.device, reader.settings, rows.offloading, rows)


def discard(reader: QuantizedReader, serving: QuantizedReader | None) -> None:
    """Frees a reader that will not serve after all. A store that it shares with `serving` stays open."""
    if serving:
        reader.retire(serving)
    elif reader.rows.depot:
        reader.rows.depot.close()


def warm(reader: QuantizedReader, blocks: list[RowBlock]) -> None:
    """Reads the rows that `write` will replace, so that lookups do not have to wait for its cache misses."""
    for table, rows, values, *_ in blocks if sum(block.values.nbytes for block in blocks) <= _CACHED_BYTES else ():
        if isinstance(column := reader.rows.stored[table].rows, Tensor) and column.is_cpu:
            cpu.copy_rows(np.empty_like(values[:1]), np.zeros_like(rows), column.numpy(), rows)


def row_ids_in(blocks: list[RowBlock]) -> dict[int, RowIds]:
    """What a delta does to the id maps, by table."""
    tables = {block.table for block in blocks if block.row_ids is not None}
    return {table: RowIds.of(block for block in blocks if block.table == table) for table in tables}


def write(reader: QuantizedReader, blocks: list[RowBlock], owners: dict[int, RowIds]) -> None:
    """Applies blocks and owners as one change: a lookup sees all of it or none, even if a store fails."""
    by_table, rounds = defaultdict[int, list[_Pair]](list), defaultdict[int, dict[int, tuple[Tensor, Tensor]]](dict)
    for block in blocks:
        by_table[block.table].append((block.rows, block.values))
        if len(block.deletes):
            by_table[block.table].append((block.deletes, _zeros(reader.rows.stored[block.table], len(block.deletes))))
    for table, pairs in by_table.items():
        column = reader.rows.stored[table].rows
        if not isinstance(column, Tensor) and len(pairs) > 1:  # all that can fail goes in the first round
            rows, values = map(np.concatenate, zip(*pairs, strict=True))
            order = slice(None) if (rows[1:] > rows[:-1]).all() else rows.argsort(kind="stable")
            pairs = [(rows[order], values[order])]
        for turn, (rows, values) in enumerate(pairs):
            rounds[turn][table] = torch.from_numpy(rows).to(column.device), torch.from_numpy(values).to(column.device)
    maps = {reader.rows.finder(table): one for table, one in owners.items()}
    if rounds or maps:
        with reader.writing(), signals_deferred():  # a signal must not leave a mixture
            _replace(reader, rounds, maps)


def _zeros(stored: QuantizedTable, count: int) -> np.ndarray:
    """What rows without an owner hold."""
    row = encode(torch.zeros(1, stored.table.dim, device="cpu"), stored.precision, stored.table.name, [0])
    return row.numpy().repeat(count, 0)


def _replace(
    reader: QuantizedReader, rounds: dict[int, dict[int, tuple[Tensor, Tensor]]], maps: dict[Finder, RowIds]
) -> None:
    for rows in rounds.values():
        reader.replace(rows)
    for finder, owners in maps.items():
        if changes := _changes(finder, owners):
            reader.rows.mapping = (reader.rows.mapping or 0) + 1  # which makes earlier prefetches stale
            finder.assign(*changes)


def _changes(finder: Finder, owners: RowIds) -> RowIds | None:
    """The owners that differ from the map's, if any. It uses NumPy, as torch would start a team of threads."""
    ids, used = (array.cpu().numpy() for array in finder.owners(owners.rows, latest=True))
    changed = (ids != owners.ids) | (used != owners.used)
    return RowIds(*(array[changed] for array in owners)) if changed.any() else None
