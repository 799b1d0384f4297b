"""The interface of a store: what a table needs of its `storage`. The stores themselves are in `embank.stores`."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class Store(Protocol):
    """A value of `Table(storage=...)`: byte strings by key. Tables of one module with equal stores share one.

    To be sharded it also needs `part(name)`, which gives a separate store for each name.
    """

    def open(self) -> "Records":
        """Takes the store for one user, until `close`.

        A store that lasts opens at its last commit. If it cannot undo later writes, it gives that commit's note, and
        raises StoreError from `read`, `write`, `keys` and `commit` until `clear`.
        """


class Records(Protocol):
    """An open store. Calls come one at a time, though not always from the same thread.

    Keys are distinct, non-negative int64. Records are the rows of a contiguous uint8 matrix, and their width may
    differ from one `write` to the next. No argument may be kept after the call.

    For `bags.purge()` it also needs `purge(keys)`, which comes straight after a commit. That removes these records for
    good, and with them any old copy that it keeps of any record. If it is cut short, each key has its record or none.
    """

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copies as much of each key's record as fits to its row of `out`. Returns whether each key has one."""

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        """Adds or replaces records. After an error, each key has its old record or its new one."""

    def keys(self) -> Iterator[np.ndarray]:
        """Every key once, in batches of bounded size. `read` may be called in between."""

    def commit(self, note: bytes) -> None:
        """Makes all writes so far last, together with `note`."""

    def note(self) -> bytes | None:
        """The note of the last commit, or None if there was none."""

    def clear(self) -> None:
        """Removes every record. Like a write, this lasts from the next commit."""

    def close(self) -> None:
        """Lets go of the store, without a commit."""


class Size(NamedTuple):
    """What an open store holds, as far as it knows. An optional method `size()` gives it to any thread, at once."""

    records: int | None
    bytes: int | None


def is_store(value: object) -> bool:
    """Whether it can serve as a `Store`. A path has an `open` too, and so has a store's class."""
    return hasattr(value, "open") and not isinstance(value, type | os.PathLike)
