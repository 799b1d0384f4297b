"""Which id has each row of a table with an id map, as blocks tell it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embank.stream.message import Block


class Owners(NamedTuple):
    """The arguments of an id map's `assign`: distinct rows, each one's id, and whether it has an id at all."""

    rows: np.ndarray
    ids: np.ndarray
    used: np.ndarray

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "Owners":
        """From one table's blocks in one delta. They must be assigned together, as an id may move between them."""
        runs = []
        for block in blocks:
            assert block.owners is not None
            runs.append((block.rows, block.owners, np.ones(len(block.rows), bool)))
            runs.append((block.deletes, np.zeros_like(block.deletes), np.zeros(len(block.deletes), bool)))
        return cls(*map(np.concatenate, zip(*runs, strict=True)))

    @classmethod
    def none(cls, rows: int) -> "Owners":
        """All rows of a table, without ids. `note` then enters the blocks of a snapshot and its deltas.

        An id that moves during a scan can show in two rows, which no map can hold, until the deltas put that right.
        """
        return cls(np.arange(rows), np.zeros(rows, np.int64), np.zeros(rows, bool))

    def note(self, block: Block) -> None:
        self.ids[block.rows], self.used[block.rows] = block.owners, True
        self.ids[block.deletes], self.used[block.deletes] = 0, False
