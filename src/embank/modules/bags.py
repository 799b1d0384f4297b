"""`EmbeddingBags` and `Embeddings`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from embank.cache.settings import Cache, check_cache
from embank.engine import by_id
from embank.engine.engine import Engine
from embank.engine.mapped import MappedEngine
from embank.engine.sharding import Sharding
from embank.errors import ConfigError, UsageError
from embank.ids.learner import IdStats, Learner
from embank.modules.base import TableModule
from embank.modules.from_torch import TorchModules, tables_like
from embank.modules.lookup import check_output_dtype, is_strict
from embank.table import Table


class EmbeddingBags(TableModule):
    """Many embedding tables, looked up in one call.

    Calling it with a `Batch` gives the pooled features side by side, as (samples, sum of their dims). A variable
    batch without `inverse` gives FBGEMM's flat layout. With unpooled features the result is a pair: that tensor,
    and a dict that has an (ids, dim) tensor for each of them.

    The rows are not Parameters. Train them with an optimizer from `embank.optim`.

    Args:
        cache: For tables with a `storage`. Without it, host tables are read in place and others get 256 MiB.
        seed: Decides the first values of the rows, and the noise that rounds fp16 and bf16 updates.
        out_of_range: `"raise"` refuses a batch with a bad id. `"skip"` drops such ids and counts them.
    """

    _joined = False

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        device: torch.device | str | int | None = None,
        cache: Cache | None = None,
        seed: int = 0,
        out_of_range: Literal["raise", "skip"] = "raise",
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        tables = self._declared(tables, cache)
        super().__init__(checked_engine(tables, device, seed, out_of_range, output_dtype, self._joined, cache))

    def _declared(self, tables: Iterable[Table], cache: Cache | None) -> list[Table]:
        tables = list(tables) if isinstance(tables, Iterable) else []
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise ConfigError("tables must be a non-empty list of embank.Table")
        check_cache(cache)
        if cache and all(table.storage is None for table in tables):
            raise ConfigError("a cache is for tables with a storage=, and these all lie in the device's own memory")
        return tables

    @classmethod
    def from_torch(cls, modules: TorchModules, **options: Any) -> Self:
        """Tables with the weights of torch's modules, given by name. Those of a list are named "0", "1" and so on."""
        tables, weights = tables_like(modules)
        bags = cls(tables, **{"device": weights[0].device if weights else None, **options})
        if bags.device.type != "meta":
            bags.load_state_dict(dict(zip(bags.state_keys(), weights, strict=True)))
        for handle, weight in zip(bags.engine.handles, weights, strict=True):
            handle.requires_grad_(weight.requires_grad)
        return bags

    def read(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """A copy of the current rows `ids` of table `name`, in the table's dtype. An id without a row reads zeros."""
        return by_id.read(self.engine, name, ids)

    def write(self, name: str, ids: Tensor | Sequence[int], values: Tensor) -> None:
        """Replaces rows, and leaves their optimizer state. If an id repeats, its last value counts.

        An id without a row gets one in a `Dynamic` table, and is refused by a `Pruned` one.
        """
        by_id.write(self.engine, name, ids, values)

    def gradients(self) -> dict[str, Tensor]:
        """A copy of the gradient of each table that has one, as a coalesced fp32 sparse tensor.

        Its indices are ids, except that a `Hashed` table's are rows. Those of a `Dynamic` table may exceed its shape.
        """
        return by_id.gradients(self.engine)

    def rows_of(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """Each id's row in the table's weights and optimizer state, or -1 if it has none."""
        return by_id.rows_of(self.engine, name, ids)

    def ids_of(self, name: str) -> Tensor:
        """The ids that have a row in a `Pruned` or `Dynamic` table, in the order of their rows."""
        with self.engine.lock:
            if not isinstance(finder := self.engine.rows.maps.get(self.engine.rows.index(name)), Learner):
                raise UsageError(f"table {name!r} is neither Pruned nor Dynamic, so every id has a row")
            ids, used = finder.owners(latest=True)
        return ids[used]

    def id_stats(self) -> dict[str, IdStats]:
        """For each `Pruned` or `Dynamic` table: rows in use and moved, traffic and memory. It waits for a GPU."""
        with self.engine.lock:
            return {self.tables[table].name: one.stats() for table, one in self.engine.rows.learners().items()}

    def freeze(self, name: str) -> None:
        """Stops training a table, and drops any gradient that it has. Its optimizer state is kept."""
        index = self.engine.rows.index(name)
        with self.engine.lock:
            self.engine.handles[index].requires_grad_(False)
            self.engine.pending.drop(frozenset([index]))

    def unfreeze(self, name: str) -> None:
        self.engine.handles[self.engine.rows.index(name)].requires_grad_(True)

    def reset_parameters(self) -> None:
        """Gives every row its first value again, in a store too, and has the id maps start afresh."""
        with self.engine.lock:
            self.engine.pending.drop(frozenset(self.engine.rows.maps))
            self.engine.rows.initialize(stored_too=True)

    def close(self, commit: bool = True) -> None:
        """Commits and closes the tables' stores, and frees their memory by moving them to the meta device.

        With `commit=False`, what was trained since the last commit is lost, and a store that has failed is no obstacle.
        """
        self.engine.pending.drop(self.engine.pending.all)
        if not commit:
            with self.engine.lock:
                self.engine.settle()
                self.engine.rows.abandon()
        self.to("meta")


class Embeddings(EmbeddingBags):
    """Tables of one dim without pooling. The result is (ids, dim): each id's row, in the batch's order."""

    _joined = True

    def _declared(self, tables: Iterable[Table], cache: Cache | None) -> list[Table]:
        tables = super()._declared(tables, cache)
        if len(dims := {table.dim for table in tables}) > 1:
            raise ConfigError(f"Embeddings needs one dim for all tables, not {sorted(dims)}: use EmbeddingBags")
        for table in tables:
            if table.pooling == "mean" or (isinstance(table.features, Mapping) and any(table.poolings.values())):
                raise ConfigError(f"table {table.name!r} asks for pooling, which Embeddings does not do")
        return [replace(table, pooling=None) for table in tables]


def checked_engine(
    tables: list[Table],
    device: torch.device | str | int | None,
    seed: int,
    out_of_range: str,
    output_dtype: torch.dtype,
    joined: bool,
    cache: Cache | None,
    sharding: Sharding | None = None,
) -> Engine:
    """A module's engine, with its first rows."""
    if not hasattr(seed, "__index__"):
        raise ConfigError(f"seed must be an integer, not {seed!r}")
    place, strict = torch.get_default_device() if device is None else torch.device(device), is_strict(out_of_range)
    check_output_dtype(output_dtype)
    kind = MappedEngine if any(table.ids for table in tables) else Engine
    engine = kind(tables, place, operator.index(seed), strict, output_dtype, joined, cache=cache, sharding=sharding)
    engine.rows.initialize()
    return engine
