"""Single rows and gradients of sharded tables, by the ids that a batch would use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.errors import UsageError
from embank.kernels.arrays import CONTIGUOUS
from embank.tables.inputs import checked_ids, checked_values
from embank.tables.sharding import Sharding


class _Request:
    """Takes each rank's ids of one table to the shards that have them. Making one is collective.

    Attributes:
        ids: Those that have arrived here, as this rank's shard knows them.
    """

    def __init__(self, engine: Engine, sharding: Sharding, name: str, ids: Any, values: Any = None) -> None:
        sharding.check_stores()
        self._ranks = ranks = sharding.communicator
        with ranks.together():
            self.table = table = engine.tables.number(name)
            split = sharding.specs[table]
            shards, ids = split.locate(checked_ids(split.table, ids, torch.device("cpu")))
            if values is not None:
                values = checked_values(split.table, len(ids), values).to("cpu", split.table.dtype)
        if len(names := set(ranks.gather(name))) > 1:
            raise UsageError(f"all ranks must name the same table, and they have named {sorted(names)}")
        holders, self._order = shards.new_tensor(sharding.shard_ranks[table])[shards].sort(stable=True)
        self._sent = holders.bincount(minlength=ranks.size).tolist()
        arrived = self._send(ids)
        self.ids, self._arrived = torch.cat(arrived), [len(part) for part in arrived]
        self.values = None if values is None else torch.cat(self._send(values))

    def answer(self, find: Callable[[Tensor], Tensor]) -> Tensor:
        """What the shards `find` for this rank's ids."""
        with self._ranks.together():
            found = find(self.ids).cpu()
        answers = torch.cat(self._ranks.swap(found.split(self._arrived)))
        return torch.empty_like(answers).index_copy_(0, self._order, answers)

    def _send(self, values: Tensor) -> list[Tensor]:
        return self._ranks.swap(values[self._order].split(self._sent))


def read(engine: Engine, sharding: Sharding, name: str, ids: Any, of_shard: Callable[[str, Tensor], Tensor]) -> Tensor:
    return _Request(engine, sharding, name, ids).answer(lambda own: of_shard(name, own)).to(engine.tables.device)


def write(engine: Engine, sharding: Sharding, name: str, ids: Any, values: Any) -> None:
    request = _Request(engine, sharding, name, ids, values)
    assert request.values is not None
    with sharding.communicator.together(), engine.lock:
        engine.tables.write(request.table, request.ids, request.values)


def rows_of(
    engine: Engine, sharding: Sharding, name: str, ids: Any, of_shard: Callable[[str, Tensor], Tensor]
) -> Tensor:
    request = _Request(engine, sharding, name, ids)
    first = sharding.specs[request.table].rows(sharding.shards.get(request.table, 0)).start

    def find(own: Tensor) -> Tensor:
        rows = of_shard(name, own)
        return rows.where(rows < 0, rows + first)

    return request.answer(find).to(engine.tables.device)


def ids_of(engine: Engine, sharding: Sharding, name: str, of_shard: Callable[[str], Tensor]) -> Tensor:
    table = engine.tables.number(name)
    if table not in sharding.shards and sharding.specs[table].rule != CONTIGUOUS:
        return torch.empty(0, dtype=torch.int64, device=engine.tables.device)
    first, step = engine.tables.declared[table].numbering
    return first + step * of_shard(name)
