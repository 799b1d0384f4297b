"""Lookups, reads and writes on quantized tables, from any number of threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank.engine.reader import Reader
from embank.engine.rows import alias
from embank.engine.schema import Form, Schema
from embank.errors import ConfigError, IdError
from embank.kernels.arrays import NO_ROW, Layout
from embank.serving.codec import decode
from embank.serving.lock import SharedLock
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable


class Settings(NamedTuple):
    """All that a module is, besides its tables."""

    strict: bool
    output_dtype: torch.dtype
    joined: bool


class QuantizedReader(Reader):
    rows: QuantizedRows

    def __init__(self, rows: QuantizedRows, settings: Settings, lock: SharedLock | None = None) -> None:
        """Readers of the same `rows` must share their `lock`."""
        super().__init__(Schema(rows.tables, settings.joined), rows, settings.strict, settings.output_dtype)
        if settings.joined and (self.schema.pooled or len(set(self.schema.dims)) > 1):
            raise ConfigError("an output with one row per id needs unpooled tables of one dim")
        self.settings, self.lock = settings, lock or SharedLock()
        self._pickled: list[QuantizedTable] = []

    def look_up(self, form: Form, ids: Tensor, offsets: Tensor, weights: Any, inverse: Tensor | None) -> Tensor:
        with self.lock:
            return self.forward(form, ids, offsets, weights, inverse, False)[0]

    def _rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        rows = self.rows
        if rows.pruned:
            if rows.mapped:
                self._verify(layout, ids, offsets, [one.remap for one in rows.stored])
            ids = self._plans.kernels().rows_of(layout, ids, offsets)
            self.check()
        if mapped := rows.mapped:
            self._verify(layout, ids, offsets, [one.rows for one in rows.stored])
            # One block more each time, so that these checks come to an end even if some rows are never read.
            if not mapped.verify_next():
                rows.mapped = None
        return ids

    def _verify(self, layout: Layout, ids: Tensor, offsets: Tensor, tensors: list[Any]) -> None:
        # Bad offsets only give odd slices here. The lookup then refuses them, before it reads a row.
        segments, bounds = layout.segments, alias(offsets).numpy()
        starts, ends = bounds[segments["first_bag"]], bounds[segments["first_bag"] + segments["bags"]]
        for table, start, end in zip(segments["table"].tolist(), starts.tolist(), ends.tolist(), strict=True):
            if tensors[table] is not None:
                self.rows.verify(tensors[table], ids[start:end])

    def read(self, table: int, ids: Tensor) -> Tensor:
        """The values of ids that are inside the table."""
        stored = self.rows.stored[table]
        with self.lock:
            places = self._places(stored, ids)
            kept = places != NO_ROW
            rows = stored.rows.new_zeros(len(ids), stored.rows.shape[1])
            rows[kept] = stored.rows[places[kept]]
        return decode(rows, stored.table.dim, stored.precision)

    def write(self, table: int, ids: Tensor, rows: Tensor) -> None:
        """Replaces the stored rows of ids that are inside the table. A lookup sees all of them, or none."""
        stored = self.rows.stored[table]
        with self.lock:
            places = self._places(stored, ids)
        if (pruned := places == NO_ROW).any():
            at = int(pruned.nonzero()[0])
            raise IdError(f"id {int(ids[at])} at position {at} was pruned from table {stored.table.name!r}")
        # Of a row's several values the last one counts, which a parallel scatter would leave to chance.
        places, order = places.sort(stable=True)
        last = places.diff(append=places.new_full((1,), NO_ROW)) != 0
        places, rows = places[last], rows.to(ids.device)[order[last]]
        with self.writing():
            stored.rows.index_copy_(0, places, rows)

    def _places(self, stored: QuantizedTable, ids: Tensor) -> Tensor:
        if stored.remap is not None:
            self.rows.verify(stored.remap, ids)
            ids = stored.remap[ids].long()
        self.rows.verify(stored.rows, ids)
        return ids

    @contextmanager
    def writing(self) -> Iterator[None]:
        """No lookup runs meanwhile, on any stream. Rows that lie in a file must be verified before they change."""
        with self.lock.exclusive():
            self._wait()
            yield
            self._wait()

    def _wait(self) -> None:
        if self.rows.device.type == "cuda":
            torch.cuda.synchronize(self.rows.device)

    def copy(self, device: torch.device, settings: Settings) -> "QuantizedReader":
        with self.lock:
            reader = QuantizedReader(QuantizedRows.copy_of(self.rows.views(), device), settings)
            self._wait()
        return reader

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedReader":
        return self.copy(self.rows.device, self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = self.rows.views()
        return _restore, (self._pickled, tuple(self.settings))


def _restore(stored: list[QuantizedTable], settings: tuple[Any, ...]) -> QuantizedReader:
    return QuantizedReader(QuantizedRows.copy_of(stored, stored[0].rows.device), Settings(*settings))
