"""One rank's rows of a sharded tensor, as they stand in a state dict."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from embank.errors import UsageError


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
        part: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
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
