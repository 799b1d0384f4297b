"""The kernels that split a batch among its tables' shards, and plan how the results are put together again.

A *partial bag* is those ids of one output row that go to one shard, and it comes back as one vector. Output rows that
are sure to be equal share their partial bags. `count_partial_bags` sizes the results, the caller allocates them and
sets each `BUCKET`'s cursors, and `fill_partial_bags` writes them. Each feature is one task.
"""

from typing import Any

import numpy as np

from embank.kernels.arrays import CONTIGUOUS, HASH, MEAN, SEGMENT, UNPOOLED, record
from embank.kernels.cpu.index import mix
from embank.kernels.cpu.intrinsics import calloc, free, index_at, inside, item, least, parallel_for, pointer
from embank.kernels.cpu.jit import helper

NO_MEMORY = -2  # as a feature's `bad_row`

# One batch to split. Arrays are given by address.
JOB = record(
    "features",
    "buckets",
    "segments",  # of the output
    "ids",
    "wide_ids",
    "shard_keys",  # int64 per id: the number that picks its shard, or negative for a bad id or padding
    "offsets",
    "wide_offsets",
    "strict",  # whether no shard key is negative
    "weighted",
    "unit",  # indices count in this many elements
    "first_equal",  # int32 per output row: the first one that equals it
    # The rest are results. These three are a batch that looks the output up in the vectors that come back,
    "row_offsets",
    "row_indices",
    "row_factors",  # or 0 if there is no mean
    # and these one that looks each partial bag's gradient up in the output's.
    "partial_offsets",
    "partial_indices",
    "partial_factors",
    "result_indices",  # int64 per partial bag: the index of its vector among those that come back
    "send_buffer",  # for each rank, the lengths of its partial bags and then their ids
    "wide_send",
    "positions",  # int64 per id that is sent: where it is in the batch; or 0 without weights
)

# One feature of that batch.
FEATURE = record(
    "sharding",  # CONTIGUOUS, ROUND_ROBIN or HASH
    "shards",
    "bounds",  # the address of each shard's first row, and the end
    "first_bucket",
    "pooling",
    "width",  # the dim, in multiples of `JOB.unit`
    "dedup",  # whether equal rows may share partial bags. Not if the table counts its ids
    "first_source",  # an output row comes from a bag or, if unpooled, from an id
    "sources",
    "inverse",  # the address of each row's int64 source, or 0 if that is its own number
    "first_row",
    "rows",
    "first_segment",
    "segments",
    "entries",  # how many partial bags its rows have, shared ones counted each time
    "first_entry",
    "bad_row",  # the first row whose source does not exist, or -1
)

# What one feature sends to one shard: two counts, the row and length of the open partial bag, and five cursors.
BUCKET = record("partials", "ids", "row", "length", "partial_at", "length_at", "id_at", "position_at", "result_at")


def count_partial_bags(job_at: int, features: int, threads: int) -> int:
    """Runs the first pass over a `JOB`. Returns non-zero if a feature has a `bad_row`."""
    return parallel_for(least(threads, features), features, _count, (job_at,))


def fill_partial_bags(job_at: int, features: int, threads: int) -> int:
    """Runs the second pass over a `JOB`."""
    return parallel_for(least(threads, features), features, _fill, (job_at,))


@helper
def _source_of(feature: Any, row: int) -> int:
    return pointer(feature.inverse, np.int64)[row] if feature.inverse else row


@helper
def _ids_of(job: Any, feature: Any, source: int) -> tuple[int, int]:
    source += feature.first_source
    if feature.pooling == UNPOOLED:
        return source, source + 1
    return index_at(job.offsets, job.wide_offsets, source), index_at(job.offsets, job.wide_offsets, source + 1)


@helper
def _shard_of(sharding: int, shards: int, bounds: Any, scale: float, key: int) -> Any:
    if sharding != CONTIGUOUS:
        return np.int64(np.uint32(key) % np.uint32(shards))
    shard = least(np.int64(key * scale), shards - 1)
    while key < bounds[shard]:
        shard -= 1
    while key >= bounds[shard + 1]:
        shard += 1
    return shard


@helper
def _put(array: int, wide: int, at: int, value: int) -> None:
    if wide:
        pointer(array, np.int64)[at] = value
    else:
        pointer(array, np.int32)[at] = value


@helper
def _first_with(memo: Any, mask: int, key: int, row: int) -> int:
    """The first row that came with `key`. The memo has pairs of a key plus one, and a row."""
    slot = np.int64(mix(key)) >> 20 & mask
    while memo[2 * slot] and memo[2 * slot] != key + 1:
        slot = slot + 1 & mask
    if not memo[2 * slot]:
        memo[2 * slot], memo[2 * slot + 1] = key + 1, row
    return memo[2 * slot + 1]


@helper
def _count(index: int, job_at: int) -> int:
    """Finds equal rows, counts what each bucket gets, and leaves each row's partial bag count in `row_offsets`."""
    job = item(job_at, JOB, 0)
    feature, shard_keys = item(job.features, FEATURE, index), pointer(job.shard_keys, np.int64)
    first_equal = pointer(job.first_equal + 4 * feature.first_row, np.int32)
    entries = pointer(job.row_offsets + 8 * feature.first_row, np.int64)
    sharding, shards, bounds = feature.sharding, feature.shards, pointer(feature.bounds, np.int64)
    scale, whole = shards / bounds[shards], shards == 1 and job.strict != 0
    slots, total = 2, 0
    while slots < 2 * feature.rows * feature.dedup:
        slots *= 2
    memo = calloc(slots, 16)
    feature.bad_row = -1 if memo else NO_MEMORY
    for row in range(feature.rows if memo else 0):
        source, equal, partials = _source_of(feature, row), row, 0
        if not inside(source, feature.sources):
            feature.bad_row = row
            break
        start, end = _ids_of(job, feature, source)
        if feature.dedup and end - start == 1 and not job.weighted and shard_keys[start] >= 0:
            equal = _first_with(pointer(memo, np.int64), slots - 1, 2 * shard_keys[start], row)
        elif feature.dedup and feature.inverse:
            equal = _first_with(pointer(memo, np.int64), slots - 1, 2 * source + 1, row)
        if equal != row:
            partials = entries[equal]
        elif whole:
            bucket, partials = item(job.buckets, BUCKET, feature.first_bucket), int(end > start)
            bucket.partials, bucket.ids = bucket.partials + partials, bucket.ids + end - start
        else:
            for at in range(start, end):
                if shard_keys[at] >= 0:
                    shard = _shard_of(sharding, shards, bounds, scale, shard_keys[at])
                    bucket = item(job.buckets, BUCKET, feature.first_bucket + shard)
                    new = int(bucket.row != row + 1)
                    bucket.row, bucket.partials, bucket.ids = row + 1, bucket.partials + new, bucket.ids + 1
                    partials += new
        first_equal[row], entries[row], total = equal, partials, total + partials
    feature.entries = total
    free(memo)
    return int(feature.bad_row != -1)


@helper
def _fill(index: int, job_at: int) -> int:
    job = item(job_at, JOB, 0)
    feature, first = item(job.features, FEATURE, index), 0
    first_partial = item(job.buckets, BUCKET, feature.first_bucket).partial_at
    first_equal = pointer(job.first_equal + 4 * feature.first_row, np.int32)
    indices = pointer(job.row_indices, np.int64)
    starts, factors = pointer(job.row_offsets + 8 * feature.first_row, np.int64), pointer(job.row_factors, np.float32)
    entry = feature.first_entry
    for row in range(feature.rows):
        count, starts[row], factor = starts[row], entry, np.float32(1)
        if first_equal[row] != row:
            first = starts[first_equal[row]]
            for step in range(count):
                indices[entry + step] = indices[first + step]
            factor = factors[first] if job.row_factors and count else factor
        elif count:
            length = _pack(job, feature, row, entry)
            factor = np.float32(1) / np.float32(length) if feature.pooling == MEAN else factor
        for step in range(count if job.row_factors else 0):
            factors[entry + step] = factor
        entry += count
    _transpose(job, feature, first_partial)
    return 0


@helper
def _pack(job: Any, feature: Any, row: int, entry: int) -> int:
    """Writes a row's ids to the send buffer, and its partial bags' numbers at `entry`. Returns the id count."""
    shard_keys, positions = pointer(job.shard_keys, np.int64), pointer(job.positions, np.int64)
    sharding, shards, bounds = feature.sharding, feature.shards, pointer(feature.bounds, np.int64)
    start, end = _ids_of(job, feature, _source_of(feature, row))
    send_buffer, wide, count = job.send_buffer, job.wide_send, 0
    if shards == 1 and job.strict and sharding == CONTIGUOUS and not job.positions:
        bucket = _open(job, feature, feature.first_bucket, row, entry)
        shift, bucket.id_at = bucket.id_at - start, bucket.id_at + end - start
        _put(send_buffer, wide, bucket.length_at - 1, end - start)
        for at in range(start, end):
            _put(send_buffer, wide, at + shift, shard_keys[at])
        return end - start
    scale = shards / bounds[shards]
    for at in range(start, end):
        key = shard_keys[at]
        if key >= 0:
            shard = _shard_of(sharding, shards, bounds, scale, key)
            bucket = item(job.buckets, BUCKET, feature.first_bucket + shard)
            if bucket.row != -1 - row:
                _open(job, feature, feature.first_bucket + shard, row, entry)
                entry += 1
            own = key - bounds[shard] if sharding == CONTIGUOUS else key // shards
            if sharding == HASH:
                own = index_at(job.ids, job.wide_ids, at)
            bucket.length += 1
            _put(send_buffer, wide, bucket.id_at, own)
            _put(send_buffer, wide, bucket.length_at - 1, bucket.length)
            if job.positions:
                positions[bucket.position_at] = at
            bucket.id_at, bucket.position_at, count = bucket.id_at + 1, bucket.position_at + 1, count + 1
    return count


@helper
def _open(job: Any, feature: Any, index: int, row: int, entry: int) -> Any:
    """Starts a bucket's next partial bag."""
    bucket = item(job.buckets, BUCKET, index)
    pointer(job.row_indices, np.int64)[entry] = bucket.partial_at
    pointer(job.result_indices, np.int64)[bucket.partial_at] = bucket.result_at
    bucket.row, bucket.length, bucket.length_at = -1 - row, 0, bucket.length_at + 1
    bucket.partial_at, bucket.result_at = bucket.partial_at + 1, bucket.result_at + feature.width
    return bucket


@helper
def _transpose(job: Any, feature: Any, first_partial: int) -> None:
    """Lists each partial bag's rows, by a counting sort. It also turns `row_indices` into indices of vectors."""
    starts, indices = pointer(job.row_offsets + 8 * feature.first_row, np.int64), pointer(job.row_indices, np.int64)
    ends, row, entry = pointer(job.partial_offsets, np.int64), feature.rows, feature.first_entry
    end_partial = item(job.buckets, BUCKET, feature.first_bucket + feature.shards - 1).partial_at
    for partial in range(first_partial, end_partial):
        ends[partial] = 0
    for at in range(entry, entry + feature.entries):
        ends[indices[at]] += 1
    for partial in range(first_partial, end_partial):
        entry += ends[partial]
        ends[partial] = entry
    for index in range(feature.first_segment + feature.segments - 1, feature.first_segment - 1, -1):
        segment = item(job.segments, SEGMENT, index)
        start, stride = segment.start // job.unit, segment.stride // job.unit
        for bag in range(segment.bags - 1, -1, -1):
            row -= 1
            while entry > starts[row]:
                entry -= 1
                partial = indices[entry]
                indices[entry], ends[partial] = pointer(job.result_indices, np.int64)[partial], ends[partial] - 1
                pointer(job.partial_indices, np.int64)[ends[partial]] = start + bag * stride
                if job.row_factors:
                    factor = pointer(job.row_factors, np.float32)[entry]
                    pointer(job.partial_factors, np.float32)[ends[partial]] = factor
