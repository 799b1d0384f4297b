"""A folder of kind "quantized". docs/formats.md gives the format."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embank._util.files import local_path
from embank.checkpoint.reading import SavedFolder, open_folder
from embank.checkpoint.stores import RecordRows, write_store
from embank.engine.schema import check_declared
from embank.errors import BatchError, CheckpointError, ConfigError
from embank.formats.folder import StrPath, commit
from embank.formats.manifest import (
    KINDS,
    NAME,
    DamagedError,
    Quantized,
    QuantizedEntry,
    StoreEntry,
    map_keys,
    padding_entry,
    table_of,
)
from embank.formats.mapped import MappedFiles, digests_of, map_file
from embank.formats.tensor_file import TABLE_DTYPES, dtype_name
from embank.ids.declarations import declaration_of
from embank.serving.placement import serve_in_place
from embank.serving.table import PARTS, QuantizedTable
from embank.stores.metadata import WEIGHT, Field, InitSpec, QuantizedSpec, StoredTable
from embank.tables.row_source import RowSource, StoreRows, as_source
from embank.tables.storage import Settings
from embank.tables.table_set import TableSet

SPARSE_FROM = 1 << 30  # bytes
_KIND = "quantized"


def save(path: StrPath, stored: Sequence[QuantizedTable], settings: Settings) -> None:
    path = local_path(path)
    sparse = {one.table.name: one for one in stored if _is_sparse(one.rows)}
    lazy = [one for one in stored if isinstance(one.rows, RowSource) and one.table.name not in sparse]
    with _spooled(lazy, path) as tensors:
        dense = [replace(one, rows=tensors.get(one.table.name, one.rows)) for one in stored]
        _commit(path, dense, settings, partial(_save_sparse, sparse) if sparse else None)


def _is_sparse(rows: Tensor | RowSource) -> bool:
    """Whether the written rows are so much smaller as to be worth serving through a cache."""
    if not isinstance(rows, RowSource) or rows.start is None or math.prod(rows.shape) <= SPARSE_FROM:
        return False
    return 2 * sum(len(ids) for ids in rows.written_rows()) < len(rows)


@contextlib.contextmanager
def _spooled(stored: Sequence[QuantizedTable], path: Path) -> Iterator[dict[str, Tensor]]:
    """The tables' rows in a nameless file beside `path`: the usual folder for temporary files may be memory."""
    if not (sizes := [math.prod(one.rows.shape) for one in stored]):
        yield {}
        return
    beside = next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())
    if 2 * sum(sizes) > shutil.disk_usage(beside).free:
        raise CheckpointError(f"cannot save to {path}: that takes {2 * sum(sizes) / 2**30:,.1f} GiB of free disk")
    with tempfile.TemporaryFile(dir=beside) as file:
        for one in stored:
            source = as_source(one.rows)
            for _, piece in source.chunks(source.all_rows()):
                file.write(np.ascontiguousarray(piece).data)
        file.flush()
        parts = torch.from_numpy(map_file(file.fileno())).split(sizes)
        yield {one.table.name: part.view(one.rows.shape) for one, part in zip(stored, parts, strict=True)}


def _save_sparse(stored: dict[str, QuantizedTable], folder: Path) -> list[StoreEntry]:
    tables = {}
    for number, (name, one) in enumerate(stored.items()):
        rows = one.rows
        assert isinstance(rows, RowSource) and isinstance(rows.start, InitSpec)
        spec = QuantizedSpec(one.precision, False, rows.content or os.urandom(8).hex())
        layouts: list[tuple[Field, ...]] = [(Field(WEIGHT, rows.shape[1]),)]
        tables[name] = RecordRows(StoredTable(number, len(rows), rows.start, layouts, quantized=spec), [rows])
    return [write_store(folder, "Disk", tables)]


def _commit(path: StrPath, stored: Sequence[QuantizedTable], settings: Settings, add_stores: Any) -> None:
    manifest: Quantized = {
        "kind": _KIND,
        "version": 2 if any(padding_entry(one.table) for one in stored) else 1,  # the oldest that can hold it
        "tables": [_entry(one) for one in stored],
        "strict": settings.strict,
        "output_dtype": dtype_name(settings.output_dtype),
        "joined": settings.sequence_output,
        "files": {},
    }
    files: dict[str, dict[str, Tensor]] = {role: {} for role in KINDS[_KIND].roles}
    # In this order, each table starts on as round an address as its rows allow, and they span the fewest cache lines.
    for one in sorted(stored, key=lambda one: -math.gcd(one.rows.shape[1], 64)):
        for part, (key, tensor) in zip(one.parts, one.tensors.items(), strict=True):
            if isinstance(tensor, Tensor):
                files["rows" if part == "rows" else "remaps"][key], files["digests"][key] = tensor, digests_of(tensor)
    files["remaps"] = dict(sorted(files["remaps"].items(), key=lambda item: -item[1].itemsize))  # all stay aligned
    commit(path, manifest, files, add_stores)


def _entry(stored: QuantizedTable) -> QuantizedEntry:
    table, keys = stored.table, dict(zip(stored.parts, stored.tensors, strict=True))
    return {
        "name": table.name,
        "rows": table.rows,
        "dim": table.dim,
        "precision": stored.precision,
        "features": {**table.poolings},
        "key": keys["rows"],
        "remap": keys.get("remap"),
        "ids": table.ids.describe(table.rows) if table.ids else None,
        "owners": keys.get("owners"),
        "used": keys.get("used"),
        **padding_entry(table),
    }


def open_mapped(path: StrPath) -> TableSet:
    """Reads the manifest, the digests and the id maps, but no row."""
    with open_folder(path, _KIND, keep_stores=True) as contents, torch.inference_mode(False):
        saved, mapped, checksums = cast(Quantized, contents.manifest), MappedFiles(), dict[int, str]()
        try:
            stored = [_table(entry, contents, mapped, checksums) for entry in saved["tables"]]
            settings = Settings(saved["strict"], TABLE_DTYPES[saved["output_dtype"]], saved["joined"])
            check_declared([one.table for one in stored], settings.sequence_output)
            return serve_in_place(stored, torch.device("cpu"), settings, files=mapped, checksums=checksums)
        except (LookupError, ConfigError, BatchError) as error:
            raise DamagedError(contents.folder / NAME, f"its tables do not fit its files ({error!r})") from error


def _table(entry: QuantizedEntry, folder: SavedFolder, mapped: MappedFiles, sums: dict[int, str]) -> QuantizedTable:
    def tensor(role: str, key: str) -> Tensor:
        stored = folder.files[role].tensors[key]
        result = mapped.add(stored, folder.files["digests"].tensors[key].read())
        sums[id(result)] = stored.checksum
        return result

    ids, arrays = None if entry.get("ids") is None else declaration_of(entry["ids"]), dict[str, Tensor]()
    table = table_of(entry, ids)
    if ids and ids.describe(table.rows) != entry["ids"]:
        raise ConfigError(f"the id map of table {table.name!r} is that of another")
    for part, key in map_keys(entry).items():
        mapped.verify_whole(arrays.setdefault(part, tensor("remaps", key)))
        if arrays[part].dtype != PARTS[part]:
            raise ConfigError(f"a {part} of {arrays[part].dtype}")
    rows = _written(entry, folder)
    stored = QuantizedTable(table, entry["precision"], tensor("rows", entry["key"]) if rows is None else rows, **arrays)
    stored.check_map()
    return stored


def _written(entry: QuantizedEntry, contents: SavedFolder) -> StoreRows | None:
    """The table's rows, if it was saved as its written rows."""
    for store in (store for store in contents.stores if entry["name"] in store.tables):
        stored = store.tables[entry["name"]]
        if not stored.quantized or stored.quantized.precision != entry["precision"]:
            raise ConfigError(f"the written rows of table {entry['name']!r} are of another precision")
        if stored.init.file:
            stored.init.file.open()
        return StoreRows(store, entry["name"], WEIGHT, (stored.rows, stored.fields[0].size), torch.uint8)
    return None
