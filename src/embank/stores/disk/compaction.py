"""Frees segments by writing their live rows again, a little with each write."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from embank.stores.disk import log as logs
from embank.stores.disk.log import Log, Segment
from embank.stores.disk.segment import MOST_BYTES, cost_of, read_keys

# Dead bytes per live byte. Above the first, the deadest segment is at least 3/7 dead, so moving 4/3 of a byte for each
# byte written keeps up. Above the second, which takes rows that shrink, a write waits until it is brought down.
_TOLERATED, _NEVER_ABOVE = 0.75, 1.0
_MOVED_PER_WRITTEN = 2
_MERGED = 8  # small segments of a size that are merged at once


class Compactor:
    def __init__(self, log: Log) -> None:
        self._log, self._allowance = log, 0
        self._moves: Iterator[int] = iter(())
        self._piece = logs.LEAST_BYTES // 4  # bytes moved at once

    def wrote(self, rows: int, width: int) -> None:
        self._allowance += _MOVED_PER_WRITTEN * rows * cost_of(width)
        if self._allowance >= self._piece:
            self._reclaim()

    def before_commit(self) -> None:
        """Merges small segments, of which each commit leaves one. Going by size moves a row only a few times."""
        self._reclaim()
        small = min(max(logs.LEAST_BYTES // 4, self._log.usage()[0].sum() // 2048), MOST_BYTES // 4)
        widths = {segment.width for segment in self._log.segments if segment.writer}
        tiers = defaultdict(list)
        for segment in self._log.segments:
            if segment.width in widths and not segment.writer:
                size = self._log.live_rows(segment) * cost_of(segment.width)
                if 0 < size < small:
                    tiers[segment.width, size.bit_length() // 3].append(segment)
        for tier in tiers.values():
            if len(tier) >= _MERGED:
                for segment in tier[:_MERGED]:
                    sum(self._empty(segment))

    def _reclaim(self) -> None:
        while True:
            live, dead = self._log.usage()
            if dead.sum() <= (_TOLERATED if self._allowance > 0 else _NEVER_ABOVE) * live.sum():
                break
            if (moved := next(self._moves, None)) is None:
                self._moves = self._empty(self._deadest(live, dead))
            else:
                self._allowance -= moved
        self._allowance = max(-self._piece, min(self._allowance, 0))

    def _deadest(self, live: np.ndarray, dead: np.ndarray) -> Segment:
        def deadness(segment: Segment) -> float:
            return dead[segment.zones].sum() / (live[segment.zones].sum() + 1)

        return max(self._log.segments, key=deadness)

    def _empty(self, segment: Segment) -> Iterator[int]:
        return _emptied(self._log, segment, self._piece // cost_of(segment.width) + 1)


def _emptied(log: Log, segment: Segment, piece: int) -> Iterator[int]:
    """Moves a segment's live rows a piece at a time, yielding the bytes moved, and then drops it."""
    assert segment.entry
    if log.live_rows(segment):
        listed = read_keys(log.folder, segment.entry)[1]
        for start in range(0, len(listed), piece):
            at = start + np.flatnonzero(listed[start : start + piece] >= 0)
            keys = listed[at[log.are_live(listed[at], segment.first + at)]]
            records, done = np.empty((len(keys), segment.width), np.uint8), 0
            log.read(keys, records)
            while done < len(keys):
                done += log.append(keys[done:], records[done:])
            yield len(keys) * cost_of(segment.width)
            if segment not in log.segments:  # a commit has dropped it, and its locations may be another's
                return
    log.drop(segment)
    yield 0  # so that the next victim is chosen from fresh counts
