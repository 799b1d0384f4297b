"""A folder of immutable files, and the manifest whose rename commits them."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from io import FileIO
from pathlib import Path

from torch import Tensor

from embank.checkpoint.blocks import SharedFile, Workers
from embank.checkpoint.manifest import MAX_BYTES, NAME, DamagedError, Manifest, StoreEntry, parse, render
from embank.checkpoint.tensors import TensorFile, entries_of, write_tensors
from embank.errors import CheckpointError
from embank.files import make_folder, new_file, sync_folder
from embank.stores.disk import SEGMENTS

StrPath = str | os.PathLike[str]

_LOCK = "embank.lock"
# The only files that embank reads through a manifest, and the only ones that it deletes.
_OWN_FILE = re.compile(r"embank-[0-9a-f]{16}-[a-z]+\.(safetensors|tmp)|embank-[0-9a-f]{32}\.(rows|tmp)")


def commit(
    path: StrPath,
    manifest: Manifest,
    tensors: Mapping[str, Mapping[str, Tensor]],
    add_stores: Callable[[Path], list[StoreEntry]] | None = None,
) -> None:
    """Replaces what the folder holds, all at once. `tensors` has each file's contents, by its role."""
    from filelock import FileLock  # it imports asyncio, which readers need not wait for

    folder, prefix = Path(path), f"embank-{os.urandom(8).hex()}"
    manifest["files"] = {
        role: {"name": f"{prefix}-{role}.safetensors", "tensors": entries_of(named)} for role, named in tensors.items()
    }
    render(manifest)  # refuses one that is too large, before anything is written
    with _explained(f"cannot save to {folder}"):
        if folder.resolve().name == SEGMENTS:
            raise CheckpointError(f"cannot save to {folder}: a disk store keeps its rows in a folder of that name")
        make_folder(folder)
        with FileLock(folder / _LOCK), Workers() as workers:
            _check_replaceable(folder, manifest["kind"])
            _sweep(folder)
            try:
                for role, entry in manifest["files"].items():
                    with new_file(folder / entry["name"]) as file:
                        entry["tensors"] = write_tensors(file, tensors[role], workers)
                if add_stores:
                    manifest["stores"] = add_stores(folder)
                with new_file(draft := folder / f"{prefix}-manifest.tmp") as file:
                    SharedFile(file).write(render(manifest), 0)
                sync_folder(folder)
                draft.replace(folder / NAME)
                sync_folder(folder)
            finally:
                _sweep(folder)


@contextlib.contextmanager
def opened(
    path: StrPath, kind: str | None = None, roles: Collection[str] | None = None
) -> Iterator[tuple[Manifest, dict[str, TensorFile]]]:
    """The manifest, and its files by role. It takes no lock: an open file outlives the save that deletes it."""
    folder = Path(path)
    with _explained(f"cannot read {folder}"), Workers() as workers:
        while True:
            manifest = _read_manifest(folder)
            _check_kind(folder, manifest, kind)
            entries = {role: entry for role, entry in manifest["files"].items() if roles is None or role in roles}
            with contextlib.ExitStack() as stack:
                try:
                    files = {role: stack.enter_context(_open(folder / e["name"])) for role, e in entries.items()}
                except FileNotFoundError as error:
                    if was_replaced(folder, manifest):
                        continue
                    raise DamagedError(folder, f"{Path(error.filename).name} is missing") from error
                yield manifest, {role: TensorFile(files[role], e["tensors"], workers) for role, e in entries.items()}
                return


def was_replaced(folder: Path, manifest: Manifest) -> bool:
    """Whether a save has come since `manifest` was read."""
    return _read_manifest(folder)["files"] != manifest["files"]


def _read_manifest(folder: Path) -> Manifest:
    try:
        with _open(folder / NAME) as file:
            text = bytearray(min(os.fstat(file.fileno()).st_size, MAX_BYTES + 1))
            SharedFile(file).read_into(text, 0)
    except (FileNotFoundError, NotADirectoryError) as error:
        problem = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise CheckpointError(f"embank has saved nothing at {folder}: {problem}") from error
    manifest = parse(bytes(text), folder / NAME)
    for name in _names(manifest):
        if not _OWN_FILE.fullmatch(name):
            raise DamagedError(folder / NAME, f"{name!r} is not the name of one of embank's files")
    return manifest


def _names(manifest: Manifest) -> set[str]:
    segments = {segment["name"] for store in manifest.get("stores", []) for segment in store["segments"]}
    return segments | {entry["name"] for entry in manifest["files"].values()}


def _check_kind(folder: Path, manifest: Manifest, kind: str | None) -> None:
    if kind not in (None, manifest["kind"]):
        raise CheckpointError(f"{folder} is of kind {manifest['kind']!r}, not {kind!r}")


def _check_replaceable(folder: Path, kind: str) -> None:
    """A damaged manifest may be replaced. A stranger's, a newer one or one of another kind may not."""
    if os.path.lexists(folder / NAME):
        try:
            _check_kind(folder, _read_manifest(folder), kind)
        except DamagedError:
            pass
        except CheckpointError as error:
            raise CheckpointError(f"will not overwrite {folder}, so save elsewhere. {error}") from error


def _sweep(folder: Path) -> None:
    """Deletes embank's files that the manifest does not name. What stays is left for the next save."""
    with contextlib.suppress(OSError, CheckpointError):
        used = _names(_read_manifest(folder)) if os.path.lexists(folder / NAME) else set()
        if unused := set(filter(_OWN_FILE.fullmatch, os.listdir(folder))) - used:
            sync_folder(folder)  # or a power cut could bring back a manifest that needs them
            for name in unused:
                with contextlib.suppress(OSError):
                    (folder / name).unlink()


def _open(path: Path) -> FileIO:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise DamagedError(path, "it is not a regular file")
    return FileIO(path)


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{failure}: {error}") from error
