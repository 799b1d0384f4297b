"""Row-wise sharding: a table's `ShardSpec`, a module's `Sharding`, and the `Part`s in its state dict."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from embank._util.communicator import Communicator
from embank._util.torch_internals import make_wrapper_subclass
from embank.errors import UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.ids.index import MAX_INT32, IdIndex
from embank.kernels.arrays import CONTIGUOUS, HASH, ROUND_ROBIN, prefix_sums
from embank.stores.joint import SharedStamps
from embank.table import Table
from embank.tables.padding import describe_padding
from embank.tables.watched import WatchedTensor


@dataclass(frozen=True, kw_only=True)
class Shard(Table):
    """One shard, declared as a table of its own. Its id `i` stands for `first_id + i * id_step` of the whole table."""

    first_id: int = 0
    id_step: int = 1

    @property
    def numbering(self) -> tuple[int, int]:
        return self.first_id, self.id_step


@dataclass(frozen=True)
class ShardSpec:
    """How `table` is divided into `count` shards: which shard has an id, and what its id is there.

    An id's *key* is its hash if the table has a `hasher`, and otherwise the id. The table's rows are its shards', one
    shard after another.

    | `rule`      | For           | Shard                       | Id there              |
    | CONTIGUOUS  | plain, Hashed | the key's block of `bounds` | key - the block start |
    | ROUND_ROBIN | Pruned        | key % count                 | key // count          |
    | HASH        | Dynamic       | key % count                 | the id itself         |

    torch.distributed.checkpoint understands blocks. The other rules spread popular ids, since these compete for rows.
    Under those rules, `sizes` may give each shard its own number of rows. Otherwise they are as equal as can be.
    """

    table: Table
    count: int
    sizes: tuple[int, ...] = ()

    @property
    def rule(self) -> int:
        ids = self.table.ids
        return HASH if isinstance(ids, Dynamic) else ROUND_ROBIN if isinstance(ids, Pruned) else CONTIGUOUS

    @cached_property
    def bounds(self) -> np.ndarray:
        """Each shard's first row, and the end."""
        return prefix_sums(np.array(self.sizes or [self.share(self.table.rows, shard) for shard in range(self.count)]))

    def holding(self, counts: Sequence[int]) -> "ShardSpec":
        """The same table, with its rows divided so that each shard has room for its count of ids."""
        even = ShardSpec(self.table, self.count)
        if all(count <= len(even.rows(shard)) for shard, count in enumerate(counts)):
            return even
        least = [max(count, 1) for count in counts]
        if (left := self.table.rows - sum(least)) < 0:
            raise ValueError(
                f"its {sum(counts)} ids leave no row for one of {self.count} shards: plan fewer ranks for it"
            )
        return replace(even, sizes=tuple(rows + self.share(left, shard) for shard, rows in enumerate(least)))

    def holding_most(self, counts: Sequence[int]) -> "ShardSpec":
        """`holding`, for ids that may be too many. Then the fullest shards give some up."""
        least = np.maximum(counts, 1)
        level = bisect_right(range(1, least.max() + 1), self.table.rows, key=lambda most: least.clip(max=most).sum())
        return self.holding(least.clip(max=level).tolist())

    def rows(self, shard: int) -> range:
        return range(*self.bounds[shard : shard + 2].tolist())

    @cached_property
    def hasher(self) -> IdIndex | None:
        if isinstance(self.table.ids, Hashed | Dynamic):
            return Hashed().build(self.table.rows if self.rule == CONTIGUOUS else MAX_INT32)
        return None

    def numbering(self, shard: int) -> tuple[int, int]:
        """`Shard.first_id` and `Shard.id_step`."""
        if self.rule == CONTIGUOUS:
            return self.rows(shard).start, 1
        return (shard, self.count) if self.rule == ROUND_ROBIN else (0, 1)

    def shard(self, shard: int, **changes: Any) -> Shard:
        """Declares one shard. A hashed table's is a plain one, since ids are hashed before they are sent."""
        ids = self.table.ids
        if isinstance(ids, Pruned):
            ids = replace(ids, id_space=self.share(ids.id_space, shard))
        elif isinstance(ids, Dynamic):
            ids = replace(ids, sightings=ids.sightings and -(-ids.sightings // self.count))
        else:
            ids = None
        declared = {field.name: getattr(self.table, field.name) for field in fields(Table)}
        declared.update(changes, rows=len(self.rows(shard)), ids=ids, padding_id=None)  # padding is never sent
        first_id, id_step = self.numbering(shard)
        return Shard(**declared, first_id=first_id, id_step=id_step)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For valid ids on the CPU: the shard of each, and its id there."""
        keys = self.hasher.find(ids) if self.hasher else ids
        if self.rule == CONTIGUOUS:
            bounds = torch.from_numpy(self.bounds)
            shards = torch.searchsorted(bounds, keys, right=True) - 1
            return shards, keys - bounds[shards]
        return keys % self.count, ids if self.rule == HASH else keys // self.count

    def whole_ids(self, shard: int, ids: Tensor) -> Tensor:
        """The inverse of `locate`, except that a `Hashed` table gets its rows."""
        first_id, id_step = self.numbering(shard)
        return first_id + id_step * ids

    def describe_keys(self, record: np.void) -> None:
        """Fills a `TABLE` record with which the kernels' `rows_of` checks ids and gives their keys."""
        record["dim"], record["id_space"] = 1, self.table.id_limit or self.table.rows
        describe_padding(self.table, record)
        if self.hasher:
            self.hasher.describe(record)

    def describe_shards(self, record: np.void) -> None:
        """Fills in a `FEATURE` record what the bucketize kernels need to do as `locate` does. It points at `bounds`."""
        record["sharding"], record["shards"], record["bounds"] = self.rule, self.count, self.bounds.ctypes.data

    def share(self, total: int, shard: int) -> int:
        """How many of `total` things a shard gets, round robin."""
        return (total - shard + self.count - 1) // self.count


def is_spread(value: Any) -> bool:
    """Whether it is a DTensor, as under FSDP. Asking by type would import them, which takes long."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


class Part(Tensor):
    """A sharded column in a state dict, with the whole one's shape. torch.distributed.checkpoint can save it.

    Attributes:
        local: This rank's rows, live: a tensor, a `StoredColumn`, or None if the rank has none.
        rows: Which ones those are.
        portable: Whether a row means the same however the table is divided.
        is_copy: Whether it is a replicated table's on any rank but the first, and so need not be saved.
    """

    local: Any
    rows: range
    portable: bool
    is_copy = False

    def __new__(cls, local: Any, shape: tuple[int, ...], dtype: torch.dtype, first: int, portable: bool) -> Self:
        device = local.device if isinstance(local, Tensor) else torch.device("cpu")
        part: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        part.local, part.portable = local, portable
        part.rows = range(first, first + (0 if local is None else local.shape[0]))
        return part

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    def holding(self, local: Any) -> "Part":
        part = Part(local, self.shape, self.dtype, self.rows.start, self.portable)
        part.is_copy = self.is_copy
        return part

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UsageError(f"{func} cannot act on a sharded table as a whole. This rank's rows are in its .local")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Part(rows {self.rows.start}:{self.rows.stop} of {tuple(self.shape)}, {self.dtype})"

    def __copy__(self) -> "Part":
        return self.holding(self.local)

    def __deepcopy__(self, memo: Any) -> "Part":
        return self.holding(copy.deepcopy(self.local, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if len(self.rows) < self.shape[0]:
            raise UsageError(
                f"this rank has {len(self.rows):,} of a sharded table's {self.shape[0]:,} rows, so torch.save or "
                "pickle would lose the others. Call embank.save on all ranks. This rank's rows are in its .local"
            )
        return self.local.__reduce_ex__(protocol)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if not (self.portable and isinstance(self.local, Tensor | None)):
            raise UsageError(
                "a table in a store, or a divided one with a Pruned or Dynamic map, is more than a tensor: "
                "use embank.save and embank.load"
            )
        offsets = torch.Size([self.rows.start] + [0] * (self.ndim - 1))
        return [] if self.local is None else [ChunkStorageMetadata(offsets, self.local.shape)]

    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.local.__get_tensor_shard__(index) if isinstance(self.local, WatchedTensor) else self.local


@dataclass(eq=False)
class Sharding:
    """Where a module's shards are.

    Every rank declares every table, so that optimizers, freezing and step counts are the same on all. A rank without
    a shard of a table has a stand-in of one row, which no id reaches.

    Attributes:
        shard_ranks: For each table, the rank of each of its shards, in ascending order.
        replicated: The tables that every rank has whole. To each rank, it is their one shard's rank.
        gradient_scale: What the tables' gradients are multiplied by.
        store_problem: Why the stores' rows cannot be used before they are replaced. `use_new_parts` follows that.
        has_new_parts: Whether a load has replaced such rows in any module of the model, and `use_new_parts` is due.
    """

    communicator: Communicator
    specs: tuple[ShardSpec, ...]
    shard_ranks: tuple[tuple[int, ...], ...]
    output_dtype: torch.dtype
    gradient_scale: float
    store_problem: str | None
    use_new_parts: Callable[[], None]
    stamps: SharedStamps
    replicated: frozenset[int]
    has_new_parts: bool = False

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(spec.table for spec in self.specs)

    @cached_property
    def shards(self) -> dict[int, int]:
        """Which shard this rank has, by table."""
        rank = self.communicator.rank
        return {table: ranks.index(rank) for table, ranks in enumerate(self.shard_ranks) if rank in ranks}

    @property
    def copies(self) -> frozenset[int]:
        """The tables here that saving, publishing and searching leave to the first rank."""
        return self.replicated if self.communicator.rank else frozenset()

    def divide(self, table: int, spec: ShardSpec) -> None:
        self.specs = (*self.specs[:table], spec, *self.specs[table + 1 :])

    def follow_dtypes(self, local: Sequence[Table], output_dtype: torch.dtype) -> None:
        self.output_dtype = output_dtype
        pairs = zip(self.specs, local, strict=True)
        self.specs = tuple(replace(spec, table=replace(spec.table, dtype=own.dtype)) for spec, own in pairs)

    def part(self, table: int, column: Any) -> Part:
        """A column of this rank's shard or stand-in, as a part of the whole table's."""
        spec, shard = self.specs[table], self.shards.get(table)
        shape, portable = (spec.table.rows, *column.shape[1:]), spec.rule == CONTIGUOUS or spec.count == 1
        if shard is None:
            return Part(None, shape, column.dtype, 0, portable)
        part = Part(column, shape, column.dtype, spec.rows(shard).start, portable)
        part.is_copy = table in self.copies
        return part

    def own(self, table: int, value: Any, column: Any) -> Any:
        """What `column` is to take from a value of a state dict: a `Part`, or the whole table's column."""
        wanted = self.part(table, column)
        if getattr(value, "shape", None) != wanted.shape:
            found = tuple(getattr(value, "shape", ()))
            raise ValueError(f"table {self.specs[table].table.name!r} needs shape {tuple(wanted.shape)}, not {found}")
        if wanted.local is None and (not isinstance(value, Part) or value.local is None):
            return column
        if isinstance(value, Part) and value.rows == wanted.rows:
            return value.local
        if isinstance(value, Part) or not wanted.portable:
            raise ValueError(
                f"table {self.specs[table].table.name!r} was divided in another way: use embank.save and embank.load"
            )
        return value[wanted.rows.start : wanted.rows.stop]

    def share_steps(self, steps: Tensor) -> None:
        """Collective. A store that is reopened gives its tables' counts of steps only to the ranks that hold them."""
        counts = self.communicator.gather([0] * len(steps) if steps.is_meta else steps.tolist())
        steps.copy_(steps.new_tensor([*map(max, zip(*counts, strict=True))]))

    def check_stores(self) -> None:
        if self.store_problem and not self.has_new_parts:
            raise UsageError(self.store_problem)

    def switch_stores(self) -> None:
        """Collective. It follows the replacement of all rows."""
        if self.store_problem:
            self.use_new_parts()
        self.store_problem, self.has_new_parts = None, False
