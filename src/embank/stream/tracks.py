"""A replica's place in a log. A sharded trainer's log has a part for each rank, and so needs a track for each.

Parts number their versions on their own, and may each skip some. Their deltas bear a stamp that counts the
trainer's publications, so a version is whole when all tracks are at one stamp.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from embank.stream.description import Description
from embank.stream.feed import Feed
from embank.stream.head import Servable, Span
from embank.stream.message import Block, DamagedError, Label, Stamp


class Track:
    """How far one rank's log has been read. `label`, `stamp` and `extra` are those of the last delta read.

    Attributes:
        blocks: The changes that are read but not applied, since other tracks have yet to reach the same stamp.
    """

    label: Label
    stamp = Stamp()
    extra: Any

    def __init__(self, feed: Feed, servable: Servable) -> None:
        self.feed, self.servable, self.label = feed, servable, servable.delta(servable.base - 1)
        self.blocks: list[Block] = []

    @property
    def has_more(self) -> bool:
        return self.label.version < self.servable.last

    def advance(self, description: Description) -> None:
        """Reads the next delta, and merges its changes into `blocks`."""
        delta = self.feed.delta(self.servable.delta(self.label.version + 1), description)
        span, (job, number) = self.servable.span or Span("", 1, 0, 0), delta.stamp
        if job != span.job or not self.stamp.number <= number <= span.last:
            raise DamagedError(f"cannot use {delta.label} in {self.feed.log}: its stamp does not fit the others")
        self.blocks = [*_without(self.blocks, delta.blocks), *delta.blocks]
        self.label, self.stamp, self.extra = delta.label, delta.stamp, delta.extra


def snapshot_of(tracks: Sequence[Track]) -> tuple[Description, Iterator[list[Block]]]:
    """The tables, and the rows that all tracks start from, a message at a time."""
    descriptions, parts = zip(*(track.feed.snapshot(track.servable.snapshot) for track in tracks), strict=True)
    description, where = reduce(Description.joined, descriptions), tracks[0].feed.log
    if description.parts != len(tracks):
        raise DamagedError(f"the snapshot in {where} has {description.parts} parts, and the head {len(tracks)}")

    def rows() -> Iterator[list[Block]]:
        counts = [0] * len(description.tables)
        for blocks in chain(*parts):
            for block in blocks:
                counts[block.table] += len(block.rows)
            yield blocks
        for table, count in zip(description.tables, counts, strict=True):
            if table.is_sent_whole and count != table.rows:  # the others would be whatever memory held
                raise DamagedError(f"{where} has {count} of the {table.rows} rows of table {table.name!r}")

    return description, rows()


def line_up(tracks: Sequence[Track], description: Description) -> bool:
    """Advances the tracks that are behind. Returns whether all have come to one stamp."""
    while len(stamps := {track.stamp for track in tracks}) > 1:
        newest = max(stamps)
        for track in tracks:
            while track.stamp < newest:
                if not track.has_more:
                    return False
                track.advance(description)
    return True


def blocks_of(tracks: Sequence[Track]) -> list[Block]:
    return [block for track in tracks for block in track.blocks]


def _without(blocks: list[Block], later: list[Block]) -> list[Block]:
    """`blocks` without the rows that `later` ones change or delete."""
    result = []
    for table, rows, values, owners, deletes in blocks:
        touched = np.concatenate([rows[:0], *(run for b in later if b.table == table for run in (b.rows, b.deletes))])
        kept, still_free = ~np.isin(rows, touched), ~np.isin(deletes, touched)
        result.append(
            Block(table, rows[kept], values[kept], None if owners is None else owners[kept], deletes[still_free])
        )
    return [block for block in result if len(block.rows) or len(block.deletes)]
