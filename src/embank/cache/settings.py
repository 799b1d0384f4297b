"""A cache's settings, and its counters."""

import operator
import re
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Literal, NamedTuple, get_args

from embank.errors import ConfigError

Policy = Literal["lru", "lfu", "lrfu"]  # in the order of their numbers in kernels

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, init=False)
class Cache:
    """The settings of the cache that holds rows of tables with a `storage` on the compute device.

    Args:
        size: Bytes of weights and optimizer state, for all tables together: a number, or text such as `"2GiB"`.
        policy: `"lru"` evicts the rows that were used longest ago, and `"lfu"` those that the fewest batches used.
            `"lrfu"` weighs both, so that ids which are seen once do not push out hot ones.

    Example:
        >>> table = embank.Table("item", 10**9, 16, storage=embank.stores.Host())
        >>> bags = embank.EmbeddingBags([table], cache=embank.Cache("64MiB"))
    """

    size: int
    policy: Policy

    def __init__(self, size: int | str, policy: Policy = "lrfu") -> None:
        if policy not in get_args(Policy):
            raise ConfigError(f"a cache's policy must be 'lrfu', 'lru' or 'lfu', not {policy!r}")
        object.__setattr__(self, "size", _bytes(size))
        object.__setattr__(self, "policy", policy)


def check_cache(cache: object) -> None:
    if not isinstance(cache, Cache | None):
        raise ConfigError(f"cache must be an embank.Cache, such as Cache('2GiB'), not {cache!r}")


def _bytes(size: int | str) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if power or number.isdigit():
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif hasattr(size, "__index__") and not isinstance(size, bool) and operator.index(size) >= 0:
        return operator.index(size)
    raise ConfigError(f"a cache's size must be a whole number of bytes, or text such as '2GiB' or '500MB': {size!r}")


@dataclass(slots=True)
class Counters:
    """A cache's counts of hits, misses and traffic, by prefetch. A forward pass without one makes its own.

    Attributes:
        calls: Prefetches.
        requested: Ids in their batches, with repeats and with those of tables that have no cache.
        unique: Distinct rows of cached tables, batch by batch.
        unique_misses: Those of them that had to be fetched.
        conflict_unique_misses: Those that found no room, and were served from scratch rows.
        conflict_misses: The same, with repeats.
        evictions: Rows that made room for others.
        bytes_read: Into the cache.
        bytes_written: Back from it.
        stalled: Seconds that forward passes waited for rows.
    """

    calls: int = 0
    requested: int = 0
    unique: int = 0
    unique_misses: int = 0
    conflict_unique_misses: int = 0
    conflict_misses: int = 0
    evictions: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    stalled: float = 0.0

    @property
    def hit_rate(self) -> float:
        """The share of distinct rows that needed no fetch. It is 1 if there were none."""
        return 1 - self.unique_misses / max(self.unique, 1)

    def traffic(self) -> "Counters":
        """Only the evictions and the bytes moved."""
        return Counters(evictions=self.evictions, bytes_read=self.bytes_read, bytes_written=self.bytes_written)

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(operator.add, _values(self), _values(other)))


_values = operator.attrgetter(*(field.name for field in fields(Counters)))


class CacheStats(NamedTuple):
    """The counters of the latest prefetch, and of all since the last reset."""

    last: Counters
    total: Counters
