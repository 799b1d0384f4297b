"""An id map as the kernels see it."""

from typing import Protocol

from torch import Tensor

from embank.kernels.arrays import record

HASHED, PRUNED, DYNAMIC = range(3)

# A row of a dynamic map. One that was given out since the last step is `NEW`, so that a reader in another thread
# can tell the map as of that step from what a forward pass is doing to it.
FREE, SETTLED, NEW = range(3)

# Counts are int32, which every order of adding leaves the same.
ONE_USE = 16  # in fixed point, so that decay does not round a rare id to nothing
MOST_USES = 2**30 - 1  # a count stops here
SECOND_HASH = 0x632BE59BD9B4E019  # flips an id's bits, for the second of its two counters of sightings

MAP = record(
    "kind",
    "rows",
    "owners",  # the address of each row's id: int64, or int32 if pruned
    "uses",  # the address of each row's count, or 0. An id without a row has `~count` in `TABLE.remap`
    "listed",  # the address of int32 rows that are given to new ids, in order
    "room",  # how many are listed,
    "taken",  # how many of those have an owner,
    "started",  # have that owner's first values,
    "settled",  # and are no longer `NEW`
    "seen",  # how many occurrences of ids were counted,
    "found",  # how many of those had a row,
    "refused",  # and how many were due one, but met a full table
    # The rest is for dynamic maps.
    "index",  # `RowIndex.address`
    "states",  # the address of a byte per row
    "stamps",  # the address of the int32 step that last used each row, or 0 if it is free
    "clock",  # the number of the coming step
    "sightings",  # the address of a count-min sketch of the ids without a row,
    "counters",  # how many int32 it has,
    "admit_after",  # and what both of an id's must reach
)


class RowIndex(Protocol):
    """A back end's hash table from the ids of a dynamic map to its rows. Change owners and states first."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def put(self, rows: Tensor, ids: Tensor) -> None: ...

    def remove(self, rows: Tensor, ids: Tensor) -> None: ...

    def clear(self) -> None: ...
