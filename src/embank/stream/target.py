"""A replica's tables: making them, and writing blocks to them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.errors import EmbankError, StreamError
from embank.ids.index import IdIndex
from embank.kernels import cpu
from embank.kernels.precisions import PRECISIONS
from embank.serving.bags import Placed
from embank.serving.codec import InitialRows, encode
from embank.serving.placement import Offloading, place
from embank.serving.table import QuantizedTable, tables_in, with_row_ids
from embank.stream.message import RowBlock
from embank.stream.metadata import Description, StreamedTable
from embank.tables.storage import Settings
from embank.tables.table_set import TableSet

_Pair = tuple[np.ndarray, np.ndarray]  # rows, and their bytes

_CACHED_BYTES = 4 << 20  # that a processor's caches can be expected to keep


class TooLargeError(EmbankError, MemoryError):
    """A log's tables do not fit in the replica's memory."""


class RowIds(NamedTuple):
    """Changes to one id map: distinct rows, each one's id, and whether it has an id at all."""

    rows: np.ndarray
    ids: np.ndarray
    used: np.ndarray


class _Awaited(InitialRows):
    """A table before its snapshot's rows."""

    def __init__(self, table: StreamedTable) -> None:
        super().__init__(table.rows, table.dim, table.precision, table.start)
        self._all_come = table.is_sent_whole
        if table.start and table.start.file:
            table.start.file.open()

    def copy_into(self, tensor: Tensor) -> None:
        if not self._all_come:
            super().copy_into(tensor)


def blank(
    description: Description,
    device: torch.device,
    settings: Settings,
    offloading: Offloading,
    current: TableSet | None = None,
) -> Placed:
    """Tables that are ready for a snapshot's rows."""
    with _allocating(description, offloading):
        sources = [_blank(table) for table in description.tables]
        return Placed(place(sources, device, settings, offloading, current), offloading)


def blank_row_ids(description: Description, offloading: Offloading) -> dict[int, RowIds]:
    """All rows of each table that has row ids, and no ids yet. They collect those of a snapshot and its deltas.

    An id that moves during a scan can show in two rows, which no map can hold, until the deltas put that right.
    """
    sizes = {number: table.rows for number, table in enumerate(description.tables) if table.has_row_ids}
    with _allocating(description, offloading):
        return {n: RowIds(np.arange(rows), np.zeros(rows, np.int64), np.zeros(rows, bool)) for n, rows in sizes.items()}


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
    return with_row_ids(table.declared, table.precision, _Awaited(table), nobody, nobody.bool())


def successor(current: TableSet, offloading: Offloading, description: Description) -> Placed:
    """`blank` tables to replace `current`. Sizes and precisions may differ, but not features or dims."""
    own = [(one.table.name, one.table.dim, list(one.table.poolings.items()), one.kind) for one in tables_in(current)]
    new = [(one.name, one.dim, list(one.features.items()), one.ids and one.ids["kind"]) for one in description.tables]
    if (own, current.settings.sequence_output) != (new, description.settings.sequence_output):
        raise StreamError("the log now has other tables, features, dims or id maps: start a new Replica")
    return blank(description, current.device, current.settings, offloading, current)


def warm(tables: TableSet, blocks: list[RowBlock]) -> None:
    """Reads the rows that `write` will replace, so that lookups do not have to wait for its cache misses."""
    if sum(block.values.nbytes for block in blocks) > _CACHED_BYTES:
        return
    for table, rows, values, *_ in blocks:
        if isinstance(column := tables.storage(table).weight, Tensor) and column.is_cpu:
            cpu.copy_rows(np.empty_like(values[:1]), np.zeros_like(rows), column.numpy(), rows)


def row_ids_in(blocks: list[RowBlock]) -> dict[int, RowIds]:
    """What a delta does to each id map. That must be assigned at once, as an id may move between blocks."""
    pieces = defaultdict[int, list[RowIds]](list)
    for table, rows, _, ids, deletes in blocks:
        if ids is not None:
            pieces[table].append(RowIds(rows, ids, np.ones(len(rows), bool)))
            pieces[table].append(RowIds(deletes, np.zeros_like(deletes), np.zeros(len(deletes), bool)))
    return {table: RowIds(*map(np.concatenate, zip(*own, strict=True))) for table, own in sorted(pieces.items())}


def write(tables: TableSet, blocks: list[RowBlock], row_ids: dict[int, RowIds]) -> None:
    """Applies blocks and row ids as one change: a lookup sees all of it or none, even if a store fails."""
    by_table, rounds = defaultdict[int, list[_Pair]](list), defaultdict[int, dict[int, tuple[Tensor, Tensor]]](dict)
    for block in blocks:
        by_table[block.table].append((block.rows, block.values))
        if len(block.deletes):
            by_table[block.table].append((block.deletes, _zeros(tables, block.table, len(block.deletes))))
    for table, pairs in by_table.items():
        column = tables.storage(table).weight
        if not isinstance(column, Tensor) and len(pairs) > 1:  # all that can fail goes in the first round
            rows, values = map(np.concatenate, zip(*pairs, strict=True))
            order = slice(None) if (rows[1:] > rows[:-1]).all() else rows.argsort(kind="stable")
            pairs = [(rows[order], values[order])]
        for turn, (rows, values) in enumerate(pairs):
            rounds[turn][table] = torch.from_numpy(rows).to(column.device), torch.from_numpy(values).to(column.device)
    assignments = {table: changed for table, one in row_ids.items() if (changed := _changes(tables.index(table), one))}
    if rounds or assignments:
        tables.replace_rows(rounds.values(), assignments)


def _zeros(tables: TableSet, table: int, count: int) -> np.ndarray:
    """What rows without an id hold."""
    declared, precision = tables.declared[table], PRECISIONS[tables.storage(table).precision]
    return encode(torch.zeros(1, declared.dim, device="cpu"), precision, declared.name, [0]).numpy().repeat(count, 0)


def _changes(index: IdIndex | None, row_ids: RowIds) -> RowIds | None:
    """The rows whose ids differ from the index's, if any. It uses NumPy, as torch would start a team of threads."""
    assert index
    ids, used = (array.cpu().numpy() for array in index.row_ids(row_ids.rows, latest=True))
    changed = (ids != row_ids.ids) | (used != row_ids.used)
    return RowIds(*(array[changed] for array in row_ids)) if changed.any() else None
