"""The kernels that read a batch: the lookup, the gradient of per-sample weights, and the check of its ids.

Whatever a batch holds, `lookup` and `weight_gradient` stay inside their arrays. `inspect_batch` reports bad input.
"""

import triton
import triton.language as tl

from embank.kernels import precisions
from embank.kernels.arrays import Problem
from embank.kernels.gpu.cache import slot_of
from embank.kernels.gpu.common import (
    ANY_ID,
    BAD_ROW,
    BAGS,
    CACHED,
    COLUMNS,
    FEATURE,
    FIRST_BAG,
    FIRST_ID,
    FIRST_KEY,
    FROZEN,
    ID_SPACE,
    IDS,
    MAP,
    MEAN,
    NO_ROW,
    OF_TABLE,
    PADDED,
    PADDING,
    PADDING_ID,
    POOLING,
    REMAP,
    ROWS,
    SAW_BAD_ID,
    SEGMENT,
    SLOT_IDS,
    START,
    STRIDE,
    TABLE,
    UNPOOLED,
    Kernel,
    last_at_most,
    report,
    row_pointers,
    segment_at,
)
from embank.kernels.gpu.id_maps import array_of, row_of

FP8, _INT4, _INT2 = map(tl.constexpr, (precisions.FP8, precisions.INT4, precisions.INT2))
_HEADER = tl.constexpr(precisions.HEADER)


@triton.jit
def decode(
    starts: tl.tensor,
    good: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Dequantizes the fp8 or integer rows at addresses `starts` to float32. Rows that are not `good` give zeros."""
    row = starts.to(tl.pointer_type(tl.uint8))
    if PRECISION == FP8:
        column = tl.arange(0, WIDTH)[None, :]
        byte = tl.load(row_pointers(row, column, ALIGN), good & (column < DIM), other=0).to(tl.uint32)
        # The same bits in an fp16, whose exponent's bias is 8 more.
        values = _half((byte & 0x80) << 8 | (byte & 0x7F) << 7) * 256.0
    else:
        PLANES: tl.constexpr = 4 if PRECISION == _INT2 else 2 if PRECISION == _INT4 else 1  # codes in a byte
        if ALIGN >= 4:
            header = tl.load(starts.to(tl.pointer_type(tl.uint32)), good, other=0)
        else:
            header = tl.load(row, good, other=0).to(tl.uint32)
            for k in tl.static_range(1, _HEADER):
                header |= tl.load(row + k, good, other=0).to(tl.uint32) << 8 * k
        column = tl.arange(0, WIDTH // PLANES)[None, :]
        pointers = row_pointers(row + _HEADER, column, 4 if ALIGN > 4 else ALIGN)
        codes = tl.load(pointers, good & (column < (DIM + PLANES - 1) // PLANES), other=0).to(tl.uint32)
        if PLANES >= 2:
            codes = tl.interleave(codes & 15, codes >> 4)
        if PLANES == 4:
            codes = tl.interleave(codes & 3, codes >> 2)
        # As the low bits of 2^23: a GPU converts integers several times more slowly than it subtracts.
        floats = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        values = floats * _half(header) + _half(header >> 16)
    return values


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@Kernel
def lookup(
    out: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    status: tl.tensor,
    tables: tl.tensor,
    segments: tl.tensor,
    first_tiles: tl.tensor,
    base: tl.int64,
    id_count: tl.int32,
    first_segment: tl.int32,
    end_segment: tl.int32,
    segment_step: tl.int32,
    DIM: tl.constexpr,
    TYPE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Looks up and pools the bags of one `TableGroup`.

    A program takes `TILE` bags of one segment, `UNROLL` ids of each at a time; or `TILE` ids if `UNROLL` is 0.
    """
    tile = tl.program_id(0)
    if first_tiles is None:
        # The host does not know how many ids each feature has. This numbering leaves each enough tiles.
        index, step = first_segment, segment_step
        while step > 0:
            probe = tl.minimum(index + step, end_segment - 1)
            index = tl.where(_first_tile(offsets, segments, probe, first_segment, id_count, TILE) <= tile, probe, index)
            step >>= 1
        place = (tile - _first_tile(offsets, segments, index, first_segment, id_count, TILE)) * TILE
    else:
        index = last_at_most(first_tiles, tile, first_segment, end_segment, segment_step)
        place = (tile - tl.load(first_tiles + index)) * TILE
    place += tl.arange(0, TILE)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    segment = segments + index * SEGMENT
    table, first_bag = tables + tl.load(segment + OF_TABLE) * TABLE, tl.load(segment + FIRST_BAG)
    rows = tl.load(table + COLUMNS) + base, tl.load(table + ROWS), tl.load(table + ID_SPACE) != 0
    if UNROLL:
        live = place < tl.load(segment + BAGS)
        at = _clamp(tl.load(offsets + first_bag + place, live, other=0), id_count)
        length = _clamp(tl.load(offsets + first_bag + place + 1, live, other=0), id_count) - at
        total, found, done = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros_like(at), 0
        longest = tl.max(length)
        while done < longest:
            for k in tl.static_range(UNROLL):
                values, good = _rows(
                    ids,
                    weights,
                    at + done + k,
                    done + k < length,
                    rows,
                    column,
                    DIM,
                    TYPE,
                    ROW_STRIDE,
                    ALIGN,
                    PRECISION,
                )
                total += values
                found += good.to(tl.int32)
            done += UNROLL
        bad = found < length
        if tl.load(segment + POOLING) == MEAN:
            total *= tl.div_rn(1.0, tl.maximum(found, 1).to(tl.float32))
    else:
        at = _clamp(tl.load(offsets + first_bag), id_count) + place
        live = (
            (place >= 0) & (at >= 0) & (at < _clamp(tl.load(offsets + first_bag + tl.load(segment + BAGS)), id_count))
        )
        total, good = _rows(ids, weights, at, live, rows, column, DIM, TYPE, ROW_STRIDE, ALIGN, PRECISION)
        bad = live & ~good
        if first_tiles is None:
            place = at - tl.load(segment + FIRST_ID)
        else:
            live = place < tl.load(segment + IDS)
    tl.store(status + SAW_BAD_ID + 0 * place, 1, bad)
    target = row_pointers(out + (tl.load(segment + START) + place * tl.load(segment + STRIDE)), column, OUT_ALIGN)
    tl.store(target, total, live & (column < DIM), eviction_policy="evict_first")


@triton.jit
def _first_tile(
    offsets: tl.tensor, segments: tl.tensor, index: tl.tensor, first: tl.tensor, id_count: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    return _clamp(tl.load(offsets + tl.load(segments + index * SEGMENT + FIRST_BAG)), id_count) // TILE + index - first


@triton.jit
def _clamp(offset: tl.tensor, id_count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), id_count).to(tl.int32)


@triton.jit
def _rows(
    ids: tl.tensor,
    weights: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    rows: tl.tuple,
    column: tl.tensor,
    DIM: tl.constexpr,
    TYPE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The weighted rows of the ids at positions `at`, with zeros for bad ids, and which ids were good."""
    first, count, mapped = rows
    row = tl.load(ids + at, live, other=BAD_ROW).to(tl.int64)
    good, starts = row.to(tl.uint64) < count.to(tl.uint64), first + row * ROW_STRIDE
    if PRECISION < FP8:
        pointers = row_pointers(starts.to(tl.pointer_type(TYPE)), column, ALIGN)
        values = tl.load(pointers, good & (column < DIM), other=0.0).to(tl.float32)
    else:
        values = decode(starts, good, DIM, column.shape[1], PRECISION, ALIGN)
    if weights is not None:
        values *= tl.load(weights + at, good, other=0.0)
    return values, good | (mapped & (row == NO_ROW))


@Kernel
def weight_gradient(
    result: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    bag_factors: tl.tensor,
    tables: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    id_count: tl.int32,
    first_rank: tl.int32,
    end_rank: tl.int32,
    rank_step: tl.int32,
    DIM: tl.constexpr,
    TYPE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_CACHED: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at, column = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    key = tl.load(keys + at, at < id_count, other=-1)
    live = (key >= tl.load(first_keys + first_rank)) & (key < tl.load(first_keys + end_rank))
    rank = last_at_most(first_keys, key, first_rank + tl.zeros_like(at), end_rank, rank_step)
    table, row = tables + tl.load(ranked + rank) * TABLE, key - tl.load(first_keys + rank)
    rows = tl.load(table + COLUMNS)
    if IS_CACHED:
        slot = slot_of(table, row, live, False)
        rows, row = tl.where(slot < 0, rows, tl.load(table + CACHED)), tl.where(slot < 0, row, slot)
    pointers = row_pointers((rows + row * ROW_STRIDE).to(tl.pointer_type(TYPE)), column, ALIGN)
    source, mask = row_pointers(values + tl.load(sources + at, live), column, OUT_ALIGN), live & (column < DIM)
    products = tl.load(pointers, mask, other=0.0).to(tl.float32) * tl.load(source, mask, other=0.0)
    tl.store(result + at, tl.sum(products, 1, keep_dims=True) * tl.load(bag_factors + at, live), live)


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
    host_flag: tl.tensor,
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
    IS_PADDED: tl.constexpr,
    HAS_FROZEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Checks a batch, maps its ids to rows, and saves what backward needs, in one pass over the ids.

    `segments` are in the batch's order. An array that is None switches its part off:

    - With `status`, it reports bad input, or counts bad ids in `skipped`.
    - With `rows`, it maps ids to rows.
    - With `keys`, it writes per id: its row's sort key, where its gradient lies in the output, and a factor.
    - `dropped` counts each bag's bad ids and padding. A launch without `keys` fills it, and one with them corrects a
      mean by it.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if status is not None:
        _check_offsets(
            offsets, segments, first_bags, status, host_flag, at, id_count, bag_count, segment_count, segment_step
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
    padding = tl.zeros_like(read)
    if IS_PADDED:  # then it is passed over, as are the ids of a feature that is not read
        if rows is None:
            padding = read & (row == PADDING)
        else:
            padding = read & (tl.load(table + PADDED) != 0) & (row == tl.load(table + PADDING_ID))
        read &= ~padding
    if rows is None:
        bad = read & ((row < 0) | (row >= tl.load(table + ROWS))) & ((row != NO_ROW) | (id_space == 0))
    else:
        raw, remap = read & (id_space == ANY_ID), tl.load(table + REMAP)
        bad = read & ~raw & ((row < 0) | (row >= id_space))
        entry = tl.load(remap.to(tl.pointer_type(tl.int32)) + row, read & ~bad & (remap != 0), other=0)
        mapped = tl.where(remap != 0, tl.maximum(entry, NO_ROW), row)
        mapped = tl.where(raw, row_of(array_of(table, MAP, tl.int64, raw), row, raw), mapped)
        tl.store(rows + at, tl.where(padding, PADDING, tl.where(bad, BAD_ROW, mapped)), at < id_count)
    if status is not None:
        if ON_BAD_ID:
            report(status, host_flag, ON_BAD_ID, bad, tl.load(segment + FEATURE), at, row)
        elif rows is None:  # or else the lookup will count them
            tl.atomic_add(skipped + tl.load(segment + FEATURE), 1, bad, sem="relaxed")
    if keys is not None or dropped is not None:
        pooling = tl.load(segment + POOLING)
        pooled = pooling != UNPOOLED
        bag = last_at_most(offsets, at, first_bag, tl.where(pooled & (read | padding), end_bag, first_bag), bag_step)
        if keys is None:
            tl.atomic_add(dropped + bag, 1, (bad | padding) & pooled, sem="relaxed")
        else:
            place, room = tl.where(pooled, bag - first_bag, at - tl.load(segment + FIRST_ID)), tl.load(segment + IDS)
            good = read & ~bad & (row >= 0) & (place >= 0) & ((room < 0) | (place < room))
            if HAS_FROZEN:
                in_slots = tl.load(table + SLOT_IDS)
                own = tl.load(in_slots.to(tl.pointer_type(tl.int64)) + row, good & (in_slots != 0), other=0)
                good &= tl.where(in_slots != 0, own, row) + 1 != tl.load(segment + FROZEN)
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
    host_flag: tl.tensor,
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
        holder = segments + last_at_most(first_bags, bag, tl.zeros_like(at), segment_count, segment_step) * SEGMENT
        place = bag - tl.load(holder + FIRST_BAG)
        feature = tl.where((place >= 0) & (place < tl.load(holder + BAGS)), tl.load(holder + FEATURE), -1)
        report(status, host_flag, _OFFSET, bad, feature, at, offset)
    if tl.program_id(0) * at.shape[0] < segment_count:
        segment = segments + tl.minimum(at, segment_count - 1) * SEGMENT
        first_bag, room = tl.load(segment + FIRST_BAG), tl.load(segment + IDS)
        first = tl.load(offsets + first_bag)
        count = tl.load(offsets + first_bag + tl.load(segment + BAGS)) - first
        wrong = (room >= 0) & ((first != tl.load(segment + FIRST_ID)) | (count != room))
        report(status, host_flag, _ID_COUNT, wrong, tl.load(segment + FEATURE), first, count)
