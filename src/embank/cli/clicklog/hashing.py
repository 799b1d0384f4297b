"""Ids to table rows, by a hash that is the same in every process."""

from contextlib import suppress

import numba
import numpy as np
import pyarrow as pa

_SPACE, _POINT, _ZERO = b" .0"


def hash_to_rows(ids: pa.StringArray, rows: int) -> np.ndarray:
    """A row below `rows` for each id. Padding is no part of an id, nor is the ".0" that pandas adds to integers."""
    _, offsets, text = ids.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(ids) + 1, 4 * ids.offset)
    return _hash(np.frombuffer(text, np.uint8), bounds, np.uint64(rows))


@numba.njit(nogil=True)
def _hash(text: np.ndarray, bounds: np.ndarray, rows: np.uint64) -> np.ndarray:
    result = np.empty(len(bounds) - 1, np.int64)
    for index in range(len(result)):
        start, end = bounds[index], bounds[index + 1]
        while start < end and text[start] == _SPACE:
            start += 1
        while start < end and text[end - 1] == _SPACE:
            end -= 1
        if end - start > 2 and text[end - 2] == _POINT and text[end - 1] == _ZERO:
            end -= 2
        state = np.uint64(0xCBF29CE484222325)  # FNV-1a
        for byte in text[start:end]:
            state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        # FNV's high bits hardly depend on the last bytes, so mix before scaling them to the table.
        state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        result[index] = ((state >> np.uint64(32)) * rows) >> np.uint64(32)
    return result


with suppress(RuntimeError):  # no folder can be written
    _hash.enable_caching()
