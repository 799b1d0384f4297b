"""The `Host` store: records in this process's memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embank.errors import StoreError
from embank.kernels import cpu
from embank.kernels.arrays import give_back, zeros
from embank.protocols import Records, Size

_STRETCH = 16 << 20  # bytes that are held twice while an arena grows


@dataclass(frozen=True)
class Host:
    """A store that keeps a table in host memory, until its module is closed."""

    def open(self) -> Records:
        return HostRecords()


class HostRecords:
    """The `Records` of a `Host` store. It has one arena for each width of record."""

    def __init__(self) -> None:
        self._arenas: dict[int, _Arena] = {}
        self._note: bytes | None = None

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for arena in self._arenas.values():
            indices = arena.index.find(keys)
            cpu.copy_rows(out, None, arena.rows, indices)
            found |= indices != cpu.MISSING
        return found

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        width = records.shape[1]
        home = self._arenas.get(width) or _Arena(width)
        home.put(keys, records)
        for arena in self._arenas.values():
            if arena is not home:
                arena.remove(keys)
        self._arenas = {size: arena for size, arena in (self._arenas | {width: home}).items() if arena.index.count}

    def keys(self) -> Iterator[np.ndarray]:
        return (keys for arena in self._arenas.values() for keys, _ in arena.index.items() if len(keys))

    def commit(self, note: bytes) -> None:
        self._note = bytes(note)

    def note(self) -> bytes | None:
        return self._note

    def size(self) -> Size:
        counts = {width: arena.index.count for width, arena in self._arenas.items()}
        return Size(sum(counts.values()), sum(width * count for width, count in counts.items()))

    def clear(self) -> None:
        self._arenas = {}

    def purge(self, keys: np.ndarray) -> None:
        for arena in self._arenas.values():
            arena.remove(keys)
            arena.zero_freed()

    def close(self) -> None:
        self.clear()


class _Arena:
    """Records of one width: a growing matrix, and a hash index from keys to its rows."""

    def __init__(self, width: int) -> None:
        self.index = cpu.Index()
        self.rows = np.empty((0, width), np.uint8)
        self._used = 0
        self._freed: list[np.ndarray] = []

    def put(self, keys: np.ndarray, records: np.ndarray) -> None:
        indices = self.index.find(keys)
        new = np.flatnonzero(indices == cpu.MISSING)
        if len(new):
            indices[new] = taken = self._take(len(new))
            self.index.put(keys[new], taken)
        cpu.copy_rows(self.rows, indices, records, None)

    def remove(self, keys: np.ndarray) -> None:
        indices = self.index.find(keys)
        here = np.flatnonzero(indices != cpu.MISSING)
        if len(here):
            self.index.remove(keys[here])
            self._freed.append(indices[here])

    def zero_freed(self) -> None:
        for indices in self._freed:
            self.rows[indices] = 0

    def _take(self, count: int) -> np.ndarray:
        """Allocates `count` rows, freed ones first."""
        parts = []
        while count and self._freed:
            freed = self._freed.pop()
            if len(freed) > count:
                self._freed.append(freed[count:])
            parts.append(freed[:count])
            count -= len(parts[-1])
        if self._used + count > len(self.rows):
            self._grow(self._used + count)
        self._used += count
        return np.concatenate([*parts, np.arange(self._used - count, self._used)])

    def _grow(self, count: int) -> None:
        """Spare room takes no memory until it is written, and the old rows are given back as they are copied."""
        if count > cpu.MAX_VALUE:
            raise StoreError(f"a Host store holds at most {cpu.MAX_VALUE:,} rows of one width")
        room, width = count + count // 2, self.rows.shape[1]
        old, new = self.rows.reshape(-1), zeros(room * width)
        for start in range(0, len(old), _STRETCH):
            stretch = old[start : start + _STRETCH]
            new[start : start + len(stretch)] = stretch
            give_back(stretch)
        self.rows = new.reshape(room, width)
