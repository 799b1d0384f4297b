"""What the trainer and the replica agree on beforehand. All that is learned goes through the log."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from embank.cli.demo.traffic import Traffic

DIM = 32


class Plan(NamedTuple):
    folder: Path
    rows: int  # of each table

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def items(self) -> int:
        return 8 * self.rows

    @property
    def table_bytes(self) -> int:
        return 2 * self.rows * DIM * 4

    @property
    def cache_bytes(self) -> int:
        return self.table_bytes // 32

    def traffic(self, seed: int) -> Traffic:
        return Traffic(self.rows, self.items, seed)


def new_head() -> nn.Module:
    """The dense part of the model: from a user's and an item's vectors to the logit of a click."""
    return nn.Sequential(nn.Linear(2 * DIM, 1), nn.Flatten(0))
