"""A set of integers that grows a batch at a time."""

import numpy as np


class IdSet:
    """A set of int64 that takes whole arrays. It merges them whenever they have doubled, which bounds its memory."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._size = self._merged = 0

    def add(self, ids: np.ndarray, rising: bool = False) -> None:
        """`rising` promises that `ids` are sorted and distinct."""
        if rising and not self._parts:
            self._parts, self._size, self._merged = [ids], len(ids), len(ids)
            return
        self._parts.append(ids)
        self._size += len(ids) + 16  # an array's overhead, counted in ids
        if len(self._parts) > 1 and self._size > 2 * self._merged + (1 << 16):
            self.sorted()

    def sorted(self) -> np.ndarray:
        if self._parts and self._size == self._merged:
            return self._parts[0]
        ids = np.concatenate(self._parts or [np.empty(0, np.int64)])
        if not (ids[1:] > ids[:-1]).all():
            ids.sort()
            ids = ids[np.append(True, ids[1:] != ids[:-1])]
        self._parts, self._size, self._merged = [ids], len(ids), len(ids)
        return ids
