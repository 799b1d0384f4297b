"""What all Triton kernels share: launching, records, searches and tile shapes.

Loops with a bound known at run time are `while` loops, since Triton's interpreter cannot run `range` on one.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from embank.kernels import arrays

TYPES = ("float32", "float16", "bfloat16", "uint8", "uint8", "uint8", "uint8")  # as in PRECISIONS


def place_in(record: Any, name: str) -> Any:
    return tl.constexpr(record.fields[name][1] // 8)


TABLE, SEGMENT = (tl.constexpr(record.itemsize // 8) for record in (arrays.TABLE, arrays.SEGMENT))
ROWS, DIM, KEY, STEP, OPTIONS, FIRST_KEY, COLUMNS = (
    place_in(arrays.TABLE, name) for name in ("rows", "dim", "key", "step", "options", "backend", "columns")
)
CHANGED, ID_ORIGIN, ID_GAP = (place_in(arrays.TABLE, name) for name in ("changed", "first_id", "id_gap"))
SLOT_IDS, CACHE_KEY, DIRECTORY, SETS, STRIDES, CACHED = (
    place_in(arrays.TABLE, name) for name in ("ids", "first_key", "directory", "sets", "strides", "cached")
)
ID_SPACE, REMAP, MAP = (place_in(arrays.TABLE, name) for name in ("id_space", "remap", "map"))
OF_TABLE, FEATURE, POOLING, FIRST_BAG, BAGS, FIRST_ID, IDS, START, STRIDE = (
    place_in(arrays.SEGMENT, name) for name in arrays.SEGMENT.names or ()
)
MEAN, UNPOOLED = tl.constexpr(arrays.MEAN), tl.constexpr(arrays.UNPOOLED)
NO_ROW, BAD_ROW, ANY_ID = map(tl.constexpr, (arrays.NO_ROW, arrays.BAD_ROW, arrays.ANY_ID))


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
    """The first step of a search among `count` entries."""
    return 1 << max(count - 1, 0).bit_length() >> 1


def alignment(*byte_counts: Any) -> int:
    """The largest power of two, up to the 16 bytes of a vector load, that divides all the numbers or arrays."""
    return math.gcd(
        16, *(int(np.gcd.reduce(count)) if isinstance(count, np.ndarray) else count for count in byte_counts)
    )


class Tile(NamedTuple):
    """A program works on `rows` rows of `width` lanes at once."""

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
def across(starts: tl.tensor, column: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Pointers to whole rows, which start on `ALIGN` bytes. Without the hint, each element is its own load."""
    return tl.multiple_of(starts + column, [1, ALIGN])
