"""Builds the `TableSet` of quantized tables: each in a device's memory, in its file, or in a prefetcher's store."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from embank.cache.settings import Cache, check_cache
from embank.errors import ConfigError, LostRowsError, UsageError
from embank.formats.mapped import MappedFiles, digests_of
from embank.formats.tensor_file import RunningChecksum
from embank.ids.state import clear_served, served_index
from embank.kernels import allocate, resolved
from embank.protocols import Store, is_store
from embank.serving.codec import code_of
from embank.serving.table import PARTS, QuantizedTable
from embank.stores.metadata import WEIGHT, Field, InitSpec, QuantizedSpec, StoredTable
from embank.stores.record_store import RecordStore, open_store
from embank.table import Table
from embank.tables.placement import backend_of
from embank.tables.row_source import RowSource, StoreRows, as_source
from embank.tables.storage import Location, Settings, TableStorage
from embank.tables.table_set import TableSet


@dataclass(frozen=True)
class Prefetcher:
    """The settings for serving quantized tables from `store`, through a `cache` on the device: by default 256 MiB.

    Example:
        >>> bags = embank.EmbeddingBags([embank.Table("item", 500, 4)])
        >>> prefetcher = embank.Prefetcher(embank.stores.Host(), embank.Cache("1MiB"))
        >>> embank.quantize(bags, "int8", prefetcher=prefetcher).offloaded
        ('item',)
    """

    store: Store
    cache: Cache | None = None

    def __post_init__(self) -> None:
        if not is_store(self.store):
            raise ConfigError("a prefetcher needs embank.stores.Host(), Disk(path), Redis(url) or a Store of your own")
        check_cache(self.cache)


class Offloading(NamedTuple):
    """Which tables are out of memory. Until some are named, a prefetcher takes all."""

    prefetcher: Prefetcher | None = None
    names: frozenset[str] | None = None

    def covers(self, name: str) -> bool:
        return self.prefetcher is not None and (self.names is None or name in self.names)

    def extended(
        self, tables: Sequence[Table], prefetcher: Prefetcher | None, names: Iterable[str] | None
    ) -> "Offloading":
        """The same with a user's new prefetcher and further names, which are checked against `tables`."""
        if not isinstance(prefetcher, Prefetcher | None):
            raise ConfigError(f"expected an embank.Prefetcher(store), not {type(prefetcher).__name__}")
        if names is None:
            return Offloading(prefetcher or self.prefetcher, self.names)
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ConfigError(f"the tables to offload must be a list of names, not {names!r}")
        names, known = list(names), [table.name for table in tables]
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(f"cannot offload {unknown}: the tables are {known}")
        return Offloading(prefetcher or self.prefetcher, frozenset(names) | (self.names or frozenset()))


def place(
    sources: Sequence[QuantizedTable],
    device: torch.device,
    settings: Settings,
    offloading: Offloading,
    current: TableSet | None = None,
) -> TableSet:
    """Copies `sources` to where they will be served from, while `current` goes on serving. No write may come meanwhile.

    Tensors of `current` that can stay where they are are not copied. After an error, `current` is as it was.
    """
    device = resolved(device)
    if device.type == "meta":
        return blank_like(sources, device, settings)
    if any(one.rows.is_meta for one in sources):
        raise UsageError("these tables are on the meta device, so they have no rows")
    offloaded = [table for table, one in enumerate(sources) if offloading.covers(one.table.name) and len(one.rows)]
    # An opened table that was saved as its written rows may fit no memory.
    saved = [t for t, one in enumerate(sources) if isinstance(one.rows, StoreRows) and one.rows.store.is_read_only]
    placed = _in_memory(sources, {*offloaded, *saved}, device, current)
    open_stores = current.stores_in_use() if current else []
    with contextlib.ExitStack() as undo:
        if offloaded and (prefetcher := offloading.prefetcher):
            store = next((one for one in open_stores if one.store == prefetcher.store), None)
            if store is None:
                undo.callback((store := _open(prefetcher.store)).close)
            for table in offloaded:
                placed[table] = replace(placed[table], rows=_offload(sources[table], table, store, current))
        tables = serve_in_place(placed, device, settings, offloading, current)
        tables.wait_for_device()
        undo.pop_all()
    return tables


def serve_in_place(
    sources: Sequence[QuantizedTable],
    device: torch.device,
    settings: Settings,
    offloading: Offloading | None = None,
    current: TableSet | None = None,
    files: MappedFiles | None = None,
    checksums: Mapping[int, str] | None = None,
) -> TableSet:
    """Serves `sources` from where they lie. They may share rows and id maps with `current`, which they replace.

    Args:
        files: Those that all their tensors are mapped from, and then `checksums` has each one's by its `id`.
    """
    if current:
        with current.flushed():
            current.wait_for_device()
    backend, storages = backend_of([one.table for one in sources], device), []
    for table, one in enumerate(sources):
        rows, earlier = one.rows, current.storage(table) if current else None
        location, checksum = Location.FILE if files else Location.DEVICE, (checksums or {}).get(id(rows))
        if isinstance(rows, StoreRows):
            rows, location = StoreRows(rows.store, rows.table, WEIGHT, rows.shape, rows.dtype), Location.STORE
        elif earlier and earlier.weight is rows:
            location, checksum = earlier.location, earlier.checksum
        assert isinstance(rows, Tensor | StoreRows)
        index = earlier.index if earlier else None
        if not (index and one.map_arrays and _identities(one.map_arrays) == _identities(index.served_arrays())):
            index = served_index(one.table, len(rows), one.map_arrays, device, backend)
        storages.append(TableStorage(one.table, location, rows, code_of(one.precision), index, checksum=checksum))
    stores = {one.rows.store for one in sources if isinstance(one.rows, StoreRows) and not one.rows.store.is_read_only}
    cache = offloading.prefetcher.cache if offloading and offloading.prefetcher else None
    tables = TableSet(storages, device, backend, settings, cache=cache, stores=[*stores], files=files, previous=current)
    tables.build_caches()
    return tables


def blank_like(sources: Sequence[QuantizedTable], device: torch.device, settings: Settings) -> TableSet:
    """Tables of the same shapes in new memory, in which no id has a row."""
    new = iter(_memory_like([part for one in sources for part in one.parts.items()], device))
    tables = [one.over([next(new) for _ in one.parts]) for one in sources]
    for one in tables:
        clear_served(one.map_arrays)
    return serve_in_place(tables, device, settings)


def _identities(arrays: Mapping[str, Tensor]) -> list[int]:
    return [id(array) for array in arrays.values()]


def _in_memory(
    sources: Sequence[QuantizedTable], elsewhere: set[int], device: torch.device, current: TableSet | None
) -> list[QuantizedTable]:
    """Gives memory to every id map, and to the rows of the tables that are not `elsewhere`."""
    staying = set()
    if current and current.device == device:
        # On a CPU, tables that are not in a file share one block of memory. To free any of it, the rest are copied.
        in_file = any(current.storage(table).location is Location.FILE for table in range(len(sources)))
        if in_file or device.type != "cpu":
            for storage in map(current.storage, range(len(sources))):
                arrays = storage.weight, *(storage.index.served_arrays().values() if storage.index else ())
                staying |= {id(array) for array in arrays if isinstance(array, Tensor)}
    parts = [one.parts for one in sources]
    wanted = [
        (table, name)
        for table, own in enumerate(parts)
        for name, part in own.items()
        if id(part) not in staying and (name != "rows" or table not in elsewhere)
    ]
    for (table, name), memory in zip(wanted, _memory_like([(n, parts[t][n]) for t, n in wanted], device), strict=True):
        source, parts[table][name] = parts[table][name], memory
        if isinstance(source, RowSource):
            source.copy_into(memory)
        else:
            memory.copy_(current.verified(source) if current else source)
    return [replace(one, **own) for one, own in zip(sources, parts, strict=True)]


def _memory_like(parts: list[tuple[str, Any]], device: torch.device) -> list[Tensor]:
    try:
        return allocate(backend_of((), device), [(tuple(part.shape), PARTS[name]) for name, part in parts])
    except MemoryError as error:
        raise MemoryError(f"{error}: give a prefetcher, to serve them from a store") from error


def _open(store: Store) -> RecordStore:
    """Opens a prefetcher's store. One that was left half written is cleared: it holds only copies."""
    with contextlib.ExitStack() as undo:
        undo.callback((opened := open_store(store)).close)
        if trained := [name for name, stored in opened.tables.items() if not stored.quantized]:
            raise ConfigError(f"{store} holds the training table {trained[0]!r}: give serving a store of its own")
        opened.metadata()  # raises if that is damaged, and then the store may hold more than copies
        try:
            opened.records.read(np.zeros(1, np.int64), np.empty((1, 1), np.uint8))
        except LostRowsError:
            if not opened.tables:
                raise
            opened.records.clear()
            opened.adopt(None)
        undo.pop_all()
    return opened


def _offload(source: QuantizedTable, table: int, store: RecordStore, current: TableSet | None) -> StoreRows:
    """A table's rows in `store`. They are copied there, unless it has them already.

    Each table has two names in the store, so that new rows can go under one while the other is served.
    """
    rows = source.rows
    if isinstance(rows, StoreRows) and rows.store is store:
        return rows
    names, content = [f"{side}:{source.table.name}" for side in "ab"], _content(rows, table, current)
    lock = current.stores_locked() if current else contextlib.nullcontext()
    start = rows.start if isinstance(rows, RowSource) else None
    spec = QuantizedSpec(source.precision, start is None, content)
    with lock:
        name = next((name for name in names if _holds(store, store.tables.get(name), source, spec)), None)
    if name is None:
        served = current.storage(table).weight if current else None
        name = next(
            name for name in names if not (isinstance(served, StoreRows) and served.stored is store.tables.get(name))
        )
        if current:
            current.verified(rows)
        init = start if isinstance(start, InitSpec) else InitSpec.zeros(source.table.dim)
        _copy(as_source(rows.contiguous() if isinstance(rows, Tensor) else rows), store, name, spec, init, lock)
    return StoreRows(store, name, WEIGHT, rows.shape, torch.uint8)


def _content(rows: Tensor | RowSource, table: int, current: TableSet | None) -> str | None:
    """A name that is equal for equal rows. For a tensor, it is the checksum that a saved folder would have."""
    if isinstance(rows, RowSource):
        return rows.content
    if current and (storage := current.storage(table)).weight is rows and storage.checksum:
        return storage.checksum
    rows = current.verified(rows) if current else rows
    return xxhash.xxh3_64_hexdigest(digests_of(rows.contiguous()).numpy().tobytes())


def _holds(store: RecordStore, stored: StoredTable | None, source: QuantizedTable, spec: QuantizedSpec) -> bool:
    """Whether `stored` has the rows of `source`, and not just their metadata, going by a sample."""
    if not (stored and spec.content and stored.quantized == spec):
        return False
    if (stored.rows, stored.init.dim) == (len(source.rows), source.table.dim):
        with contextlib.suppress(LostRowsError):
            store.read(stored.first_key + np.unique(np.linspace(0, stored.rows - 1, 64).astype(np.int64)))
            return True
    return False


def _copy(rows: RowSource, store: RecordStore, name: str, spec: QuantizedSpec, init: InitSpec, lock: Any) -> None:
    """Replaces the table `name` in `store`. It holds `lock` only briefly, so that lookups can go on."""
    with lock:
        if (stored := store.tables.get(name)) is None:
            stored = store.add(name, len(rows), init, rows.shape[1])
        else:
            stored.rows, stored.init = len(rows), init
            store.lay_out(stored, (Field(WEIGHT, rows.shape[1]),), frozenset([WEIGHT]))
        stored.quantized = spec._replace(content=None)
        store.suspects.discard(stored.number)
        store.commit()  # so that no metadata can promise rows that are being overwritten
    checksum = RunningChecksum()
    for numbers, values in rows.chunks():
        records, room = store.blank(*values.shape)
        room[:] = values
        if spec.complete and not spec.content:
            checksum.add(np.ascontiguousarray(values))
        with lock:
            store.write(numbers + stored.first_key, records)
    with lock:
        content = spec.content or (str(checksum) if spec.complete else os.urandom(8).hex())
        stored.quantized = spec._replace(content=content)
        store.commit()
