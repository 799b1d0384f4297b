"""Values that were saved in pieces: a table's shards, or a DTensor's chunks."""

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.formats.tensor_file import FileTensor
from embank.kernels.arrays import prefix_sums
from embank.stores.metadata import InitSpec, StoredTable
from embank.tables.row_source import RowSource, StoreRows


class Mismatch(Exception):
    """Why a checkpoint does not fit. `load` adds the path."""


class FileRows(RowSource):
    """A column of a table that was saved from memory. Verify its file first."""

    def __init__(self, tensor: FileTensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def read(self, rows: np.ndarray) -> np.ndarray:
        tensor = self._tensor
        if rows[-1] - rows[0] + 1 == len(rows):
            values = np.empty((len(rows), tensor.nbytes // len(self)), np.uint8)
            tensor.file.shared.read_into(values.ravel(), tensor.offset + int(rows[0]) * values.shape[1])
            return values
        # Mapped anew each time, so that the pages read so far do not count against the process.
        pages = mmap.mmap(tensor.file.shared.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, tensor.nbytes, tensor.offset).reshape(len(self), -1).take(rows, 0)

    def fill_first(self, tensor: Tensor) -> None:
        """Streams the first rows into a tensor of its dtype, with all of the file's threads."""
        if len(tensor):
            replace(self._tensor, shape=tuple(tensor.shape), copies=[]).copy_into(tensor)


def saved_rows(column: FileTensor | RowSource) -> RowSource:
    return FileRows(column) if isinstance(column, FileTensor) else column


class ShardedRows(RowSource):
    """A column's saved `shards`, one after another, or the range `rows` of them. Verify their files first.

    Args:
        numbering: As in `Table.numbering`, for the rows that a store never had.
    """

    def __init__(self, shards: Sequence[Any], rows: range | None = None, numbering: tuple[int, int] = (0, 1)) -> None:
        if not all(isinstance(shard, FileTensor | StoreRows) for shard in shards):
            raise ValueError("a shard is no tensor")
        if len({(shard.shape[1:], shard.dtype) for shard in shards if shard.shape}) != 1:
            raise ValueError("its shards are not alike")
        self.shards, self._bounds = list(shards), prefix_sums(np.array([shard.shape[0] for shard in shards]))
        self._sources = list(map(saved_rows, shards))
        self._rows, self._numbering = range(self._bounds[-1]) if rows is None else rows, numbering
        super().__init__((len(self._rows), *shards[0].shape[1:]), shards[0].dtype)

    @property
    def start(self) -> InitSpec | float | None:
        if any(source.start is None for source in self._sources):
            return None
        start, (first_id, id_step) = self._sources[0].start, self._numbering
        return start._replace(first_id=first_id, id_step=id_step) if isinstance(start, InitSpec) else start

    @property
    def needed(self) -> list[int]:
        """The numbers of the shards that it reads."""
        return np.flatnonzero((self._bounds[:-1] < self._rows.stop) & (self._bounds[1:] > self._rows.start)).tolist()

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.read_beside(rows, {})

    def read_beside(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        saved = rows + self._rows.start
        parts = zip(self._sources, np.split(saved, saved.searchsorted(self._bounds[1:-1])), self._bounds, strict=False)
        values = [source.read_beside(own - first, fetched) for source, own, first in parts if len(own)]
        return values[0] if len(values) == 1 else np.concatenate(values)

    def _written(self) -> Iterator[np.ndarray]:
        for shard in self.needed:
            for written in self._sources[shard].written_rows():
                own = written + (self._bounds[shard] - self._rows.start)
                yield own[(own >= 0) & (own < len(self))]

    def _spans(self, count: int) -> Iterator[slice]:
        return self._sources[0]._spans(count)


def shards_of(column: Any) -> list[Any]:
    return column.shards if isinstance(column, ShardedRows) else [column]


@dataclass(eq=False)
class ChunkedTensor:
    """A saved DTensor, as under FSDP. `chunks` are by their offsets, and fill `shape`."""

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
            box_of(tensor, offsets, chunk.shape).copy_(chunk.read())
        return tensor


def box_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
