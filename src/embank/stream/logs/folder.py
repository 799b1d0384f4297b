"""A log in a folder: a subfolder for each partition, and in it a file for each message.

A file is whole before the commit pointer names it, so a killed publisher leaves nothing that a replica would read.
"""

import contextlib
import os
import re
import time
from io import FileIO
from pathlib import Path

import numpy as np

from embank._util.files import FileLock, make_folder, open_regular, sync_file, sync_folder
from embank._util.threads import new_lock
from embank.errors import StreamError
from embank.stream.logs import PARTITION, CommitResult
from embank.stream.message import MAX_BYTES

HEAD, LOCK, ASKED, PREFIX = "embank-log.head", "embank-log.lock", "embank-log.asked", "embank-"

_MESSAGE = re.compile(r"([0-9]{20})-[0-9]{10}")
_RANK = re.compile(f"{PREFIX}rank-([1-9][0-9]*)")
_LONGEST_POINTER = 4096
_PAUSE = 0.004  # seconds between looks at the commit pointer


class FolderLog:
    """`StreamLog` in a folder, whose publisher holds a file lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._lock: FileLock | None = None
        self._acquiring, self._syncing = new_lock(), new_lock()
        self._unsynced: set[tuple[int, Path]] = set()  # with their versions

    def __str__(self) -> str:
        return str(self._path)

    def of_rank(self, rank: int) -> "FolderLog":
        return FolderLog(self._path / f"{PREFIX}rank-{rank}" if rank else self._path)

    def other_ranks(self) -> set[int]:
        return {int(found[1]) for found in map(_RANK.fullmatch, os.listdir(self._path)) if found}

    def pointer(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), _opened(self._path / HEAD) as file:
            return os.pread(file.fileno(), _LONGEST_POINTER, 0)
        return b""

    def wait(self, pointer: bytes, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with _opened(self._path / HEAD) as file:  # once, so that each look takes the GIL from lookups only briefly
            while os.pread(file.fileno(), _LONGEST_POINTER, 0) == pointer and time.monotonic() < deadline:
                time.sleep(_PAUSE)

    def read(self, partition: str, version: int, part: int) -> np.ndarray | None:
        with contextlib.suppress(FileNotFoundError), _opened(self._file(partition, version, part)) as file:
            data, done = np.empty(min(os.fstat(file.fileno()).st_size, MAX_BYTES), np.uint8), 0
            while done < len(data) and (count := file.readinto(data.data[done:])):
                done += count
            return data[:done]
        return None

    def request_snapshot(self) -> None:
        (self._path / ASKED).touch()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def acquire(self) -> None:
        with self._acquiring:
            if not (self._lock and self._lock.is_in_place()):
                make_folder(self._path)
                try:
                    self._lock = FileLock(self._path / LOCK)
                except BlockingIOError:
                    raise StreamError("it has another publisher. Close that one, or use another folder") from None

    def append(self, partition: str, version: int, part: int, data: np.ndarray) -> None:
        self.acquire()
        path = self._file(partition, version, part)
        if part == 0 or not path.parent.is_dir():
            path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(data.data)
        self._unsynced.add((version, path))

    def commit(self, pointer: bytes, expected: bytes) -> CommitResult:
        self.acquire()
        if (found := self.pointer()) != pointer:
            if found != expected:
                return CommitResult(False)
            # In place, within one sector. To rename over a file makes ext4 write to the disk first.
            with open(os.open(self._path / HEAD, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
                file.write(pointer)
                if len(found) > len(pointer):
                    file.truncate()
        with contextlib.suppress(FileNotFoundError):
            (self._path / ASKED).unlink()
            return CommitResult(True, True)
        return CommitResult(True)

    def sync(self, since: int) -> None:
        with self._syncing:
            due = sorted(entry for entry in self._unsynced.copy() if entry[0] >= since)
            for path in (*(path for _, path in due), *{path.parent for _, path in due}, self._path / HEAD):
                with contextlib.suppress(FileNotFoundError):  # trimmed since
                    sync_file(path)
            sync_folder(self._path)
            self._unsynced.difference_update(due)

    def partitions(self) -> list[str]:
        names = (name.removeprefix(PREFIX) for name in os.listdir(self._path) if name.startswith(PREFIX))
        return list(filter(PARTITION.fullmatch, names))

    def count(self, partition: str) -> int:
        return len(self._messages(partition))

    def trim(self, partition: str, before: int | None = None) -> None:
        self.acquire()
        for version, path in self._messages(partition):
            if before is None or version < before:
                path.unlink(missing_ok=True)
                self._unsynced.discard((version, path))
        if before is None:
            with contextlib.suppress(OSError):  # someone has put a file of their own in it
                (self._path / (PREFIX + partition)).rmdir()

    def _messages(self, partition: str) -> list[tuple[int, Path]]:
        folder = self._path / (PREFIX + partition)
        names = os.listdir(folder) if folder.is_dir() and not folder.is_symlink() else []
        return [(int(found[1]), folder / found[0]) for found in map(_MESSAGE.fullmatch, names) if found]

    def _file(self, partition: str, version: int, part: int) -> Path:
        return self._path / f"{PREFIX}{partition}/{version:020}-{part:010}"


def _opened(path: Path) -> FileIO:
    return open_regular(path, lambda path, problem: StreamError(f"cannot open {path}: {problem}"))
