"""What the host works out for the kernels: groups of like tables, and the tiles of a layout."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from embank.kernels.arrays import MEAN, SEGMENT, UNPOOLED, Layout, prefix_sums
from embank.kernels.gpu.common import TYPES, Tile, alignment, blocks, top_step
from embank.kernels.gpu.streams import Upload
from embank.kernels.precisions import BITS, has_codes

# Elements per thread, warps per program, and ids in flight per bag.
_LONG_BAGS = (8, 1, 4)
_SHORT_BAGS = (16, 1, 1)
_UNPOOLED = (16, 4, 0)


class Group(NamedTuple):
    """Tables that one launch serves, so that narrow ones do not pay for wide ones. They have adjacent ranks."""

    members: np.ndarray
    first_rank: int
    dim: int
    cached: bool
    shape: tuple[Any, ...]  # the constants DIM, TYPE, ROW_STRIDE and ALIGN
    precision: int

    @property
    def vector(self) -> int:
        """The weights in a load: of 16 bytes, or of 4 after the header of a row of codes."""
        return (32 if has_codes(self.precision) else 128) // BITS[self.precision]

    @property
    def end_rank(self) -> int:
        return self.first_rank + len(self.members)


class Keys:
    """Ranks tables by group, and numbers all their rows in that order."""

    def __init__(self, tables: np.ndarray, device: torch.device) -> None:
        kinds = np.stack([tables["dim"], tables["dtype"], tables["strides"][:, 0], tables["sets"] > 0], 1).tolist()
        self.group_of = np.zeros(len(tables), np.int64)
        self.groups: list[Group] = []
        for number, (dim, dtype, stride, cached) in enumerate(sorted(set(map(tuple, kinds)))):
            members = np.flatnonzero([kind == [dim, dtype, stride, cached] for kind in kinds])
            align = alignment(tables["columns"][members, 0], stride)
            shape = dim, getattr(tl, TYPES[dtype]), stride, align
            first_rank = self.groups[-1].end_rank if self.groups else 0
            self.groups.append(Group(members, first_rank, dim, bool(cached), shape, dtype))
            self.group_of[members] = number
        self.order = np.concatenate([group.members for group in self.groups])
        first_keys = prefix_sums(tables["rows"][self.order])
        self.records = tables.copy()
        self.records["backend"][self.order] = first_keys[:-1]
        self.no_key = int(first_keys[-1])  # for bad ids
        # A radix sort takes a pass per byte of its keys.
        self.dtype = next(t for t in (torch.int16, torch.int32, torch.int64) if self.no_key <= torch.iinfo(t).max)
        group_keys = first_keys[[0, *(group.end_rank for group in self.groups)]]
        # Under a cache, a lookup is given addresses. They are ids of a table that is all memory, byte by byte.
        everywhere = tables.copy()
        everywhere["columns"], everywhere["rows"] = 0, 2**62
        self.upload = Upload(device, self.records, everywhere, self.order, first_keys, group_keys)
        self.tables, self.everywhere, self.ranked, first_keys_there, self.group_keys = self.upload.parts
        self.count, self.first_keys = len(tables), first_keys_there[: len(first_keys)]
        self.step = top_step(self.count)

    def mask(self, tables: frozenset[int]) -> Tensor:
        """1 for each of `tables`, made on the device so that a CUDA graph can hold it."""
        mask = torch.ones_like(self.ranked)
        for table in set(range(self.count)) - tables:
            mask[table].zero_()
        return mask


class Launch(NamedTuple):
    """A stretch of `Plan.by_group`: one group's pooled, or unpooled, segments."""

    group: Group
    unroll: int
    first: int
    end: int
    tile: Tile
    tiles: int | None  # None where only the device knows how many ids each segment has


class Plan:
    """A layout on the device. `sparse` tunes it for bags of about one id, which changes no result."""

    def __init__(self, layout: Layout, keys: Keys, device: torch.device, sparse: bool) -> None:
        segments = layout.segments
        by_bag = segments[np.lexsort((segments["bags"], segments["first_bag"]))]
        kinds = keys.group_of[by_bag["table"]] * 2 + (by_bag["pooling"] == UNPOOLED)
        order = kinds.argsort(kind="stable")
        by_group, first_tiles = by_bag[order], np.zeros(len(segments), np.int64)
        self.launches, first = [], 0
        for kind, count in enumerate(np.bincount(kinds).tolist()):
            if count:
                group, pooled = keys.groups[kind // 2], kind % 2 == 0
                *size, unroll = _UNPOOLED if not pooled else _SHORT_BAGS if sparse else _LONG_BAGS
                tile = Tile.of(max(group.dim, 8 // BITS[group.precision]), *size, group.vector)
                items = by_group["bags" if pooled else "ids"][first : first + count]
                ends = blocks(items, tile.rows).cumsum()
                first_tiles[first + 1 : first + count] = ends[:-1]
                tiles = None if items[0] < 0 else int(ends[-1])
                self.launches.append(Launch(group, unroll, first, first + count, tile, tiles))
                first += count
        # With no segment at all, offsets are still checked. A stand-in then gives the searches something to read.
        by_bag = by_bag if len(segments) else np.zeros(1, SEGMENT)
        self.upload = Upload(device, by_bag, by_bag["first_bag"], by_group, first_tiles)
        self.by_bag, self.first_bags, self.by_group, self.first_tiles = self.upload.parts
        self.count, pooled_bags = len(by_bag), by_bag["bags"][by_bag["pooling"] != UNPOOLED]
        self.bag_step = top_step(int(pooled_bags.max(initial=0)))
        self.has_mean = bool((by_bag["pooling"] == MEAN).any())
        self.align = alignment(by_bag["start"], by_bag["stride"])  # in elements
        self.spacing = layout.shape[1] if layout.shape[0] < 0 else 0  # where id i simply goes to row i
