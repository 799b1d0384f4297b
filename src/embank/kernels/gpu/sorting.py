"""The first half of an update: it sorts a step's ids by row, and lists each row's *run* of ids by its length.

A key is a row's number among the rows of all tables. Tables of one dim and dtype form a group, and their keys are
adjacent, so a group's sorted ids are too. Its runs are listed over that same range: short ones from the front and long
ones from the back. The order within a list is left to chance, as no result depends on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels.arrays import Gradient, prefix_sums
from embank.kernels.gpu.common import TYPES, Kernel, alignment, blocks, last_at_most, top_step
from embank.kernels.gpu.streams import OnDevice, Upload
from embank.kernels.precisions import BITS, has_codes

SHORT = tl.constexpr(8)  # runs up to here share a program with others
CHUNK = tl.constexpr(256)  # a longer run is hot, and is summed in chunks of this size
BINS = tl.constexpr(32)  # of an exact sum: each takes eight exponents of float32
RUN = tl.constexpr(4)  # int32 words of a listed run: start, length, table and row


@triton.jit
def chunk_slot(start: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Where chunk `number` of the hot run at `start` is listed and summed.

    In any `CHUNK` positions, at most two chunks begin: a later one of one run, and the first of the next.
    """
    return 2 * (start // CHUNK + number) + (number == 0)


@triton.jit
def _list(
    entries: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
) -> None:
    words = entries.to(tl.pointer_type(tl.int64)) + place.to(tl.int64) * 2
    tl.store(words, length.to(tl.int64) << 32 | start, mask)
    tl.store(words + 1, row.to(tl.int64) << 32 | table, mask)


@triton.jit
def _first_above(keys: tl.tensor, low: tl.tensor, high: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The first sorted key from `low` that is above `goal`, or `high`. It probes `CHUNK` places in each round."""
    low += 0 * high
    while low < high:
        stride = tl.cdiv(high - low, CHUNK)
        probe = low + tl.arange(0, CHUNK) * stride
        below = tl.sum(((probe < high) & (tl.load(keys + probe, probe < high) <= goal)).to(tl.int32))
        high = tl.minimum(high, low + below * stride)
        low = tl.maximum(low, low + (below - 1) * stride + 1)
    return low


@triton.jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def _pick(values: tl.tensor, one: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(one, values, 0))


@Kernel
def find_runs(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_factors: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    group_keys: tl.tensor,
    runs: tl.tensor,
    directory: tl.tensor,
    count: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    group_count: tl.int32,
    SPACING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the runs of equal sorted `keys`, and puts `sources` and `factors` in the same order.

    `directory` starts as zeros. It gets an entry per group, and after those the chunks. A group's entry counts its
    short and its long runs, and says where its range starts and ends. `SPACING`, unless 0, says that each source is
    that multiple of its position, which saves gathering them.
    """
    block = tl.program_id(0) * BLOCK
    at, stop = block + tl.arange(0, BLOCK), tl.minimum(block + BLOCK, count)
    origin = tl.load(order + at, at < count, other=0)
    tl.store(sorted_sources + at, origin * SPACING if SPACING else tl.load(sources + origin), at < count)
    if factors is not None:
        tl.store(sorted_factors + at, tl.load(factors + origin), at < count)
    least, most = tl.load(keys + block), tl.load(keys + stop - 1)
    if most == tl.load(keys + block - 1, block > 0, other=-1):
        return  # the middle of a hot run

    key = tl.load(keys + at, at < count, other=-1)
    previous = tl.load(keys + at - 1, (at > 0) & (at < count), other=-1)
    head = (key != previous) & (at < count)
    # The block's last run may go on. Unless it is hot, one round of the search finds its end.
    reach = tl.where(tl.load(keys + stop + CHUNK, stop + CHUNK < count, other=-1) == most, count, stop + CHUNK)
    last_end = _first_above(keys, stop, tl.minimum(reach, count), most)
    tail = (at + 1 < stop) & (tl.load(keys + at + 1, at + 1 < stop, other=-1) != key)
    length = tl.associative_scan(tl.where(tail, at + 1, last_end), 0, _minimum, reverse=True) - at
    rank = last_at_most(first_keys, key, tl.zeros_like(at), table_count, table_step)
    table, row = tl.load(ranked + rank).to(tl.int32), (key - tl.load(first_keys + rank)).to(tl.int32)
    long, hot = length > SHORT, head & (length > CHUNK) & (key < tl.load(first_keys + table_count))

    group = 0
    while group < group_count:
        first_key, end_key = tl.load(group_keys + group), tl.load(group_keys + group + 1)
        if (first_key <= most) & (least < end_key):
            first = _first_above(keys, 0, tl.where(group > 0, stop, 0), first_key - 1)
            end = _first_above(keys, tl.where(group < group_count - 1, block, count), count, end_key - 1)
            entry, mine = directory + group * RUN, head & ~hot & (first_key <= key) & (key < end_key)
            tl.store(entry + 2, first)
            tl.store(entry + 3, end)
            # One scan and one integer atomic serve both lists: short runs count in the low half.
            ones = tl.where(mine, tl.where(long, 1 << 16, 1), 0)
            own = tl.sum(ones).to(tl.int64)
            others = tl.atomic_add(entry.to(tl.pointer_type(tl.int64)), own >> 16 << 32 | own & 0xFFFF, sem="relaxed")
            before = tl.cumsum(ones, 0) - ones
            front, back = first + others.to(tl.int32), end - 1 - (others >> 32).to(tl.int32)
            _list(runs, tl.where(long, back - (before >> 16), front + (before & 0xFFFF)), at, length, table, row, mine)
        group += 1

    chunks, start = directory + group_count * RUN, tl.min(tl.where(hot, at, count))
    while start < count:
        its = at == start
        size, its_table, its_row = _pick(length, its), _pick(table, its), _pick(row, its)
        listed = 0
        while listed * CHUNK < size:
            number = listed + tl.arange(0, 128)
            done, same = number * CHUNK, tl.zeros_like(number)
            _list(
                chunks,
                chunk_slot(start, number),
                start + done,
                size - done,
                its_table + same,
                its_row + same,
                done < size,
            )
            listed += 128
        start = tl.min(tl.where(hot & (at > start), at, count))


@Kernel
def adjust(
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    new_keys: tl.tensor,
    new_sources: tl.tensor,
    new_factors: tl.tensor,
    ranked: tl.tensor,
    first_keys: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    count: tl.int32,
    table_count: tl.int32,
    table_step: tl.int32,
    shift: tl.int64,
    width: tl.int64,
    gap: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Applies what was unknown in the forward pass: where the gradient lies, its scale, and its live tables."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    key, source = tl.load(keys + at, inside, other=0), tl.load(sources + at, inside, other=0)
    if gap != 0:
        source += source // width * gap
    tl.store(new_sources + at, source + shift, inside)
    table = tl.load(ranked + last_at_most(first_keys, key, tl.zeros_like(at), table_count, table_step))
    if new_factors is not None:
        factor = tl.full([BLOCK], 1, tl.float32) if factors is None else tl.load(factors + at, inside)
        if scales is not None:
            factor *= tl.load(scales + table)
        tl.store(new_factors + at, factor, inside)
    if new_keys is not None:
        if live is not None:
            key = tl.where(tl.load(live + table) != 0, key, tl.load(first_keys + table_count))
        tl.store(new_keys + at, key, inside)


@Kernel
def sum_per_table(
    values: tl.tensor,
    starts: tl.tensor,
    ranked: tl.tensor,
    bins: tl.tensor,
    beyond: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up `values`, which are not negative, as integers: their order follows the slots that rows happen to have.

    Bin `i` of a table counts units of 2 ** (8 * i - 150). Values that are not finite go to its `PARTS` of `beyond`.
    """
    rank, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    at, end, table = tl.load(starts + rank) + part * BLOCK, tl.load(starts + rank + 1), tl.load(ranked + rank)
    own, totals, rest = tl.arange(0, BINS), tl.zeros([BLOCK, BINS], tl.int64), tl.zeros([BLOCK], tl.float32)
    while at < end:
        lanes = at + tl.arange(0, BLOCK)
        value = tl.load(values + lanes, lanes < end, other=0.0)
        bits = value.to(tl.int32, bitcast=True)
        exponent = bits >> 23 & 0xFF
        mantissa = (bits & 0x7FFFFF | tl.minimum(exponent, 1) << 23).to(tl.int64)
        rest, exponent = rest + tl.where(exponent == 0xFF, value, 0.0), tl.maximum(exponent, 1)
        totals += tl.where((exponent >> 3)[:, None] == own[None, :], (mantissa << (exponent & 7))[:, None], 0)
        at += PARTS * BLOCK
    total = tl.sum(totals, 0)
    tl.atomic_add(bins + table * BINS + own, total, total != 0, sem="relaxed")
    tl.store(beyond + table * PARTS + part, tl.sum(rest))


_BLOCK = 256  # ids for one program, in kernels that work on ids alone


class TableGroup(NamedTuple):
    """Tables of one dim, dtype, stride and caching, which share a launch. They have adjacent ranks."""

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


class SortKeys:
    """The tables' records on the device, and a sort key for every row: tables are ranked by group, rows in order."""

    def __init__(self, tables: np.ndarray, device: torch.device) -> None:
        kinds = np.stack([tables["dim"], tables["dtype"], tables["strides"][:, 0], tables["sets"] > 0], 1).tolist()
        self.group_of = np.zeros(len(tables), np.int64)
        self.groups: list[TableGroup] = []
        for number, (dim, dtype, stride, cached) in enumerate(sorted(set(map(tuple, kinds)))):
            members = np.flatnonzero([kind == [dim, dtype, stride, cached] for kind in kinds])
            align = alignment(tables["columns"][members, 0], stride)
            shape = dim, getattr(tl, TYPES[dtype]), stride, align
            first_rank = self.groups[-1].end_rank if self.groups else 0
            self.groups.append(TableGroup(members, first_rank, dim, bool(cached), shape, dtype))
            self.group_of[members] = number
        self.order = np.concatenate([group.members for group in self.groups])
        first_keys = prefix_sums(tables["rows"][self.order])
        self.records = tables.copy()
        self.records["backend"][self.order] = first_keys[:-1]
        self.no_key = int(first_keys[-1])  # for bad ids
        # A radix sort takes a pass per byte of its keys.
        self.dtype = next(t for t in (torch.int16, torch.int32, torch.int64) if self.no_key <= torch.iinfo(t).max)
        group_keys = first_keys[[0, *(group.end_rank for group in self.groups)]]
        # Under a cache, a lookup is given addresses. It takes them as ids of a table at 0, with a stride of 1.
        by_address = tables.copy()
        by_address["columns"], by_address["rows"] = 0, 2**62
        self.upload = Upload(device, self.records, by_address, self.order, first_keys, group_keys)
        self.tables, self.by_address, self.ranked, first_keys_there, self.group_keys = self.upload.parts
        self.count, self.first_keys = len(tables), first_keys_there[: len(first_keys)]
        self.step = top_step(self.count)

    def mask(self, tables: frozenset[int]) -> Tensor:
        """1 for each of `tables`, made on the device so that a CUDA graph can hold it."""
        mask = torch.ones_like(self.ranked)
        for table in set(range(self.count)) - tables:
            mask[table].zero_()
        return mask


class Occurrences(NamedTuple):
    """Per id: its row's key, where its gradient lies, and what to multiply that by (None for 1)."""

    keys: Tensor
    sources: Tensor
    factors: Tensor | None

    @classmethod
    def empty(cls, keys: SortKeys, count: int, device: torch.device, weighted: bool) -> "Occurrences":
        dtypes = (keys.dtype, torch.int64, torch.float32)[: 2 + weighted]
        arrays = [torch.empty(count, dtype=dtype, device=device) for dtype in dtypes]
        return cls(arrays[0], arrays[1], arrays[2] if weighted else None)


class Runs(NamedTuple):
    """Sorted occurrences, and the lists that `find_runs` makes of them."""

    occurrences: Occurrences
    runs: Tensor
    directory: Tensor


@dataclass(eq=False, slots=True)
class GpuBatch:
    """A batch, as a GPU saves it for backward. `runs` can be read once the event `sorted` has passed."""

    occurrences: Occurrences
    bag_factors: Tensor | None
    align: int  # of the sources, in elements
    runs: Runs | None = None
    sorted: Any = None


class SortedGradients(NamedTuple):
    """All of a step's gradients, sorted into runs whose sources count from the start of `values`."""

    runs: Runs
    values: Tensor
    align: int  # in bytes
    held: list[Tensor]  # other gradients that the sources reach


def sort(keys: SortKeys, occurrences: Occurrences, spacing: int = 0) -> Runs:
    """Sorts occurrences by row, and lists their runs."""
    count, device, groups = occurrences.keys.numel(), occurrences.keys.device, len(keys.groups)
    in_order, order = occurrences.keys.sort(stable=True)
    sources = torch.empty_like(occurrences.sources)
    factors = None if occurrences.factors is None else torch.empty_like(occurrences.factors)
    runs = torch.empty(count * RUN.value, dtype=torch.int32, device=device)
    directory = torch.zeros((groups + 2 * blocks(count, CHUNK.value)) * RUN.value, dtype=torch.int32, device=device)
    tables = keys.ranked, keys.first_keys, keys.group_keys
    arrays = in_order, order, *occurrences[1:], sources, factors, *tables, runs, directory
    integers = count, keys.count, keys.step, groups
    find_runs(blocks(count, _BLOCK), arrays, integers, spacing, _BLOCK)
    return Runs(Occurrences(in_order, sources, factors), runs, directory)


def sort_gradients(
    keys: SortKeys, gradients: Sequence[Gradient], tables: frozenset[int], here: OnDevice
) -> SortedGradients | None:
    """Sorts all `gradients` together, or reuses the forward pass's sort. Returns None if they have no ids."""
    present = [gradient for gradient in gradients if gradient.batch.occurrences.keys.numel()]
    if not present:
        return None
    held = [gradient.values for gradient in present]
    if len({values.dtype for values in held}) > 1:
        held = [values.float() for values in held]
    size, origin = held[0].itemsize, held[0].data_ptr()
    align = alignment(
        *(values.data_ptr() for values in held),
        *(values.stride(0) * size for values in held if not values.is_contiguous()),
        *(gradient.batch.align * size for gradient in present),
    )
    weighted = any(g.scales is not None or g.batch.occurrences.factors is not None for g in present)

    def write(gradient: Gradient, values: Tensor, old: Occurrences, new: Sequence[Tensor | None]) -> None:
        count, width = old.keys.numel(), values.shape[-1]
        live = None if tables <= gradient.tables else keys.mask(gradient.tables)
        shift, gap = (values.data_ptr() - origin) // size, 0 if values.is_contiguous() else values.stride(0) - width
        arrays = *old, *new, keys.ranked, keys.first_keys, gradient.scales, live
        adjust(blocks(count, _BLOCK), arrays, (count, keys.count, keys.step, shift, width, gap), _BLOCK)

    if len(gradients) == 1:
        gradient, saved = present[0], present[0].batch
        here.wait_for(saved.sorted)
        runs = saved.runs = saved.runs or sort(keys, saved.occurrences)
        if gradient.scales is not None or not held[0].is_contiguous():
            old = runs.occurrences
            new = Occurrences.empty(keys, old.keys.numel(), old.keys.device, weighted)._replace(keys=old.keys)
            write(gradient, held[0], old, (None, *new[1:]))
            runs = runs._replace(occurrences=new)
    else:
        counts = [gradient.batch.occurrences.keys.numel() for gradient in present]
        joined, start = Occurrences.empty(keys, sum(counts), held[0].device, weighted), 0
        for gradient, values, count in zip(present, held, counts, strict=True):
            part = [None if array is None else array[start : start + count] for array in joined]
            write(gradient, values, gradient.batch.occurrences, part)
            start += count
        runs = sort(keys, joined)
    return SortedGradients(runs, held[0], align, held)
