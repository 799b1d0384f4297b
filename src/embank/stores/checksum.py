"""The checksum that ties a record to its key, on disk and in Redis. docs/formats.md specifies it.

Released formats depend on its every bit. Numba does not notice edits here: delete the cached kernels after one.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from embank.kernels.cpu.intrinsics import I32, pointer
from embank.kernels.cpu.jit import helper


@intrinsic
def _mix(_: Any, value: Any) -> Any:
    """MurmurHash3's finalizer, a bijection on 32 bits. Numba's own arithmetic would widen each lane to 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = args[0]
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            word = builder.mul(builder.xor(word, builder.lshr(word, I32(shift))), I32(factor))
        return word

    return types.uint32(types.uint32), emit


@helper
def checksum(record: int, words: int, key: int, salt: int) -> Any:
    """A sum, so that it vectorizes. Each term is a bijection of its word, so damage to one word always shows."""
    total, mask = np.uint32(0), _mix(_mix(np.uint32(key ^ salt)) ^ np.uint32(key >> 32))
    for at in range(words):
        total = np.uint32(total + _mix(pointer(record, np.uint32)[at] ^ mask))
        mask = np.uint32(mask + np.uint32(0x9E3779B9))
    return total
