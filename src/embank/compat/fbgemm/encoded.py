"""Quantized tables by their stored rows, as FBGEMM's inference class handles them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from embank.compat.fbgemm.views import StoredTensor
from embank.errors import BatchError, ConfigError
from embank.kernels.arrays import NO_ROW
from embank.serving import QuantizedBags, QuantizedTable
from embank.serving.bags import Placed
from embank.serving.codec import InitialRows, encode, width_of
from embank.serving.placement import Offloading, place, serve_in_place
from embank.serving.table import tables_in
from embank.stores.metadata import chunks
from embank.table import Table
from embank.tables.storage import Settings


def blank(
    declared: Sequence[dict[str, Any]],
    precisions: Sequence[str],
    device: torch.device,
    settings: Settings,
    offloading: Offloading,
) -> QuantizedBags:
    """Tables of zeros. Those that are offloaded take no room yet."""
    tables = []
    for one, precision in zip(declared, precisions, strict=True):
        table = Table(**{**one, "rows": one["rows"] or 1})
        rows: Any = torch.zeros((), dtype=torch.uint8, device="cpu").expand(one["rows"], width_of(table.dim, precision))
        if offloading.covers(table.name) and one["rows"]:
            rows = InitialRows(table.rows, table.dim, precision)
        # A table whose rows were all pruned has one id, without a row, until its remapping is set.
        tables.append(QuantizedTable(table, precision, rows, None if one["rows"] else torch.tensor([-1], device="cpu")))
    return QuantizedBags(Placed(place(tables, device, settings, offloading), offloading))


def remapped(stored: QuantizedTable, remap: Tensor | None, device: torch.device) -> QuantizedTable:
    """The same rows under a checked copy of `remap`."""
    if remap is None or not len(remap):
        if not len(stored.rows):
            return stored
        return replace(stored, table=replace(stored.table, rows=len(stored.rows)), remap=None)
    result = replace(stored, table=replace(stored.table, rows=len(remap)), remap=remap)
    if remap.is_meta:  # as after `to_empty`, no id has a row until the real remapping is loaded
        return replace(result, remap=torch.full(remap.shape, NO_ROW, dtype=torch.int32, device=device))
    result.check_map()
    return replace(result, remap=remap.to(device, torch.int32, copy=True).contiguous())


def set_remaps(bags: QuantizedBags, remaps: Sequence[Tensor | None]) -> None:
    if len(remaps) != len(bags.tables):
        raise ConfigError(f"index_remapping has {len(remaps)} entries for {len(bags.tables)} tables")
    with bags.engine.lock:
        current = bags.engine.tables
        stored = [remapped(*pair, bags.device) for pair in zip(tables_in(current), remaps, strict=True)]
        bags.engine.use(serve_in_place(stored, bags.device, current.settings, bags.offloading, current))


def views(bags: QuantizedBags) -> list[Tensor]:
    """Each table's bytes, live."""
    rows = [one.rows for one in bags.stored().values()]
    return [one if isinstance(one, Tensor) else StoredTensor(_Offloaded(bags, n)) for n, one in enumerate(rows)]


def unpadded(stored: QuantizedTable, rows: Tensor, count: int, alignment: int) -> Tensor:
    """`count` rows of the table, which may come with FBGEMM's padding."""
    width = stored.rows.shape[1]
    shapes = {(count, width), (count, padded(width, alignment))}
    if not isinstance(rows, Tensor) or rows.dtype != torch.uint8 or rows.shape not in shapes:
        found = f"{rows.dtype} of shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        raise BatchError(f"table {stored.table.name!r} needs uint8 rows of shape {max(shapes)}, not {found}")
    return rows[:, :width]


def padded(width: int, alignment: int) -> int:
    return -(-width // alignment) * alignment


def assign(bags: QuantizedBags, tables: Mapping[int, Sequence[Tensor]]) -> None:
    """Replaces all rows of some tables. The parts of each are put side by side, a chunk at a time."""
    for table, view in enumerate(views(bags) if bags.device.type != "meta" else ()):
        for span in chunks(*view.shape) if table in tables else ():
            view[span] = torch.cat([part[span] for part in tables[table]], 1)


def fill_randomly(bags: QuantizedBags) -> None:
    for one, view in zip(bags.stored().values(), views(bags), strict=True):
        for span in chunks(len(view), 4 * one.table.dim):
            values = torch.empty(span.stop - span.start, one.table.dim, device="cpu").uniform_(-1, 1)
            view[span] = encode(values, one.precision, one.table.name, range(span.start, span.stop))


class _Offloaded:
    """A table in a prefetcher's store. Unlike a `StoredColumn`, it follows the module when its tables are replaced."""

    dtype = torch.uint8

    def __init__(self, bags: QuantizedBags, table: int) -> None:
        self._bags, self._table = bags, table
        self.shape = bags.engine.tables.own_column(table).shape

    def __getitem__(self, rows: Any) -> Tensor:
        return self._bags.engine.tables.own_column(self._table)[rows]

    def __setitem__(self, rows: Any, values: Tensor) -> None:
        with self._bags.engine.lock:
            self._bags.engine.tables.own_column(self._table)[rows] = values
