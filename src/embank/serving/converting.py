"""Quantizes a checkpoint without its model, in the memory of one chunk."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch
from torch import Tensor

from embank.checkpoint.blocks import bytes_of
from embank.checkpoint.folder import StrPath, opened
from embank.checkpoint.manifest import NAME, Checkpoint, DamagedError, TableEntry
from embank.checkpoint.mapped import map_file
from embank.checkpoint.tensors import Stored, TensorFile
from embank.checkpoint.values import decode as decode_value
from embank.errors import ConfigError
from embank.serving import files
from embank.serving.codec import chunks, code_of, decode, encode, width_of
from embank.serving.quantizing import precisions_of
from embank.serving.reader import Settings
from embank.serving.table import QuantizedTable
from embank.table import DTYPES, Table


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
        with opened(path, "checkpoint", ["model"]) as (manifest, saved_files):
            saved, file = cast(Checkpoint, manifest), saved_files["model"]
            entries = _entries(saved, module)
            tables = [Table(e["name"], e["rows"], e["dim"], features=cast(dict, e["features"])) for e in entries]
            precisions = precisions_of(tables, {**{table.name: precision for table in tables}, **others})
            weights = [_weight(saved, entry, file) for entry in entries]
            shapes = [(table.rows, width_of(table.dim, one)) for table, one in zip(tables, precisions, strict=True)]
            file.verify()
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


def _weight(saved: Checkpoint, table: TableEntry, file: TensorFile) -> Stored:
    weight = decode_value(saved["model"].get(table["key"]), file, lazy=True)
    if not isinstance(weight, Stored) or weight.shape != (table["rows"], table["dim"]) or weight.dtype not in DTYPES:
        raise DamagedError(file.path.with_name(NAME), f"table {table['name']!r} does not fit its saved weights")
    return weight


def _source(weight: Stored) -> Iterator[tuple[range, Tensor]]:
    """A table in chunks: their ids, and their values."""
    rows, dim = weight.shape
    for chunk in chunks(rows, dim):
        values = torch.empty(chunk.stop - chunk.start, dim, dtype=weight.dtype, device="cpu")
        weight.file.shared.read_into(bytes_of(values), weight.offset + chunk.start * dim * weight.dtype.itemsize)
        yield range(chunk.start, chunk.stop), values


def _convert(table: Table, precision: str, weight: Stored, scratch: IO[bytes]) -> Report:
    size, worst, errors, norm = 0, 0.0, 0.0, 0.0
    for ids, values in _source(weight):
        rows = encode(values, precision, table.name, ids)
        size += scratch.write(rows.numpy().data)
        error = decode(rows, table.dim, precision).sub_(values).abs_()
        worst = max(worst, float(error.max()))
        errors, norm = math.hypot(errors, _norm(error)), math.hypot(norm, _norm(values))
    return Report(table.name, table.rows, table.dim, precision, weight.nbytes, size, worst, errors / (norm or 1))


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
