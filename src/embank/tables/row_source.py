"""Rows that are read on demand. Saving, loading, quantizing and offloading all copy by iterating a `RowSource`."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.kernels import cpu
from embank.stores.metadata import WEIGHT, InitSpec, StoredTable, chunks, spans, width_of
from embank.stores.record_store import RecordStore
from embank.table import DTYPES

_MAX_COPY = 4 << 30  # bytes that may be made a tensor without being asked to


class RowSource:
    """A read-only stand-in for a tensor whose rows may fit no memory. Index it by a slice or by rows for a CPU copy.

    A subclass defines `read`. A sparse one also defines `start` and `_written`, and then a copy of it costs only as
    much as the rows that were written.
    """

    device, is_meta = torch.device("cpu"), False

    def __init__(self, shape: Iterable[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A uint8 matrix with the bytes of at least one sorted, distinct row. It may be a view: do not write to it."""
        raise NotImplementedError

    def read_beside(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        """`read`, for one of several columns of the same rows. They share `fetched`, so a record is read once."""
        return self.read(rows)

    @property
    def start(self) -> InitSpec | float | None:
        """What gives the rows that were never written, or None if every row counts as written."""
        return None

    @property
    def content(self) -> str | None:
        """A name that is equal for equal rows, if one is known."""
        return None

    def written(self) -> Iterator[Tensor]:
        """The rows that may differ from `start`, in batches."""
        return map(torch.from_numpy, self.written_rows())

    def written_rows(self) -> Iterator[np.ndarray]:
        """The same in sorted batches of a size to `read`."""
        if self.start is None:
            yield from self.all_rows()
            return
        for rows in self._written():
            yield from map(np.sort, self.batches(rows))

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Cuts `rows` into batches of a size to `read`."""
        return (rows[span] for span in self._spans(len(rows)))

    def all_rows(self) -> Iterator[np.ndarray]:
        return (np.arange(span.start, span.stop) for span in self._spans(len(self)))

    def chunks(self, batches: Iterable[np.ndarray] | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows and their bytes, in bounded memory: by default `written_rows()`, or else these batches of rows."""
        for rows in self.written_rows() if batches is None else batches:
            yield rows, self.read(rows)

    def copy_into(self, tensor: Tensor) -> None:
        """Fills a tensor of its shape, of any dtype and on any device."""
        tensor = tensor.detach()
        for rows, values in self.chunks(self.all_rows()):
            part = tensor[rows[0] : rows[-1] + 1]
            if type(part) is Tensor and part.is_cpu and part.dtype == self.dtype and part.is_contiguous():
                bytes_of(part)[:] = values  # torch would start a team of threads, which a background thread must not
            else:
                part.copy_(torch.from_numpy(values.copy()).view(self.dtype).view(part.shape))

    def to_tensor(self) -> Tensor:
        """All rows, on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(tensor)
        return tensor

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        rows, which = self._distinct(index)
        shape = (*(rows if which is None else which).shape, *self.shape[1:])
        if not len(rows):
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        values = np.empty((len(rows), math.prod(self.shape[1:]) * self.dtype.itemsize), np.uint8)
        for span in self._spans(len(rows)):
            values[span] = self.read(rows[span])
        return torch.from_numpy(values if which is None else values.take(which, 0)).view(self.dtype).view(shape)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if (size := math.prod(self.shape) * self.dtype.itemsize) > _MAX_COPY:
            raise UsageError(f"{self} takes {size / 2**30:,.0f} GiB as a tensor, too much to copy: save it with embank")
        return self.to_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__(None).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype})"

    def _written(self) -> Iterator[np.ndarray]:
        """Every written row once, in batches of any size and order."""
        return iter(())

    def _spans(self, count: int) -> Iterator[slice]:
        """Cuts `count` rows into pieces that bound the memory which reading them takes."""
        return chunks(count, math.prod(self.shape[1:]) * self.dtype.itemsize)

    def _distinct(self, index: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The sorted, distinct rows in `index`, and the position of each entry among them; None if no different."""
        if isinstance(index, tuple):
            raise IndexError(f"{self} is indexed by rows alone, and gives or takes whole rows")
        rows = (
            np.arange(*index.indices(len(self))) if isinstance(index, slice) else torch.as_tensor(index).cpu().numpy()
        )
        if rows.size and (rows.dtype.kind != "i" or rows.min() < 0 or rows.max() >= len(self)):
            raise IndexError(f"{self} takes a slice, or integers from 0 to {len(self) - 1}")
        rows = rows.astype(np.int64, copy=False)
        if rows.ndim == 1 and (rows[1:] > rows[:-1]).all():
            return rows, None
        distinct, which = np.unique(rows, return_inverse=True)
        return distinct, np.asarray(which).reshape(rows.shape)


class TensorRows(RowSource):
    """The rows of a contiguous tensor on any device. It starts no team of threads, so a background thread may read."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def read(self, rows: np.ndarray) -> np.ndarray:
        tensor, first, last = self._tensor, int(rows[0]), int(rows[-1])
        if not tensor.is_cpu:
            there = tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))
            return bytes_of(torch.empty(there.shape, dtype=there.dtype, device="cpu", pin_memory=True).copy_(there))
        source = bytes_of(tensor)
        if last - first + 1 == len(rows):
            return source[first : last + 1]
        cpu.copy_rows(result := np.empty((len(rows), source.shape[1]), np.uint8), None, source, rows)
        return result


class FirstRows(RowSource):
    """The first values of `count` rows from `first` on. A file that gives them is open only while this lives."""

    def __init__(self, init: InitSpec, first: int, count: int) -> None:
        super().__init__((count, init.dim), DTYPES[init.dtype])
        self._init, self._first = copy.deepcopy(init), first

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._init.weights(self._first + rows)


class StoreRows(RowSource):
    """One column of a table in an open store, read straight from the store.

    Attributes:
        table: The table's name in `store`.
        name: The column's name: "weight", or that of some optimizer state.
    """

    def __init__(self, store: RecordStore, table: str, name: str, shape: Iterable[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.store, self.table, self.name = store, table, name

    @property
    def stored(self) -> StoredTable:
        return self.store.tables[self.table]

    @property
    def start(self) -> InitSpec | float | None:
        stored = self.stored
        if self.name != WEIGHT:
            return next(field.initial for field in stored.fields if field.name == self.name)
        return None if stored.quantized and stored.quantized.complete else stored.init

    @property
    def content(self) -> str | None:
        quantized = self.stored.quantized
        return quantized.content if quantized else None

    @property
    def span(self) -> slice:
        """Where the column lies among the bytes of a row."""
        if (span := spans(self.stored.fields).get(self.name)) is None:
            raise UsageError(f"{self} is gone: another optimizer has taken its table over")
        return span

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.store.read(rows + self.stored.first_key)[:, self.span]

    def read_beside(self, rows: np.ndarray, fetched: dict[StoredTable, np.ndarray]) -> np.ndarray:
        if self.stored not in fetched:
            fetched[self.stored] = self.store.read(rows + self.stored.first_key)
        return fetched[self.stored][:, self.span]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.table!r}, {self.name!r}, {tuple(self.shape)})"

    def _written(self) -> Iterator[np.ndarray]:
        return self.store.written(self.stored)

    def _spans(self, count: int) -> Iterator[slice]:
        return chunks(count, max(map(width_of, self.stored.layouts)))


def as_source(rows: Tensor | RowSource) -> RowSource:
    return rows if isinstance(rows, RowSource) else TensorRows(rows)


def bytes_of(rows: Tensor) -> np.ndarray:
    """A contiguous CPU tensor of at least one row, as a uint8 matrix over the same memory."""
    return np.from_dlpack(rows.view(len(rows), -1).view(torch.uint8))
