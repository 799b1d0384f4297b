"""Who holds which slots. A step or a dying object only leaves a note here, and so never waits for the directory."""

import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from embank.cache.pool import Pool
from embank.kernels.arrays import BadInput


class Pins:
    """A batch's hold on its slots, which ends when this object does.

    Attributes:
        slots: The batch's ids, with slots in place of those of stored tables.
        fault: What is wrong with the batch, if it was refused.
        held: Lists of slots, each with its pool. A list starts with its length, which unpinning sets to 0.
        trained: The tables of each step that has updated these rows.
    """

    __slots__ = ("__weakref__", "fault", "held", "slots", "trained")
    slots: Tensor

    def __init__(self) -> None:
        self.held: list[tuple[Pool, np.ndarray]] = []
        self.trained: list[frozenset[int]] = []
        self.fault: BadInput | None = None


class _Hold(weakref.ref[Pins]):
    __slots__ = ("held", "trained")
    held: Sequence[tuple[Pool, np.ndarray]]
    trained: list[frozenset[int]]


class Holds:
    """All `Pins` of one cache. Call its methods under the directory's lock; an interrupted one can be repeated."""

    def __init__(self) -> None:
        self._all: dict[int, _Hold] = {}
        self._ended: deque[_Hold] = deque()

    def new(self) -> Pins:
        hold = _Hold(pins := Pins(), self._ended.append)
        hold.held, hold.trained, self._all[id(hold)] = pins.held, pins.trained, hold
        return pins

    def release(self) -> None:
        """Unpins the slots of the holds that have ended."""
        while self._ended:
            if id(hold := self._ended[0]) in self._all:
                apply(hold, unpin=True)
                del self._all[id(hold)]
            self._ended.popleft()

    def mark_trained(self) -> None:
        """Marks the slots that steps have updated as dirty, even those that are still pinned."""
        for hold in list(self._all.values()):
            if hold.trained:
                apply(hold, unpin=False)


def apply(hold: Pins | _Hold, unpin: bool) -> None:
    """Marks a hold's trained slots as dirty and, with `unpin`, lets go of all its slots."""
    steps = hold.trained[:]
    tables = steps[0] if len(steps) == 1 else frozenset[int]().union(*steps)
    for pool, slots in hold.held:
        pool.release(slots, unpin, tables)
    del hold.trained[: len(steps)]
