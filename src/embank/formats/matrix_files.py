"""Finds a matrix in files that other programs wrote: safetensors files, folders of those, and NumPy's .npy."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from embank._util.files import open_regular
from embank.errors import PretrainedFileError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NPY_DTYPES = {"<f4": "F32", "<f2": "F16", "|V2": "BF16"}  # NumPy saves the bfloat16 of ml_dtypes as two raw bytes
_NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 100_000_000  # bytes, as in the safetensors library
_INDEX = ".safetensors.index.json"


class MappedMatrix(NamedTuple):
    """One tensor's rows, mapped read-only. `status` is that of its file when it was mapped."""

    path: Path
    status: os.stat_result
    dtype: torch.dtype
    rows: np.ndarray  # a uint8 matrix

    @property
    def dim(self) -> int:
        return self.rows.shape[1] // self.dtype.itemsize

    def was_changed(self) -> bool:
        """Whether the file was written to since. A map outlasts its file's being moved, replaced or deleted."""
        try:
            now, then = os.stat(self.path), self.status
        except OSError:
            return False
        return os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


def map_matrices(path: Path, keys: Sequence[str]) -> list[MappedMatrix]:
    """The tensors `keys` at `path`, or without any keys the only matrix there. It reads headers and no rows."""
    with _reading(path):
        files = _files_by_key(path)
    if not keys and len(files) != 1:
        raise PretrainedFileError(f"{path} has {len(files)} tensors, so give a key: {_some(files)}")
    wanted: dict[Path, list[str]] = {}
    for key in keys or files:
        if key not in files:
            raise PretrainedFileError(f"{path} has no tensor {key!r}: it has {_some(files, key)}")
        if len(files[key]) > 1:
            raise PretrainedFileError(f"both {files[key][0]} and {files[key][1]} have {key!r}: name one file")
        wanted.setdefault(files[key][0], []).append(key)
    found = {key: matrix for file, own in wanted.items() for key, matrix in zip(own, _map(file, own), strict=True)}
    return [found[key] for key in keys or files]


def _files_by_key(path: Path) -> dict[str, list[Path]]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if len(indexes := [file for file in files if file.name.endswith(_INDEX)]) == 1:
        with _open(indexes[0]) as index:
            return {key: [indexes[0].parent / name] for key, name in json.load(index)["weight_map"].items()}
    found: dict[str, list[Path]] = {}
    for file in files:
        if file == path or file.suffix == ".safetensors":
            with _reading(file), _open(file) as opened:
                for key in _header(opened)[0]:
                    found.setdefault(key, []).append(file)
    return found


def _header(file: FileIO) -> tuple[dict[str, Any], int]:
    """The entries of a safetensors header, and where the data starts. The one array of a .npy has the key ""."""
    if (start := file.read(8)).startswith(_NPY_MAGIC):
        read = np.lib.format.read_array_header_1_0 if start[6] == 1 else np.lib.format.read_array_header_2_0
        shape, is_transposed, dtype = read(file)
        if is_transposed:
            raise ValueError("it is in Fortran order: save numpy.ascontiguousarray of it")
        entry = {"dtype": _NPY_DTYPES.get(dtype.str, str(dtype)) if not dtype.names else str(dtype), "shape": shape}
        return {"": entry | {"data_offsets": [0, dtype.itemsize * int(np.prod(shape))]}}, file.tell()
    if not 2 <= (size := int.from_bytes(start, "little")) <= _MAX_HEADER:
        raise ValueError("it is neither a safetensors file nor a .npy")
    return {key: entry for key, entry in json.loads(file.read(size)).items() if key != "__metadata__"}, 8 + size


def _map(path: Path, keys: Sequence[str]) -> Iterator[MappedMatrix]:
    with _reading(path), _open(path) as file:
        status, (entries, start) = os.fstat(file.fileno()), _header(file)
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        pages.madvise(mmap.MADV_RANDOM)  # a row costs its own pages, not their neighbours too
        for key in keys:
            entry, name = entries[key], repr(key) if key else "its array"
            shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise ValueError(f"{name} is {entry['dtype']}, and not float32, float16 or bfloat16")
            if len(shape) != 2 or min(shape) < 1:
                raise ValueError(f"{name} has shape {shape}, which is no table's")
            if first < 0 or end - first != shape[0] * shape[1] * dtype.itemsize or start + end > len(pages):
                raise ValueError(f"{name} does not fit its {len(pages):,} bytes, so it is damaged or was cut short")
            rows = np.frombuffer(pages, np.uint8, end - first, start + first).reshape(shape[0], -1)
            yield MappedMatrix(path, status, dtype, rows)


def _open(path: Path) -> FileIO:
    return open_regular(path, lambda _, problem: ValueError(problem))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PretrainedFileError:
        raise
    except FileNotFoundError:
        raise PretrainedFileError(f"{path} is missing") from None
    except (OSError, ValueError) as error:
        raise PretrainedFileError(f"cannot read {path}: {error}") from None
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError) as error:
        raise PretrainedFileError(f"cannot read {path}: its header is malformed ({error!r})") from None


def _some(keys: Sequence[str] | dict[str, Any], like: str = "") -> str:
    """A few keys for a message, the likeliest first."""
    if list(keys) in ([], [""]):
        return "one array, which needs no key" if keys else "none"
    ranked = sorted(keys, key=lambda key: (not (like and like in key), "emb" not in key.lower()))
    return ", ".join(map(repr, ranked[:5])) + f" and {len(ranked) - 5} more" * (len(ranked) > 5)
