"""What is committed, and when.

A store opens at its last commit. That has the table's rows, optimizer state, count of steps and id map, all from one
step. Training commits in `embank.save`, in an FBGEMM adapter's `flush`, when a module is closed or moved to the meta
device, and in `engine/lifetime.py` if it never is. A step commits nothing: what a cache writes back lasts only from
the next commit.

`embank.load` commits only to stores that are still empty. Otherwise it is provisional: until the model trains, writes
or is saved, nothing is committed, so a job that only evaluates leaves the stores as it found them.
"""

import contextlib
from collections.abc import Iterator, Sequence

from embank._util.communicator import Communicator, together
from embank.stores.joint import SharedStamps, commit_jointly, outlasts_module
from embank.stores.record_store import RecordStore
from embank.tables.storage import Location
from embank.tables.table_set import TableSet


def commit(*sets: TableSet, ranks: Communicator | None = None, with_load: bool = False) -> None:
    """Writes the caches back, and commits all stores that have changed, as one. With `ranks`, it is collective.

    Unless `with_load` is set, it does nothing while they `are_only_loaded`.
    """
    if not with_load and are_only_loaded(*sets):
        return
    lasting: list[RecordStore] = []
    parts: dict[SharedStamps, list[RecordStore]] = {}
    with contextlib.ExitStack() as stack:
        with together(ranks):
            for tables in sets:
                if tables.stores:
                    stack.enter_context(tables.flushed())
                    record_steps(tables)
                    if tables.map_trainer:
                        tables.map_trainer.write_to_stores()
                own = [store for store in tables.stores if outlasts_module(store.store)]
                if not tables.sharding:
                    lasting += own
                elif tables.device.type != "meta":
                    parts[tables.sharding.stamps] = own
                for store in tables.stores:
                    if store.changed and store not in own:
                        store.commit()
        commit_jointly(lasting, parts, ranks)
        for tables in sets:
            tables.has_edits = tables.is_provisional = False
            if ranks and tables.sharding and tables.sharding.has_new_parts:
                tables.sharding.switch_stores()
        for store in lasting:
            store.free_parts()


@contextlib.contextmanager
def provisionally(sets: Sequence[TableSet]) -> Iterator[None]:
    """A context for a load. However it ends, the tables then `are_only_loaded`."""
    try:
        yield
    finally:
        for tables in sets:
            _forget_edits(tables, is_provisional=True)


def _forget_edits(tables: TableSet, is_provisional: bool) -> None:
    tables.has_edits, tables.is_provisional = False, is_provisional
    if tables.sharding:
        tables.sharding.has_new_parts = False


def are_only_loaded(*sets: TableSet) -> bool:
    """Whether a model has had a provisional load, and has neither trained nor written since."""
    return any(tables.is_provisional for tables in sets) and not any(tables.has_edits for tables in sets)


def record_steps(tables: TableSet) -> None:
    """Copies the counts of steps to the stores' metadata, for the next commit."""
    trained = [n for n, one in enumerate(tables.storages) if one.location is Location.STORE and one.update]
    steps = tables.steps.tolist() if trained else []
    for table in trained:
        rows = tables.storages[table].in_store
        rows.store.changed |= rows.stored.step != steps[table]
        rows.stored.step = steps[table]


def abandon(tables: TableSet) -> None:
    """Makes the stores take no more rows and commit nothing. Followers of the changes can first read once more."""
    for cursor in tables.cursors:
        cursor.before_close()
    with tables.without_caches(write_back=False):
        _forget_edits(tables, is_provisional=False)
        for store in tables.stores:
            store.poison("these tables were closed without a commit")


@contextlib.contextmanager
def rolling_back(tables: TableSet) -> Iterator[None]:
    """A context in which the caller puts other rows in every store, and has each `adopt` its new metadata."""
    with tables.without_caches(write_back=False):
        for store in tables.stores:  # without the cache's rows, theirs are of mixed steps
            store.poison(f"a load into {store.store} did not finish")
        yield
        for table, storage in enumerate(tables.storages):
            if storage.location is Location.STORE:
                tables.steps[table].fill_(storage.in_store.stored.step)
