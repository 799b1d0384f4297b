"""Quantized rows that are in no tensor: they are made, or read, when they are asked for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embank.engine.stored_column import LazyColumn, RecordColumn
from embank.kernels.arrays import ID_MASK
from embank.serving.codec import encode, width_of
from embank.stores.metadata import WEIGHT, InitSpec, StoredTable, chunks

if TYPE_CHECKING:
    from embank.engine.storage import Storage
    from embank.stores.record_store import RecordStore


class LazyRows(LazyColumn):
    """A (rows, bytes per row) uint8 matrix.

    Attributes:
        recipe: If there is one, it gives all rows but those that are `written`.
    """

    is_meta = False

    def __init__(self, rows: int, width: int, recipe: InitSpec | None = None) -> None:
        super().__init__(WEIGHT, (rows, width), torch.uint8)
        self.recipe = recipe

    @property
    def content(self) -> str | None:
        """A name that is equal for equal rows, if one is known."""
        return None

    def written(self) -> Iterator[Tensor]:
        """The rows that `recipe` does not give, in batches."""
        return iter(())


class Encoded(LazyRows):
    """A float table, encoded as it is read. `kept` picks some of its rows, and those not `used` are zeros."""

    def __init__(
        self,
        weight: Tensor | LazyColumn,
        precision: str,
        name: str,
        kept: Tensor | None = None,
        used: Tensor | None = None,
    ) -> None:
        recipe = weight.start if isinstance(weight, RecordColumn) and kept is None else None
        assert not isinstance(recipe, float)
        if recipe and used is not None:
            recipe = InitSpec.zeros(weight.shape[1])
        super().__init__(len(weight if kept is None else kept), width_of(weight.shape[1], precision), recipe)
        self._weight, self._precision, self._name, self._kept = weight, precision, name, kept
        self._used = None if used is None else used.cpu()

    def written(self) -> Iterator[Tensor]:
        if self._used is not None:
            return (self._used[span].nonzero()[:, 0] + span.start for span in self._chunks(len(self)))
        assert isinstance(self._weight, RecordColumn)
        return self._weight.written()

    def read(self, ids: np.ndarray) -> np.ndarray:
        in_order = ids[-1] - ids[0] + 1 == len(ids)
        return self._encode(slice(int(ids[0]), int(ids[-1]) + 1) if in_order else torch.from_numpy(ids)).numpy()

    def copy_into(self, tensor: Tensor) -> None:
        for span in self._chunks(len(self)):
            self._encode(span, tensor[span])

    def observe(self, values: Tensor, rows: Tensor) -> None:
        """For a subclass to look at each chunk, before and after encoding."""

    def _encode(self, rows: slice | Tensor, out: Tensor | None = None) -> Tensor:
        rows = rows if self._kept is None else self._kept[rows]
        values, ids = self._weight[rows], range(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if self._used is not None and not (used := self._used[rows]).all():
            values = values.index_fill(0, (~used).nonzero()[:, 0].to(values.device), 0)
        self.observe(values, out := encode(values, self._precision, self._name, ids, out))
        return out

    def _chunks(self, count: int) -> Iterator[slice]:
        # Rows from a store are copied several times on their way, so their chunks are small enough to stay in cache.
        return chunks(count, (4 if isinstance(self._weight, Tensor) else 32) * self._weight.shape[1])


class Unwritten(LazyRows):
    """The rows that `recipe` gives. Without one, they are zeros."""

    def __init__(self, rows: int, dim: int, precision: str, recipe: InitSpec | None = None) -> None:
        super().__init__(rows, width_of(dim, precision), recipe or InitSpec.zeros(dim))
        self._precision = precision

    def read(self, ids: np.ndarray) -> np.ndarray:
        assert self.recipe
        return self.recipe.quantized(ids & ID_MASK, self._precision)


class Offloaded(LazyRows):
    """Rows in a prefetcher's store or, read-only, in a saved folder. `through` is the cache that serves them."""

    def __init__(
        self,
        shelf: "RecordStore",
        entry: StoredTable,
        in_folder: bool = False,
        through: "tuple[Storage, int] | None" = None,
    ) -> None:
        assert entry.quantized
        super().__init__(entry.rows, entry.fields[0].size, None if entry.quantized.complete else entry.init)
        self.shelf, self.entry, self.in_folder, self._through = shelf, entry, in_folder, through

    @property
    def content(self) -> str | None:
        return self.entry.quantized.content if self.entry.quantized else None

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._through:
            return self._through[0].read(self._through[1], ids)
        return self.shelf.read(ids + self.entry.first_key)

    def written(self) -> Iterator[Tensor]:
        for ids in self._through[0].written(self._through[1]) if self._through else self.shelf.written(self.entry):
            yield from (torch.from_numpy(ids[span]) for span in self._chunks(len(ids)))


def pieces(rows: Tensor | LazyRows, all_rows: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Sorted row numbers and their bytes, in bounded pieces. Rows that a recipe gives come only with `all_rows`."""
    if isinstance(rows, LazyRows) and rows.recipe and not all_rows:
        for ids in (np.sort(batch.numpy()) for batch in rows.written() if len(batch)):
            yield ids, rows.read(ids)
    else:
        for span in rows._chunks(len(rows)) if isinstance(rows, LazyRows) else chunks(*rows.shape):
            ids = np.arange(span.start, span.stop)
            yield ids, rows.read(ids) if isinstance(rows, LazyRows) else np.from_dlpack(rows[span].cpu())
