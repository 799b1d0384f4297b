"""Prometheus metrics of caches, stores, id maps and streams. See docs/metrics.md.

A scrape may come from any thread. It takes none of training's locks, so neither side waits for the other.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from embank._util.threads import new_lock
from embank.cache.settings import Counters
from embank.errors import ConfigError, UsageError
from embank.modules.base import LookupModule
from embank.serving import QuantizedBags
from embank.stream import Publisher, Replica
from embank.stream.replica import Lag

if TYPE_CHECKING:
    from prometheus_client import Metric

__all__ = ["Collector"]

PREFIX = "embank_"

_Subject = LookupModule | Publisher
_DEFAULT_NAMES = {Publisher: "publisher", Replica: "replica", QuantizedBags: "quantized", LookupModule: "bags"}


class MetricSpec(NamedTuple):
    """One metric. As in Prometheus, it is a counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    value: Callable[[Any], float | None]  # from the stats of its group; None if it is not known
    help: str


class _StoreStats(NamedTuple):
    kind: str
    rows_read: int
    rows_written: int
    rows: int | None
    bytes: int | None


class _ReplicaStats(NamedTuple):
    replica: Replica
    lag: Lag  # read once, as that may have to ask the log


_CACHE = [  # from `Counters`
    MetricSpec("cache_prefetches_total", lambda c: c.calls, "Prefetches, with those that a lookup made for itself."),
    MetricSpec("cache_ids_total", lambda c: c.requested, "Ids in their batches, with repeats."),
    MetricSpec(
        "cache_hits_total", lambda c: c.unique - c.unique_misses, "Distinct rows of a batch that were in the cache."
    ),
    MetricSpec("cache_misses_total", lambda c: c.unique_misses, "Distinct rows of a batch that had to be fetched."),
    MetricSpec(
        "cache_conflict_misses_total", lambda c: c.conflict_unique_misses, "Misses that found no room in the cache."
    ),
    MetricSpec("cache_evictions_total", lambda c: c.evictions, "Rows that made room for others."),
    MetricSpec("cache_read_bytes_total", lambda c: c.bytes_read, "Bytes brought into the cache."),
    MetricSpec("cache_written_bytes_total", lambda c: c.bytes_written, "Bytes written back from the cache."),
    MetricSpec("cache_stall_seconds_total", lambda c: c.stalled, "Time that lookups waited for rows."),
]
_STORE = [  # from `_StoreStats`
    MetricSpec(
        "store_read_rows_total",
        lambda s: s.rows_read,
        "Rows asked of the store, those that were never written included.",
    ),
    MetricSpec("store_written_rows_total", lambda s: s.rows_written, "Rows written to the store."),
    MetricSpec("store_rows", lambda s: s.rows, "Rows that the store holds."),
    MetricSpec("store_size_bytes", lambda s: s.bytes, "Size of the store's files, or of its rows in host memory."),
]
_ID_MAP = [  # from `IdStats`
    MetricSpec("id_map_capacity_rows", lambda s: s.rows, "Rows of the table."),
    # An eviction sweep may be halfway through its counts.
    MetricSpec("id_map_used_rows", lambda s: min(s.used, s.rows), "Rows that an id has."),
    MetricSpec("id_map_size_bytes", lambda s: s.bytes, "The map's own memory."),
    MetricSpec("id_map_evictions_total", lambda s: s.moved, "Rows taken from an id, by pruning or eviction."),
    MetricSpec("id_map_seen_ids_total", lambda s: s.seen, "Occurrences of ids that training has counted."),
    MetricSpec("id_map_found_ids_total", lambda s: s.found, "Counted occurrences that had a row."),
    MetricSpec(
        "id_map_refused_ids_total",
        lambda s: s.refused,
        "Counted occurrences that were due a row, but met a full table.",
    ),
]
_SKIPPED = [MetricSpec("skipped_ids_total", lambda count: count, "Ids outside their table that were dropped.")]
_PUBLISHER = [
    MetricSpec("publisher_version", lambda p: p.version, "The newest version that replicas can have."),
    MetricSpec(
        "publisher_version_timestamp_seconds", lambda p: p.newest_time, "When the newest version in the log was made."
    ),
    MetricSpec(
        "publisher_queued_versions", lambda p: p.queued_versions, "Versions that are staged, and not yet in the log."
    ),
    MetricSpec("publisher_snapshot_size_bytes", lambda p: p.snapshot_size, "Size of the last whole snapshot."),
]
_REPLICA = [  # from `_ReplicaStats`
    MetricSpec("replica_version", lambda s: s.replica.version, "The version that is served."),
    MetricSpec(
        "replica_version_timestamp_seconds",
        lambda s: s.replica.version_time,
        "When that version was made, by the trainer's clock.",
    ),
    MetricSpec(
        "replica_lag_versions",
        lambda s: s.lag.versions,
        "Versions between the one that is served and the log's newest.",
    ),
    MetricSpec(
        "replica_lag_seconds", lambda s: s.lag.seconds, "Time between those two versions, by the trainer's clock."
    ),
    MetricSpec(
        "replica_applied_rows_total", lambda s: s.replica.rows_applied, "Rows applied, from snapshots and deltas."
    ),
    MetricSpec(
        "replica_failing",
        lambda s: s.replica.error is not None,
        "1 if the last poll could not catch up, and otherwise 0.",
    ),
]
METRICS = [*_CACHE, *_STORE, *_ID_MAP, *_SKIPPED, *_PUBLISHER, *_REPLICA]


class Collector:
    """A Prometheus collector, for `REGISTRY.register`. It reads its subjects at each scrape, and keeps none alive.

    Args:
        subjects: Each is a `Publisher`, one of embank's modules, or a model that holds some.
    """

    def __init__(self, *subjects: nn.Module | Publisher) -> None:
        if find_spec("prometheus_client") is None:
            raise ConfigError("metrics need prometheus-client. In a clone of embank, run: pip install '.[metrics]'")
        self._subjects: dict[str, weakref.ref[_Subject]] = {}  # replaced whole, so that a scrape needs no lock
        self._adding = new_lock()
        for subject in subjects:
            self.add(subject)

    def add(self, subject: nn.Module | Publisher, name: str | None = None) -> None:
        """Adds a subject. `name` is its label `source`, and comes before the paths of a model's modules.

        A name is free again once its subject is closed or gone.
        """
        found = _by_source(subject, name)
        with self._adding:
            alive = {source: ref for source, ref in self._subjects.items() if ref() is not None}
            for source, new in found.items():
                old = alive[source]() if source in alive else None
                if old is not None and old is not new and not _is_closed(old):
                    raise ConfigError(f"this collector has a source {source!r} already: use add(subject, name=...)")
            self._subjects = alive | {source: weakref.ref(one) for source, one in found.items()}

    def describe(self) -> list["Metric"]:
        """Lists all metrics without samples, so that a registry refuses a second collector."""
        return list(_families().values())

    def collect(self) -> list["Metric"]:
        families = _families()
        for source, reference in self._subjects.items():
            subject = reference()
            if subject is None or _is_closed(subject):
                continue
            try:
                samples = [
                    (spec.name, labels, spec.value(stats))
                    for specs, stats, labels in _groups(subject)
                    for spec in specs
                ]
            except UsageError:  # it was closed meanwhile
                continue
            if _is_closed(subject):  # likewise, and then its counters may have been read as zeros
                continue
            for name, labels, value in samples:
                if value is not None:
                    families[name].add_sample(PREFIX + name, {"source": source, **labels}, float(value))
        return [family for family in families.values() if family.samples]


def _families() -> dict[str, "Metric"]:
    from prometheus_client import Metric  # an optional dependency

    return {
        name: Metric(PREFIX + name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        for name, _, text in METRICS
    }


def _by_source(subject: object, name: str | None) -> dict[str, _Subject]:
    if not (name is None or (isinstance(name, str) and name)):
        raise ConfigError(f"a source's name must be text that is not empty, not {name!r}")
    if isinstance(subject, _Subject):
        return {name or next(word for kind, word in _DEFAULT_NAMES.items() if isinstance(subject, kind)): subject}
    modules = subject.named_modules(prefix=name or "") if isinstance(subject, nn.Module) else ()
    if found := {path: module for path, module in modules if isinstance(module, _Subject)}:
        return found
    raise ConfigError(f"expected a Publisher, a module of embank's or a model with one, not {type(subject).__name__}")


def _is_closed(subject: _Subject) -> bool:
    return subject.closed if isinstance(subject, Publisher) else subject.device.type == "meta"


def _groups(subject: _Subject) -> Iterator[tuple[list[MetricSpec], object, dict[str, str]]]:
    """Yields each group of metrics that `subject` has, with the stats to read them from and their labels."""
    if isinstance(subject, Publisher):
        yield _PUBLISHER, subject, {}
        return
    if counters := cache_counters(subject):
        yield _CACHE, counters, {}
    seen = Counter[str]()
    for store in _store_stats(subject):
        seen[store.kind] += 1
        yield _STORE, store, {"store": store.kind if seen[store.kind] == 1 else f"{store.kind}-{seen[store.kind]}"}
    if not subject.engine.tables.settings.strict:
        for feature, count in subject.skipped_ids().items():
            yield _SKIPPED, count, {"feature": feature}
    for table, stats in subject.engine.tables.id_stats().items():
        yield _ID_MAP, stats, {"table": table}
    if isinstance(subject, Replica):
        yield _REPLICA, _ReplicaStats(subject, subject.lag), {}


def cache_counters(module: LookupModule) -> Counters | None:
    """Returns `cache_stats().total` without waiting for prefetches, or None if every table is on the device."""
    return module.engine.tables.cache_totals()


def _store_stats(module: LookupModule) -> Iterator[_StoreStats]:
    """A store goes by its class, as its path or URL may be a secret."""
    for store in module.engine.tables.stores_in_use():
        rows, size = store.records.size() if hasattr(store.records, "size") else (None, None)
        yield _StoreStats(type(store.store).__name__.lower(), store.rows_read, store.rows_written, rows, size)
