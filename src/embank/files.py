"""Helpers for files and folders, above all the steps that make them outlast a power cut."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[FileIO]:
    with FileIO(path, "x") as file:
        yield file
        os.fsync(file.fileno())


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
