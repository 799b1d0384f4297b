"""Lookups, reads and writes on quantized tables, from any number of threads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank._util.threads import SharedLock
from embank.engine.columns import alias
from embank.engine.inputs import last_values
from embank.engine.reader import Reader
from embank.engine.schema import Form, Schema
from embank.errors import ConfigError, IdError, UsageError
from embank.kernels.arrays import NO_ROW, Layout
from embank.modules import export
from embank.serving.codec import decode
from embank.serving.lazy import Offloaded
from embank.serving.placing import place
from embank.serving.prefetcher import Offloading
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable
from embank.stores.metadata import chunks


class Settings(NamedTuple):
    """All that a module is, besides its tables."""

    strict: bool
    output_dtype: torch.dtype
    joined: bool  # whether the output is that of `Embeddings`

    @classmethod
    def of(cls, reader: Reader) -> "Settings":
        return cls(reader.strict, reader.output_dtype, reader.schema.joined)


class QuantizedReader(Reader):
    rows: QuantizedRows

    def __init__(self, rows: QuantizedRows, settings: Settings, lock: SharedLock | None = None) -> None:
        """Readers of the same `rows` must share their `lock`."""
        super().__init__(Schema(rows.tables, settings.joined), rows, settings.strict, settings.output_dtype)
        if settings.joined and (self.schema.pooled or len(set(self.schema.dims)) > 1):
            raise ConfigError("an output with one row per id needs unpooled tables of one dim")
        self.settings, self.lock = settings, lock or SharedLock()
        self._pickled: list[QuantizedTable] = []

    @property
    def mapping(self) -> int | None:  # type: ignore[override]
        return self.rows.mapping

    def look_up(self, form: Form, ids: Tensor, offsets: Tensor, weights: Any, inverse: Tensor | None) -> Tensor:
        with self.lock:
            if self.rows.successor is None:
                return self.forward(form, ids, offsets, weights, inverse, False)[0]
        return self.rows.successor.look_up(form, ids, offsets, weights, inverse)

    def prefetch(self, form: Form, ids: Tensor, offsets: Tensor) -> None:
        with self.lock:
            super().prefetch(form, ids, offsets)

    def retire(self, successor: "QuantizedReader") -> None:
        """Waits for the lookups under way, and sends those that still come on to `successor`."""
        if successor.rows is not self.rows:
            with self.lock.exclusive():
                self.rows.close(successor)

    def _rows_of(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        rows = self.rows
        if rows.mapping is not None:
            ids = self._plans.kernels().rows_of(layout, ids, offsets)
            self.check()
        if mapped := rows.mapped:
            self._verify(layout, ids, offsets)
            # One block more each time, so that these checks come to an end even if some rows are never read.
            if not mapped.verify_next():
                rows.mapped = None
        return ids

    def _rows_ahead(self, layout: Layout, ids: Tensor, offsets: Tensor) -> Tensor:
        return ids if self.mapping is None else self._plans.kernels().rows_of(layout, ids, offsets, check=False)

    def _verify(self, layout: Layout, ids: Tensor, offsets: Tensor) -> None:
        # Bad offsets only give odd slices here. The lookup then refuses them, before it reads a row.
        segments, bounds = layout.segments, alias(offsets).numpy()
        starts, ends = bounds[segments["first_bag"]], bounds[segments["first_bag"] + segments["bags"]]
        for table, start, end in zip(segments["table"].tolist(), starts.tolist(), ends.tolist(), strict=True):
            self.rows.verify(self.rows.stored[table].rows, ids[start:end])

    def read(self, table: int, ids: Tensor) -> Tensor:
        """The values of ids that are inside the table."""
        stored, rows = self.rows.stored[table], None
        with self.lock:
            if self.rows.successor is None:
                places = self._places(table, ids)
                column, kept = stored.rows, (places != NO_ROW).nonzero()[:, 0]
                rows = column.index_select(0, places[kept]) if isinstance(column, Tensor) else column[places[kept]]
        if rows is None:
            return self.rows.successor.read(table, ids)
        values, rows = self.rows.new_result((len(ids), stored.table.dim), torch.float32), rows.to(ids.device)
        if len(kept) < len(ids):
            values.zero_()
        for span in chunks(len(kept), 16 * stored.table.dim):  # small, so that their temporaries stay in cache
            values.index_copy_(0, kept[span], decode(rows[span], stored.table.dim, stored.precision))
        return values

    def write(self, table: int, ids: Tensor, rows: Tensor) -> None:
        """Replaces the stored rows of ids that are inside the table. A lookup sees all of them, or none."""
        stored = self.rows.stored[table]
        with self.lock:
            places = self._places(table, ids)
        if (missing := places == NO_ROW).any():
            at, lack = int(missing.nonzero()[0]), "has no row in" if stored.table.ids else "was pruned from"
            raise IdError(f"id {int(ids[at])} at position {at} {lack} table {stored.table.name!r}")
        places, rows = last_values(places.clone(), rows.to(ids.device, copy=True))  # `rows` may be the table's own
        with self.writing():
            self.replace({table: (places, rows)})

    def replace(self, rows: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """Overwrites distinct stored rows, given by table, inside `writing`. If a store fails, none changes."""
        own, away = self.rows, {}
        for table, (places, values) in rows.items():
            if isinstance(column := own.stored[table].rows, Offloaded) and len(places):
                if column.in_folder:
                    raise UsageError(f"table {own.tables[table].name!r} needs a prefetcher before it can be written to")
                away[table] = column.entry, (np.from_dlpack(places.cpu()), np.from_dlpack(values.cpu()))
        if away and own.depot and (caches := own.caches) and caches.stored:
            own.depot.disown([entry for entry, _ in away.values()])
            caches.stored.write_together({table: arrays for table, (_, arrays) in away.items()})
        for table, (places, values) in rows.items():
            if isinstance(column := own.stored[table].rows, Tensor):
                own.checksums.pop(id(column), None)
                _scatter(column, places.to(column.device), values.to(column.device))

    def _places(self, table: int, ids: Tensor) -> Tensor:
        stored = self.rows.stored[table]
        if stored.remap is not None:
            ids = stored.remap[ids].long()
        elif stored.table.ids:
            ids = self.rows.finder(table).find(ids)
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

    def placed(
        self, stored: Sequence[QuantizedTable], device: torch.device, offloading: Offloading | None = None
    ) -> "QuantizedReader":
        """A reader of `stored` on `device`, to replace this one. No write may come until it has."""
        reader = QuantizedReader(place(stored, device, offloading, self.rows), self.settings)
        self._wait()
        reader._wait()
        return reader

    def with_maps(self, stored: Sequence[QuantizedTable]) -> "QuantizedReader":
        """`placed` for tables that differ from this reader's only in their maps. No row is copied."""
        with self.rows.storage.flushed() if self.rows.storage else nullcontext():
            self._wait()
        rows = QuantizedRows(stored, self.rows.offloading, self.rows.device, self.rows.depot, self.rows)
        rows.stay_in_file(self.rows)
        return QuantizedReader(rows, self.settings)

    def refuse_offloaded(self, what: str) -> None:
        if away := [one.table.name for one in self.rows.stored if isinstance(one.rows, Offloaded)]:
            raise UsageError(f"table {away[0]!r} is not in memory, so its module cannot be {what}: use save and open")

    def verified_description(self) -> str:
        """Verifies all rows, and describes the tables for an exported program."""
        self.rows.verify_all()
        formats = [
            [t.table.rows, t.table.dim, t.precision, t.table.ids and t.table.ids.describe(t.table.rows), list(t.parts)]
            for t in self.rows.stored
        ]
        return export.describe(self, formats=formats)

    # What `torch.compiler.assume_constant_result` does, without importing the compiler: strict export runs it untraced.
    # It is a method because torch 2.10 cannot pass a reader to such a function.
    verified_description._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedReader":
        self.refuse_offloaded("copied")
        with self.lock:
            reader = _restore(self.rows.views(), tuple(self.settings))
            self._wait()
        return reader

    def __reduce__(self) -> tuple[Any, ...]:
        self.refuse_offloaded("pickled")
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = self.rows.views()
        return _restore, (self._pickled, tuple(self.settings))


def _scatter(column: Tensor, places: Tensor, values: Tensor) -> None:
    if column.is_cpu:
        from embank.kernels.cpu.lookup import copy_rows  # `index_copy_` goes byte by byte, and starts a thread team

        copy_rows(column.numpy(), places.numpy(), values.contiguous().numpy(), None)
    else:
        column.index_copy_(0, places, values)


def _restore(stored: list[QuantizedTable], settings: tuple[Any, ...]) -> QuantizedReader:
    return QuantizedReader(place(stored, stored[0].rows.device), Settings(*settings))
