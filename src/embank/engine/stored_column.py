"""A column of a table in a store. It stands in for a tensor in a state dict, and reads rows only when asked."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.stores.metadata import WEIGHT, InitSpec, StoredTable, chunks, spans, width_of

if TYPE_CHECKING:
    from embank.engine.storage import Storage

_MAX_COPY = 4 << 30  # bytes that may be made a tensor without being asked to


class LazyColumn:
    """Rows that are read on demand. Index it with a slice or with ids to get a copy on the CPU."""

    device = torch.device("cpu")

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.name, self.shape, self.dtype = name, torch.Size(shape), dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Tensor:
        ids, which = self._ids(rows)
        result = torch.empty((len(ids), *self.shape[1:]), dtype=self.dtype, device="cpu")
        for span in self._chunks(len(ids)):
            _bytes(result[span])[:] = self.read(ids[span])
        return (
            result
            if which is None
            else result.index_select(0, torch.from_numpy(which).flatten()).view(*which.shape, *self.shape[1:])
        )

    def read(self, ids: np.ndarray) -> np.ndarray:
        """A row of bytes for each of at least one sorted, distinct id."""
        raise NotImplementedError

    def copy_into(self, tensor: Tensor) -> None:
        for span in self._chunks(len(self)):
            tensor.detach()[span] = self[span]

    def to_tensor(self) -> Tensor:
        """The whole column, on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(tensor)
        return tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        if (size := math.prod(self.shape) * self.dtype.itemsize) > _MAX_COPY:
            raise UsageError(f"{self} takes {size / 2**30:,.0f} GiB as a tensor, too much to copy: save it with embank")
        return self.to_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__(None).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {tuple(self.shape)})"

    def _ids(self, rows: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The sorted, distinct ids in `rows`, and the index of each of `rows` among them; None if no different."""
        if isinstance(rows, tuple):
            raise IndexError(f"{self} is indexed by rows alone, and gives or takes whole rows")
        ids = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else torch.as_tensor(rows).cpu().numpy()
        if ids.size and (ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= len(self)):
            raise IndexError(f"{self} takes a slice, or integers from 0 to {len(self) - 1}")
        ids = ids.astype(np.int64, copy=False)
        if ids.ndim == 1 and (ids[1:] > ids[:-1]).all():
            return ids, None
        distinct, which = np.unique(ids, return_inverse=True)
        return distinct, np.asarray(which).reshape(ids.shape)

    def _chunks(self, count: int) -> Iterator[slice]:
        return chunks(count, math.prod(self.shape[1:]) * self.dtype.itemsize)


class RecordColumn(LazyColumn):
    """One field of a table's records. Only the rows that were written take room."""

    @property
    def entry(self) -> StoredTable:
        raise NotImplementedError

    @property
    def start(self) -> InitSpec | float:
        """What rows hold until they are written."""
        entry = self.entry
        return entry.init if self.name == WEIGHT else next(f.initial for f in entry.fields if f.name == self.name)

    def written(self) -> Iterator[Tensor]:
        """The ids of all rows that may differ from `start`, in batches and in no order."""
        for ids in self._written():
            yield from (torch.from_numpy(ids[span]) for span in self._chunks(len(ids)))

    def _written(self) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def _span(self) -> slice:
        if (span := spans(self.entry.fields).get(self.name)) is None:
            raise UsageError(f"{self} is gone: another optimizer has taken its table over")
        return span

    def _chunks(self, count: int) -> Iterator[slice]:
        return chunks(count, width_of(self.entry.fields))


class StoredColumn(RecordColumn):
    """A live table's column. Unlike other lazy columns, it can be assigned to."""

    def __init__(self, storage: "Storage", table: int, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(name, shape, dtype)
        self.storage, self.table = storage, table

    @property
    def entry(self) -> StoredTable:
        return self.storage.entry(self.table)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.storage.read(self.table, ids)[:, self._span()]

    def __setitem__(self, rows: Any, values: Tensor) -> None:
        ids, which = self._ids(rows)
        values = torch.as_tensor(values).detach().to("cpu", self.dtype)
        values = values.expand(*(ids if which is None else which).shape, *self.shape[1:]).reshape(-1, *self.shape[1:])
        if which is not None:
            last = np.empty(len(ids), np.int64)
            last[which.ravel()] = np.arange(which.size)
            values = values[torch.from_numpy(last)]
        for span in self._chunks(len(ids)):
            self.storage.write(self.table, ids[span], self._span(), _bytes(values[span].contiguous()))

    def copy_(self, source: Any) -> "StoredColumn":
        """Takes all rows of a tensor, or of anything that slices like one. From a store, only written rows move."""
        if isinstance(source, RecordColumn) and source.dtype == self.dtype:
            if source.entry is not self.entry or source.name != self.name:
                written = list(source.written())
                self.storage.restart(self.table, self.name, source.start)
                try:
                    for ids in written:
                        self[ids] = source[ids]
                except BaseException as error:
                    self.storage.abandon(self.table, f"{self} was only partly loaded ({error!r})")
                    raise
        else:
            for span in self._chunks(len(self)):
                self[span] = source[span]
        return self

    def __repr__(self) -> str:
        return f"StoredColumn({self.storage.tables[self.table].name!r}, {self.name!r}, {tuple(self.shape)})"

    def _written(self) -> Iterator[np.ndarray]:
        return iter(self.storage.written(self.table))


def _bytes(rows: Tensor) -> np.ndarray:
    return rows.view(len(rows), -1).view(torch.uint8).numpy()
