"""A checkpoint's or a quantized model's folder: saving it atomically, and opening it without a lock."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from embank._util.files import explained, make_folder, new_file, open_regular
from embank.errors import CheckpointError
from embank.formats.atomic_dir import AtomicDir
from embank.formats.manifest import (
    MAX_BYTES,
    NAME,
    DamagedError,
    FileEntry,
    Manifest,
    StoreEntry,
    parse,
    render,
    writer_of,
)
from embank.formats.tensor_file import BlockThreadPool, SharedFile, TensorFile, entries_of, write_tensors

StrPath = str | os.PathLike[str]

# A disk store's segments have a folder of their own, so that its sweep spares a checkpoint saved at the same path.
SEGMENTS = "embank-segments"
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
    manifest["files"] = {role: {"name": _new_name(role), "tensors": entries_of(own)} for role, own in tensors.items()}
    render(manifest)  # refuses one that is too large, before anything is written
    with replacing(folder := Path(path), manifest["kind"]):
        manifest["files"] = write_files(folder, tensors)
        if add_stores:
            manifest["stores"] = add_stores(folder)
        seal(folder, manifest)


@contextlib.contextmanager
def replacing(folder: Path, kind: str) -> Iterator[None]:
    """A context in which no other save runs. Files that it adds are deleted at its end, unless they were sealed."""
    with explained(f"cannot save to {folder}", CheckpointError):
        if folder.resolve().name == SEGMENTS:
            raise CheckpointError(f"cannot save to {folder}: a disk store keeps its rows in a folder of that name")
        make_folder(folder)
        with FileLock(folder / _LOCK):
            _check_replaceable(folder, kind)
            _sweep(folder)
            try:
                yield
            finally:
                _sweep(folder)


def write_files(folder: Path, tensors: Mapping[str, Mapping[str, Tensor]]) -> dict[str, FileEntry]:
    files: dict[str, FileEntry] = {}
    number = os.urandom(8)
    with BlockThreadPool() as workers:
        for role, own in tensors.items():
            with new_file(folder / (name := _new_name(role, number))) as file:
                files[role] = {"name": name, "tensors": write_tensors(file, own, workers)}
    return files


def seal(folder: Path, manifest: Manifest) -> None:
    """Commits `manifest`. Its files must be in the folder already."""
    if missing := sorted(_names(manifest) - set(os.listdir(folder))):
        raise CheckpointError(f"cannot save to {folder}: {missing[0]} is not there. All ranks must share the folder")
    _atomic_dir(folder).commit(render(manifest), f"embank-{os.urandom(8).hex()}-manifest.tmp")


def _atomic_dir(folder: Path) -> AtomicDir:
    return AtomicDir(folder / NAME, folder, _OWN_FILE)


def _new_name(role: str, number: bytes = bytes(8)) -> str:
    return f"embank-{number.hex()}-{writer_of(role)[0]}.safetensors"


@contextlib.contextmanager
def opened(
    path: StrPath, kind: str | None = None, roles: Collection[str] | None = None
) -> Iterator[tuple[Manifest, dict[str, TensorFile]]]:
    """Opens the manifest, and its files by role. It takes no lock: an open file outlives the save that deletes it."""
    folder = Path(path)
    with explained(f"cannot read {folder}", CheckpointError), BlockThreadPool() as workers:
        while True:
            manifest = _read_manifest(folder)
            _check_kind(folder, manifest, kind)
            entries = {r: entry for r, entry in manifest["files"].items() if roles is None or writer_of(r)[0] in roles}
            with contextlib.ExitStack() as stack:
                try:
                    files = {
                        role: stack.enter_context(open_regular(folder / e["name"], DamagedError))
                        for role, e in entries.items()
                    }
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
        with open_regular(folder / NAME, DamagedError) as file:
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
        _atomic_dir(folder).sweep(used)
