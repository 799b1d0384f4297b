"""What all Triton kernels share: the launcher, records' field offsets, tile shapes, searches and error reports.

Loops with a bound known at run time are `while` loops, since Triton's interpreter cannot run `range` on one.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels import arrays
from embank.kernels.arrays import BadInput, Problem

TYPES = ("float32", "float16", "bfloat16", "uint8", "uint8", "uint8", "uint8")  # as in PRECISIONS


def field_index(record: Any, name: str) -> Any:
    """Returns a field's offset within a record, in int64 words."""
    return tl.constexpr(record.fields[name][1] // 8)


TABLE, SEGMENT = (tl.constexpr(record.itemsize // 8) for record in (arrays.TABLE, arrays.SEGMENT))
ROWS, DIM, KEY, STEP, OPTIONS, FIRST_KEY, COLUMNS = (
    field_index(arrays.TABLE, name) for name in ("rows", "dim", "key", "step", "options", "backend", "columns")
)
CHANGED, ID_ORIGIN, ID_GAP = (field_index(arrays.TABLE, name) for name in ("changed", "first_id", "id_gap"))
SLOT_IDS, CACHE_KEY, DIRECTORY, SETS, STRIDES, CACHED = (
    field_index(arrays.TABLE, name) for name in ("ids", "first_key", "directory", "sets", "strides", "cached")
)
ID_SPACE, REMAP, MAP = (field_index(arrays.TABLE, name) for name in ("id_space", "remap", "map"))
PADDED, PADDING_ID = (field_index(arrays.TABLE, name) for name in ("padded", "padding_id"))
OF_TABLE, FEATURE, POOLING, FIRST_BAG, BAGS, FIRST_ID, IDS, START, STRIDE, FROZEN = (
    field_index(arrays.SEGMENT, name) for name in arrays.SEGMENT.names or ()
)
MAX_COLUMNS = tl.constexpr(arrays.MAX_COLUMNS)
MEAN, UNPOOLED = tl.constexpr(arrays.MEAN), tl.constexpr(arrays.UNPOOLED)
NO_ROW, BAD_ROW, PADDING, ANY_ID = map(tl.constexpr, (arrays.NO_ROW, arrays.BAD_ROW, arrays.PADDING, arrays.ANY_ID))


class Kernel:
    """Decorates a Triton kernel whose arguments are arrays, then integers with a type, then constants.

    Triton's own dispatch takes longer than most of these kernels run, so it is used only to compile. Integers
    are never specialized on, and so a new batch size compiles nothing.
    """

    def __init__(self, function: Any, **options: bool) -> None:
        integers = [name for name, kind in function.__annotations__.items() if isinstance(kind, tl.dtype)]
        self._function = triton.jit(function, do_not_specialize=integers)
        self._options = options
        self._compiled: dict[Any, Any] = {}

    def __call__(
        self, programs: int, arrays: Sequence[Tensor | None], integers: Sequence[int], *constants: Any, warps: int = 4
    ) -> None:
        addresses: list[int | None] = []
        key: Any = [warps, *constants, arrays[0].get_device()]  # type: ignore[union-attr]
        for array in arrays:
            if array is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := array.data_ptr())
                key.append((array.dtype, "unaligned") if address % 16 else array.dtype)
        key = tuple(key)
        if compiled := self._compiled.get(key):
            compiled[programs, 1, 1](*addresses, *integers, *constants)
        else:
            with triton.knobs.amd.scope():
                triton.knobs.amd.use_buffer_ops = False  # they would cut offsets to 32 bits
                launch = self._function[(programs,)]
                self._compiled[key] = launch(*arrays, *integers, *constants, num_warps=warps, **self._options)


def blocks(count: Any, size: int) -> Any:
    """How many blocks of `size` hold `count`."""
    return -(-count // size)


def top_step(count: int) -> int:
    """The first step of a binary search among `count` entries."""
    return 1 << max(count - 1, 0).bit_length() >> 1


def alignment(*byte_counts: Any) -> int:
    """The largest power of two, up to the 16 bytes of a vector load, that divides all the numbers or arrays."""
    return math.gcd(
        16, *(int(np.gcd.reduce(count)) if isinstance(count, np.ndarray) else count for count in byte_counts)
    )


class Tile(NamedTuple):
    """The shape of one Triton program's work: `rows` rows of `width` lanes, on `warps` warps."""

    rows: int
    width: int
    warps: int

    @classmethod
    @cache
    def of(cls, dim: int, per_thread: int, warps: int, at_least: int = 1) -> "Tile":
        """About `per_thread` elements for each thread. A row too wide for that gets more warps."""
        per_thread = max(per_thread, at_least)
        width = 1 << (dim - 1).bit_length()
        warps = min(16, max(warps, width // (32 * per_thread)))
        return cls(max(1, min(32 * warps * per_thread // width, 32 * warps)), width, warps)


@triton.jit
def last_at_most(values: tl.tensor, goal: tl.tensor, low: tl.tensor, high: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The last index from `low` and below `high` whose value is at most `goal`, or `low`."""
    while step > 0:
        inside = step < high - low
        low = tl.where(inside & (tl.load(values + low + step, inside) <= goal), low + step, low)
        step >>= 1
    return low


@triton.jit
def segment_at(
    offsets: tl.tensor,
    segments: tl.tensor,
    first_bags: tl.tensor,
    at: tl.tensor,
    id_count: tl.tensor,
    segment_count: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    """For positions among a batch's ids: the index of a segment, and whether that holds the position."""
    index = tl.zeros_like(at)
    while step > 0:
        inside = index + step < segment_count
        starts = tl.load(offsets + tl.load(first_bags + index + step, inside, other=0))
        index = tl.where(inside & (starts <= at), index + step, index)
        step >>= 1
    first_bag = tl.load(segments + index * SEGMENT + FIRST_BAG)
    end_bag = first_bag + tl.load(segments + index * SEGMENT + BAGS)
    return index, (at < id_count) & (tl.load(offsets + first_bag) <= at) & (at < tl.load(offsets + end_bag))


@triton.jit
def row_pointers(starts: tl.tensor, column: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Pointers to whole rows, which start on `ALIGN` bytes. Without the hint, each element is its own load."""
    return tl.multiple_of(starts + column, [1, ALIGN])


# Word 0 of the status blocks all updates, and word 1 says that some lookup has met a bad id.
# After the first four, each problem has four: whether it was seen, feature, position and value.
SAW_BAD_ID = tl.constexpr(1)
_WORDS = tl.constexpr(4)
_CAUSES_FIRST = (Problem.OFFSET, Problem.ID_COUNT, Problem.ID, Problem.INVERSE)


class BadInputReport:
    """The buffer in which kernels report bad input. The host can poll it without synchronizing."""

    def __init__(self, device: torch.device) -> None:
        self.status = torch.zeros(1 + len(Problem), _WORDS.value, dtype=torch.int64, device=device)
        # Kernels write this word of host memory directly, so checking it costs one read, even after a graph replay.
        self.host_flag = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._host_flag = self.host_flag.numpy()

    def take(self, wait: bool) -> BadInput | None:
        if not (wait or self._host_flag[0]) or (self.status.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        self._wait()
        if not self._host_flag[0]:
            return None
        status = self.status.tolist()
        self.status.zero_()
        self._wait()
        self._host_flag[0] = 0
        return next((BadInput(problem, *status[problem][1:]) for problem in _CAUSES_FIRST if status[problem][0]), None)

    def _wait(self) -> None:
        if self.status.is_cuda:
            torch.cuda.synchronize(self.status.device)


@triton.jit
def report(
    status: tl.tensor,
    host_flag: tl.tensor,
    PROBLEM: tl.constexpr,
    bad: tl.tensor,
    feature: tl.tensor,
    position: tl.tensor,
    value: tl.tensor,
) -> None:
    """Records the first of a block's `bad` lanes, unless this problem is already on record."""
    lane = tl.arange(0, bad.shape[0])
    first = tl.min(tl.where(bad, lane, bad.shape[0]))
    if first < bad.shape[0]:
        slot = status + PROBLEM * _WORDS
        if tl.atomic_xchg(slot, 1) == 0:
            tl.store(slot + 1 + 0 * lane, feature, lane == first)
            tl.store(slot + 2 + 0 * lane, position, lane == first)
            tl.store(slot + 3 + 0 * lane, value, lane == first)
        tl.store(status, 1)
        tl.store(host_flag, 1)
