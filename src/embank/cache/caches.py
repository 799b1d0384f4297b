"""All the caches of one module, behind one interface."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import new_lock
from embank.cache.lease import MAX_DEPTH, Lease, PrefetchQueue, RowCache
from embank.cache.settings import Cache, CacheStats, Counters, Policy
from embank.cache.stored import StoreCache
from embank.errors import UsageError
from embank.kernels import Backend
from embank.kernels.arrays import Layout
from embank.prefetch_token import PrefetchToken
from embank.stores.metadata import width_of
from embank.stores.record_store import RecordStore

if TYPE_CHECKING:
    from embank.cache.device import DeviceCache

_MAX_SLOTS = 2**30  # in one pool


@dataclass(eq=False, slots=True)
class PrefetchedBatch:
    """A batch in the prefetch queue.

    Attributes:
        lease: None while its fetch is put off.
        is_current: False once an id may have another row than the one that was fetched.
    """

    layout: Layout
    lease: Lease | None = None
    is_current: bool = True


class CacheSet:
    """A module's `RowCache`s and its prefetch queue. The caches are built at first use, and again after `discard`.

    Args:
        sizes: The rows and the number of features of every table, cached or not.
        lock: Guards the stores.
        on_move: Called whenever the caches' memory is about to move.

    Attributes:
        stored: For each table that is in a store: that store, and the table's name there.
        host_columns: Those of each table that a GPU caches from host memory. Change it only after `discard`.
        memory_lock: Keeps the caches' memory from moving.
    """

    def __init__(
        self,
        settings: Cache,
        backend: Backend,
        device: torch.device,
        sizes: Sequence[tuple[int, int]],
        stored: Mapping[int, tuple[RecordStore, str]],
        lock: Any,
        on_move: Callable[[], object],
        stats: CacheStats | None = None,
    ) -> None:
        self._settings, self._backend, self._device, self._sizes = settings, backend, device, sizes
        self._is_on_gpu = device.type == "cuda"
        self.stored, self._lock, self._on_move = stored, lock, on_move
        self.host_columns: Mapping[int, Sequence[Tensor]] = {}
        self.memory_lock = new_lock()
        self.prefetches = PrefetchQueue[PrefetchedBatch]()
        self.over_stores: StoreCache | None = None
        self.over_host: DeviceCache | None = None
        self._caches: list[RowCache] | None = None
        self._closed = self._recording = False
        # The total has all requests, and what discarded caches counted. `_last` lacks its request, of `_last_ids` ids.
        self._last, self._total = stats or (Counters(), Counters())
        self._last_ids: int | None = None
        self._counting = new_lock()

    def built(self) -> list[RowCache]:
        """The caches. Building them late spares the one that setting up an optimizer would replace."""
        if (caches := self._caches) is None:
            with self._lock:
                if self._closed:
                    raise UsageError(
                        "these tables were closed or moved: take a new state_dict(), or look them up again"
                    )
                if (caches := self._caches) is None:
                    caches = self._caches = self._build()
        return caches

    def store_cache(self) -> StoreCache:
        self.built()
        assert self.over_stores
        return self.over_stores

    def _build(self) -> list[RowCache]:
        """Tables whose rows are alike share a pool of slots."""
        alike: dict[Any, list[int]] = defaultdict(list)
        widths = {}
        stored = {table: store.tables[name] for table, (store, name) in self.stored.items()}
        for table, (store, _) in self.stored.items():
            alike[store, stored[table].kind].append(table)
            widths[table] = width_of(stored[table].fields)
        for table, columns in self.host_columns.items():
            alike[tuple(column[0].nbytes for column in columns)].append(table)
            widths[table] = sum(column[0].nbytes for column in columns)
        demands = [([self._sizes[table] for table in members], widths[members[0]]) for members in alike.values()]
        over_stores, over_host = [], []
        for members, capacity in zip(alike.values(), _capacities(self._settings.size, demands), strict=True):
            if members[0] in self.stored:
                over_stores.append((self.stored[members[0]][0], {t: stored[t] for t in members}, capacity))
            else:
                over_host.append(({table: self.host_columns[table] for table in members}, capacity))
        rows, policy = [rows for rows, _ in self._sizes], get_args(Policy).index(self._settings.policy)
        if over_host:
            from embank.cache import device  # which imports Triton

            self.over_host = device.DeviceCache(self._device, rows, over_host, policy)
        if over_stores:
            locks = self._lock, self.memory_lock
            self.over_stores = StoreCache(self._backend, self._device, rows, over_stores, policy, locks, self._on_move)
            self.record_changes(self._recording)
        return [cache for cache in (self.over_host, self.over_stores) if cache]

    def fetch(
        self,
        layout: Layout,
        rows: Tensor,
        offsets: Tensor,
        strict: bool,
        background: bool = False,
        is_brief: bool = False,
    ) -> Lease:
        """Starts to bring a batch's rows in. With `background`, nobody may change `rows` and `offsets` afterwards."""
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise UsageError("a CUDA graph cannot hold a lookup through a cache")
        caches, lease = self._caches or self.built(), Lease(rows, is_brief)
        with self._counting:
            self._last, self._last_ids = lease.counters, rows.numel()
            self._total.calls += 1
            self._total.requested += self._last_ids
        for cache in caches:
            cache.fetch(lease, layout, rows, offsets, strict, background)
        return lease

    def acquire(
        self,
        token: PrefetchToken | None,
        key: Hashable,
        layout: Layout,
        rows: Tensor,
        offsets: Tensor,
        strict: bool,
        is_brief: bool,
    ) -> Lease:
        """A lease for a batch's lookup. It waits for the batch's prefetch, or else fetches the rows now."""
        prefetched = None
        if self.prefetches.waiting:
            prefetched = self.prefetches.take(token, key)
            self.trim_prefetches()
        if prefetched and prefetched.lease:
            self._wait(prefetched.lease)
            if prefetched.is_current:
                return prefetched.lease
        # An outdated prefetch still holds its rows here, so only the others are fetched.
        lease = self.fetch(layout, rows, offsets, strict, False, is_brief)
        if self.over_host:
            self.over_host.wait(lease)
        return lease

    def _wait(self, lease: Lease) -> None:
        for cache in reversed(self._caches or ()):  # the host first, or a GPU would count that wait as its own stall
            cache.wait(lease)

    def looked_up(self, lease: Lease) -> None:
        for cache in self._caches or ():
            cache.looked_up(lease)

    def acquire_again(self, layout: Layout, rows: Tensor, offsets: Tensor) -> Lease:
        """A lease for the gradient of a batch that has passed its lookup. Only rows in stores need one."""
        lease = Lease(rows)
        if self.stored:
            self.store_cache().fetch_again(lease, layout, rows, offsets)
        return lease

    def trim_prefetches(self, room: int = MAX_DEPTH) -> None:
        for prefetched in self.prefetches.trim(room):
            if prefetched.lease and prefetched.lease.job:
                prefetched.lease.job.cancel()

    def outdate_prefetches(self) -> None:
        """Follows a change to an id map."""
        for prefetch in self.prefetches.waiting:
            prefetch.work.is_current = False

    def using(self, changing: bool) -> contextlib.AbstractContextManager[Any]:
        """A context for kernels that read leased rows or, if `changing`, update them."""
        *others, last = self.built()
        return _nested(last.using(changing), others[0].using(changing)) if others else last.using(changing)

    def flushed(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which the stores hold every row, and nothing else uses them."""
        return self.over_stores.flushed() if self.over_stores else self._lock

    def empty_device(self) -> None:
        """Writes a GPU's cache back to host memory, and empties it."""
        if self.over_host:
            self.trim_prefetches(0)
            self.over_host.empty()

    def record_changes(self, on: bool) -> None:
        """Starts or ends the record of the stored rows that steps update."""
        with self._lock:
            self._recording = on
            if self.over_stores:
                self.over_stores.record_changes(on)

    def take_changed(self) -> list[tuple[int, np.ndarray]]:
        """Stored tables, and their rows that steps have updated since the last call. `discard` forgets them."""
        return self.over_stores.take_changed() if self.over_stores else []

    def discard(self, for_good: bool = False) -> None:
        """Drops the caches and all prefetches, without writing anything back. Hold the stores' lock."""
        self.trim_prefetches(0)
        for cache in self._caches or ():
            cache.close()
        self._last, self._total = self.stats()
        self._last_ids = self._caches = self.over_stores = self.over_host = None
        if for_good:
            self._closed, self.host_columns = True, {}

    def stats(self) -> CacheStats:
        """The counters, once the prefetches so far have ended."""
        own = [cache.stats() for cache in self._caches or ()]
        request = Counters() if self._last_ids is None else Counters(1, self._last_ids)
        last = sum((one.last for one in own), self._last + request)
        return CacheStats(last, sum((one.total for one in own), self._total + Counters()))

    def total_so_far(self) -> Counters:
        """The total without the prefetches under way. It takes no lock, so any thread may call it."""
        return sum((cache.total_so_far() for cache in self._caches or ()), self._total + Counters())

    def reset_stats(self) -> None:
        for cache in self._caches or ():
            cache.reset_stats()
        self._total, self._last, self._last_ids = Counters(), Counters(), None


@contextlib.contextmanager
def _nested(outer: Any, inner: Any) -> Iterator[None]:
    with outer, inner:
        yield


def _capacities(size: int, pools: Sequence[tuple[Sequence[tuple[int, int]], int]]) -> list[int]:
    """Divides `size` bytes into slots: as many for every feature, unless a pool's tables fit whole.

    Each pool is given as the rows and features of its tables, and its bytes per row.
    """
    features = [sum(count for _, count in tables) for tables, _ in pools]
    whole = [min(sum(rows for rows, _ in tables), _MAX_SLOTS) for tables, _ in pools]
    demand, result = sum(count * width for count, (_, width) in zip(features, pools, strict=True)), [0] * len(pools)
    for pool in sorted(range(len(pools)), key=lambda pool: whole[pool] / features[pool]):
        result[pool] = min(whole[pool], size * features[pool] // demand)
        size -= result[pool] * pools[pool][1]
        demand -= features[pool] * pools[pool][1]
    return result
