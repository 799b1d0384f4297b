"""Writes a checkpoint's tables by id, as Parquet or safetensors files that other programs read."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from io import FileIO
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import torch

from embank._util.arrow import pyarrow
from embank._util.files import make_folder, new_file, sync_folder
from embank.checkpoint.reading import open_tables
from embank.errors import ConfigError
from embank.formats.tensor_file import SharedFile, entries_of, layout
from embank.tables.items import SavedItems
from embank.tables.row_source import bytes_of

VERSION = 1

Tables = Mapping[str, SavedItems]  # by name


class Exported(NamedTuple):
    """One table that was written."""

    name: str
    ids: int
    dim: int
    path: Path


def export_checkpoint(
    path: Path, out: Path, names: Sequence[str] = (), kind: str | None = None, changed: bool = False
) -> list[Exported]:
    """Writes the tables `names`, or all. A file appears only once it is whole, and replaces no other.

    Args:
        out: A file, if it ends in the name of a format, or else a folder that gets a file for each table.
        kind: One of `FORMATS`. By default that of `out`, or else Parquet.
        changed: Writes only the rows that differ from those of each table's `FromFile`.
    """
    suffix = out.suffix[1:].lower()
    is_file = suffix in FORMATS and not out.is_dir()
    kind = kind or (suffix if is_file else "parquet")
    if kind not in FORMATS or (is_file and kind != suffix):
        raise ConfigError(f"the format of {out} must be {suffix if is_file else ' or '.join(FORMATS)}, not {kind!r}")
    with open_tables(path) as saved:
        if not (entries := dict(map(saved.find, names)) or saved.by_name):
            raise ConfigError("this checkpoint has no embank tables")
        files = {name: out if is_file else out / f"{quote(name, safe='')}.{kind}" for name in entries}
        if is_file and kind == "parquet" and len(files) > 1:
            raise ConfigError(f"a Parquet file holds one table: name a folder, or one of {list(files)} with --table")
        for file in files.values():
            if os.path.lexists(file):
                raise ConfigError(f"{file} exists: remove it, or export to another place")
        tables = {name: saved.items(name, changed=changed) for name in entries}
        exported = [Exported(name, one.count(), one.table.dim, files[name]) for name, one in tables.items()]
        groups = {out: tables} if is_file else {files[name]: {name: one} for name, one in tables.items()}
        _write_all(out.parent if is_file else out, groups, kind)
    return exported


def _write_all(folder: Path, files: Mapping[Path, Tables], kind: str) -> None:
    make_folder(folder)
    size = sum(
        one.count() * (8 + one.table.dim * (4 if kind == "parquet" else one.table.dtype.itemsize))
        for tables in files.values()
        for one in tables.values()
    )
    if size > (free := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"the export takes {size:,} bytes, and {folder} has room for {free:,}: choose another place, or --table"
        )
    mark = os.urandom(4).hex()
    drafts = {path: path.with_name(f".{path.name}.{mark}.partial") for path in files}
    try:
        for path, tables in files.items():
            with new_file(drafts[path]) as file:
                FORMATS[kind](file, tables)
        for path, draft in drafts.items():
            draft.rename(path)
        sync_folder(folder)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _metadata(tables: Tables) -> dict[str, str]:
    declared = {name: one.table for name, one in tables.items()}
    described = {
        n: {"rows": t.rows, "dim": t.dim, "ids": t.ids and t.ids.describe(t.rows)} for n, t in declared.items()
    }
    return {"embank": json.dumps({"version": VERSION, "tables": described})}


def _write_parquet(file: FileIO, tables: Tables) -> None:
    pa, (items,) = pyarrow(), tables.values()
    from pyarrow.parquet import ParquetWriter

    # Always float32, which holds the 16-bit types exactly: Parquet has no bfloat16, and few readers know its float16.
    vector = pa.list_(pa.field("element", pa.float32(), nullable=False), items.table.dim)
    schema = pa.schema([pa.field("id", pa.int64(), False), pa.field("vector", vector, False)], _metadata(tables))
    plain = {"compression": "none", "use_dictionary": False}  # trained values neither repeat nor compress
    with ParquetWriter(file, schema, write_statistics=["id"], write_batch_size=1 << 16, **plain) as writer:
        for ids, rows in items:
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.float().numpy().ravel()), type=vector)
            writer.write_batch(pa.record_batch([pa.array(ids.numpy()), vectors], schema))
            _start_writeback(file)


def _write_safetensors(file: FileIO, tables: Tables) -> None:
    shapes = {}
    for name, items in tables.items():
        shapes[f"{name}.ids"] = torch.empty(count := items.count(), dtype=torch.int64, device="meta")
        shapes[f"{name}.weight"] = torch.empty(count, items.table.dim, dtype=items.table.dtype, device="meta")
    header, offsets, _ = layout(entries_of(shapes), _metadata(tables))
    (shared := SharedFile(file)).write(header, 0)
    for name, items in tables.items():
        for chunk in items:
            for key, tensor in zip((f"{name}.ids", f"{name}.weight"), chunk, strict=True):
                shared.write(bytes_of(tensor).ravel(), offsets[key])
                offsets[key] += tensor.nbytes
            _start_writeback(file)


def _start_writeback(file: FileIO) -> None:
    """Has the disk work while the next chunk is encoded. Linux starts to write the pages that it is asked to drop."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


FORMATS: dict[str, Callable[[FileIO, Tables], None]] = {"parquet": _write_parquet, "safetensors": _write_safetensors}
