"""The file behind `embank.init.FromFile`: its fingerprint, finding it again, and reading its rows in place."""

import copy
import os
import resource
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from embank._util.threads import thread_count
from embank.errors import ConfigError, PretrainedFileError, RangeError
from embank.formats.matrix_files import MappedMatrix, map_matrices
from embank.init import FromFile
from embank.kernels import cpu
from embank.kernels.arrays import prefix_sums
from embank.table import DTYPES, Table

SEARCH_PATH = "EMBANK_PRETRAINED_PATH"

# Part of the format: a larger table's fingerprint is of evenly spaced rows, which take about `_SAMPLE_BYTES`.
HASHED_WHOLE, _SAMPLE_BYTES, _MAX_SAMPLES = 128 << 20, 4 << 20, 1024
_WARM_STEP, _COLD_STEP = 1024, 4096  # rows between looks at the disk's counters
_ROWS_PER_DISK_READ = 96  # about as many needless requests as one wait for the disk costs

_last_seen: dict[str, tuple[str, tuple[str, ...]]] = {}  # by fingerprint, where this process has opened it


class FileMatrix:
    """The rows of one or more mapped tensors, one after another. Any thread may read them."""

    def __init__(self, parts: Sequence[MappedMatrix]) -> None:
        self.parts, self.dim, self.dtype = parts, parts[0].dim, parts[0].dtype
        if other := next((part for part in parts if (part.dim, part.dtype) != (self.dim, self.dtype)), None):
            raise PretrainedFileError(f"the tensors of one table need one dim and dtype, but {other.path} has others")
        bounds, self._width = prefix_sums(np.array([len(part.rows) for part in parts])), parts[0].rows.shape[1]
        self.rows, self._starts = int(bounds[-1]), bounds[:-1]
        self._origins = np.array([part.rows.ctypes.data for part in parts]) - self._starts * self._width
        self._is_cold = True

    @property
    def is_sampled(self) -> bool:
        return self.rows * self._width > HASHED_WHOLE

    def fingerprint(self) -> str:
        """It follows from the rows alone, and not from their files' format, names or division."""
        digest = xxhash.xxh3_128(f"{self.rows} {self.dim} {DTYPES.index(self.dtype)}".encode())
        rows = np.arange(count := min(_MAX_SAMPLES, _SAMPLE_BYTES // self._width + 2) if self.is_sampled else self.rows)
        if self.is_sampled:
            rows = rows * (self.rows - 1) // (count - 1)
        step = _SAMPLE_BYTES // self._width + 1
        for start in range(0, count, step):
            digest.update(self.read(rows[start : start + step]).data)
        return digest.hexdigest()

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A uint8 matrix with these int64 rows, all of which it has."""
        from embank.stores.pretrained.kernels import gather  # it needs Numba

        numbers = self._starts.searchsorted(rows, "right") - 1
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            if self.parts[number].was_changed():
                raise PretrainedFileError(f"{self.parts[number].path} was changed while a table was reading it")
        addresses = self._origins[numbers] + rows * self._width
        values = np.empty((len(rows), width := self._width), np.uint8)
        kernel, source, target = cpu.entry(gather), addresses.ctypes.data, values.ctypes.data
        done, disk_reads = 0, _disk_reads()
        while count := min(len(rows) - done, _COLD_STEP if self._is_cold else _WARM_STEP):
            kernel(source + 8 * done, count, width, target + width * done, int(self._is_cold), thread_count())
            done, before, disk_reads = done + count, disk_reads, _disk_reads()
            self._is_cold = (disk_reads - before) * _ROWS_PER_DISK_READ > count
        return values


def _disk_reads() -> int:
    """How often this thread has waited for a page, plus the 4 KiB blocks that it has had the OS read."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_majflt + usage.ru_inblock // 8


@dataclass(unsafe_hash=True)
class PretrainedFile:
    """How stores, checkpoints and streams name a pretrained table. It is opened at first use, and a copy is not open.

    Attributes:
        path: Where it was last found, as `keys` are.
        stamp: If the fingerprint is of samples: hashes of the machine and paths where it was found, and of the files'
            times of change. Those tell a file that was rewritten in place, whichever of its rows differ.
    """

    fingerprint: str
    path: str = field(compare=False)
    keys: tuple[str, ...] = field(compare=False)
    stamp: tuple[str, ...] = field(compare=False)
    _matrix: FileMatrix | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, path: str, keys: Sequence[str]) -> "PretrainedFile":
        """Whatever is there now, open."""
        matrix = FileMatrix(map_matrices(Path(path), keys))
        place = socket.gethostname(), [str(part.path) for part in matrix.parts]
        stamp = (place, [part.status.st_mtime_ns for part in matrix.parts]) if matrix.is_sampled else ()
        hashes = tuple(xxhash.xxh3_64_hexdigest(ascii(one).encode()) for one in stamp)
        found = cls(matrix.fingerprint(), path, tuple(keys), hashes, matrix)
        _last_seen[found.fingerprint] = found.path, found.keys
        return found

    def encode(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, "path": self.path, "keys": [*self.keys], "stamp": [*self.stamp]}

    @classmethod
    def decode(cls, fields: Any) -> "PretrainedFile":
        """The inverse of `encode`. It raises ValueError, TypeError or LookupError for nonsense."""
        file = cls(fields["fingerprint"], fields["path"], tuple(fields["keys"]), tuple(fields["stamp"]))
        texts = file.fingerprint, file.path, *file.keys, *file.stamp
        if file.encode() != fields or not all(isinstance(text, str) for text in texts):
            raise ValueError("an impossible pretrained file")
        return file

    def difference(self, found: "PretrainedFile") -> str | None:
        """Why `found` cannot be trusted to have the same rows, if it cannot."""
        if found.fingerprint != self.fingerprint:
            return f"{found.path} has changed" if found.path == self.path else f"{found.path} has other rows"
        if found.stamp[:1] == self.stamp[:1] and found.stamp != self.stamp:
            return f"{found.path} was written again (if its rows are surely the same, give it another name)"
        return None

    def open(self) -> FileMatrix:
        """Finds the file, here or where it has moved, and checks that it is the same."""
        if self._matrix:
            return self._matrix
        problems = []
        for path, keys in dict.fromkeys(self._places()):
            try:
                problem = self.difference(found := self.at(path, keys))
            except PretrainedFileError as error:
                problem = str(error)
            if not problem:
                self.path, self.keys, self.stamp, self._matrix = found.path, found.keys, found.stamp, found._matrix
                return found.open()
            problems.append(problem)
        raise PretrainedFileError(
            f"a table needs the pretrained rows that were in {self.path}, but {', and '.join(problems)}. Put the "
            f"original back. If it has moved, give its new path to FromFile, or in the variable {SEARCH_PATH}"
        )

    def weights(self, rows: np.ndarray, dim: int, dtype: int) -> np.ndarray:
        """The bytes of rows that the file has, in the dtype with this index."""
        matrix = self.open()
        if matrix.dim != dim:
            raise PretrainedFileError(f"the rows of {self.path} have dim {matrix.dim}, and a table needs {dim}")
        values = matrix.read(rows)
        if matrix.dtype == DTYPES[dtype]:
            return values
        converted = np.empty((len(rows), dim * DTYPES[dtype].itemsize), np.uint8)
        # torch would start a team of threads, which a background thread must not.
        if cpu.encode_rows(torch.from_numpy(values).view(matrix.dtype), dtype, torch.from_numpy(converted)):
            raise RangeError(f"{self.path} has NaN, or values that {DTYPES[dtype]} cannot hold: use {matrix.dtype}")
        return converted

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fingerprint, self.path, self.keys, self.stamp)

    def _places(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        yield self.path, self.keys
        if self.fingerprint in _last_seen:
            yield _last_seen[self.fingerprint]
        for place in filter(None, os.environ.get(SEARCH_PATH, "").split(os.pathsep)):
            inside = os.path.join(place := os.path.abspath(os.path.expanduser(place)), os.path.basename(self.path))
            yield inside if os.path.exists(inside) else place, self.keys


def pinned(table: Table) -> Table:
    """The declaration, with its `FromFile` checked and tied to the rows that its path has now."""
    if not isinstance(init := table.init, FromFile) or init.file:
        return table
    matrix = (file := PretrainedFile.at(os.fspath(init.path), init.keys)).open()
    if matrix.dim != table.dim:
        raise ConfigError(f"table {table.name!r} has dim {table.dim}, but {init.path} has {matrix.rows} x {matrix.dim}")
    object.__setattr__(init := copy.copy(init), "file", copy.copy(file))
    return replace(table, init=init)
