"""`ShardedBags`: the module, its state dict, and its calls by id. Its lookups are in exchange.py."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

import torch
import xxhash
from torch import Tensor

from embank._util.communicator import Communicator
from embank._util.torch_internals import eager
from embank.batch import Batch
from embank.cache.settings import Cache
from embank.distributed.exchange import Exchange
from embank.distributed.plan import REPLICATED, Plan, ShardRanks
from embank.distributed.search import search_shards
from embank.distributed.stores import StoreParts
from embank.engine.lifetime import release_dropped
from embank.engine.schema import Schema
from embank.engine.trainer import Trainer
from embank.errors import CheckpointError, ConfigError, UsageError
from embank.ids.state import state_dict_of
from embank.init import FromFile
from embank.kernels.arrays import CONTIGUOUS, NO_ROW
from embank.modules.bags import EmbeddingBags
from embank.modules.base import settings_with
from embank.modules.outputs import unpack
from embank.stores.metadata import WEIGHT
from embank.table import Table
from embank.tables.inputs import checked_ids, checked_values
from embank.tables.padding import refuse_padding, without_padding
from embank.tables.sharding import Part, Sharding, ShardSpec
from embank.tables.storage import Settings
from embank.tables.table_set import TableSet


class ShardedBags(EmbeddingBags):
    """`EmbeddingBags` whose tables are spread over the ranks of a process group. Each rank looks up its own batch.

    Every rank makes the same calls in the same order: the constructor, lookups and their backward passes,
    prefetches, `read`, `write`, `delete`, `purge`, `resize`, `topk`, gradient norms, saving, loading and publishing.
    `gradients` and `items` give this rank's part.

    Args:
        group: By default, all processes.
        plan: A `Plan`, or a dict that gives tables a rank, several or `"replicated"`. The rest are placed for you.
        wire_dtype: What vectors and their gradients travel as: float32, or bfloat16 at half the bytes.
        average_gradients: Divides the tables' gradients by the number of ranks, as DDP and FSDP do with dense ones.
        cache: Each rank has one of this size.

    Example:
        >>> tables = [embank.Table("user", 1000, 8), embank.Table("item", 500, 4)]
        >>> torch.distributed.init_process_group("gloo")  # under torchrun, on two ranks  # doctest: +SKIP
        >>> bags = ShardedBags(tables, plan={"user": (0, 1), "item": 1})  # doctest: +SKIP
        >>> bags(embank.Batch.from_dict({"user": [3, 700], "item": [[1, 2], [5]]})).shape  # doctest: +SKIP
        torch.Size([2, 12])
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        group: Any = None,
        plan: Mapping[str, ShardRanks] | None = None,
        wire_dtype: torch.dtype = torch.float32,
        average_gradients: bool = True,
        device: torch.device | str | int | None = None,
        cache: Cache | None = None,
        seed: int | None = None,
        out_of_range: Literal["raise", "skip"] = "raise",
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        communicator = Communicator(group)
        with communicator.together():
            tables = self._declared(tables, cache)
            schema = Schema.of(tables, sequence_output=False)
            if wire_dtype not in (torch.float32, torch.bfloat16):
                raise ConfigError(f"wire_dtype must be torch.float32 or bfloat16, not {wire_dtype!r}")
            plan = _plan_for(tables, communicator.size, plan)
            release_dropped(tables)
        options = dict(seed=seed, wire_dtype=wire_dtype, average_gradients=average_gradients)
        _check_same(
            communicator, tables=[*map(_summary, tables)], plan=[plan[table.name] for table in tables], **options
        )
        self._drawn = communicator.first(super()._draw()) if seed is None else 0
        places = {name: (communicator.rank,) if isinstance(place, str) else place for name, place in plan.items()}
        shard_ranks = tuple(places[table.name] for table in tables)
        replicated = frozenset(number for number, table in enumerate(tables) if plan[table.name] == REPLICATED)
        parts = StoreParts(communicator, [ShardSpec(table, len(places[table.name])) for table in tables], places)
        specs, scale = parts.specs, 1 / communicator.size if average_gradients else 1
        stores = parts.problem, parts.make_current, parts.stamps
        self._sharding = Sharding(communicator, specs, shard_ranks, output_dtype, scale, *stores, replicated)
        with communicator.together():
            settings_with(Settings(), out_of_range, output_dtype)  # to check them
            own = [_local_table(spec, self._sharding.shards.get(n), parts) for n, spec in enumerate(specs)]
            cache = cache if any(table.storage is not None for table in own) else None
            super().__init__(
                own, device=device, cache=cache, seed=seed, out_of_range=out_of_range, output_dtype=wire_dtype
            )
        self.plan, self._whole_schema, self._parts = plan, schema, parts

    def _draw(self) -> int:
        return self._drawn

    def _new_trainer(self, tables: list[Table], device: torch.device, settings: Settings, **options: Any) -> Trainer:
        return super()._new_trainer(tables, device, settings, sharding=self._sharding, **options)

    @property
    def _schema(self) -> Schema:
        return self._whole_schema

    @cached_property
    def _exchange(self) -> Exchange:
        return Exchange(self.engine, self._sharding, self._schema)

    def _connect(self) -> None:
        super()._connect()
        vars(self).pop("_exchange", None)

    @eager
    def forward(self, batch: Batch, *, features: Sequence[str] | None = None) -> Any:
        self._sharding.check_stores()
        out, shape = self._exchange.look_up(batch, features, self._look_up)
        schema = self._schema.part(shape.chosen)
        return unpack(schema, out, shape, self.engine) if schema.unpooled else out

    @eager
    def prefetch(self, batch: Batch, *, features: Sequence[str] | None = None) -> None:
        """Sends a later batch's ids to their shards while other work goes on, and then has those fetch their rows.

        It is a hint, and changes no result. The batch may then be moved with `to` or `pin_memory`.
        """
        self._sharding.check_stores()
        self._exchange.prefetch(batch, features)

    def skipped_ids(self) -> dict[str, int]:
        """How many ids of each feature `out_of_range="skip"` has dropped from this rank's batches."""
        return dict(zip(self.features, self._exchange.skipped.tolist(), strict=True))

    def read(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """As for `EmbeddingBags`. Each rank asks for ids of its own choice, or for none."""
        request = _IdRequest(self.engine.tables, self._sharding, name, ids)
        with self._sharding.communicator.together():
            rows = super().read(name, request.ids).cpu()
        return request.reply(rows).to(self.device)

    def write(self, name: str, ids: Tensor | Sequence[int], values: Tensor) -> None:
        """As for `EmbeddingBags`. Each rank gives ids of its own choice, or none. The highest rank's value counts."""
        request = _IdRequest(self.engine.tables, self._sharding, name, ids, values, changes=True)
        self.trainer.before_sharded_edit()
        with self._sharding.communicator.together():
            super().write(name, request.ids, request.values)

    def resize(self, name: str, rows: int) -> int:
        """As for `EmbeddingBags`. All ranks call it alike, and each gets the count for the whole table."""
        skipped = self._exchange.skipped
        dropped = super().resize(name, rows)
        self._exchange.skipped = skipped
        return dropped

    def delete(self, name: str, ids: Tensor | Sequence[int]) -> None:
        """As for `EmbeddingBags`. Each rank gives ids of its own choice, or none."""
        request = _IdRequest(self.engine.tables, self._sharding, name, ids, changes=True)
        self.trainer.before_sharded_edit()
        with self._sharding.communicator.together():
            super().delete(name, request.ids)

    def purge(self) -> None:
        """As for `EmbeddingBags`, on all ranks together."""
        super().purge()
        self._parts.purge_undivided()

    def rows_of(self, name: str, ids: Tensor | Sequence[int]) -> Tensor:
        """Each id's row in the whole table, or -1. Each rank asks for ids of its own choice, or for none."""
        request = _IdRequest(self.engine.tables, self._sharding, name, ids)
        with self._sharding.communicator.together():
            rows = super().rows_of(name, request.ids).cpu()
        first = request.spec.rows(self._sharding.shards.get(request.table, 0)).start
        return request.reply(rows.where(rows < 0, rows + first), NO_ROW).to(self.device)

    def ids_of(self, name: str) -> Tensor:
        """The ids that have a row on this rank."""
        table = self.engine.tables.number(name)
        spec, shard = self._sharding.specs[table], self._sharding.shards.get(table)
        if shard is None and spec.rule != CONTIGUOUS:
            return torch.empty(0, dtype=torch.int64, device=self.device)
        return without_padding(spec.table, spec.whole_ids(shard or 0, super().ids_of(name)))

    @eager
    def topk(self, name: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As for `EmbeddingBags`, over the whole table. Each rank gives queries of its own choice, or none."""
        with self._sharding.communicator.together():
            search = self._search(name, queries, k)
        return search_shards(self._sharding.communicator, name, search, partial(super().topk, name, k=k))

    def reset_parameters(self) -> None:
        if any(spec.bounds[-1] != spec.table.rows for spec in self._sharding.specs):
            self._sharding.check_stores()  # only a load can mend the sizes of its shards
        with self._sharding.communicator.together():
            super().reset_parameters()
        self._sharding.stamps.is_due = True
        self._sharding.switch_stores()

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        # DDP and FSDP ask each module for its own parameters, to reduce or shard them, and must leave handles alone.
        return super().named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    # The state dict has the keys of the whole module's on every rank, and `Part`s as values.

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        local, state = super()._state(keep_vars), dict[str, Any]()
        for table, (key, spec) in enumerate(zip(self.state_keys(), self._sharding.specs, strict=True)):
            state[key] = self._sharding.part(table, local[key])
            for name, whole in _whole_map(spec, key).items():
                is_hash = spec.rule == CONTIGUOUS  # which has no state to divide
                state[name] = whole if is_hash else Part(local.get(name), whole.shape, whole.dtype, 0, spec.count == 1)
        return state | self._init_keys()

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        needed, _ = super()._state_keys(given)
        maps = map(_whole_map, self._sharding.specs, self.state_keys())  # also of tables that have no shard here
        return needed, [*(name for arrays in maps for name in arrays), *self._init_key_names.values()]

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        local = dict(given)
        for table, (key, spec) in enumerate(zip(self.state_keys(), self._sharding.specs, strict=True)):
            if key in given:
                try:
                    local[key] = self._sharding.own(table, given[key], self.engine.tables.column(table))
                except ValueError as error:
                    raise CheckpointError(f"{error}.") from None
            for name, whole in _whole_map(spec, key).items():
                value = local.pop(name, None)
                if spec.rule == CONTIGUOUS:
                    if key in given and (value is None or value.tolist() != whole.tolist()):
                        raise CheckpointError(
                            f"table {spec.table.name!r} is hashed, and that of the state dict is not."
                        )
                elif value is not None and table in self._sharding.shards:
                    local[name] = value.local if isinstance(value, Part) else value
        super()._load_state(local, prefix, assign)
        self._sharding.stamps.is_due = True

    def __getstate__(self) -> NoReturn:
        raise UsageError("a ShardedBags cannot be copied or pickled: use embank.save")


class _IdRequest:
    """Takes each rank's ids of one table, and any values for them, to their shards. Making one is collective.

    Args:
        changes: Says that the rows will change, and so every copy of a replicated table needs them.

    Attributes:
        ids: Those that have arrived here, in rank order and as this rank's shard knows them. `values` go with them.
    """

    def __init__(
        self, tables: TableSet, sharding: Sharding, name: str, ids: Any, values: Any = None, changes: bool = False
    ) -> None:
        sharding.check_stores()
        self._communicator = communicator = sharding.communicator
        with communicator.together():
            self.table = tables.number(name)
            self.spec = spec = sharding.specs[self.table]
            ids = checked_ids(spec.table, ids, torch.device("cpu"))
            if values is not None:
                refuse_padding(spec.table, ids)
                values = checked_values(spec.table, len(ids), values).to("cpu", spec.table.dtype)
        if len(names := set(communicator.gather(name))) > 1:
            raise UsageError(f"all ranks must name the same table, and they have named {sorted(names)}")
        self._count, sent = len(ids), torch.arange(len(ids), device="cpu")
        if spec.table.padding_id is not None:
            sent = sent[ids != spec.table.padding_id]
        shards, ids = spec.locate(ids[sent])
        ranks, order = shards.new_tensor(sharding.shard_ranks[self.table])[shards].sort(stable=True)
        if changes and self.table in sharding.replicated:
            ranks = torch.arange(communicator.size, device="cpu").repeat_interleave(len(order))
            order = order.repeat(communicator.size)
        self._order = sent[order]
        counts, ones = ranks.bincount(minlength=communicator.size), [1] * communicator.size
        self._leaving, self._arriving = counts.tolist(), self._send(counts, ones, ones).tolist()
        self.ids = self._send(ids[order], self._arriving, self._leaving)
        self.values: Any = None if values is None else self._send(values[self._order], self._arriving, self._leaving)

    def reply(self, results: Tensor, for_padding: int = 0) -> Tensor:
        """Collective. Takes a CPU result for each of `ids`, and returns those for the ids that this rank gave."""
        received = self._send(results, self._leaving, self._arriving)
        return received.new_full((self._count, *received.shape[1:]), for_padding).index_copy_(0, self._order, received)

    def _send(self, rows: Tensor, arriving: list[int], leaving: list[int]) -> Tensor:
        received = rows.new_empty(sum(arriving), *rows.shape[1:])
        self._communicator.all_to_all(received, rows.contiguous(), arriving, leaving)
        return received


def _plan_for(tables: list[Table], ranks: int, given: Mapping[str, ShardRanks] | None) -> Plan:
    if isinstance(given, Plan) and given.ranks != ranks:
        raise ConfigError(f"the plan is for {given.ranks} ranks, and the group has {ranks}")
    plan = Plan(tables, ranks, given)
    return given if isinstance(given, Plan) and given == plan else plan


def _summary(table: Table) -> tuple[Any, ...]:
    """What must be the same on all ranks."""
    ids, features = table.ids and table.ids.describe(table.rows), list(table.poolings.items())
    init = (table.init.file.fingerprint, table.init.others) if isinstance(table.init, FromFile) else table.init
    return table.name, table.rows, table.dim, features, table.dtype, init, ids, table.padding_id, type(table.storage)


def _check_same(communicator: Communicator, **arguments: Any) -> None:
    digests = {name: xxhash.xxh3_64_intdigest(ascii(value).encode()) for name, value in arguments.items()}
    first, *others = communicator.gather(digests)
    for rank, own in enumerate(others, 1):
        if different := [name for name in first if own[name] != first[name]]:
            raise ConfigError(f"every rank needs the same {different[0]}, but ranks 0 and {rank} differ")


def _local_table(spec: ShardSpec, shard: int | None, parts: StoreParts) -> Table:
    """This rank's shard or stand-in. It only sums partial bags: the rank that asked does the rest of the pooling."""
    table, summed = spec.table, dict.fromkeys(spec.table.poolings, "sum")
    if shard is None:
        return Table(table.name, 1, table.dim, features=list(summed), dtype=table.dtype, init=table.init)
    return spec.shard(shard, features=summed, storage=parts.own(table.storage))


def _whole_map(spec: ShardSpec, key: str) -> dict[str, Any]:
    """The state of the table's id map if it were not divided. It has no values, unless it is a hash's."""
    ids, device = spec.table.ids, "cpu" if spec.rule == CONTIGUOUS else "meta"
    return state_dict_of(ids.build(spec.table.rows, device) if ids else None, key.removesuffix(WEIGHT))
