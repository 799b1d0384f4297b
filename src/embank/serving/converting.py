"""Quantizes a checkpoint without its model, in the memory of one chunk."""

import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch
from torch import Tensor

from embank.checkpoint import open_tables
from embank.checkpoint.folder import StrPath
from embank.checkpoint.manifest import Checkpoint, TableEntry
from embank.checkpoint.mapped import map_file
from embank.engine.stored_column import LazyColumn
from embank.errors import CheckpointError, ConfigError
from embank.serving import files
from embank.serving.codec import code_of, decode, encode, width_of
from embank.serving.quantizing import precisions_of, source_chunks
from embank.serving.reader import Settings
from embank.serving.table import QuantizedTable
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
    # The encoded rows wait in a nameless file beside `out`: the usual folder for temporary files may be memory.
    beside = next(folder for folder in (Path(out), *Path(out).absolute().parents) if folder.is_dir())
    with tempfile.TemporaryFile(dir=beside) as scratch:
        with open_tables(path) as contents:
            entries = _entries(contents.checkpoint, module)
            tables = [Table(e["name"], e["rows"], e["dim"], features=cast(dict, e["features"])) for e in entries]
            precisions = precisions_of(tables, {**{table.name: precision for table in tables}, **others})
            shapes = [(table.rows, width_of(table.dim, one)) for table, one in zip(tables, precisions, strict=True)]
            if (needed := 2 * sum(map(math.prod, shapes))) > shutil.disk_usage(beside).free:
                raise CheckpointError(f"cannot save to {out}: that takes {needed / 2**30:,.1f} GiB of free disk")
            weights = (contents.weights(entry["key"]) for entry in entries)
            reports = [_convert(*job, scratch) for job in zip(tables, precisions, weights, strict=True)]
        scratch.flush()
        parts = torch.from_numpy(map_file(scratch.fileno())).split([math.prod(shape) for shape in shapes])
        rows = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        files.save(out, list(map(QuantizedTable, tables, precisions, rows)), Settings(True, torch.float32, False))
    return reports


def _entries(saved: Checkpoint, module: str | None) -> list[TableEntry]:
    modules = saved["modules"]
    if not modules:
        raise ConfigError("this checkpoint has no embank tables")
    if module is None and len(modules) == 1:
        (module,) = modules
    if module is None or module not in modules:
        raise ConfigError(f"choose one module of this checkpoint: it has {list(modules)}")
    return modules[module]["tables"]


def _convert(table: Table, precision: str, weight: LazyColumn, scratch: IO[bytes]) -> Report:
    if weight.shape != (table.rows, table.dim):
        raise CheckpointError(f"table {table.name!r} was saved with weights of shape {tuple(weight.shape)}")
    size, worst, errors, norm = 0, 0.0, 0.0, 0.0
    for _, ids, values in source_chunks(weight, None):
        rows = encode(values, precision, table.name, ids)
        size += scratch.write(rows.numpy().data)
        error = decode(rows, table.dim, precision).sub_(values).abs_()
        worst = max(worst, float(error.max()))
        errors, norm = math.hypot(errors, _norm(error)), math.hypot(norm, _norm(values))
    before = table.rows * table.dim * weight.dtype.itemsize
    return Report(table.name, table.rows, table.dim, precision, before, size, worst, errors / (norm or 1))


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
