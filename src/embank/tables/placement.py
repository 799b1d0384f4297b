"""Gives tables for training their memory and stores: at first, after a move, and for an optimizer's state."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from embank.cache.settings import Cache
from embank.errors import ConfigError, PretrainedFileError
from embank.ids import Dynamic, Pruned
from embank.kernels import Backend, backend_for, resolved
from embank.kernels.rules import LAST_STEP
from embank.stores import Host
from embank.stores.joint import outlasts_module, reconcile
from embank.stores.metadata import WEIGHT, InitSpec, map_name
from embank.stores.record_store import RecordStore, open_store
from embank.table import DTYPES, MAX_ROWS, Table
from embank.tables import commits, resizing
from embank.tables.row_source import StoreRows
from embank.tables.sharding import Sharding, ShardSpec
from embank.tables.storage import (
    Allocator,
    ColumnRequest,
    Location,
    Settings,
    TableStorage,
    Update,
    allocate_columns,
    has_external_store,
)
from embank.tables.stored_column import load_column
from embank.tables.table_set import TableSet


def new_tables(
    declared: Sequence[Table],
    device: torch.device,
    settings: Settings,
    *,
    seed: int = 0,
    init_keys: Sequence[int | None] = (),
    cache: Cache | None = None,
    sharding: Sharding | None = None,
    allocator: Allocator = allocate_columns,
    weights: Sequence[Tensor] = (),
    previous: TableSet | None = None,
) -> TableSet:
    """Opens the tables' stores, and allocates the others, whose values are left for `TableSet.initialize`.

    A table that its store holds with fewer rows grows.

    Args:
        init_keys: Each table's `TableStorage.init_key`.
        weights: Memory to use in place, for all tables.
        previous: A set whose open stores it shares.
    """
    backend, device = backend_of(declared, device), resolved(device)
    init_keys = init_keys or [None] * len(declared)
    locations = [_location_of(table, backend, cache) for table in declared]
    stores = [store for store in previous.stores if not isinstance(store.store, Host)] if previous else []
    with contextlib.ExitStack() as undo:
        columns: dict[int, Tensor | StoreRows] = dict(enumerate(weights))
        stored = {number: table for number, table in enumerate(declared) if locations[number] is Location.STORE}
        inherited, reopened = len(stores), []
        for table in stored.values():
            if all(store.store != table.storage for store in stores):
                stores.append(open_store(table.storage, [t.name for t in declared if t.storage == table.storage]))
                undo.callback(stores[-1].close)
                if check := getattr(stores[-1].records, "check_lasting", None):
                    check()
        # Ranks have taken their parts back already, all together.
        lasting = [store for store in stores[inherited:] if outlasts_module(store.store)]
        if lasting and (mismatch := reconcile(lasting, undo=not sharding)):
            for store in lasting:
                store.poison(mismatch)
        wanted, declared = declared, list(declared)
        for number, table in stored.items():
            store = next(store for store in stores if store.store == table.storage)
            declared[number] = table = _as_held(table, store)
            reopened += [number] if table.name in store.tables else []
            columns[number] = _declare(store, table, InitSpec.of(table, seed, init_keys[number]))
        requests = {
            number: ColumnRequest(table, WEIGHT, (table.rows, table.dim), table.dtype, location is Location.HOST)
            for number, (table, location) in enumerate(zip(declared, locations, strict=True))
            if number not in columns
        }
        columns.update(zip(requests, allocator(backend, list(requests.values())), strict=True))
        storages = [
            TableStorage(
                table,
                locations[number],
                columns[number],
                DTYPES.index(table.dtype),
                table.ids.build(table.rows, device, backend) if table.ids else None,
                seed,
                init_keys[number],
            )
            for number, table in enumerate(declared)
        ]
        used = list(dict.fromkeys(one.in_store.store for one in storages if one.location is Location.STORE))
        tables = TableSet(
            storages,
            device,
            backend,
            settings,
            cache=cache,
            stores=used,
            sharding=sharding,
            allocator=allocator,
            previous=previous,
        )
        if tables.map_trainer and not (previous and previous.stores):
            tables.map_trainer.read_from_stores(reopened)
        for number in stored:
            if declared[number] is not wanted[number]:
                tables = resizing.with_size(tables, number, wanted[number])[0]
        undo.pop_all()
    return tables


def backend_of(tables: Iterable[Table], device: torch.device) -> Backend | None:
    return None if device.type == "meta" else backend_for(device, sum(len(table.poolings) for table in tables))


def _location_of(table: Table, backend: Backend | None, cache: Cache | None) -> Location:
    if backend is None:
        return Location.DEVICE
    if isinstance(table.storage, Host) and backend.reaches_host:
        location = Location.HOST
    elif table.storage is None or (isinstance(table.storage, Host) and not cache):  # a CPU reads those in place
        location = Location.DEVICE
    else:
        return Location.STORE
    if table.rows > MAX_ROWS:
        raise ConfigError(f"table {table.name!r} would lie whole in memory, so it can have {MAX_ROWS:,} rows")
    return location


def _as_held(table: Table, store: RecordStore) -> Table:
    """A store's id map can be read only at the size that it was written with."""
    held = store.tables.get(table.name)
    if held and 0 < held.rows < table.rows and isinstance(table.ids, Pruned | Dynamic):
        return replace(table, rows=held.rows) if held.ids == table.ids.describe(held.rows) else table
    return table


def _declare(store: RecordStore, table: Table, init: InitSpec) -> StoreRows:
    if table.name.endswith(map_name("")):
        raise ConfigError(f"table {table.name!r} has a name that stores reserve for id maps")
    ids, held = table.ids.describe(table.rows) if table.ids else None, store.tables.get(table.name)
    if held and held.ids != ids:
        if isinstance(table.ids, Pruned | Dynamic) and held.ids == table.ids.describe(held.rows):
            raise ConfigError(
                f"table {table.name!r} is declared with {table.rows:,} rows, but {store.store} holds it with "
                f"{held.rows:,}. Declare it so, and shrink it with resize()"
            )
        raise ConfigError(f"table {table.name!r} has the id map {ids}, but {store.store} holds it under {held.ids}")
    if held and (problem := init.other_file(held.init)):
        remedy = "Give it the original file" if held.init.file else "Declare it without FromFile"
        raise PretrainedFileError(f"{store.name} holds {table.name!r}, but {problem}. {remedy}, or use another store")
    (stored := store.declare(table, init)).ids = ids
    if file := init.file or stored.init.file:
        file.open()
        stored.init = stored.init._replace(file=file)  # at the path that it has now
    return StoreRows(store, table.name, WEIGHT, (table.rows, table.dim), table.dtype)


def moved(old: TableSet, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> TableSet:
    """A copy of `old` on `device`, with weights and output converted by `dtypes`. After an error, `old` can go on.

    A move to the meta device commits the stores, and leaves them for `old` to close. One from there starts afresh.
    """
    had_values, has_values = old.device.type != "meta", device.type != "meta"
    for storage in old.storages if had_values else ():
        if has_external_store(storage.table) and dtypes[storage.table.dtype] != storage.table.dtype:
            raise ConfigError(f"table {storage.table.name!r} is in a store, so its dtype cannot change")
    was_touched = old.is_touched
    old.before_change(range(len(old.storages)) if has_values else ())
    with old.without_caches():
        if has_values:
            commits.record_steps(old)
        else:
            commits.commit(old)
    for cursor in () if has_values else old.cursors:
        cursor.before_close()
    declared = [replace(table, dtype=dtypes[table.dtype]) for table in old.declared]
    output_dtype = dtypes[old.whole_settings.output_dtype]
    new = new_tables(
        declared,
        device,
        old.settings if old.sharding else old.settings._replace(output_dtype=output_dtype),
        seed=old.seed,
        init_keys=old.init_keys,
        cache=old.cache,
        sharding=old.sharding,
        allocator=old.allocator,
        previous=old,
    )
    updates = {storage.update for storage in old.storages if storage.update}
    try:
        for source, target in zip(old.storages, new.storages, strict=True):
            target.resumable = source.resumable or source.update is not None or not had_values
        for update in updates:
            assign(new, [table for table, storage in enumerate(old.storages) if storage.update is update], update)
        if not had_values:
            new.initialize()
        elif has_values:
            _copy_values(old, new)
            new.mark_loaded([table for table, storage in enumerate(old.storages) if storage.is_loaded])
            new.is_touched = was_touched
    except BaseException:
        new.close(successor=old)
        raise
    for update in updates:
        update.options = new_options(new, len(update.options)).copy_(update.options)
    if has_values:
        new.has_edits, new.is_provisional = old.has_edits, old.is_provisional
    for cursor in old.cursors:
        new.watch(cursor)
    if new.sharding:
        new.sharding.follow_dtypes(declared, output_dtype)
    return new


def divided(old: TableSet, table: int, spec: ShardSpec) -> TableSet:
    """`old` with its shard of one table sized by `spec`, for a load to fill. The other tables keep their memory."""
    sharding, before = old.sharding, old.storages[table]
    assert sharding and before.table.ids
    declared = replace(before.table, rows=len(spec.rows(sharding.shards[table])))
    shape, index = (declared.rows, declared.dim), before.table.ids.build(declared.rows, old.device, old.backend)
    if isinstance(weight := before.weight, StoreRows):
        weight = StoreRows(weight.store, weight.table, WEIGHT, shape, declared.dtype)
    else:
        request = ColumnRequest(declared, WEIGHT, shape, declared.dtype, before.location is Location.HOST)
        weight = old.allocator(old.backend, [request])[0].zero_()
    storages = [*old.storages]
    storages[table] = replace(before, table=declared, weight=weight, index=index, state={}, initials={}, changed=None)
    old.before_change([table])
    with old.without_caches(write_back=not old.stores):
        for store in old.stores:  # without the cache's rows, theirs are of mixed steps
            store.poison(f"a load into {store.store} did not finish")
    new = old.successor(storages)
    with new.without_caches(write_back=False):
        if before.update:
            _add_state(new, [storages[table]], before.update)
    sharding.divide(table, spec)
    return new


def _copy_values(old: TableSet, new: TableSet) -> None:
    new.steps.copy_(old.steps)
    for table, (source, target) in enumerate(zip(old.storages, new.storages, strict=True)):
        if source.index:
            new.load_index(table, source.index.state())
        for name in () if has_external_store(target.table) else (WEIGHT, *target.state):
            load_column(new.own_column(table, name), old.own_column(table, name))


def new_options(tables: TableSet, count: int) -> Tensor:
    """Memory for `Update.options`. Tables on the meta device get real ones, which survive `to_empty`."""
    with torch.inference_mode(False):
        return torch.zeros(count, dtype=torch.float64, device="cpu" if tables.device.type == "meta" else tables.device)


def assign(tables: TableSet, numbers: Iterable[int], update: Update) -> None:
    """Has `update` train some tables. State that they already hold is kept, and the rest is added."""
    storages = {table: tables.storages[table] for table in numbers}
    is_cached = any(storage.location is not Location.DEVICE for storage in storages.values())
    with tables.without_caches() if is_cached else tables.lock:
        for table, storage in storages.items():
            if storage.location is Location.STORE and (step := storage.lay_out(update)) is not None:
                tables.steps[table].fill_(step)
        _add_state(tables, storages.values(), update)
        for storage in storages.values():
            storage.update = update
        tables.invalidate()


def _add_state(tables: TableSet, storages: Iterable[TableStorage], update: Update) -> None:
    requests, owners = [], []
    for storage in storages:
        if not update.rule.counts_idle_steps:
            storage.state.pop(LAST_STEP, None)  # it would fall behind, and mislead a later rule
        for column in update.rule.columns[1:]:
            shape = column.shape(storage.table)
            if getattr(storage.state.get(column.name), "shape", None) == shape:
                continue
            storage.initials[column.name] = column.initial
            if isinstance(weight := storage.weight, StoreRows):
                storage.state[column.name] = StoreRows(weight.store, weight.table, column.name, shape, torch.float32)
            else:
                on_host = storage.location is Location.HOST
                requests.append(ColumnRequest(storage.table, column.name, shape, torch.float32, on_host))
                owners.append(storage)
    backend = None if tables.device.type == "meta" else tables.backend
    for storage, request, array in zip(owners, requests, tables.allocator(backend, requests), strict=True):
        storage.state[request.name] = array.fill_(storage.initials[request.name])


def release(tables: TableSet, numbers: Iterable[int]) -> None:
    """Frees some tables of their optimizer and its state. A finalizer calls this, so it takes no lock."""
    commits.record_steps(tables)
    for table in numbers:
        storage = tables.storages[table]
        storage.update, storage.state, storage.initials = None, {}, {}
        tables.steps[table].zero_()
    tables.invalidate()


def trim(tables: TableSet) -> None:
    """Makes a GPU's cache let go of the state that `release` has freed."""
    if any(storage.location is Location.HOST for storage in tables.storages):
        with tables.without_caches():
            pass
