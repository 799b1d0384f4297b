"""Quantizes a checkpoint without its model, holding only one chunk of rows at a time."""

import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor

from embank.checkpoint import open_tables
from embank.engine.stored_column import LazyColumn
from embank.errors import CheckpointError, ConfigError
from embank.formats.folder import StrPath
from embank.formats.manifest import Checkpoint, TableEntry
from embank.serving import files
from embank.serving.codec import code_of, decode
from embank.serving.lazy import Encoded
from embank.serving.quantizing import precisions_of
from embank.serving.reader import Settings
from embank.serving.saved_maps import saved_map
from embank.serving.table import QuantizedTable, owned
from embank.table import Table


class Report(NamedTuple):
    """What quantizing did to a table. `relative_error` is the norm of all errors, over that of all values."""

    name: str
    rows: int
    dim: int
    precision: str
    bytes_before: int
    bytes: int
    max_error: float
    relative_error: float


def quantize_checkpoint(
    path: StrPath, out: StrPath, precision: str, others: Mapping[str, str], module: str | None
) -> list[Report]:
    """Saves the tables of the checkpoint at `path` for `QuantizedBags.open(out)`.

    Args:
        others: The precisions of tables that are not to have `precision`, by name.
        module: The path in the model of the embank module to take, if there are several.
    """
    code_of(precision)
    with open_tables(path) as contents:
        entries = _entries(contents.checkpoint, module)
        maps = [saved_map(contents, entry) for entry in entries]
        tables = [
            Table(e["name"], e["rows"], e["dim"], features=cast(dict, e["features"]), ids=ids)
            for e, (ids, _) in zip(entries, maps, strict=True)
        ]
        precisions = precisions_of(tables, {**{table.name: precision for table in tables}, **others})
        rows, stored = [], []
        for table, chosen, entry, (_, owners) in zip(tables, precisions, entries, maps, strict=True):
            rows.append(one := _Measured(table, chosen, contents.weights(entry["key"]), owners[1] if owners else None))
            stored.append(owned(table, chosen, one, *owners) if owners else QuantizedTable(table, chosen, one))
        files.save(out, stored, Settings(True, torch.float32, False))
    return [one.report() for one in rows]


def _entries(saved: Checkpoint, module: str | None) -> list[TableEntry]:
    modules = saved["modules"]
    if not modules:
        raise ConfigError("this checkpoint has no embank tables")
    if module is None and len(modules) == 1:
        (module,) = modules
    if module is None or module not in modules:
        raise ConfigError(f"choose one module of this checkpoint: it has {list(modules)}")
    return modules[module]["tables"]


class _Measured(Encoded):
    """Encodes a table and measures the error of the rows that are saved: for a sparse table, the written ones."""

    def __init__(self, table: Table, precision: str, weight: LazyColumn, used: Tensor | None) -> None:
        if weight.shape != (table.rows, table.dim):
            raise CheckpointError(f"table {table.name!r} was saved with weights of shape {tuple(weight.shape)}")
        super().__init__(weight, precision, table.name, used=used)
        self._table, self._before, self._after = table, 0, 0
        self._worst = self._errors = self._norm = 0.0

    def observe(self, values: Tensor, rows: Tensor) -> None:
        error = decode(rows, self._table.dim, self._precision).sub_(values).abs_()
        self._before, self._after = self._before + values.nbytes, self._after + rows.nbytes
        self._worst = max(self._worst, float(error.max()))
        self._errors, self._norm = math.hypot(self._errors, _norm(error)), math.hypot(self._norm, _norm(values))

    def report(self) -> Report:
        table, errors = self._table, (self._worst, self._errors / (self._norm or 1))
        return Report(table.name, table.rows, table.dim, self._precision, self._before, self._after, *errors)


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
