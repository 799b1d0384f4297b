"""What a saved folder holds, found without a model."""

from pathlib import Path
from typing import Any, cast

from embank.checkpoint.reading import Contents, contents_of
from embank.checkpoint.shards import shards_of
from embank.formats.folder import StrPath
from embank.formats.manifest import NAME, DamagedError, OptimizerEntry, Quantized, map_keys
from embank.formats.tensor_file import FileTensor
from embank.ids.state import maps_in
from embank.stores.metadata import WEIGHT, width_of
from embank.tables.row_source import StoreRows


def describe(path: StrPath) -> dict[str, Any]:
    """A summary that is ready for JSON. It checks the manifest and each file's size and header, but not the rows."""
    with contents_of(path) as contents:
        manifest, sizes = contents.manifest, {file.path.name: file.size for file in contents.files.values()}
        sizes |= {segment["name"]: segment["size"] for store in contents.stores for segment in store.segments}
        details = _DETAILS[manifest["kind"]](contents) if manifest["kind"] in _DETAILS else {}
    general = {"path": str(Path(path)), "kind": manifest["kind"], "version": manifest["version"]}
    return {**general, "bytes": sum(sizes.values()), "files": sizes, **details}


def verify(path: StrPath) -> None:
    """Reads every byte, and raises `CheckpointError` if any differs from what was saved."""
    with contents_of(path) as contents:
        contents.verify()


def _checkpoint(contents: Contents) -> dict[str, Any]:
    saved, tables, counts = contents.checkpoint, contents.tables, {store: store.counts() for store in contents.stores}
    for table in tables:
        for label in maps_in(saved["model"], table["key"].removesuffix(WEIGHT)):
            table["map"] = label.rpartition("_v")[0]
        shards = shards_of(contents.lazy(saved["model"].get(table["key"]), "model"))
        if len(shards) > 1:
            table["shards"] = len(shards)
        if all(isinstance(column, StoreRows) for column in shards):
            rows, column = sum(counts[column.store][column.stored.number] for column in shards), shards[0]
            table["stored"] = {"type": column.store.type, "rows": rows, "bytes": rows * width_of(column.stored.fields)}
    prefixes = tuple(table["key"].removesuffix(WEIGHT) for table in tables)  # of weights, and of id maps
    dense = [stored for name, stored in contents.tensors["model"].items() if not name.startswith(prefixes)]
    extra = contents.lazy(saved["extra"], "extra")
    return {
        **({"ranks": 1 + len(saved["extras"])} if "extras" in saved else {}),
        "tables": tables,
        "dense": {
            "tensors": len(dense),
            "elements": sum(stored.nbytes // stored.dtype.itemsize for stored in dense),
            "bytes": sum(stored.nbytes for stored in dense),
        },
        "optimizers": [{"type": entry["type"], "steps": _steps(entry, contents)} for entry in saved["optimizers"]],
        "extra": [str(key) for key in extra] if isinstance(extra, dict) else None if extra is None else [],
    }


def _steps(optimizer: OptimizerEntry, contents: Contents) -> int | None:
    """The most steps that any of its parameters has had, if it counts them."""
    state = contents.lazy(optimizer["state"], "optimizer")
    counts = [part.get("step") for part in state.values() if isinstance(part, dict)] if isinstance(state, dict) else []
    counts = [count.read().item() if isinstance(count, FileTensor) and not count.shape else count for count in counts]
    return max((int(count) for count in counts if isinstance(count, int | float) and count % 1 == 0), default=None)


def _quantized(contents: Contents) -> dict[str, Any]:
    saved, files, tables = cast(Quantized, contents.manifest), contents.files, []
    for table in saved["tables"]:
        rows, keys = files["rows"].tensors.get(table["key"]), map_keys(table).values()
        map_bytes = sum(stored.nbytes for key, stored in files["remaps"].tensors.items() if key in keys)
        kind = ids.get("kind") if isinstance(ids := table.get("ids"), dict) else "pruned" if table["remap"] else None
        if store := next((store for store in contents.stores if table["name"] in store.tables), None):
            entry = store.tables[table["name"]]
            count, width = store.counts()[entry.number], width_of(entry.fields)
        elif rows is None or len(rows.shape) != 2:
            raise DamagedError(files["rows"].path.with_name(NAME), f"table {table['name']!r} has no rows")
        else:
            count, width = rows.shape
        tables.append({**table, "stored_rows": count, "bytes": count * width + map_bytes, "map": kind})
    return {"tables": tables, "output_dtype": saved["output_dtype"]}


_DETAILS = {"checkpoint": _checkpoint, "quantized": _quantized}
