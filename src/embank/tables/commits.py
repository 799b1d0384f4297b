"""What is committed, and when.

A store opens at its last commit. That has the table's rows, optimizer state, count of steps and id map, all from one
step. Training commits in `embank.save`, in `embank.load`, in an FBGEMM adapter's `flush`, and when a module is closed
or moved to the meta device. A step commits nothing: what a cache writes back lasts only from the next commit.

A load commits the rows and then the id maps. After a crash between the two, a table that lacks its map asks for a load.
"""

import contextlib
from collections.abc import Iterator

from embank._util.communicator import Communicator, together
from embank.stores.joint import SharedStamps, commit_jointly, outlasts_module
from embank.stores.metadata import joint_of
from embank.stores.record_store import RecordStore
from embank.tables.storage import Location
from embank.tables.table_set import TableSet


def commit(*sets: TableSet, ranks: Communicator | None = None) -> None:
    """Writes the caches back, and commits all stores that have changed, as one. With `ranks`, it is collective."""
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
        for store in tables.stores:
            store.poison("these tables were closed without a commit")


@contextlib.contextmanager
def rolling_back(tables: TableSet) -> Iterator[None]:
    """A context in which the caller commits other rows to every store, and has each `adopt` its new metadata."""
    with tables.without_caches(write_back=False):
        for store in tables.stores:  # without the cache's rows, theirs are of mixed steps
            store.poison(f"a load into {store.store} did not finish")
        yield
        for store in tables.stores:
            store.joint = joint_of(store.records.note(), ())
        for table, storage in enumerate(tables.storages):
            if storage.location is Location.STORE:
                tables.steps[table].fill_(storage.in_store.stored.step)


def commit_id_maps(tables: TableSet) -> None:
    """Follows a load, since a store that was rolled back has only the rows so far."""
    if tables.map_trainer and tables.map_trainer.lasting:
        commit(tables)
