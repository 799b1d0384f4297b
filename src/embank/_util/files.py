"""Helpers for files and folders, above all the steps that make them outlast a power cut."""

import contextlib
import fcntl
import os
import re
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any

from embank._util.threads import reset_after_fork
from embank.errors import ConfigError

_URL = re.compile(r"\w[\w+.-]+:/")  # a Path leaves one slash of "://"


def local_path(path: str | os.PathLike[str], what: str = "the path") -> Path:
    """A path that the user gave, with `~` expanded. No message repeats a URL, which may hold a password."""
    if _URL.match(text := os.fsdecode(path)):
        raise ConfigError(f"{what} must be a local file or folder, not a URL")
    if (expanded := os.path.expanduser(text)) != text and os.path.lexists(text):
        raise ConfigError(f"{text} could mean {expanded}, or {os.path.abspath(text)}, which exists: give the full path")
    return Path(expanded)


@contextlib.contextmanager
def explained(failure: str, kind: type[Exception]) -> Iterator[None]:
    """Turns an error of the OS into one of `kind`, whose message starts with `failure`."""
    try:
        yield
    except kind:
        raise
    except OSError as error:
        raise kind(f"{failure}: {error}") from error


def open_regular(path: Path, damaged: Callable[[Path, str], Exception]) -> FileIO:
    """Opens a file to read it. For anything else it raises `damaged(path, problem)`: a pipe would wait for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise damaged(path, "it is not a regular file")
    return FileIO(path)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[FileIO]:
    with FileIO(path, "x") as file:
        yield file
        os.fsync(file.fileno())


def write_all(file: Any, data: Any) -> None:
    """A file without a buffer may take only some of the bytes in one call."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    if hasattr(os, "O_DIRECTORY"):
        sync_file(folder)


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def total_size(paths: Iterable[Path]) -> int:
    """The bytes in these files. One that a writer has deleted meanwhile counts as empty."""
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


class FileLock:
    """An exclusive lock on a file, until it is released or dropped. Raises BlockingIOError if another has it.

    It ends with the process, however that ends, and no forked child keeps it.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, _unlock, self._descriptor)
        self.release.atexit = False  # other exit handlers may still write
        reset_after_fork(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self.release()
            raise

    def after_fork(self) -> None:
        """Closes the child's copy, which leaves the parent's lock as it is."""
        if self.release.detach():
            os.close(self._descriptor)

    def is_in_place(self) -> bool:
        """False once the file was removed or replaced, as it then keeps nobody out."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked a moment ago may still share the descriptor
    os.close(descriptor)
