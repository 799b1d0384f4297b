"""What a saved folder holds, found without a model."""

from pathlib import Path
from typing import Any, cast

from embank.checkpoint.folder import StrPath, opened
from embank.checkpoint.manifest import Checkpoint, OptimizerEntry
from embank.checkpoint.tensors import Stored, TensorFile
from embank.checkpoint.values import decode


def describe(path: StrPath) -> dict[str, Any]:
    """A summary that is ready for JSON. It checks the manifest and each file's size and header, but not the rows."""
    with opened(path) as (manifest, files):
        sizes = {file.path.name: file.size for file in files.values()}
        details = _checkpoint(cast(Checkpoint, manifest), files) if manifest["kind"] == "checkpoint" else {}
    general = {"path": str(Path(path)), "kind": manifest["kind"], "version": manifest["version"]}
    return {**general, "bytes": sum(sizes.values()), "files": sizes, **details}


def verify(path: StrPath) -> None:
    """Reads every byte, and raises `CheckpointError` if any differs from what was saved."""
    with opened(path) as (_, files):
        for file in files.values():
            file.verify()


def _checkpoint(saved: Checkpoint, files: dict[str, TensorFile]) -> dict[str, Any]:
    tables = [{"module": name, **table} for name, module in saved["modules"].items() for table in module["tables"]]
    keys = {table["key"] for table in tables}
    dense = [stored for name, stored in files["model"].tensors.items() if name not in keys]
    extra = decode(saved["extra"], files["extra"], lazy=True)
    return {
        "tables": tables,
        "dense": {
            "tensors": len(dense),
            "elements": sum(stored.nbytes // stored.dtype.itemsize for stored in dense),
            "bytes": sum(stored.nbytes for stored in dense),
        },
        "optimizers": [
            {"type": entry["type"], "steps": _steps(entry, files["optimizer"])} for entry in saved["optimizers"]
        ],
        "extra": [str(key) for key in extra] if isinstance(extra, dict) else None if extra is None else [],
    }


def _steps(optimizer: OptimizerEntry, file: TensorFile) -> int | None:
    """The most steps that any of its parameters has had, if it counts them."""
    state = decode(optimizer["state"], file, lazy=True)
    counts = [part.get("step") for part in state.values() if isinstance(part, dict)] if isinstance(state, dict) else []
    counts = [count.read().item() if isinstance(count, Stored) and not count.shape else count for count in counts]
    return max((int(count) for count in counts if isinstance(count, int | float) and count % 1 == 0), default=None)
