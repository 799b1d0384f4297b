"""A replica's tables: making them, and writing blocks to them."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from embank.errors import ConfigError, StreamError
from embank.serving.lazy import Unwritten, pieces
from embank.serving.placing import place
from embank.serving.prefetcher import Placement
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable
from embank.stream.description import Description, Streamed
from embank.stream.message import Block

_CACHED_BYTES = 4 << 20  # that a processor's caches can be expected to keep


class _Awaited(Unwritten):
    """A table before its snapshot's rows."""

    def __init__(self, table: Streamed) -> None:
        super().__init__(table.rows, table.dim, table.precision, table.start)
        self._all_come = table.start is None

    def copy_into(self, tensor: Tensor) -> None:
        for rows, values in () if self._all_come else pieces(self, all_rows=True):
            span = tensor[rows[0] : rows[-1] + 1]
            np.copyto(span.numpy(), values) if span.is_cpu else span.copy_(torch.from_numpy(values))


def blank(
    description: Description,
    device: torch.device,
    settings: Settings,
    placement: Placement,
    current: QuantizedRows | None = None,
) -> QuantizedReader:
    """Tables that are ready for a snapshot's rows."""
    if mapped := [table.name for table in description.tables if table.ids]:
        raise ConfigError(f"table {mapped[0]!r} has an id map, which quantized tables cannot serve")
    sources = [QuantizedTable(table.declared, table.precision, _Awaited(table)) for table in description.tables]
    return QuantizedReader(place(sources, device, placement, current), settings)


def successor(reader: QuantizedReader, description: Description) -> QuantizedReader:
    """The same, to take the place of `reader`. Rows and precisions may differ, but a caller's batches must fit both."""
    rows = reader.rows
    own = [(table.name, table.dim, list(table.poolings.items())) for table in rows.tables]
    new = [(table.name, table.dim, list(table.features.items())) for table in description.tables]
    if (own, reader.settings.joined) != (new, description.settings.joined):
        raise StreamError("the log now has other tables, features or dims than this replica: start a new Replica")
    return blank(description, rows.device, reader.settings, rows.placement, rows)


def discard(reader: QuantizedReader, serving: QuantizedReader | None) -> None:
    """For a reader that will not serve after all."""
    if serving:
        reader.retire(serving)
    elif reader.rows.depot:
        reader.rows.depot.close()


def warm(reader: QuantizedReader, blocks: list[Block]) -> None:
    """Reads the rows that `write` will replace, so that lookups do not have to wait for its cache misses."""
    from embank.kernels.cpu.copying import copy_rows

    for table, rows, values, *_ in blocks if sum(block.values.nbytes for block in blocks) <= _CACHED_BYTES else ():
        if isinstance(column := reader.rows.stored[table].rows, Tensor) and column.is_cpu:
            copy_rows(np.empty_like(values[:1]), np.zeros_like(rows), column.numpy(), rows)


def write(reader: QuantizedReader, blocks: list[Block]) -> None:
    """A lookup sees all of the blocks or none, also if a store fails. Lookups wait only while rows are copied."""
    by_table, rounds = defaultdict[int, list[Block]](list), defaultdict[int, dict[int, tuple[Tensor, Tensor]]](dict)
    for block in blocks:
        by_table[block.table].append(block)
    for table, own in by_table.items():
        column, pairs = reader.rows.stored[table].rows, [(block.rows, block.values) for block in own]
        if not isinstance(column, Tensor) and len(pairs) > 1:  # all that can fail goes in the first round
            pairs = [(np.concatenate([rows for rows, _ in pairs]), np.concatenate([values for _, values in pairs]))]
        for turn, (rows, values) in enumerate(pairs):
            rounds[turn][table] = torch.from_numpy(rows).to(column.device), torch.from_numpy(values).to(column.device)
    if rounds:
        with reader.writing():
            try:
                _replace(reader, rounds)
            except (KeyboardInterrupt, SystemExit):  # a signal must not leave a mixture
                _replace(reader, rounds)
                raise


def _replace(reader: QuantizedReader, rounds: dict[int, dict[int, tuple[Tensor, Tensor]]]) -> None:
    for rows in rounds.values():
        reader.replace(rows)
