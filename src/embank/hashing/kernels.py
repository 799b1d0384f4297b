"""FNV-1a over UTF-8 text, and over the decimal digits of integers. Checkpoints depend on it, so it must not change."""

from typing import Any

import numpy as np

from embank.hashing.mixing import unmix
from embank.kernels.cpu.intrinsics import pointer
from embank.kernels.cpu.jit import helper

_SPACE, _POINT, _ZERO, _MINUS = b" .0-"
_BASIS, _PRIME, _TEN = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3), np.uint64(10)

_unmix = helper(unmix)


def hash_texts(text_at: int, bounds_at: int, count: int, ids_at: int) -> int:
    text, bounds, ids = pointer(text_at, np.uint8), pointer(bounds_at, np.int64), pointer(ids_at, np.uint64)
    for index in range(count):
        start, end = bounds[index], bounds[index + 1]
        while start < end and text[start] == _SPACE:
            start += 1
        while start < end and text[end - 1] == _SPACE:
            end -= 1
        if end - start > 2 and text[end - 2] == _POINT and text[end - 1] == _ZERO:
            end -= 2
        state = _BASIS
        for at in range(start, end):
            state = _add(state, text[at])
        ids[index] = _finish(state)
    return 0


def hash_integers(values_at: int, is_signed: int, count: int, digits_at: int, ids_at: int) -> int:
    """`digits_at` is room for the 20 digits of one number."""
    values, digits, ids = pointer(values_at, np.uint64), pointer(digits_at, np.uint8), pointer(ids_at, np.uint64)
    for index in range(count):
        value, state, length = values[index], _BASIS, 0
        if is_signed and np.int64(value) < 0:
            value, state = np.uint64(0) - value, _add(state, _MINUS)
        while value or not length:
            digits[length] = value % _TEN
            value, length = value // _TEN, length + 1
        for at in range(length - 1, -1, -1):
            state = _add(state, _ZERO + digits[at])
        ids[index] = _finish(state)
    return 0


@helper
def _add(state: Any, byte: Any) -> Any:
    return (state ^ np.uint64(byte)) * _PRIME


@helper
def _finish(state: Any) -> Any:
    """Unmixed, so that in a `Hashed` table ids keep the rows that they had in checkpoints without id maps."""
    return _unmix((state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15))
