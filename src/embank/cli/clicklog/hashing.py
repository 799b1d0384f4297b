"""Text to 64-bit ids that are the same in every process. Checkpoints depend on them, so they must not change."""

from typing import Any

import numpy as np
import pyarrow as pa

from embank.kernels.cpu.jit import entry, helper
from embank.kernels.cpu.raw import pointer

_SPACE, _POINT, _ZERO = b" .0"
_FIRST_INVERSE, _SECOND_INVERSE = (np.uint64(pow(n, -1, 2**64)) for n in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def ids_of(texts: pa.StringArray, id_space: int | None = None) -> np.ndarray:
    """An int64 for each text, below `id_space` if there is one.

    Padding is no part of a text, nor is the ".0" that pandas adds to integers.
    """
    _, offsets, text = texts.buffers()
    ids = np.empty(len(texts), np.uint64)
    entry(_hash)(text.address, offsets.address + 4 * texts.offset, len(texts), ids.ctypes.data)
    return (ids % np.uint64(id_space) if id_space else ids).view(np.int64)


def _hash(text_at: int, bounds_at: int, count: int, ids_at: int) -> int:
    text, bounds, ids = pointer(text_at, np.uint8), pointer(bounds_at, np.int32), pointer(ids_at, np.uint64)
    for index in range(count):
        start, end = bounds[index], bounds[index + 1]
        while start < end and text[start] == _SPACE:
            start += 1
        while start < end and text[end - 1] == _SPACE:
            end -= 1
        if end - start > 2 and text[end - 2] == _POINT and text[end - 1] == _ZERO:
            end -= 2
        state = np.uint64(0xCBF29CE484222325)  # FNV-1a
        for at in range(start, end):
            state = (state ^ np.uint64(text[at])) * np.uint64(0x100000001B3)
        ids[index] = _unmix((state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15))
    return 0


@helper
def _unmix(mixed: Any) -> Any:
    """The inverse of the mix in `Hashed`, so that ids keep the rows that they had in checkpoints without id maps."""
    mixed *= _SECOND_INVERSE
    mixed = (mixed ^ (mixed >> np.uint64(27)) ^ (mixed >> np.uint64(54))) * _FIRST_INVERSE
    return mixed ^ (mixed >> np.uint64(30)) ^ (mixed >> np.uint64(60))
