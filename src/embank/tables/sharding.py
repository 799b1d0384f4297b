"""How one table is divided into shards, each of which is a table of its own."""

import copy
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
class ShardSpec:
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
    def hasher(self) -> IdIndex | None:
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

    def whole_ids(self, shard: int, ids: Tensor) -> Tensor:
        """The inverse of `locate`, for a table whose ids own their rows."""
        return ids * self.count + shard if self.rule == ROUND_ROBIN else ids

    def share(self, total: int, shard: int) -> int:
        """How many of `total` things a shard gets, if they are dealt in turn."""
        return (total - shard + self.count - 1) // self.count


def is_spread(value: Any) -> bool:
    """Whether it is a DTensor, as under FSDP. Asking by type would import them, which takes long."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


class Part(Tensor):
    """It has the whole tensor's shape and no values of its own. torch.distributed.checkpoint saves and loads it.

    Attributes:
        local: This rank's rows, live: a tensor, a `StoredColumn`, or None if the rank has none.
        rows: Which ones those are.
        portable: Whether a row means the same however the table is divided.
    """

    local: Any
    rows: range
    portable: bool

    def __new__(cls, local: Any, shape: tuple[int, ...], dtype: torch.dtype, first: int, portable: bool) -> Self:
        device = local.device if isinstance(local, Tensor) else torch.device("cpu")
        part: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        part.local, part.portable = local, portable
        part.rows = range(first, first + (0 if local is None else local.shape[0]))
        return part

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    def holding(self, local: Any) -> "Part":
        return Part(local, self.shape, self.dtype, self.rows.start, self.portable)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UsageError(f"{func} cannot act on a sharded table as a whole. This rank's rows are in its .local")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Part(rows {self.rows.start}:{self.rows.stop} of {tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> "Part":
        return self.holding(copy.deepcopy(self.local, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Part, (self.local, tuple(self.shape), self.dtype, self.rows.start, self.portable)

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

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        return self.local


@dataclass(eq=False)
class Sharding:
    """Every rank declares every table, so that optimizers, freezing and step counts are the same on all.

    A rank without a shard of a table has a stand-in of one row, which no id reaches.

    Attributes:
        shard_ranks: For each table, the rank of each of its shards. They rise.
        gradient_scale: What the tables' gradients are multiplied by.
        unclaimed: Why the stores' rows cannot be used before a load, and the call that follows that load.
    """

    communicator: Communicator
    specs: tuple[ShardSpec, ...]
    shard_ranks: tuple[tuple[int, ...], ...]
    output_dtype: torch.dtype
    gradient_scale: float
    unclaimed: tuple[str, Callable[[], None]] | None = None

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(spec.table for spec in self.specs)

    @cached_property
    def shards(self) -> dict[int, int]:
        """Which shard this rank has, by table."""
        rank = self.communicator.rank
        return {table: ranks.index(rank) for table, ranks in enumerate(self.shard_ranks) if rank in ranks}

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
        return Part(column, shape, column.dtype, spec.rows(shard).start, portable)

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
        if self.unclaimed:
            raise UsageError(self.unclaimed[0])

    def switch_stores(self) -> None:
        """Follows the replacement of all rows."""
        if self.unclaimed:
            self.unclaimed[1]()
            self.unclaimed = None
