"""A hash table from non-negative int64 keys to uint32 values, worked a batch at a time.

A bucket is one cache line of five entries, which one vector comparison searches. A full bucket passes keys on to the
next and counts them, so a search knows when to stop and a removal leaves no tombstone. Buckets are in the order of
the hash, so growing reads and writes memory in sequence.

Each table salts its hash. Otherwise the keys that one lists would crowd a single stretch of another that is still
small, and copying a store would take quadratic time. Kernels get the salt in the high half of `buckets`.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from embank._util.threads import signals_deferred
from embank.kernels.cpu.jit import entry, helper
from embank.kernels.cpu.memory import give_back, zeros
from embank.kernels.cpu.raw import I8, I64, least, pointer
from embank.kernels.cpu.simd import prefetch, splat

MISSING = -1
MAX_VALUE = 2**32 - 1

_WAYS, _BUCKET = 5, 64  # a bucket has five keys, inverted so that 0 is empty, then five values, then its count
_VALUES, _PASSED = 8 * _WAYS, 12 * _WAYS
_COUNT = 2**32 - 1  # the bits of `buckets` that count them
_AHEAD = 24  # keys to prefetch
_FULLEST, _AFTER_GROWING = 0.85, 0.7
_STRETCH = 1 << 18  # buckets that are moved or listed at once


class Index:
    """The hash table. It grows by itself, to 15 to 19 bytes per key. `room` keys fit at half load, which is faster."""

    def __init__(self, room: int = 0) -> None:
        self.count, self._salt = 0, int.from_bytes(os.urandom(4)) >> 1
        self._use(2 * room // _WAYS + 1)

    def _use(self, buckets: int) -> None:
        memory, self._room = zeros(buckets * _BUCKET), _FULLEST * _WAYS * buckets
        self._memory, self.address, self.buckets = memory, memory.ctypes.data, self._salt << 32 | buckets

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's value, or `MISSING`."""
        return self._run(_find_all, keys, np.empty(len(keys), np.int64))[0]

    def put(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sets the keys' values, in order. Returns what each had before."""
        self.make_room(keys)
        before, added = self._run(_put_all, keys, values.astype(np.int64))
        self.count += added
        return before

    def make_room(self, keys: np.ndarray) -> None:
        if self.count + len(keys) > self._room:
            self.reserve(self.count + int(np.count_nonzero(self.find(keys) == MISSING)))

    def remove(self, keys: np.ndarray) -> None:
        self.count -= self._run(_remove_all, keys, keys)[1]

    def reserve(self, count: int) -> None:
        """Makes room for `count` keys in all. The old memory is given back as it is read."""
        if count > self._room:
            old = self._memory
            with signals_deferred():  # Ctrl-C must not lose keys, as a commit may follow it
                self._use(int(count / _AFTER_GROWING / _WAYS) + 1)
                for stretch in _stretches(old):
                    self._run(_put_all, *_entries(stretch))
                    give_back(stretch)

    def items(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All keys and their values, in batches."""
        return map(_entries, _stretches(self._memory))

    def _run(self, kernel: Any, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, int]:
        keys = np.ascontiguousarray(keys, np.int64)
        return values, entry(kernel)(self.address, self.buckets, keys.ctypes.data, values.ctypes.data, len(keys))


def _stretches(memory: np.ndarray) -> Iterator[np.ndarray]:
    return (memory[at : at + _STRETCH * _BUCKET] for at in range(0, len(memory), _STRETCH * _BUCKET))


def _entries(memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, values = np.empty((2, len(memory) // _BUCKET * _WAYS), np.int64)
    count = entry(_list_all)(memory.ctypes.data, len(memory) // _BUCKET, keys.ctypes.data, values.ctypes.data)
    return keys[:count], values[:count]


@intrinsic
def _way_of(_: Any, bucket: Any, word: Any) -> Any:
    """The first way that holds `word`, or `_WAYS`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.load(builder.inttoptr(args[0], ir.VectorType(I64, 8).as_pointer()), align=8)
        equal = builder.bitcast(builder.icmp_signed("==", words, splat(builder, args[1], 8)), I8)
        return builder.cttz(builder.or_(builder.zext(equal, I64), I64(1 << _WAYS)), ir.IntType(1)(1))

    return types.int64(types.int64, types.int64), emit


@helper
def mix(key: int) -> Any:
    """SplitMix64's finalizer, less its last shift, which leaves the high bits alone. Saved tables depend on it."""
    mixed = (np.uint64(key) ^ (np.uint64(key) >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


@helper
def home_of(memory: int, buckets: int, key: int) -> Any:
    """The address of the first bucket that `key` may be in."""
    hashed = mix(key ^ (buckets >> 32)) >> np.uint64(32)
    return memory + np.int64(hashed * np.uint64(buckets & _COUNT) >> np.uint64(32)) * _BUCKET


@helper
def _next(memory: int, buckets: int, bucket: int) -> int:
    return memory if bucket + _BUCKET == memory + (buckets & _COUNT) * _BUCKET else bucket + _BUCKET


@helper
def _place_of(memory: int, buckets: int, home: int, key: int) -> int:
    """The address of the key's value, or 0."""
    bucket = home
    while True:
        way = _way_of(bucket, ~key)
        if way < _WAYS:
            return bucket + _VALUES + 4 * way
        if not pointer(bucket + _PASSED, np.uint32)[0]:
            return 0
        bucket = _next(memory, buckets, bucket)
        if bucket == home:
            return 0


@helper
def find(memory: int, buckets: int, home: int, key: int) -> Any:
    way = _way_of(home, ~key)
    if way < _WAYS:  # on its own, the usual case takes half the time
        return np.int64(pointer(home + _VALUES, np.uint32)[way])
    place = _place_of(memory, buckets, home, key)
    return np.int64(pointer(place, np.uint32)[0]) if place else MISSING


@helper
def add(memory: int, buckets: int, bucket: int, key: int, value: int) -> None:
    """Adds a key that is not there yet, starting from its home. There must be room."""
    way = _way_of(bucket, 0)
    while way == _WAYS:
        pointer(bucket + _PASSED, np.uint32)[0] += 1
        bucket = _next(memory, buckets, bucket)
        way = _way_of(bucket, 0)
    pointer(bucket, np.int64)[way], pointer(bucket + _VALUES, np.uint32)[way] = ~key, value


@helper
def swap(memory: int, buckets: int, home: int, key: int, value: int) -> Any:
    """Sets a key's value, and returns what it had before. There must be room."""
    place = _place_of(memory, buckets, home, key)
    if not place:
        add(memory, buckets, home, key, value)
        return MISSING
    before, pointer(place, np.uint32)[0] = pointer(place, np.uint32)[0], value
    return np.int64(before)


@helper
def visit(memory: int, buckets: int, keys: int, at: int, count: int) -> tuple[int, int]:
    """Key `at` and its home. It also asks for the home of a later key."""
    prefetch(home_of(memory, buckets, pointer(keys, np.int64)[least(at + _AHEAD, count - 1)]), _BUCKET)
    key = pointer(keys, np.int64)[at]
    return key, home_of(memory, buckets, key)


def _find_all(memory: int, buckets: int, keys: int, values: int, count: int) -> int:
    for at in range(count):
        key, home = visit(memory, buckets, keys, at, count)
        pointer(values, np.int64)[at] = find(memory, buckets, home, key)
    return 0


def _put_all(memory: int, buckets: int, keys: int, values_at: int, count: int) -> int:
    values, added = pointer(values_at, np.int64), 0
    for at in range(count):
        key, home = visit(memory, buckets, keys, at, count)
        values[at] = swap(memory, buckets, home, key, values[at])
        added += values[at] == MISSING
    return added


def _remove_all(memory: int, buckets: int, keys: int, _: int, count: int) -> int:
    removed = 0
    for at in range(count):
        key, bucket = visit(memory, buckets, keys, at, count)
        if _place_of(memory, buckets, bucket, key):
            while _way_of(bucket, ~key) == _WAYS:
                pointer(bucket + _PASSED, np.uint32)[0] -= 1
                bucket = _next(memory, buckets, bucket)
            pointer(bucket, np.int64)[_way_of(bucket, ~key)] = 0
            removed += 1
    return removed


def _list_all(memory: int, buckets: int, keys: int, values: int) -> int:
    count = 0
    for bucket in range(memory, memory + buckets * _BUCKET, _BUCKET):
        for way in range(_WAYS):
            word = pointer(bucket, np.int64)[way]
            pointer(keys, np.int64)[count] = ~word
            pointer(values, np.int64)[count] = pointer(bucket + _VALUES, np.uint32)[way]
            count += word != 0
    return count
