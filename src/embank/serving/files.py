"""A folder of kind "quantized". docs/serving.md gives the format."""

from collections.abc import Sequence
from math import gcd
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from embank.checkpoint.folder import StrPath, commit, opened
from embank.checkpoint.manifest import KINDS, NAME, DamagedError, Quantized, QuantizedEntry
from embank.checkpoint.mapped import Mapped, digests_of
from embank.checkpoint.tensors import TensorFile, dtype_name
from embank.errors import BatchError, ConfigError
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable
from embank.table import DTYPES, Table

_KIND = "quantized"
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}


def save(path: StrPath, stored: Sequence[QuantizedTable], settings: Settings) -> None:
    manifest: Quantized = {
        "kind": _KIND,
        "version": KINDS[_KIND].version,
        "tables": [_entry(one) for one in stored],
        "strict": settings.strict,
        "output_dtype": dtype_name(settings.output_dtype),
        "joined": settings.joined,
        "files": {},
    }
    files: dict[str, dict[str, Tensor]] = {role: {} for role in KINDS[_KIND].roles}
    # In this order, each table starts on as round an address as its rows allow, and they span the fewest cache lines.
    for one in sorted(stored, key=lambda one: -gcd(one.rows.shape[1], 64)):
        for role, (key, tensor) in zip(("rows", "remaps"), one.tensors.items(), strict=False):
            files[role][key], files["digests"][key] = tensor, digests_of(tensor)
    commit(path, manifest, files)


def _entry(stored: QuantizedTable) -> QuantizedEntry:
    table, (key, *remap) = stored.table, stored.tensors
    return {
        "name": table.name,
        "rows": table.rows,
        "dim": table.dim,
        "precision": stored.precision,
        "features": {**table.poolings},
        "key": key,
        "remap": remap[0] if remap else None,
    }


def open_mapped(path: StrPath) -> QuantizedReader:
    """Reads the manifest and the digests, but no row."""
    with opened(path, _KIND) as (manifest, files), torch.inference_mode(False):
        saved, mapped = cast(Quantized, manifest), Mapped()
        try:
            rows = QuantizedRows([_table(entry, files, mapped) for entry in saved["tables"]], mapped)
            return QuantizedReader(rows, Settings(saved["strict"], _DTYPES[saved["output_dtype"]], saved["joined"]))
        except (LookupError, ConfigError, BatchError) as error:
            raise DamagedError(Path(path) / NAME, f"its tables do not fit its files ({error!r})") from error


def _table(entry: QuantizedEntry, files: dict[str, TensorFile], mapped: Mapped) -> QuantizedTable:
    def tensor(role: str, key: str) -> Tensor:
        return mapped.add(files[role].tensors[key], files["digests"].tensors[key].read())

    table = Table(entry["name"], entry["rows"], entry["dim"], features=cast(dict, entry["features"]))
    remap = None if entry["remap"] is None else tensor("remaps", entry["remap"])
    if remap is not None and remap.dtype != torch.int32:
        raise ConfigError(f"a remap of {remap.dtype}")
    return QuantizedTable(table, entry["precision"], tensor("rows", entry["key"]), remap)
