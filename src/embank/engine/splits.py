"""How one table is divided into shards, each of which is a table of its own."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.ids import Dynamic, Hashed, Pruned
from embank.ids.finders import MAX_INT32, Finder
from embank.kernels.arrays import CONTIGUOUS, HASH, ROUND_ROBIN, prefix_sums
from embank.table import Table


@dataclass(frozen=True, kw_only=True)
class Shard(Table):
    """Its id `i` stands for `first_id + i * id_step` of the whole table."""

    first_id: int = 0
    id_step: int = 1

    @property
    def numbering(self) -> tuple[int, int]:
        return self.first_id, self.id_step


@dataclass(frozen=True)
class Split:
    """`table` in `count` shards. Its rows are theirs, one shard after another.

    Rows are dealt in blocks, which torch.distributed.checkpoint understands. Where ids compete for rows, they are
    dealt in turn instead, so that each shard has as many popular ones.
    """

    table: Table
    count: int

    @property
    def rule(self) -> int:
        ids = self.table.ids
        return HASH if isinstance(ids, Dynamic) else ROUND_ROBIN if isinstance(ids, Pruned) else CONTIGUOUS

    @cached_property
    def bounds(self) -> np.ndarray:
        """Each shard's first row, and the end."""
        return prefix_sums(np.array([self.share(self.table.rows, shard) for shard in range(self.count)]))

    def rows(self, shard: int) -> range:
        return range(*self.bounds[shard : shard + 2].tolist())

    @cached_property
    def hasher(self) -> Finder | None:
        """What turns an id into the number that `rule` takes, unless that is the id."""
        if isinstance(self.table.ids, Hashed | Dynamic):
            return Hashed().build(self.table.rows if self.rule == CONTIGUOUS else MAX_INT32)
        return None

    def shard(self, shard: int, **changes: Any) -> Shard:
        """A hashed table's is a plain one, since ids are hashed before they are sent."""
        table, rows, ids = self.table, self.rows(shard), self.table.ids
        if isinstance(ids, Pruned):
            own = dict(ids=replace(ids, id_space=self.share(ids.id_space, shard)), first_id=shard, id_step=self.count)
        elif isinstance(ids, Dynamic):
            own = dict(ids=replace(ids, sightings=ids.sightings and -(-ids.sightings // self.count)))
        else:
            own = dict(ids=None, first_id=rows.start)
        declared = {field.name: getattr(table, field.name) for field in fields(Table)}
        return Shard(**{**declared, "rows": len(rows), **own, **changes})

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For valid ids on the CPU: the shard of each, and its id there."""
        numbers = self.hasher.find(ids) if self.hasher else ids
        if self.rule == CONTIGUOUS:
            bounds = torch.from_numpy(self.bounds)
            shards = torch.searchsorted(bounds, numbers, right=True) - 1
            return shards, numbers - bounds[shards]
        return numbers % self.count, ids if self.rule == HASH else ids // self.count

    def share(self, total: int, shard: int) -> int:
        """How many of `total` things a shard gets, if they are dealt in turn."""
        return (total - shard + self.count - 1) // self.count
