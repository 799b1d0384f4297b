"""Joint commits: how the stores of one model, on any number of ranks, always open at the same commit.

A stamp is the name of one store's commit, and a note is the metadata that is committed with its rows.

Each store commits in turn, and its note lists the stamps that the later ones still have. It keeps its previous commit
until all are done. So a store that lists the stamp of another is ahead of that one, and goes back when it is opened.
A model opens its modules one by one, and only a store that is not yet in use can go back. So the stores commit in the
reverse of the order in which they were opened.

Ranks do not wait for each other when they close a module, as one may have failed. Their parts then keep the previous
commit until the next job has found them all at the same one.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from embank._util.communicator import Communicator, together
from embank._util.threads import Owner
from embank.errors import LostRowsError
from embank.stores import Host, Redis
from embank.stores.metadata import Joint, new_revision
from embank.stores.record_store import RecordStore, opened

_in_use: weakref.WeakKeyDictionary[RecordStore, tuple[int, Owner]] = weakref.WeakKeyDictionary()  # with their order
_clock = itertools.count()


@dataclass(eq=False)
class SharedStamps:
    """The stamps of a sharded module's parts. Every rank works them all out, without a message.

    Attributes:
        first: The number of this rank's first part, among the `total` of all ranks.
        earlier: Those that the parts had before the latest commit, unless all are known to have it.
        is_due: Whether a call that all ranks make has changed rows, so that all parts will commit.
    """

    job: str
    first: int
    total: int
    earlier: list[str]
    count: int = 0
    is_due: bool = False
    order: int = field(default_factory=_clock.__next__)

    def current(self) -> list[str]:
        return [f"{self.job}-{self.count}-{part}" for part in range(self.total)] if self.count else []

    def advance(self) -> None:
        self.earlier += self.current()
        self.count, self.is_due = self.count + 1, False


def outlasts_module(store: object) -> bool:
    """Whether a later module can open the rows of this value of `Table(storage=...)`."""
    return not (isinstance(store, Host | None) or (isinstance(store, Redis) and store.namespace is None))


def commit_jointly(
    stores: Iterable[RecordStore], parts: Mapping[SharedStamps, Sequence[RecordStore]], ranks: Communicator | None
) -> None:
    """Commits what has changed in `stores` and in sharded modules' `parts`. With `ranks`, it is collective."""
    changed = [store for store in stores if store.changed and not store.poisoned]
    changed.sort(key=lambda store: _in_use[store][0], reverse=True)
    due = [stamps.is_due or (bool(ranks) and any(part.changed for part in own)) for stamps, own in parts.items()]
    if ranks:
        due = list(map(any, zip(*ranks.gather(due), strict=True)))
    for stamps in itertools.compress(parts, due):
        stamps.advance()
    behind = {  # also after a commit that failed
        part: (stamp, stamps)
        for stamps, own in parts.items()
        for part, stamp in zip(own, stamps.current()[stamps.first :], strict=False)
        if part.joint.stamp != stamp
    }
    modules = {*itertools.compress(parts, due), *(stamps for _, stamps in behind.values())}
    earlier = sorted(stamp for stamps in modules for stamp in stamps.earlier)
    with together(ranks):
        for number, store in enumerate(changed, 1):
            awaited = [later.joint.stamp for later in changed[number:]] + earlier
            store.commit(Joint(new_revision(), awaited) if awaited or number > 1 else None)
    for stamps in sorted(parts, key=lambda stamps: stamps.order, reverse=True):
        with together(ranks):
            for part in parts[stamps]:
                if part in behind or part.changed:  # the latter perhaps on this rank alone
                    part.commit(Joint(behind[part][0], earlier) if part in behind else part.joint)
    if ranks or not modules:
        with together(ranks):
            for store in [*changed, *behind]:
                if store.joint.awaited:
                    store.commit(Joint(store.joint.stamp, []))
        for stamps in modules:
            stamps.earlier.clear()


def reconcile(stores: Sequence[RecordStore], ranks: Communicator | None = None, undo: bool = True) -> str | None:
    """Takes newly opened stores back from a commit that others lack. Returns what is wrong if they still differ.

    It compares them with each other, and with the other stores that are in use. With `ranks`, it is collective.
    """

    def everywhere(own: Iterable[str]) -> set[str]:
        return set().union(*ranks.gather(set(own))) if ranks else set(own)

    others = [store for ref in _in_use.keyrefs() if (store := ref()) and not _in_use[store][1].is_forked]
    others = [other for other in others if other.is_open and all(other.store != store.store for store in stores)]
    _in_use.update({store: (next(_clock), Owner()) for store in stores})
    while True:
        stamps = everywhere(store.joint.stamp for store in stores)
        awaited = everywhere(stamp for store in stores for stamp in store.joint.awaited)
        with together(ranks):
            behind = [other.joint.stamp for other in others if other.joint.stamp in awaited and _is_current(other)]
        lagging = (stamps & awaited) | everywhere(behind)
        with together(ranks):
            for store in stores if undo and ranks else ():
                if store.joint.stamp in lagging:
                    with contextlib.suppress(LostRowsError):  # a load must be able to mend that
                        store.commit(store.joint)  # which fails if its job is alive, and only has yet to commit
        with together(ranks):
            undone = [store for store in stores if undo and lagging.intersection(store.joint.awaited) and store.undo()]
        if not everywhere(store.joint.stamp for store in undone):
            break
    ahead = [store for store in stores if lagging.intersection(store.joint.awaited)]
    with together(ranks):
        ahead += [other for other in others if stamps.intersection(other.joint.awaited) and _is_current(other)]
    if names := everywhere(store.name for store in ahead):
        return f"a job was stopped in the middle of a commit, which {min(names)} has and another of its stores lacks"
    return None


def _is_current(store: RecordStore) -> bool:
    """A job that only reads a Redis store holds no lock, so another may have committed since."""
    if not isinstance(store.store, Redis):
        return True
    with opened(store.store) as records:
        return bool(records.note() == store.records.note())
