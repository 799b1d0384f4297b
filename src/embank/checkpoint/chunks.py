"""Dense tensors that were saved in chunks, or are loaded into them, as under FSDP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from embank.formats.tensor_file import FileTensor


@dataclass(eq=False)
class Chunked:
    """`chunks` are by their offsets, and fill `shape`."""

    shape: tuple[int, ...]
    chunks: dict[tuple[int, ...], FileTensor]

    def __post_init__(self) -> None:
        sizes = [math.prod(chunk.shape) for chunk in self.chunks.values()]
        inside = all(
            0 <= start <= whole - size
            for offsets, chunk in self.chunks.items()
            for start, size, whole in zip(offsets, chunk.shape, self.shape, strict=True)
        )
        alike = len({chunk.dtype for chunk in self.chunks.values()}) == 1
        if not (inside and alike and sum(sizes) == math.prod(self.shape) and self._form_a_grid()):
            raise ValueError("its chunks do not make up a tensor")

    def _form_a_grid(self) -> bool:
        """As those of a DTensor do. Then none overlap."""
        for axis in range(len(self.shape)):
            spans = sorted({(at[axis], at[axis] + chunk.shape[axis]) for at, chunk in self.chunks.items()})
            if any(end > start for (_, end), (start, _) in pairwise(spans)):
                return False
        return True

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.chunks.values())).dtype

    def read(self) -> Tensor:
        """A verified copy on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for offsets, chunk in self.chunks.items():
            _box(tensor, offsets, chunk.shape).copy_(chunk.read())
        return tensor


def fill(pairs: Sequence[tuple[FileTensor | Chunked, Tensor]]) -> None:
    """Fills each tensor, or this rank's part of it. torch.distributed.checkpoint finds the overlaps."""
    from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultLoadPlanner, Metadata, TensorStorageMetadata
    from torch.distributed.checkpoint.metadata import TensorProperties

    saved = [one.chunks if isinstance(one, Chunked) else {(0,) * len(one.shape): one} for one, _ in pairs]
    entries: dict[str, Any] = {}
    for number, (one, _) in enumerate(pairs):
        boxes = [ChunkStorageMetadata(torch.Size(at), torch.Size(chunk.shape)) for at, chunk in saved[number].items()]
        entries[str(number)] = TensorStorageMetadata(TensorProperties(one.dtype), torch.Size(one.shape), boxes)
    planner = DefaultLoadPlanner(flatten_state_dict=False)
    planner.set_up_planner({str(number): pair[1].detach() for number, pair in enumerate(pairs)}, Metadata(entries))
    for item in planner.create_local_plan().items:
        chunk = saved[int(item.storage_index.fqn)][tuple(item.storage_index.offset or ())]
        planner.resolve_tensor(item).copy_(_box(chunk.read(), item.storage_offsets, item.lengths))


def _box(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
