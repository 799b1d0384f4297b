"""Quantizes a module, or a checkpoint without its model, holding only one chunk of rows at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank.checkpoint import open_tables
from embank.errors import ConfigError, UsageError
from embank.formats.folder import StrPath
from embank.formats.manifest import Checkpoint, TableEntry, table_of
from embank.ids.index import IdIndex
from embank.ids.state import served_arrays
from embank.ids.trainable import TrainableIdIndex
from embank.modules.bags import EmbeddingBags
from embank.modules.base import settings_with
from embank.serving import files
from embank.serving.bags import Device, OutOfRange, Placed, QuantizedBags
from embank.serving.codec import Ids, QuantizedRows, code_of, decode
from embank.serving.placement import Offloading, Prefetcher, place
from embank.serving.table import QuantizedTable, with_row_ids
from embank.table import Table
from embank.tables.inputs import checked_ids
from embank.tables.storage import Settings
from embank.tables.table_set import check_has_rows

Precision = str | Mapping[str, str]


def quantize(
    bags: EmbeddingBags,
    precision: Precision,
    *,
    keep: Mapping[str, Ids] | None = None,
    device: Device = None,
    out_of_range: OutOfRange | None = None,
    output_dtype: torch.dtype | None = None,
    prefetcher: Prefetcher | None = None,
    offload: Iterable[str] | None = None,
) -> QuantizedBags:
    """Makes a quantized copy of `bags` for inference. Besides the copy, it needs memory for one chunk of rows.

    Args:
        precision: "fp32", "fp16", "bf16", "fp8", "int8", "int4" or "int2", or a dict that has one for each table.
        keep: For tables to prune, the ids whose rows stay. The other ids read zeros. Not for tables with `ids=`.
        device: By default that of `bags`, as are `out_of_range` and `output_dtype`.
        prefetcher: Its store gets the tables in `offload`, or all, and they take no memory. Of a table that was
            trained in a store, it gets only the written rows and what gives the others.

    Raises:
        RangeError: A row has NaN, or values that its precision cannot hold.

    Example:
        >>> bags = embank.EmbeddingBags([embank.Table("user", 1000, 8), embank.Table("item", 500, 4)])
        >>> served = embank.quantize(bags, {"user": "int4", "item": "int8"})
    """
    if not isinstance(bags, EmbeddingBags):
        raise ConfigError(f"expected an EmbeddingBags or Embeddings, not {type(bags).__name__}")
    if bags.engine.tables.sharding:
        raise UsageError(
            "each rank has only a part of these tables: load their checkpoint into an EmbeddingBags and quantize "
            "that, or publish them to a Replica"
        )
    check_has_rows(bags.device)
    precisions = precisions_of(bags.tables, precision)
    settings, keep = (
        settings_with(bags.engine.tables.settings, out_of_range, output_dtype),
        {} if keep is None else keep,
    )
    _check_names("keep", keep, bags.tables)
    offloading = Offloading().extended(bags.tables, prefetcher, offload)
    with bags.engine.lock:
        tables = bags.engine.tables
        tables.check_usable()
        tables.synchronize()
        sources = [
            _source(table, precisions[number], tables.column(number), keep, tables.index(number))
            for number, table in enumerate(bags.tables)
        ]
    target = bags.device if device is None else torch.device(device)
    return QuantizedBags(Placed(place(sources, target, settings, offloading), offloading))


def precisions_of(tables: Sequence[Table], precision: Precision) -> list[str]:
    if not isinstance(precision, Mapping):
        return [precision] * len(tables)
    _check_names("precision", precision, tables)
    if missing := [table.name for table in tables if table.name not in precision]:
        raise ConfigError(f"precision lacks the tables {missing}")
    return [precision[table.name] for table in tables]


def _check_names(option: str, given: Any, tables: Sequence[Table]) -> None:
    names = [table.name for table in tables]
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a dict by table, not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise ConfigError(f"{option} names {unknown}, but the tables are {names}")


def _source(
    table: Table, precision: str, weight: Any, keep: Mapping[str, Ids], index: IdIndex | None
) -> QuantizedTable:
    if table.name in keep:
        if table.ids:
            raise ConfigError(f"keep cannot prune table {table.name!r}: its {table.ids.kind} id map chooses the rows")
        kept = checked_ids(table, keep[table.name], torch.device("cpu")).unique()
        arrays = served_arrays(table.rows, kept, torch.ones_like(kept, dtype=torch.bool))
        return QuantizedTable(table, precision, QuantizedRows(weight, precision, table.name, kept), **arrays)
    if not isinstance(index, TrainableIdIndex):
        return QuantizedTable(table, precision, QuantizedRows(weight, precision, table.name))
    ids, used = index.row_ids(latest=True)
    return with_row_ids(table, precision, QuantizedRows(weight, precision, table.name, used=used), ids, used)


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
        maps = [contents.id_map(entry) for entry in entries]
        tables = [table_of(entry, ids) for entry, (ids, _) in zip(entries, maps, strict=True)]
        precisions = precisions_of(tables, {**{table.name: precision for table in tables}, **others})
        meters, sources = [], []
        for table, chosen, entry, (_, row_ids) in zip(tables, precisions, entries, maps, strict=True):
            weight = contents.rows(entry["key"])
            meters.append(meter := _ErrorMeter(table, chosen))
            rows = QuantizedRows(weight, chosen, table.name, used=row_ids[1] if row_ids else None, observe=meter.add)
            sources.append(
                with_row_ids(table, chosen, rows, *row_ids) if row_ids else QuantizedTable(table, chosen, rows)
            )
        files.save(out, sources, Settings())
    return [meter.report() for meter in meters]


def _entries(saved: Checkpoint, module: str | None) -> list[TableEntry]:
    modules = saved["modules"]
    if not modules:
        raise ConfigError("this checkpoint has no embank tables")
    if module is None and len(modules) == 1:
        (module,) = modules
    if module is None or module not in modules:
        raise ConfigError(f"choose one module of this checkpoint: it has {list(modules)}")
    return modules[module]["tables"]


class _ErrorMeter:
    """Measures the error of the rows that are saved: for a sparse table, the written ones."""

    def __init__(self, table: Table, precision: str) -> None:
        self._table, self._precision = table, precision
        self._before = self._after = 0
        self._worst = self._errors = self._norm = 0.0

    def add(self, values: Tensor, rows: Tensor) -> None:
        error = decode(rows, self._table.dim, self._precision).sub_(values).abs_()
        self._before, self._after = self._before + values.nbytes, self._after + rows.nbytes
        self._worst = max(self._worst, float(error.max()))
        self._errors, self._norm = math.hypot(self._errors, _norm(error)), math.hypot(self._norm, _norm(values))

    def report(self) -> Report:
        table, errors = self._table, (self._worst, self._errors / (self._norm or 1))
        return Report(table.name, table.rows, table.dim, self._precision, self._before, self._after, *errors)


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
