"""The forward pass, and the gradient of per-sample weights, for tables of one dim and dtype.

Whatever a batch holds, these kernels stay inside their arrays. Reporting faults is `inspect_batch`'s job.
"""

import triton
import triton.language as tl

from embank.kernels.gpu.codes import FP8, decode
from embank.kernels.gpu.common import (
    BAD_ROW,
    BAGS,
    CACHED,
    COLUMNS,
    FIRST_BAG,
    FIRST_ID,
    ID_SPACE,
    IDS,
    MEAN,
    NO_ROW,
    OF_TABLE,
    POOLING,
    ROWS,
    SEGMENT,
    START,
    STRIDE,
    TABLE,
    Kernel,
    across,
    last_at_most,
)
from embank.kernels.gpu.directory import slot_of
from embank.kernels.gpu.faults import SAW_BAD_ID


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
    """A program takes `TILE` bags of one segment, `UNROLL` ids of each at a time; or `TILE` ids if `UNROLL` is 0."""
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
    target = across(out + (tl.load(segment + START) + place * tl.load(segment + STRIDE)), column, OUT_ALIGN)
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
        pointers = across(starts.to(tl.pointer_type(TYPE)), column, ALIGN)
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
    pointers = across((rows + row * ROW_STRIDE).to(tl.pointer_type(TYPE)), column, ALIGN)
    source, mask = across(values + tl.load(sources + at, live), column, OUT_ALIGN), live & (column < DIM)
    products = tl.load(pointers, mask, other=0.0).to(tl.float32) * tl.load(source, mask, other=0.0)
    tl.store(result + at, tl.sum(products, 1, keep_dims=True) * tl.load(bag_factors + at, live), live)
