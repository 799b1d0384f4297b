"""One pass over a batch's ids, which checks them and notes what the backward pass will need."""

import triton
import triton.language as tl

from embank.kernels.arrays import Problem
from embank.kernels.gpu.common import (
    ANY_ID,
    BAD_ROW,
    BAGS,
    FEATURE,
    FIRST_BAG,
    FIRST_ID,
    FIRST_KEY,
    ID_SPACE,
    IDS,
    MAP,
    MEAN,
    NO_ROW,
    OF_TABLE,
    POOLING,
    REMAP,
    ROWS,
    SEGMENT,
    START,
    STRIDE,
    TABLE,
    UNPOOLED,
    Kernel,
    last_at_most,
    segment_at,
)
from embank.kernels.gpu.faults import SAW_BAD_ID, report
from embank.kernels.gpu.row_index import array_of, row_of

_OFFSET, _ID_COUNT = tl.constexpr(int(Problem.OFFSET)), tl.constexpr(int(Problem.ID_COUNT))


@Kernel
def inspect_batch(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    tables: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
    status: tl.tensor,
    alarm: tl.tensor,
    skipped: tl.tensor,
    dropped: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    bag_factors: tl.tensor,
    rows: tl.tensor,
    id_count: tl.int32,
    bag_count: tl.int32,
    segment_count: tl.int32,
    segment_step: tl.int32,
    bag_step: tl.int32,
    no_key: tl.int64,
    ON_BAD_ID: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`segments` are in the batch's order. Arrays that are None switch their part off.

    With `status`, it reports faults, or counts bad ids in `skipped`. With `keys`, it writes per id: its row's
    number among all tables' rows, where its gradient lies in the output, and what to multiply that by. `dropped`
    holds each bag's bad ids: a launch without `keys` counts them, and one with `keys` leaves them out of a mean.
    With `rows`, it maps ids to rows.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if status is not None:
        _check_offsets(
            offsets, segments, first_bags, status, alarm, at, id_count, bag_count, segment_count, segment_step
        )
    if keys is None and dropped is None and rows is None:  # noqa: SIM102 (the outer test is decided when compiling)
        if tl.load(status + SAW_BAD_ID) == 0:
            return  # the lookup ran first, and found every id good
    index, read = segment_at(offsets, segments, first_bags, at, id_count, segment_count, segment_step)
    segment = segments + index * SEGMENT
    first_bag, table = tl.load(segment + FIRST_BAG), tables + tl.load(segment + OF_TABLE) * TABLE
    end_bag = first_bag + tl.load(segment + BAGS)
    row = tl.load(ids + at, read, other=0).to(tl.int64)
    id_space = tl.load(table + ID_SPACE)
    if rows is None:
        bad = read & ((row < 0) | (row >= tl.load(table + ROWS))) & ((row != NO_ROW) | (id_space == 0))
    else:
        raw, remap = read & (id_space == ANY_ID), tl.load(table + REMAP)
        bad = read & ~raw & ((row < 0) | (row >= id_space))
        entry = tl.load(remap.to(tl.pointer_type(tl.int32)) + row, read & ~bad & (remap != 0), other=0)
        mapped = tl.where(remap != 0, tl.maximum(entry, NO_ROW), row)
        mapped = tl.where(raw, row_of(array_of(table, MAP, tl.int64, raw), row, raw), mapped)
        tl.store(rows + at, tl.where(bad, BAD_ROW, mapped), at < id_count)
    if status is not None:
        if ON_BAD_ID:
            report(status, alarm, ON_BAD_ID, bad, tl.load(segment + FEATURE), at, row)
        elif rows is None:  # or else the lookup will count them
            tl.atomic_add(skipped + tl.load(segment + FEATURE), 1, bad, sem="relaxed")
    if keys is not None or dropped is not None:
        pooling = tl.load(segment + POOLING)
        pooled = pooling != UNPOOLED
        bag = last_at_most(offsets, at, first_bag, tl.where(pooled & read, end_bag, first_bag), bag_step)
        if keys is None:
            tl.atomic_add(dropped + bag, 1, bad & pooled, sem="relaxed")
        else:
            place, room = tl.where(pooled, bag - first_bag, at - tl.load(segment + FIRST_ID)), tl.load(segment + IDS)
            good = read & ~bad & (row >= 0) & (place >= 0) & ((room < 0) | (place < room))
            tl.store(keys + at, tl.where(good, tl.load(table + FIRST_KEY) + row, no_key), at < id_count)
            tl.store(sources + at, tl.load(segment + START) + place * tl.load(segment + STRIDE), at < id_count)
            if factors is not None:
                mean = good & (pooling == MEAN)
                length = tl.load(offsets + bag + 1, mean, other=1) - tl.load(offsets + bag, mean, other=0)
                if dropped is not None:
                    length -= tl.load(dropped + bag, mean, other=0)
                factor = tl.div_rn(1.0, length.to(tl.float32))
                if weights is not None:
                    tl.store(bag_factors + at, factor, at < id_count)
                    factor *= tl.load(weights + at, good, other=0.0)
                tl.store(factors + at, factor, at < id_count)


@triton.jit
def _check_offsets(
    offsets: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
    status: tl.tensor,
    alarm: tl.tensor,
    at: tl.tensor,
    id_count: tl.tensor,
    bag_count: tl.tensor,
    segment_count: tl.tensor,
    segment_step: tl.tensor,
) -> None:
    inside = at <= bag_count
    offset = tl.load(offsets + at, inside, other=0)
    bad = (offset < tl.load(offsets + at - 1, inside & (at > 0), other=0)) | (offset > id_count)
    bad = inside & (bad | ((at == 0) & (offset != 0)) | ((at == bag_count) & (offset != id_count)))
    if tl.max(bad.to(tl.int32)) > 0:
        bag = tl.maximum(at - 1, 0)
        owner = segments + last_at_most(first_bags, bag, tl.zeros_like(at), segment_count, segment_step) * SEGMENT
        place = bag - tl.load(owner + FIRST_BAG)
        feature = tl.where((place >= 0) & (place < tl.load(owner + BAGS)), tl.load(owner + FEATURE), -1)
        report(status, alarm, _OFFSET, bad, feature, at, offset)
    if tl.program_id(0) * at.shape[0] < segment_count:
        segment = segments + tl.minimum(at, segment_count - 1) * SEGMENT
        first_bag, room = tl.load(segment + FIRST_BAG), tl.load(segment + IDS)
        first = tl.load(offsets + first_bag)
        count = tl.load(offsets + first_bag + tl.load(segment + BAGS)) - first
        wrong = (room >= 0) & ((first != tl.load(segment + FIRST_ID)) | (count != room))
        report(status, alarm, _ID_COUNT, wrong, tl.load(segment + FEATURE), first, count)
