"""Reads figures from any thread. It takes none of training's locks, so neither side waits for the other."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from embank.cache.settings import Counters
from embank.modules.base import TableModule
from embank.modules.lookup import LookupModule
from embank.stream import Publisher, Replica

Subject = LookupModule | Publisher


class Reading(NamedTuple):
    """Values by their names in the catalogue. None is one that is not known."""

    labels: Mapping[str, str]
    values: Mapping[str, float | None]


def is_closed(subject: Subject) -> bool:
    return subject.closed if isinstance(subject, Publisher) else subject.device.type == "meta"


def readings(subject: Subject) -> Iterator[Reading]:
    if is_closed(subject):
        return
    if isinstance(subject, Publisher):
        yield _publisher(subject)
    else:
        yield from _cache(subject)
        yield from _stores(subject)
        yield from _skipped(subject)
        if isinstance(subject, TableModule):
            yield from _id_maps(subject)
        if isinstance(subject, Replica):
            yield _replica(subject)


def cache_counters(module: LookupModule) -> Counters | None:
    """As `cache_stats().total`, without waiting for the prefetches under way. None if no table is off the device."""
    storage = _storage_of(module)
    return storage.total_so_far() if storage else None


def _storage_of(module: LookupModule) -> Any:
    return getattr(module.reader.rows, "storage", None)


def _cache(module: LookupModule) -> Iterator[Reading]:
    if total := cache_counters(module):
        values = {
            "cache_prefetches_total": total.calls,
            "cache_ids_total": total.requested,
            "cache_hits_total": total.unique - total.unique_misses,
            "cache_misses_total": total.unique_misses,
            "cache_conflict_misses_total": total.conflict_unique_misses,
            "cache_evictions_total": total.evictions,
            "cache_read_bytes_total": total.bytes_read,
            "cache_written_bytes_total": total.bytes_written,
            "cache_stall_seconds_total": total.stalled,
        }
        yield Reading({}, values)


def _stores(module: LookupModule) -> Iterator[Reading]:
    """A store goes by its class, as its path or URL may be a secret."""
    storage, kinds = _storage_of(module), Counter[str]()
    for shelf in dict.fromkeys(storage.shelf_of.values() if storage else ()):
        kinds[kind := type(shelf.store).__name__.lower()] += 1
        rows, size = shelf.records.size() if hasattr(shelf.records, "size") else (None, None)
        values = {
            "store_read_rows_total": shelf.rows_read,
            "store_written_rows_total": shelf.rows_written,
            "store_rows": rows,
            "store_size_bytes": size,
        }
        yield Reading({"store": kind if kinds[kind] == 1 else f"{kind}-{kinds[kind]}"}, values)


def _skipped(module: LookupModule) -> Iterator[Reading]:
    if not module.reader.strict:
        for feature, count in module.skipped_ids().items():
            yield Reading({"feature": feature}, {"skipped_ids_total": count})


def _id_maps(module: TableModule) -> Iterator[Reading]:
    for table, one in module.engine.rows.learners().items():
        stats = one.stats()
        values = {
            "id_map_capacity_rows": stats.rows,
            "id_map_used_rows": min(stats.used, stats.rows),  # a pass may be half way through its counts
            "id_map_size_bytes": stats.bytes,
            "id_map_evictions_total": stats.moved,
            "id_map_seen_ids_total": stats.seen,
            "id_map_found_ids_total": stats.found,
            "id_map_refused_ids_total": stats.refused,
        }
        yield Reading({"table": module.tables[table].name}, values)


def _publisher(publisher: Publisher) -> Reading:
    values = {
        "publisher_version": publisher.version,
        "publisher_version_timestamp_seconds": publisher.newest_time,
        "publisher_queued_versions": publisher.queued_versions,
        "publisher_snapshot_size_bytes": publisher.snapshot_size,
    }
    return Reading({}, values)


def _replica(replica: Replica) -> Reading:
    lag = replica.lag
    values = {
        "replica_version": replica.version,
        "replica_version_timestamp_seconds": replica.version_time,
        "replica_lag_versions": lag.versions,
        "replica_lag_seconds": lag.seconds,
        "replica_applied_rows_total": replica.rows_applied,
        "replica_failing": replica.error is not None,
    }
    return Reading({}, values)
