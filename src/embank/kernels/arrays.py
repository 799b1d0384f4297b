"""The data that the engine and the kernels exchange, and the host memory that holds tables.

Kernels read NumPy records (`TABLE`, `SEGMENT`, `MAP`) by address. Every field of a record is an int64.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from embank.kernels.huge_pages import HUGE_PAGE, HUGE_PAGES

Shape = tuple[tuple[int, ...], torch.dtype]  # of a tensor to allocate

MAX_COLUMNS = 6  # the weights and five states
MAX_IDS = 2**30  # in one step: positions, and sums of two, are int32
ID_BITS = 47  # of a row's key in a store or cache; the bits above say which table it is
ID_MASK = (1 << ID_BITS) - 1

# A cache's policies. LRFU evicts by the batches that a row has sat idle, divided by `4 * uses - 3`.
LRU, LFU, LRFU = range(3)
MOST_WEIGHED_USES = 8  # by LRFU, so that a row which was once hot leaves in good time
HALF_LIFE_BITS = 10  # LFU halves a row's count for every 1,024 batches without it

SUM, MEAN, UNPOOLED = range(3)

# Results of mapping an id that are no row. `NO_ROW` reads zeros and counts in a mean; a mean leaves out the other two,
# which mark a bad id and a table's padding id.
NO_ROW, BAD_ROW, PADDING = -1, -2, -3
ANY_ID = -1  # as an id space

# How a table is sharded: into ranges of rows, by id modulo the shard count, or by the id's hash modulo that.
CONTIGUOUS, ROUND_ROBIN, HASH = range(3)


def prefix_sums(values: np.ndarray) -> np.ndarray:
    """Returns 0, and then the running sums of `values` in row-major order."""
    sums = np.zeros(values.size + 1, np.int64)
    values.cumsum(out=sums[1:])
    return sums


def record(*names: str, **arrays: int) -> np.dtype:
    """Returns the dtype of a record of int64 fields, followed by fixed-length arrays of them."""
    scalars: list[Any] = [(name, np.int64) for name in names]
    return np.dtype(scalars + [(name, np.int64, (size,)) for name, size in arrays.items()], align=True)


# One table, as the kernels see it.
TABLE = record(
    "rows",
    "dim",
    "dtype",  # of the weights, as an index into PRECISIONS
    "key",  # of its random numbers
    "first_id",  # id i has the random numbers of `first_id + i * (1 + id_gap)`, as a shard needs
    "id_gap",
    "step",  # the address of its int64 count of applied steps, or 0
    "options",  # the address of its rule's float64 options
    "backend",  # for the back end: a CPU keeps its kernel's address here, and a GPU its first key
    "seen",  # for a CPU: if not 0, the address where an update lists its distinct rows
    "ids",  # if its rows are slots: the address of the int64 id in each, which keys the random numbers
    "changed",  # the address of a byte per row that an update sets, or 0
    "first_key",  # under a GPU's cache: the key of row 0,
    "directory",  # the address of its pool's directory,
    "sets",  # and how many sets that has; else 0
    "id_space",  # if ids are mapped to rows before a lookup, how many there are, or `ANY_ID`; else 0
    "remap",  # the address of each id's row as an int32, negative for none; or 0 if that is the id
    "map",  # the address of its `MAP` record, or 0. `ANY_ID` needs one
    "padded",  # 1 if one id is mapped to `PADDING`,
    "padding_id",  # and which
    columns=MAX_COLUMNS,  # the address of row 0 in each column
    strides=MAX_COLUMNS,  # bytes from one row to the next
    cached=MAX_COLUMNS,  # the address of slot 0 in each column of that pool
)

# A run of bags of one feature whose results are evenly spaced. A pooled bag `first_bag + i`, or an unpooled
# id `first_id + i`, goes to element `start + i * stride` of the output.
SEGMENT = record(
    "table",
    "feature",
    "pooling",
    "first_bag",
    "bags",
    "first_id",
    "ids",  # how many ids the output has room for; -1 if it has room for all
    "start",
    "stride",
    "frozen",  # 1 + the row that gets no gradient from these bags, or 0
)


@dataclass(eq=False, slots=True)
class Layout:
    """A plan of where each bag of a batch goes in the output. Nothing is padded, so it covers variable batches too.

    Attributes:
        segments: `SEGMENT` records, ordered by table.
        bags: The number in the whole batch, with those of features that no segment reads.
        shape: The output's. If it is 2-D, every segment's stride is one row of it.
        prepared: A back end's cache of what it derives from this layout.
    """

    segments: np.ndarray
    bags: int
    shape: tuple[int, ...]
    prepared: Any = field(default=None, repr=False)


@dataclass(eq=False, slots=True)
class Gradient:
    """The result of one backward pass, held until the optimizer's step.

    Attributes:
        batch: What `Kernels.save` returned.
        values: The output's gradient: contiguous, or 2-D with contiguous rows.
        tables: The tables for which it still counts.
        scales: One fp32 factor per table, after unscaling or clipping.
        version: The version counter of `values` on arrival, to notice a change in place.
        id_count: The number of ids in the batch.
        saved: The engine's saved batch.
        private: Whether `values` is known not to be a dense parameter's gradient too.
    """

    batch: Any
    values: Tensor
    tables: frozenset[int]
    scales: Tensor | None = None
    version: int = 0
    id_count: int = 0
    saved: Any = None
    private: bool = False


class Problem(IntEnum):
    """The kinds of `BadInput`."""

    ID = 1
    OFFSET = 2
    ID_COUNT = 3
    INVERSE = 4


class BadInput(NamedTuple):
    """The first bad id or offset in a batch. `feature` is -1 for a feature that the module does not read."""

    problem: Problem
    feature: int
    position: int
    value: int


HASHED, PRUNED, DYNAMIC = range(3)  # the kinds of id map

# The state of a dynamic map's row. One given out since the last step is `NEW`, so that a reader in another thread
# can tell the map as of that step from what a forward pass is doing to it.
FREE, USED, NEW = range(3)

# Use counts are int32, so that their sums do not depend on the order of adding.
ONE_USE = 16  # in fixed point, so that decay does not round a rare id to nothing
MOST_USES = 2**30 - 1  # a count stops here
NO_RANK = 2**31 - 1  # above every count and stamp: the rank of a row that cannot be evicted
IDLE_STEPS = 8  # rows are evicted ahead of need only while there are some that this many steps have not used
SECOND_HASH = 0x632BE59BD9B4E019  # flips an id's bits, to pick the second of its two counters in the sketch

# One table's id map, as the kernels see it.
MAP = record(
    "kind",
    "rows",
    "row_ids",  # the address of each row's id: int64, or int32 if pruned
    "uses",  # the address of each row's count, or 0. An id without a row has `~count` in `TABLE.remap`
    "listed",  # the address of int32 rows that are given to new ids, in order
    "room",  # how many rows are listed,
    "taken",  # how many of those have an id,
    "initialized",  # have that id's initial values,
    "stepped",  # and are no longer `NEW`
    "seen",  # how many occurrences of ids were observed,
    "found",  # how many of those had a row,
    "refused",  # and how many were admitted, but found the table full
    # The rest is for dynamic maps.
    "index",  # `RowIndex.address`
    "states",  # the address of a byte per row
    "stamps",  # the address of the int32 step that last used each row, or 0 if it is free
    "clock",  # the number of the coming step
    "sketch",  # the address of a count-min sketch of the ids without a row,
    "counters",  # how many int32 it has,
    "admit_after",  # and the count that both of an id's counters must reach
    "spare",  # how many rows to evict at once, if a batch needs no more
    "freed",  # `room` if a batch has evicted since the last step, and else 0
    "evicted",  # how many rows batches have taken from their ids
)


class RowIndex(Protocol):
    """A back end's hash table from a dynamic map's ids to its rows. Update the map's row ids and states before it."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def put(self, rows: Tensor, ids: Tensor) -> None: ...

    def remove(self, rows: Tensor, ids: Tensor) -> None: ...

    def clear(self) -> None: ...


def zeros(size: int) -> np.ndarray:
    """Allocates `size` zero bytes, which take no memory until they are touched.

    Large blocks lie on huge pages: with 4 KiB pages, nearly every row read would also miss the TLB.
    """
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    slack = HUGE_PAGE if size >= HUGE_PAGE // 2 else 0
    try:
        pages = mmap.mmap(-1, size + 2 * slack + 1, **private)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB for embedding tables") from error
    block = np.frombuffer(pages, np.uint8)
    if not slack:
        return block[:size]
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and not in every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
        HUGE_PAGES.add(block)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]


def give_back(part: np.ndarray) -> None:
    """Frees the pages of a part of `zeros` that starts on a page, and that will not be read again."""
    block: Any = part.base
    with contextlib.suppress(AttributeError, OSError):
        block.base.obj.madvise(mmap.MADV_DONTNEED, part.ctypes.data - block.ctypes.data, part.nbytes)


def allocate_host(shapes: Sequence[Shape], source: Callable[[int], np.ndarray] = zeros, line: int = 64) -> list[Tensor]:
    """Allocates host tensors in one block from `source`, so that small ones share huge pages.

    Each has its own storage, and starts on a multiple of `line` bytes.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
    # The odd line staggers the columns. Were they a power of two apart, one row of each would share a cache set.
    starts = [0, *accumulate((-(-size // line) + 17) * line for size in sizes)]
    block = source(starts[-1])
    parts = [block[start : start + size] for start, size in zip(starts, sizes, strict=False)]
    for start, part in zip(starts, parts, strict=False):
        if source is zeros and len(part) >= 2 * HUGE_PAGE:  # the others may keep the block, as after a table's resize
            pages = block[start + -start % HUGE_PAGE : (start + len(part)) // HUGE_PAGE * HUGE_PAGE]
            weakref.finalize(part, give_back, pages).atexit = False
    return [torch.from_numpy(part).view(dtype).view(shape) for part, (shape, dtype) in zip(parts, shapes, strict=True)]
