"""A batch as the CPU kernels see it, and the ways they walk it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import BAD_ROW, MEAN, Layout, record
from embank.kernels.cpu.jit import helper
from embank.kernels.cpu.raw import index_at, inside, pointer

# Which ids a mean leaves out: none, those outside their table or, where ids were mapped, those that became `BAD_ROW`.
NOTHING, OUTSIDE, BAD_ROWS = range(3)

CALL = record(
    "segments",
    "segment_count",
    "ids",
    "wide_ids",
    "id_count",
    "offsets",
    "wide_offsets",
    "bags",
    "weights",
    "dropping",
    "values",  # the output, or its gradient
    "row_stride",  # replaces the segments' own, unless 0
    "scales",  # float32 per table, or 0
    "live",  # a byte per table, or 0 for all tables
)


class Arrays(NamedTuple):
    """A batch, and which of its ids a mean leaves out."""

    layout: Layout
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    dropping: int


def call_fields(batch: Arrays, values: Tensor, scales: int = 0, live: int = 0) -> tuple[int, ...]:
    """The fields of a `CALL`, in order."""
    layout, ids, offsets, weights, dropping = batch
    if layout.prepared is None:
        layout.prepared = layout.segments.ctypes.data
    return (
        layout.prepared,
        len(layout.segments),
        ids.data_ptr(),
        ids.dtype is torch.int64,
        ids.numel(),
        offsets.data_ptr(),
        offsets.dtype is torch.int64,
        layout.bags,
        0 if weights is None else weights.data_ptr(),
        dropping,
        values.data_ptr(),
        0 if values.is_contiguous() else values.stride(0),
        scales,
        live,
    )


@helper
def id_range(call: Any, segment: Any) -> tuple[int, int]:
    first = index_at(call.offsets, call.wide_offsets, segment.first_bag)
    return first, index_at(call.offsets, call.wide_offsets, segment.first_bag + segment.bags)


@helper
def first_bag_from(call: Any, segment: Any, goal: int, bag_cost: int) -> int:
    """The segment's first bag with `offset + bag * bag_cost >= goal`, or its end."""
    low, high = segment.first_bag, segment.first_bag + segment.bags
    while low < high:
        middle = (low + high) >> 1
        if index_at(call.offsets, call.wide_offsets, middle) + middle * bag_cost < goal:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def pooling_factor(pooling: int, length: int) -> np.float32:
    """What pooling multiplies the sum of `length` rows by."""
    return np.float32(1) / np.float32(length) if pooling == MEAN and length else np.float32(1)


@helper
def bag_factor(call: Any, pooling: int, rows: int, start: int, end: int) -> np.float32:
    """`pooling_factor` for the bag of ids `start` to `end`, without its bad ids."""
    length = end - start
    while call.dropping and pooling == MEAN and start < end:
        row = index_at(call.ids, call.wide_ids, start)
        length -= row == BAD_ROW if call.dropping == BAD_ROWS else not inside(row, rows)
        start += 1
    return pooling_factor(pooling, length)


@helper
def weight_at(weights: int, at: int) -> np.float32:
    return pointer(weights, np.float32)[at] if weights else np.float32(1)
