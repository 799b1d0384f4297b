"""A replica's place in a log. A sharded trainer's log has a part for each rank, and so needs a track for each.

Parts number their versions on their own, and may each skip some. Their deltas bear a stamp that counts the
trainer's publications, so a version is whole when all tracks are at one stamp.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.stream.description import Description
from embank.stream.feed import Feed
from embank.stream.head import Servable
from embank.stream.message import Block, Label, Stamp


class Track:
    """`label`, `stamp` and `extra` are of the last delta that it has read. Its `blocks` await the other tracks."""

    label: Label
    stamp: Stamp
    extra: Any

    def __init__(self, feed: Feed, servable: Servable) -> None:
        self.feed, self.servable, self.label = feed, servable, servable.delta(servable.base - 1)
        self.blocks: list[Block] = []

    @property
    def has_more(self) -> bool:
        return self.label.version < self.servable.last

    def advance(self, description: Description) -> None:
        delta = self.feed.delta(self.servable.delta(self.label.version + 1), description)
        self.blocks = [*_without(self.blocks, delta.blocks), *delta.blocks]
        self.label, self.stamp, self.extra = delta.label, delta.stamp, delta.extra


def line_up(tracks: Sequence[Track], description: Description) -> bool:
    """Advances those that are behind. Returns whether all have come to one stamp."""
    while (last := min(tracks, key=lambda track: track.stamp)).stamp != max(track.stamp for track in tracks):
        if not last.has_more:
            return False
        last.advance(description)
    return True


def blocks_of(tracks: Sequence[Track]) -> list[Block]:
    return [block for track in tracks for block in track.blocks]


def _without(blocks: list[Block], later: list[Block]) -> list[Block]:
    """What is left of `blocks` once `later` ones have had their say."""
    result = []
    for table, rows, values, owners, deletes in blocks:
        touched = np.concatenate([rows[:0], *(run for b in later if b.table == table for run in (b.rows, b.deletes))])
        kept, still_free = ~np.isin(rows, touched), ~np.isin(deletes, touched)
        result.append(
            Block(table, rows[kept], values[kept], None if owners is None else owners[kept], deletes[still_free])
        )
    return [block for block in result if len(block.rows) or len(block.deletes)]
