"""Segment files outside a store, as a checkpoint keeps them. A snapshot is a folder and a list of entries."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from embank._util.files import explained, make_folder, sync_file, sync_folder
from embank.errors import StoreError
from embank.formats.manifest import SegmentEntry
from embank.kernels.cpu.index import MISSING, Index
from embank.stores.disk.log import (
    MOST_BYTES,
    MOST_ROWS,
    SegmentLog,
    SegmentWriter,
    checked_keys,
    cost_of,
    new_name,
    path_of,
    verify,
)
from embank.stores.metadata import chunks


class Snapshot:
    """Read-only `Records` over a snapshot. It takes no lock, and it keeps working if its files are deleted.

    With `later`, it opens and indexes them only at `open`.
    """

    def __init__(
        self, folder: Path, entries: Sequence[SegmentEntry], note: bytes | None = None, later: bool = False
    ) -> None:
        self._folder, self._entries, self._note = Path(folder).absolute(), list(entries), note
        self._log: SegmentLog | None = None
        if not later:
            self.open()

    def open(self) -> None:
        self._log = self._log or SegmentLog(self._folder, self._entries, inherited=True)

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._opened().read(keys, out)

    def keys(self) -> Iterator[np.ndarray]:
        return self._opened().keys()

    def verify(self) -> None:
        verify_segments(self._folder, self._entries)

    def note(self) -> bytes | None:
        return self._note

    def close(self) -> None:
        self._log = None

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise StoreError(f"the snapshot in {self._folder} is read-only")

    write = commit = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._folder, self._entries, self._note)

    def _opened(self) -> SegmentLog:
        if not (log := self._log):
            raise StoreError(f"the snapshot in {self._folder} is closed")
        return log


def verify_segments(folder: Path, entries: Iterable[SegmentEntry]) -> None:
    """Reads every byte, and raises a `StoreError` that names the first damaged file."""
    for entry in entries:
        verify(Path(folder), entry)


def write_segments(folder: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[SegmentEntry]:
    """Makes a snapshot from batches of keys and records. Widths may vary, and no key may come twice."""
    folder, entries = Path(folder), list[SegmentEntry]()
    filling: dict[int, SegmentWriter] = {}

    def seal(width: int) -> None:
        writer = filling.pop(width)
        entries.append(writer.seal(writer.keys[: writer.rows]))
        sync_file(writer.path)

    with _adding_to(folder) as added:
        for keys, records in batches:
            keys, width = checked_keys(keys, records), records.shape[1]
            while len(keys):
                if not (writer := filling.get(width)):
                    writer = SegmentWriter(folder, width, min(MOST_BYTES // cost_of(width) + 1, MOST_ROWS))
                    filling[width] = writer
                    added.append(writer.path)
                count = writer.append(keys, records)
                keys, records = keys[count:], records[count:]
                if writer.rows == writer.capacity:
                    seal(width)
        for width in list(filling):
            seal(width)
    return entries


def purged_segments(log: SegmentLog, unwanted: np.ndarray) -> list[SegmentEntry]:
    """A snapshot in the log's folder with no replaced entry, and none for the keys `unwanted`. The log stays as it is.

    A segment that has neither is kept, so that checkpoints go on sharing it.
    """
    clean, dropped = list[SegmentEntry](), Index()
    dropped.put(unwanted, np.zeros_like(unwanted))

    def rest() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for segment in log.sealed():
            keys = log.live_keys(segment)
            keys = keys[dropped.find(keys) == MISSING]
            if segment.entry and len(keys) == log.sealed_rows(segment):
                clean.append(segment.entry)
                continue
            for span in chunks(len(keys), segment.width):
                records = np.empty((span.stop - span.start, segment.width), np.uint8)
                log.read(keys[span], records)
                yield keys[span], records

    return write_segments(log.folder, rest()) + clean


def link_segments(source: Path, entries: Iterable[SegmentEntry], target: Path, distrust: bool = False) -> None:
    """Gives `target` each file, as a hard link or else a copy. With `distrust`, a copy that it has is read first."""
    with _adding_to(target) as added:
        for entry in entries:
            original, path = path_of(source, entry), path_of(target, entry)
            if not path.exists():
                added.append(path)
            elif path.samefile(original) or _is_whole(target, entry, distrust):
                continue
            added.append(draft := target / new_name("tmp"))
            try:
                os.link(original, draft)
            except OSError:  # another file system, or one without links
                shutil.copyfile(original, draft)
            sync_file(draft)
            draft.replace(path)


def _is_whole(folder: Path, entry: SegmentEntry, distrust: bool) -> bool:
    if distrust:
        try:
            verify(folder, entry)
        except StoreError:
            return False
    return path_of(folder, entry).stat().st_size == entry["size"]


@contextlib.contextmanager
def _adding_to(folder: Path) -> Iterator[list[Path]]:
    """A context with a list for the files that are added to `folder`. After an error, they are deleted."""
    added: list[Path] = []
    try:
        with explained(f"cannot write segments to {folder}", StoreError):
            make_folder(folder)
            yield added
            sync_folder(folder)
    except BaseException:
        for path in added:
            with contextlib.suppress(OSError):
                path.unlink()
        raise
