"""A batch's hold on its cache slots, the interface of the caches that grant it, and the queue of prefetched ones."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from embank._util.threads import Job, new_lock
from embank.cache.settings import CacheStats, Counters
from embank.kernels.arrays import BadInput, Layout
from embank.prefetch_token import PrefetchToken

MAX_DEPTH = 64  # prefetches that may wait at once
_MAX_OVERDUE = 4  # forward passes that a prefetch may be overdue

T = TypeVar("T")


@dataclass(eq=False, slots=True, weakref_slot=True)
class Lease:
    """Pins one batch's rows in the caches until it is garbage-collected, so a dropped batch cannot leak a slot.

    A `DeviceCache` may unpin them once they are looked up, since its updates find each row again.

    Attributes:
        slots: What kernels take as the batch's ids: its rows, with slots in place of those of tables in stores.
        is_brief: Whether only the lookup needs the rows, as no backward pass follows.
        addresses: Under a GPU's cache over host memory, the address of each id's weights.
        bad_input: What is wrong with the batch, if a cache has refused it.
        trained: The tables of each step that has updated these rows, and so made their slots dirty.
    """

    slots: Tensor
    is_brief: bool = False
    addresses: Tensor | None = None
    counters: Counters = field(default_factory=Counters)
    bad_input: BadInput | None = None
    trained: list[frozenset[int]] = field(default_factory=list)

    # For `StoreCache`: the fetch, if it runs in the background, and pairs of a pool and its list of pinned slots.
    job: Job[None] | None = None
    pinned: list[tuple[Any, np.ndarray]] = field(default_factory=list)

    # For `DeviceCache`: the lease's number, each id's key or -1 if its address is final, and the event of its fetch.
    number: int = 0
    keys: Any = None
    counts: Any = None
    ready: Any = None
    looked_up: bool = False


class RowCache(Protocol):
    """A cache for some of a module's tables. `StoreCache` and `DeviceCache` are the two kinds."""

    def fetch(
        self, lease: Lease, layout: Layout, rows: Tensor, offsets: Tensor, strict: bool, background: bool
    ) -> None:
        """Starts to bring a batch's rows in, and pins them for `lease`. `strict` makes a row that is missing bad."""

    def wait(self, lease: Lease) -> None:
        """Returns once the caller may launch the lease's lookup."""

    def looked_up(self, lease: Lease) -> None:
        """Follows the launch of that lookup."""

    def using(self, changing: bool) -> AbstractContextManager[Any]:
        """A context for other kernels that read leased rows or, if `changing`, update them."""

    def describe(self, table: int, record: np.void, columns: Sequence[str]) -> None:
        """Points a `TABLE` record at the cache's memory, if the table is one of its own."""

    def memory(self) -> object:
        """The objects that own that memory."""

    def stats(self) -> CacheStats:
        """Its total, and what it has counted of the latest fetch outside `Lease.counters`. It waits for fetches."""

    def total_so_far(self) -> Counters:
        """The total without the fetches under way. It takes no lock."""

    def reset_stats(self) -> None: ...

    def close(self) -> None:
        """Ends all fetching. It writes nothing back."""


@dataclass(eq=False, slots=True)
class Prefetch(Generic[T]):
    """The work that was started ahead for one batch.

    Attributes:
        key: What must be equal, besides the token, for a lookup to use it.
        due: How many forward passes there will have been when its turn comes.
    """

    token: PrefetchToken | None
    key: Hashable
    work: T
    due: int = 0


class PrefetchQueue(Generic[T]):
    """The prefetches that wait for their forward pass, oldest first. Each is a hint, so an unused one just lapses."""

    def __init__(self) -> None:
        self.waiting: list[Prefetch[T]] = []
        self._forwards, self._lock = 0, new_lock()

    def add(self, token: PrefetchToken | None, key: Hashable, work: T) -> None:
        with self._lock:
            self.waiting.append(Prefetch(token, key, work, self._forwards + len(self.waiting)))

    def take(self, token: PrefetchToken | None, key: Hashable) -> T | None:
        """Counts a forward pass, and removes and returns its prefetch if there is one."""
        with self._lock:
            self._forwards += 1
            for prefetch in self.waiting if token else ():
                if prefetch.token is token and prefetch.key == key:
                    self.waiting.remove(prefetch)
                    return prefetch.work
        return None

    def keep_newest(self, count: int) -> None:
        """Removes the others. Unlike `trim`, it does not depend on garbage collection, so ranks can stay in step."""
        with self._lock:
            del self.waiting[: max(0, len(self.waiting) - count)]

    def trim(self, room: int = MAX_DEPTH) -> list[T]:
        """Removes and returns those that are overdue or whose batch is gone, and the oldest beyond `room`."""
        with self._lock:
            wanted = [
                p for p in self.waiting if p.token and p.token.is_wanted and self._forwards <= p.due + _MAX_OVERDUE
            ]
            before, self.waiting = self.waiting, wanted[max(0, len(wanted) - room) :]
            return [one.work for one in before if one not in self.waiting] if len(before) > len(self.waiting) else []
