"""Helpers for files and folders, above all the steps that make them outlast a power cut."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any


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
