"""What an engine that holds one rank's shards knows of the whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from embank.engine.parts import Part
from embank.engine.ranks import Ranks
from embank.engine.splits import Split
from embank.errors import UsageError
from embank.kernels.arrays import CONTIGUOUS
from embank.table import Table


@dataclass(eq=False)
class Sharding:
    """Every rank declares every table, so that optimizers, freezing and step counts are the same on all.

    A rank without a shard of a table has a stand-in of one row, which no id reaches.

    Attributes:
        holders: For each table, the rank of each of its shards. They rise.
        gradient_scale: What the tables' gradients are multiplied by.
        unclaimed: Why the stores' rows cannot be used before a load, and the call that follows that load.
    """

    ranks: Ranks
    splits: tuple[Split, ...]
    holders: tuple[tuple[int, ...], ...]
    wire_dtype: torch.dtype
    gradient_scale: float
    unclaimed: tuple[str, Callable[[], None]] | None = None

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(split.table for split in self.splits)

    @cached_property
    def shards(self) -> dict[int, int]:
        """Which shard this rank has, by table."""
        rank = self.ranks.rank
        return {table: ranks.index(rank) for table, ranks in enumerate(self.holders) if rank in ranks}

    def follow_dtypes(self, local: Sequence[Table]) -> None:
        pairs = zip(self.splits, local, strict=True)
        self.splits = tuple(replace(split, table=replace(split.table, dtype=own.dtype)) for split, own in pairs)

    def part(self, table: int, column: Any) -> Part:
        """A column of this rank's shard or stand-in, as a part of the whole table's."""
        split, shard = self.splits[table], self.shards.get(table)
        shape, portable = (split.table.rows, *column.shape[1:]), split.rule == CONTIGUOUS or split.count == 1
        if shard is None:
            return Part(None, shape, column.dtype, 0, portable)
        return Part(column, shape, column.dtype, split.rows(shard).start, portable)

    def own(self, table: int, value: Any, column: Any) -> Any:
        """What `column` is to take from a value of a state dict: a `Part`, or the whole table's column."""
        wanted = self.part(table, column)
        if getattr(value, "shape", None) != wanted.shape:
            found = tuple(getattr(value, "shape", ()))
            raise ValueError(f"table {self.splits[table].table.name!r} needs shape {tuple(wanted.shape)}, not {found}")
        if wanted.local is None and (not isinstance(value, Part) or value.local is None):
            return column
        if isinstance(value, Part) and value.rows == wanted.rows:
            return value.local
        if isinstance(value, Part) or not wanted.portable:
            raise ValueError(
                f"table {self.splits[table].table.name!r} was divided in another way: use embank.save and embank.load"
            )
        return value[wanted.rows.start : wanted.rows.stop]

    def share_steps(self, steps: Tensor) -> None:
        """Collective. A store that is reopened gives its tables' counts of steps only to the ranks that hold them."""
        counts = self.ranks.gather([0] * len(steps) if steps.is_meta else steps.tolist())
        steps.copy_(steps.new_tensor([*map(max, zip(*counts, strict=True))]))

    def check_stores(self) -> None:
        if self.unclaimed:
            raise UsageError(self.unclaimed[0])

    def claim_stores(self) -> None:
        """Follows the replacement of all rows."""
        if self.unclaimed:
            self.unclaimed[1]()
            self.unclaimed = None
