"""Quantized tables where kernels can address them."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from embank.checkpoint.mapped import Mapped
from embank.engine.rows import alias
from embank.errors import ConfigError, UsageError
from embank.kernels import Backend, backend_for
from embank.kernels.arrays import TABLE
from embank.serving.codec import code_of
from embank.serving.table import QuantizedTable
from embank.table import Table


class QuantizedRows:
    """A fixed set of contiguous tensors on one device. Only their contents change.

    Attributes:
        pruned: Whether any table has a remap. Then every id is mapped to a row before a lookup.
        mapped: The files that the tensors lie in, until all their bytes are verified.
    """

    version, caches = 0, None

    def __init__(self, stored: Sequence[QuantizedTable], mapped: Mapped | None = None) -> None:
        self.stored, self.mapped, self.device = tuple(stored), mapped, stored[0].rows.device
        self.tables = tuple(one.table for one in stored)
        self.pruned = any(one.remap is not None for one in stored)
        self._index = {table.name: index for index, table in enumerate(self.tables)}
        self._backend = _backend(self.device, self.tables)

    @classmethod
    def empty_like(cls, stored: Sequence[QuantizedTable], device: torch.device) -> Self:
        """New memory for tables of these shapes, which may be given on the meta device."""
        shapes = [
            (tuple(tensor.shape), torch.uint8 if tensor is one.rows else torch.int32)
            for one in stored
            for tensor in one.tensors.values()
        ]
        with torch.inference_mode(False):
            backend = _backend(device, [])
            new = iter(
                backend.allocate(shapes) if backend else [torch.empty(s, dtype=t, device=device) for s, t in shapes]
            )
        return cls([QuantizedTable(_declared(t.table), t.precision, *(next(new) for _ in t.tensors)) for t in stored])

    @classmethod
    def copy_of(cls, stored: Sequence[QuantizedTable], device: torch.device) -> Self:
        rows = cls.empty_like(stored, device)
        rows.copy_from(stored)
        return rows

    def copy_from(self, stored: Sequence[QuantizedTable]) -> None:
        for own, source in zip(self.stored, stored, strict=True):
            for target, tensor in zip(own.tensors.values(), source.tensors.values(), strict=True):
                target.copy_(tensor)

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError("these tables are on the meta device: call module.to_empty(device=...) first")
        return self._backend

    def index(self, name: str) -> int:
        if name not in self._index:
            raise ConfigError(f"there is no table {name!r}; the tables are {list(self._index)}")
        return self._index[name]

    def records(self) -> np.ndarray:
        records = np.zeros(len(self.stored), TABLE)
        for record, one in zip(records, self.stored, strict=True):
            record["rows"], record["strides"][0] = one.rows.shape
            record["dim"], record["dtype"] = one.table.dim, code_of(one.precision)
            record["columns"][0], record["id_space"] = one.rows.data_ptr(), one.table.rows * self.pruned
            record["remap"] = 0 if one.remap is None else one.remap.data_ptr()
        return records

    def held(self) -> object:
        return self.stored

    def verify(self, tensor: Tensor, rows: Tensor) -> None:
        """Raises if these rows of a table's tensor, which are about to be used, are damaged in their file."""
        if mapped := self.mapped:
            mapped.verify_rows(tensor, alias(rows).numpy())  # or else the caller could never resize its ids

    def verify_all(self) -> None:
        if mapped := self.mapped:
            mapped.verify_all()
            self.mapped = None

    def views(self) -> list[QuantizedTable]:
        """The tables, verified, as tensors that can be handed out."""
        self.verify_all()
        return [QuantizedTable(t.table, t.precision, *map(alias, t.tensors.values())) for t in self.stored]


def _backend(device: torch.device, tables: Sequence[Table]) -> Backend | None:
    return None if device.type == "meta" else backend_for(device, sum(len(table.poolings) for table in tables))


def _declared(table: Table) -> Table:
    """Without what concerns only training."""
    return Table(table.name, table.rows, table.dim, features=table.poolings)
