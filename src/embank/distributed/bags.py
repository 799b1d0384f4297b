"""`ShardedBags`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
import xxhash
from torch import Tensor

from embank._util.communicator import Communicator
from embank._util.torch_internals import eager
from embank.batch import Batch
from embank.cache.settings import Cache
from embank.distributed import by_id, state
from embank.distributed.plan import Placement, Plan
from embank.distributed.stores import Parts
from embank.engine.schema import Schema
from embank.engine.trainer import Trainer
from embank.errors import CheckpointError, ConfigError, UsageError
from embank.modules.bags import EmbeddingBags
from embank.modules.base import settings_with
from embank.modules.outputs import unpack
from embank.table import Table
from embank.tables.sharding import Sharding, ShardSpec
from embank.tables.storage import Settings

if TYPE_CHECKING:
    from embank.distributed.exchange import Exchange


class ShardedBags(EmbeddingBags):
    """`EmbeddingBags` whose tables are spread over the ranks of a process group. Each rank looks up its own batch.

    Every rank makes the same calls in the same order: the constructor, lookups and their backward passes,
    prefetches, `read`, `write`, gradient norms, saving, loading and publishing. `gradients` gives this rank's part.

    Args:
        group: By default, all processes.
        plan: A `Plan`, or a dict that gives some tables a rank or several. The rest are placed for you.
        wire_dtype: What vectors and their gradients travel as: float32, or bfloat16 at half the bytes.
        average_gradients: Divides the tables' gradients by the number of ranks, as DDP and FSDP do with dense ones.
        cache: Each rank has one of this size.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        group: Any = None,
        plan: Mapping[str, Placement] | None = None,
        wire_dtype: torch.dtype = torch.float32,
        average_gradients: bool = True,
        device: torch.device | str | int | None = None,
        cache: Cache | None = None,
        seed: int = 0,
        out_of_range: Literal["raise", "skip"] = "raise",
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        ranks = Communicator(group)
        with ranks.together():
            tables = self._declared(tables, cache)
            schema = Schema(tables, sequence_output=False)
            if wire_dtype not in (torch.float32, torch.bfloat16):
                raise ConfigError(f"wire_dtype must be torch.float32 or bfloat16, not {wire_dtype!r}")
            plan = _plan_for(tables, ranks.size, plan)
        holders = tuple(plan[table.name] for table in tables)
        options = dict(seed=seed, wire_dtype=wire_dtype, average_gradients=average_gradients)
        _check_same(ranks, tables=[*map(_essence, tables)], plan=holders, **options)
        splits = tuple(ShardSpec(table, len(own)) for table, own in zip(tables, holders, strict=True))
        parts, scale = Parts(ranks, splits, holders), 1 / ranks.size if average_gradients else 1
        self._sharding = sharding = Sharding(ranks, splits, holders, output_dtype, scale, parts.unclaimed)
        with ranks.together():
            settings_with(Settings(), out_of_range, output_dtype)
            own = [_own_table(split, sharding.shards.get(n), parts) for n, split in enumerate(splits)]
            cache = cache if any(table.storage is not None for table in own) else None
            super().__init__(
                own, device=device, cache=cache, seed=seed, out_of_range=out_of_range, output_dtype=wire_dtype
            )
        self.plan, self._whole_schema = plan, schema

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        return super()._new_trainer(tables, device, settings, sharding=self._sharding, **options)

    @property
    def _schema(self) -> Schema:
        return self._whole_schema

    @cached_property
    def _exchange(self) -> "Exchange":
        from embank.distributed.exchange import Exchange  # which imports Numba

        return Exchange(self.engine, self._sharding, self._schema)

    def _connect(self) -> None:
        super()._connect()
        vars(self).pop("_exchange", None)

    @eager
    def forward(self, batch: Batch) -> Any:
        self._sharding.check_stores()
        out, form = self._exchange.look_up(batch, self._look_up)
        return unpack(self._schema, out, form, self.engine) if self._schema.unpooled else out

    @eager
    def prefetch(self, batch: Batch) -> None:
        """Sends a later batch's ids to their shards while other work goes on, and then has those fetch their rows.

        It is a hint, and changes no result. The batch may then be moved with `to` or `pin_memory`.
        """
        self._sharding.check_stores()
        self._exchange.prefetch(batch)

    def skipped_ids(self) -> dict[str, int]:
        """How many ids of each feature `out_of_range="skip"` has dropped from this rank's batches."""
        return dict(zip(self.features, self._exchange.skipped.tolist(), strict=True))

    def read(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """As for `EmbeddingBags`. Each rank asks for ids of its own choice, or for none."""
        return by_id.read(self.engine, self._sharding, name, ids, super().read)

    def write(self, name: str, ids: Tensor | Sequence[int], values: Tensor) -> None:
        """As for `EmbeddingBags`. Each rank gives ids of its own choice, or none. The highest rank's value counts."""
        by_id.write(self.engine, self._sharding, name, ids, values)

    def rows_of(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """Each id's row in the whole table, or -1. Each rank asks for ids of its own choice, or for none."""
        return by_id.rows_of(self.engine, self._sharding, name, ids, super().rows_of)

    def ids_of(self, name: str) -> Tensor:
        """The ids that have a row on this rank."""
        return by_id.ids_of(self.engine, self._sharding, name, super().ids_of)

    def reset_parameters(self) -> None:
        with self._sharding.communicator.together():
            super().reset_parameters()
        self._sharding.switch_stores()

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        # DDP and FSDP ask each module for its own parameters, to reduce or shard them, and must leave handles alone.
        return super().named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        return state.as_parts(self._sharding, self.state_keys(), super()._state(keep_vars))

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        needed, _ = super()._state_keys(given)
        return needed, state.map_keys(self._sharding, self.state_keys())

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        try:
            own = state.from_parts(self.engine.tables, self._sharding, self.state_keys(), given)
        except ValueError as error:
            raise CheckpointError(f"{error}.") from None
        super()._load_state(own, prefix, assign)

    def __getstate__(self) -> NoReturn:
        raise UsageError("a ShardedBags cannot be copied or pickled: use embank.save")


def _plan_for(tables: list[Table], ranks: int, given: Mapping[str, Placement] | None) -> Plan:
    if isinstance(given, Plan) and given.ranks != ranks:
        raise ConfigError(f"the plan is for {given.ranks} ranks, and the group has {ranks}")
    plan = Plan(tables, ranks, given)
    return given if isinstance(given, Plan) and given == plan else plan


def _essence(table: Table) -> tuple[Any, ...]:
    ids = table.ids and table.ids.describe(table.rows)
    return (
        table.name,
        table.rows,
        table.dim,
        [*table.poolings.items()],
        table.dtype,
        table.init,
        ids,
        type(table.storage),
    )


def _check_same(ranks: Communicator, **arguments: Any) -> None:
    digests = {name: xxhash.xxh3_64_intdigest(ascii(value).encode()) for name, value in arguments.items()}
    first, *others = ranks.gather(digests)
    for rank, own in enumerate(others, 1):
        if different := [name for name in first if own[name] != first[name]]:
            raise ConfigError(f"every rank needs the same {different[0]}, but ranks 0 and {rank} differ")


def _own_table(split: ShardSpec, shard: int | None, parts: Parts) -> Table:
    """A shard only sums parcels. The rank that asked does the rest of the pooling."""
    table, summed = split.table, dict.fromkeys(split.table.poolings, "sum")
    if shard is None:
        return Table(table.name, 1, table.dim, features=list(summed), dtype=table.dtype, init=table.init)
    return split.shard(shard, features=summed, storage=parts.of(table.storage))
