"""Host memory on huge pages. With 4 KiB pages, nearly every row read would also miss the TLB."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_RECYCLED_FROM = 1 << 20  # malloc recycles smaller blocks well by itself


def zeros(size: int) -> np.ndarray:
    """`size` zero bytes, which take no memory until they are touched."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 0
    try:
        pages = mmap.mmap(-1, size + 2 * slack + 1, **private)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB for embedding tables") from error
    block = np.frombuffer(pages, np.uint8)
    if not slack:
        return block[:size]
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and not in every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
    return block[-block.ctypes.data % _HUGE_PAGE :][:size]


def give_back(part: np.ndarray) -> None:
    """Frees the pages of a part of `zeros` that starts on a page, and that will not be read again."""
    block: Any = part.base
    with contextlib.suppress(AttributeError, OSError):
        block.base.obj.madvise(mmap.MADV_DONTNEED, part.ctypes.data - block.ctypes.data, part.nbytes)


def allocate(
    shapes: Sequence[tuple[tuple[int, ...], torch.dtype]], source: Callable[[int], np.ndarray] = zeros, line: int = 64
) -> list[Tensor]:
    """Tensors that start on a `line`, each with its own storage, in one mapping so that small ones share huge pages."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
    # The odd line staggers the columns. Were they a power of two apart, one row of each would share a cache set.
    starts = [0, *accumulate((-(-size // line) + 17) * line for size in sizes)]
    block = source(starts[-1])
    return [
        torch.from_numpy(block[start : start + size]).view(dtype).view(shape)
        for start, size, (shape, dtype) in zip(starts, sizes, shapes, strict=False)
    ]


class Outputs:
    """Reuses the memory of large outputs that have died, since fresh pages cost more than a lookup."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=2)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED_FROM:
            return torch.empty(*shape, dtype=dtype, device="cpu")
        block = self._take(size)
        lease = block[:size]
        weakref.finalize(lease, self._spare.append, block).atexit = False
        # Not a view, which autograd would refuse to let the caller change in place.
        return torch.from_numpy(lease).view(dtype).view(shape).data

    def _take(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):
            while not size <= len(block := self._spare.pop()) <= 4 * size:
                pass
            return block
        return zeros(size + size // 4)  # room for the next batch to be a little larger
