"""Rewrites one table of a set: with another number of rows, or with other contents.

A resize makes a new `TableSet`, which shares all the other tables with the old one. In memory the table is copied, so
an error leaves it as it was. A growing table's rows are copied last, when nothing can fail any more, and so they can
give their memory back as they go. In a store only the rows that get another number are rewritten, and that lasts from
the next commit, together with the new size and id map.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from embank._util.communicator import together
from embank._util.torch_internals import is_unshared
from embank.errors import ConfigError, UsageError
from embank.ids import Hashed
from embank.ids.index import State
from embank.ids.resizing import Fitted, RowMoves, check_sightings, resized
from embank.ids.trainable import NEW_ROW, TrainableIdIndex
from embank.kernels.arrays import CONTIGUOUS, give_back
from embank.kernels.huge_pages import HUGE_PAGE, HUGE_PAGES
from embank.stores.metadata import WEIGHT, StoredTable, chunks
from embank.table import MAX_ROWS, Table
from embank.tables.row_source import RowSource, StoreRows, TensorRows
from embank.tables.sharding import ShardSpec
from embank.tables.storage import ColumnRequest, Location, TableStorage
from embank.tables.table_set import TableSet, check_has_rows

_STRETCH = 8 * HUGE_PAGE  # bytes that are copied before they are given back


def division(tables: TableSet, name: str, rows: int) -> tuple[int, ShardSpec]:
    """A table's number, and how it is to be divided once it has `rows`. It is collective, and may refuse that size."""
    sharding = tables.sharding
    ranks = sharding.communicator if sharding else None
    with together(ranks):
        check_has_rows(tables.device)
        before = tables.whole_tables[table := tables.number(name)]
        old = sharding.specs[table] if sharding else ShardSpec(before, 1)
        new = ShardSpec(replace(before, rows=rows), old.count)
        rows, index = new.table.rows, tables.index(table)
        if isinstance(before.ids, Hashed) and rows != before.rows:
            raise ConfigError(
                f"table {before.name!r} is Hashed, so with another number of rows every id would read another's row. "
                "Declare a new table, and give it Dynamic ids if it may have to grow again"
            )
        if not before.ids and rows < before.rows:
            raise ConfigError(
                f"table {before.name!r} has no id map, so shrinking it would drop the ids from {rows:,} on. To do "
                "that, declare a smaller table and fill it with embank.warm_start"
            )
        if rows < old.count:
            raise ConfigError(f"table {before.name!r} needs a row for each of its {old.count} shards")
    if ranks and len(asked := set(ranks.gather((name, rows)))) > 1:
        raise UsageError(f"all ranks must resize the same table to the same size, and they ask for {sorted(asked)}")
    if old.rule == CONTIGUOUS or not sharding:
        return table, new
    if rows >= before.rows:
        return table, new.holding(np.diff(old.bounds).tolist())
    used = sharding.communicator.gather(index.stats().used if isinstance(index, TrainableIdIndex) else 0)
    return table, new.holding_most([used[rank] for rank in sharding.shard_ranks[table]])


def with_size(
    old: TableSet,
    table: int,
    declared: Table,
    spec: ShardSpec | None = None,
    use: Callable[[TableSet], None] = lambda _: None,
) -> tuple[TableSet, int]:
    """A set to replace `old`, whose `table` is as `declared`, and the number of ids that it has no row for.

    With `spec`, the whole table's new division, it is collective. `use` puts the new set in the place of `old`, which
    must not be read afterwards. Hold `no_lookups`, and for a table in memory defer signals.
    """
    before, sharding = old.storages[table], old.sharding if spec else None
    ranks = sharding.communicator if sharding else None
    shifts = bool(spec and spec.rule == CONTIGUOUS and spec.count > 1)
    with old.initializing(), contextlib.ExitStack() as stack:
        with together(ranks):
            check_sightings(declared, before.index.state() if before.index else {}, spec.count if spec else 1)
            old.record_new_rows()
            old.before_change([table])
            stack.enter_context(old.without_caches())
            after, fitted = _allocated(old, before, declared, shifts)
        with _poisoning(before, "resized"):
            if shifts and spec:
                _shift_rows(old, table, after, spec)
            with together(ranks):
                if not _awaits_load(before):
                    _move_rows(before, after, fitted.moves)
    if after.location is Location.STORE:
        store, stored = after.in_store.store, after.in_store.stored
        stored.rows, stored.ids = declared.rows, after.index.description if after.index else None
        stored.init = stored.init._replace(first_id=declared.numbering[0])
        store.rekey(stored, stored.init.key)
    if sharding and spec:
        sharding.divide(table, spec)
    new = old.successor([after if one is before else one for one in old.storages])
    may_free = False
    try:
        use(new)
        may_free = not any(cursor.is_reading() for cursor in new.cursors)
    finally:
        if after.location is not Location.STORE and declared.rows > before.table.rows and not shifts:
            _take_over(before, after, fitted.moves.kept, may_free)
            new.wait_for_device()
    return new, fitted.dropped


def refill(tables: TableSet, table: int, columns: Mapping[str, RowSource], id_map: State | None, step: int) -> None:
    """Replaces all of a table. `columns` are sparse, and state that is not among them starts afresh. Hold `lock`.

    A rank that has only a stand-in for the table gives no columns.
    """
    storage = tables.storages[table]
    tables.synchronize()
    tables.before_change([table])
    with tables.without_caches(), _poisoning(storage, "loaded"):
        tables.has_edits = storage.is_loaded = True
        tables.steps[table].fill_(step)
        if storage.location is Location.STORE:
            _refill_in_store(storage, columns, step)
        elif columns:
            for name, source in columns.items():
                source.copy_into(storage.tensors()[name])
            for name in storage.state.keys() - columns.keys():
                storage.tensors()[name].fill_(storage.initials[name])
        tables.load_index(table, id_map)


def _refill_in_store(storage: TableStorage, columns: Mapping[str, RowSource], step: int) -> None:
    stored = storage.in_store.stored
    fields = [(str(name), size, initial) for name, size, initial in stored.fields]
    for name, _, initial in fields:
        start = columns[name].start if name in columns else None
        storage.restart_in_store(name, initial if start is None else start)
    stored.step = step
    for rows in columns[WEIGHT].written_rows():
        fetched: dict[StoredTable, np.ndarray] = {}
        parts = [
            columns[name].read_beside(rows, fetched)
            if name in columns
            else np.full((len(rows), size // 4), initial, np.float32).view(np.uint8)
            for name, size, initial in fields
        ]
        _write(storage, rows, *parts)


def _allocated(old: TableSet, before: TableStorage, declared: Table, shifts: bool) -> tuple[TableStorage, Fitted]:
    """The new table with its id map. In memory, the rows that a growing one keeps are left for `_take_over`."""
    backend = old.backend
    shapes = {name: (declared.rows, *before.column(name).shape[1:]) for name in (WEIGHT, *before.state)}
    columns: dict[str, Any] = {}
    if isinstance(rows := before.weight, StoreRows):
        for name, shape in shapes.items():
            columns[name] = StoreRows(rows.store, rows.table, name, shape, before.column(name).dtype)
    elif declared.rows > MAX_ROWS:
        raise ConfigError(f"table {declared.name!r} lies whole in memory, so it can have {MAX_ROWS:,} rows")
    else:
        on_host = before.location is Location.HOST
        requests = [ColumnRequest(declared, n, shape, before.column(n).dtype, on_host) for n, shape in shapes.items()]
        columns.update(zip(shapes, old.allocator(backend, requests), strict=True))
    index = declared.ids.build(declared.rows, old.device, backend) if declared.ids else None
    weight, initials = columns.pop(WEIGHT), dict(before.initials)
    after = replace(before, table=declared, weight=weight, index=index, state=columns, initials=initials, changed=None)

    fitted = Fitted({}, RowMoves(min(before.table.rows, declared.rows)), 0)
    if before.index and isinstance(index, TrainableIdIndex):
        fitted = resized(index, before.index.state(), in_place=True)
        index.load(fitted.state)
    if after.location is not Location.STORE:
        kept = 0 if shifts else fitted.moves.kept
        after.fill(backend, old.device, first=kept)
        old.wait_for_device()
        for name, column in after.tensors().items():
            if declared.rows <= before.table.rows:
                column[:kept].copy_(before.tensors()[name][:kept])
            if name != WEIGHT:
                column[kept:].fill_(initials[name])
    return after, fitted


def _take_over(before: TableStorage, after: TableStorage, rows: int, may_free: bool) -> None:
    """Copies the first `rows` rows. If `may_free`, each column that nobody else can see is freed as it is read."""
    sources, targets = before.tensors(), after.tensors()
    if may_free:  # for another thread that has the old set, and is just about to make a view
        before.weight, before.state = after.weight, after.state
    for name, column in sources.items():
        is_freed = may_free and column.is_cpu and before.location is Location.DEVICE and is_unshared(column)
        source, target = (one[:rows].view(-1).view(torch.uint8) for one in (column, targets[name]))
        done = 0
        for pages in HUGE_PAGES.stretches(source.data_ptr(), len(source), _STRETCH) if is_freed else ():
            end = pages.ctypes.data + len(pages) - source.data_ptr()
            target[done:end].copy_(source[done:end])
            give_back(pages)
            done = end
        target[done:].copy_(source[done:])


def _move_rows(before: TableStorage, after: TableStorage, moves: RowMoves) -> None:
    """The sources all lie beyond the new table's end, so in a store no row is overwritten before it is read."""
    for span in chunks(len(moves.rows), after.width):
        sources, ids = moves.sources[span], moves.ids[span]
        is_new = sources[0] == NEW_ROW  # a table either grows or shrinks
        _write(after, moves.rows[span], after.first_rows(ids) if is_new else _read(before, sources))
    if after.location is Location.STORE and after.table.rows < before.table.rows:
        # So that they hold no copy of a row that is later deleted, should the table grow again.
        beyond = [rows[rows >= after.table.rows] for rows in before.in_store.written_rows()]
        for rows in filter(len, beyond):
            _write(after, rows, after.first_rows(rows, after.in_store.stored.init))


def _shift_rows(old: TableSet, table: int, after: TableStorage, spec: ShardSpec) -> None:
    """Collective. Sends the rows of a table without an id map to the shards that have them once its blocks are larger.

    A row's number in its shard only falls. So in rising order, each is read before another takes its place in a store.
    """
    assert old.sharding
    before, ranks, shard_ranks = old.storages[table], old.sharding.communicator, old.sharding.shard_ranks[table]
    first_id, is_stored = after.table.numbering[0], before.location is Location.STORE
    for sender in shard_ranks:
        with ranks.together():
            batches: Iterator[np.ndarray] = iter(())
            if sender == ranks.rank:
                own = old.written_rows()[table] if is_stored else range(before.table.rows)
                batches = (np.asarray(own[span]) for span in chunks(len(own), before.width))
        while True:
            leaving, sent = np.zeros(ranks.size, np.int64), np.empty((0, 0), np.uint8)
            with ranks.together():
                if (rows := next(batches, None)) is not None:
                    ids = rows + before.table.numbering[0]
                    sent = np.concatenate([ids[:, None].view(np.uint8), _read(before, rows)], axis=1)
                    leaving[list(shard_ranks)] = np.diff(ids.searchsorted(spec.bounds)) * sent.shape[1]
                    if is_stored:
                        init = before.in_store.stored.init._replace(first_id=first_id)
                        _write(after, rows, after.first_rows(rows, init))
            if not any(sizes := ranks.gather(leaving.tolist())[sender]):
                break
            arriving = [sizes[ranks.rank] * (rank == sender) for rank in range(ranks.size)]
            received = torch.empty(sum(arriving), dtype=torch.uint8, device="cpu")
            ranks.all_to_all(received, torch.from_numpy(sent.ravel()), arriving, leaving.tolist())
            with ranks.together():
                if len(received):
                    records = received.numpy().reshape(-1, 8 + after.width)
                    _write(after, records[:, :8].copy().view(np.int64)[:, 0] - first_id, records[:, 8:])


@contextlib.contextmanager
def _poisoning(storage: TableStorage, what: str) -> Iterator[None]:
    """After an error in this context, a store has only some of its rows in their new places."""
    try:
        yield
    except BaseException as error:
        if storage.location is Location.STORE:
            storage.in_store.store.poison(f"table {storage.table.name!r} was only partly {what} ({error!r})")
        raise


def _awaits_load(storage: TableStorage) -> bool:
    """Whether it was opened in a store that only a load can mend."""
    is_orphaned = isinstance(storage.index, TrainableIdIndex) and storage.index.is_orphaned
    return storage.location is Location.STORE and (is_orphaned or storage.in_store.store.poisoned)


# Whole rows as bytes, with all columns side by side. No cache may hold the table.


def _read(storage: TableStorage, rows: np.ndarray) -> np.ndarray:
    if isinstance(weight := storage.weight, StoreRows):
        return weight.store.read(rows + weight.stored.first_key)
    return np.concatenate([TensorRows(column).read(rows) for column in storage.tensors().values()], axis=1)


def _write(storage: TableStorage, rows: np.ndarray, *parts: np.ndarray) -> None:
    if isinstance(weight := storage.weight, StoreRows):
        records, room = weight.store.blank(len(rows), storage.width)
        np.concatenate(parts, axis=1, out=room)
        weight.store.write(rows + weight.stored.first_key, records)
        return
    for column, values in storage.by_column(np.concatenate(parts, axis=1)):
        column.index_copy_(0, torch.from_numpy(rows).to(column.device), values)
