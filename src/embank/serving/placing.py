"""Puts quantized tables where they are to be served from: in a device's memory, or in a prefetcher's store."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor

from embank.errors import UsageError
from embank.formats.mapped import digests_of
from embank.kernels import allocate, backend_for, resolved
from embank.kernels.arrays import NO_ROW
from embank.serving.lazy import LazyRows, Offloaded
from embank.serving.prefetcher import Offloading
from embank.serving.rows import QuantizedRows
from embank.serving.table import PARTS, QuantizedTable
from embank.stores.metadata import StoredTable

if TYPE_CHECKING:
    from embank.serving.depot import Depot


def place(
    sources: Sequence[QuantizedTable],
    device: torch.device,
    offloading: Offloading | None = None,
    current: QuantizedRows | None = None,
) -> QuantizedRows:
    """Copies `sources` to where they will be served from, while `current` goes on serving.

    Tensors of `current` that can stay where they are are not copied. After an error, `current` is as it was.
    """
    offloading = offloading or (current.offloading if current else Offloading())
    device = resolved(device)
    if device.type == "meta":
        return QuantizedRows(blank_like(sources, device), offloading)
    if any(one.rows.is_meta for one in sources):
        raise UsageError("these tables are on the meta device, so they have no rows")
    away = [table for table, one in enumerate(sources) if offloading.covers(one.table.name) and len(one.rows)]
    # An opened table that was saved as written rows and a recipe may fit no memory.
    left = [t for t, one in enumerate(sources) if isinstance(one.rows, Offloaded) and one.rows.in_folder]
    # On a CPU, tables that are not in a file share one block of memory. To free any of it, the rest are copied.
    stay = current is not None and current.device == device and (current.in_file or device.type != "cpu")
    stored, depot = _in_memory(sources, {*away, *left}, device, current, stay), None
    with contextlib.ExitStack() as undo:
        if away and offloading.prefetcher:
            from embank.serving.depot import Depot  # which imports Numba

            if not (current and (depot := current.depot) and depot.store == offloading.prefetcher.store):
                undo.callback((depot := Depot(offloading.prefetcher.store)).close)
            for table, rows in zip(away, _offload([sources[t] for t in away], depot, current), strict=True):
                stored[table] = replace(stored[table], rows=rows)
        result = QuantizedRows(stored, offloading, device, depot, current)
        undo.pop_all()
    if current and stay:
        result.stay_in_file(current)
    return result


def blank_like(stored: Sequence[QuantizedTable], device: torch.device) -> list[QuantizedTable]:
    """Tables of the same shapes, in new memory."""
    new = iter(_memory_like([part for one in stored for part in one.parts.items()], device))
    tables = [one.over([next(new) for _ in one.parts]) for one in stored]
    for name, array in (part for one in tables for part in one.parts.items()):
        if name != "rows":  # no id has a row
            array.fill_(NO_ROW if name == "remap" else 0)
    return tables


def _in_memory(
    sources: Sequence[QuantizedTable], away: set[int], device: torch.device, current: QuantizedRows | None, stay: bool
) -> list[QuantizedTable]:
    """Gives memory to every map, and to the rows of the tables that are not `away`."""
    own = [one.tensors.values() for one in current.stored] if current and stay else []
    done = {id(tensor) for tensors in own for tensor in tensors if isinstance(tensor, Tensor)}
    parts = [one.parts for one in sources]
    wanted = [
        (table, part)
        for table, tensors in enumerate(parts)
        for part, tensor in tensors.items()
        if id(tensor) not in done and (part != "rows" or table not in away)
    ]
    for (table, part), memory in zip(wanted, _memory_like([(p, parts[t][p]) for t, p in wanted], device), strict=True):
        source, parts[table][part] = parts[table][part], memory
        if isinstance(source, LazyRows):
            source.copy_into(memory)
        else:
            memory.copy_(current.verified(source) if current else source)
    return [replace(one, **own) for one, own in zip(sources, parts, strict=True)]


def _offload(sources: Sequence[QuantizedTable], depot: "Depot", current: QuantizedRows | None) -> list[Offloaded]:
    in_use, result = [], []
    if current and current.storage:
        with current.storage.flushed():
            in_use = [one.rows.entry for one in current.stored if isinstance(one.rows, Offloaded)]
    for source in sources:
        rows = source.rows
        entry: StoredTable | None
        if isinstance(rows, Offloaded) and rows.shelf is depot.shelf:
            entry = rows.entry
        elif (entry := depot.find(source, content := _content(rows, current))) is None:
            if current and isinstance(rows, Tensor):
                current.verified(rows)
            entry = depot.write(source, content, in_use)
        result.append(Offloaded(depot.shelf, entry))
    return result


def _content(rows: Tensor | LazyRows, current: QuantizedRows | None) -> str | None:
    """A name that is equal for equal rows. For a tensor, it is the checksum that a saved folder would have."""
    if isinstance(rows, LazyRows):
        return rows.content
    if current and (known := current.checksums.get(id(rows))):
        return known
    rows = current.verified(rows) if current else rows
    return xxhash.xxh3_64_hexdigest(digests_of(rows.contiguous()).numpy().tobytes())


def _memory_like(parts: list[tuple[str, Any]], device: torch.device) -> list[Tensor]:
    shapes = [(tuple(one.shape), PARTS[name]) for name, one in parts]
    try:
        return allocate(None if device.type == "meta" else backend_for(device, 0), shapes)
    except MemoryError as error:
        raise MemoryError(f"{error}: give a prefetcher, to serve them from a store") from error
