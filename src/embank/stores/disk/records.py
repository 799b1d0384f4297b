"""An open disk store: the writer's lock, its log of segments, and commits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from embank._util.files import FileLock, explained, make_folder, sync_file, sync_folder, total_size
from embank.errors import LostRowsError, StoreError, UsageError
from embank.formats.atomic_dir import AtomicDir
from embank.formats.folder import SEGMENTS
from embank.formats.manifest import SegmentEntry
from embank.protocols import Size
from embank.stores.disk import MANIFEST, OWN_FILE, Commit, damaged, read_commit
from embank.stores.disk.log import Compactor, Segment, SegmentLog, checked_keys, new_name, read_keys
from embank.stores.disk.snapshots import link_segments, purged_segments

_LOCK = "embank-store.lock"


class DiskRecords:
    """The `Records` of a `Disk` store. It holds the folder's lock until it is closed or garbage-collected.

    Segments are indexed at first use, so a damaged store can still be restored or cleared.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._dir = AtomicDir(path / MANIFEST, path / SEGMENTS, OWN_FILE)
        self._log: SegmentLog | None = None
        self._compactor: Compactor | None = None
        self._unsaved: set[Path] = set()  # segments whose fsync has failed
        with explained(f"cannot open a store at {path}", StoreError):
            self._lock = _lock_folder(path)
            try:
                self._recover()
            except BaseException:
                self._lock.release()
                raise

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._opened().read(keys, out)

    @property
    def reads_overlap(self) -> bool:
        """Whether any number of threads may `read` now, also beside a `write` of other keys."""
        return self._log is not None

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        log = self._opened()
        keys = checked_keys(keys, records)
        done = 0
        assert self._compactor
        with explained(f"cannot write to {self.path}", StoreError):
            self._check_in_place()
            while done < len(keys):
                count = log.append(keys[done:], records[done:])
                self._compactor.wrote(count, records.shape[1])
                done += count

    def keys(self) -> Iterator[np.ndarray]:
        return self._opened().keys()

    def commit(self, note: bytes, undoable: bool = False) -> None:
        """An `undoable` commit keeps the files of the one before it, for `undo_commit`."""
        previous = self._last._replace(previous=None) if undoable and isinstance(self._last, Commit) else None
        log = self._opened()
        assert self._compactor
        with explained(f"cannot commit to {self.path}", StoreError):
            self._check_in_place()
            self._compactor.before_commit()
            segments = log.sealed()
            for segment in segments:
                if not segment.committed:
                    self._sync(segment)
                    segment.committed = True
            entries = [segment.entry for segment in segments if segment.entry]
            self._write_manifest(Commit(entries, bytes(note), previous))
        self._sweep()

    def undo_commit(self) -> bool:
        """Goes back to the commit before the last, if it still can."""
        if previous := self._last_commit().previous:
            with explained(f"cannot commit to {self.path}", StoreError):
                self._write_manifest(previous)
            self._use(None)
            self._sweep()
        return previous is not None

    def note(self) -> bytes | None:
        return self._last_commit().note

    def clear(self) -> None:
        self._check_open()
        self._use(SegmentLog(self._dir.files, []))

    def purge(self, keys: np.ndarray) -> None:
        """Commits new segments in place of those that have these keys or any replaced record, and deletes the old."""
        entries = purged_segments(self._opened(), keys)
        with explained(f"cannot purge {self.path}", StoreError):
            self._write_manifest(Commit(entries, self.note()))
            self._use(None)
            for name in self._dir.own_files() - {entry["name"] for entry in entries}:
                (self._dir.files / name).unlink()  # a sweep would pass over a failure
            sync_folder(self._dir.files)

    def close(self) -> None:
        if self._lock.release.alive:
            self._use(None)
            self._lock.release()

    def size(self) -> Size:
        """The bytes are those of the files, so replaced records count until they are compacted away."""
        log, size = self._log, 0
        with suppress(OSError):
            size = total_size(self._dir.files.iterdir())
        return Size(log.live_rows() if log else None, size)

    def segments(self) -> dict[Path, SegmentEntry]:
        """The files of the last commit, oldest first. They never change, and they stay until the next commit."""
        return {self._dir.files / entry["name"]: entry.copy() for entry in self._last_commit().segments}

    def snapshot(self, folder: Path) -> list[SegmentEntry]:
        """Hard-links or copies the files of the last commit into `folder`, keeping those that it has already."""
        entries = list(self.segments().values())
        link_segments(self._dir.files, entries, Path(folder))
        return entries

    def restore(self, folder: Path, entries: Sequence[SegmentEntry], note: bytes | None = None) -> None:
        """Makes these segments of `folder` the store's whole content, and commits that if there is a `note`.

        It checks their keys but not their rows.
        """
        self._check_open()
        for entry in entries:
            read_keys(Path(folder), entry)
        link_segments(Path(folder), entries, self._dir.files, distrust=True)
        entries = [entry.copy() for entry in entries]
        if note is not None:
            with explained(f"cannot commit to {self.path}", StoreError):
                self._write_manifest(Commit(entries, bytes(note)))
        self._use(SegmentLog(self._dir.files, entries) if note is None else None)
        self._sweep(entries)

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"the open store at {self.path} cannot be copied or pickled, as it has one writer only")

    def _recover(self) -> None:
        """Finds the last commit, and deletes what a crash has left beside it."""
        self._last = read_commit(self._dir.manifest)
        make_folder(self._dir.files)
        if self._last is None and not any(name.endswith(".rows") for name in self._dir.own_files()):
            self._write_manifest(Commit([], None))  # from here on, a missing manifest is damage
        self._sweep()

    def _last_commit(self) -> Commit:
        self._check_open()
        if not isinstance(self._last, Commit):
            raise damaged(self._dir.manifest, self._last or "it is missing")
        return self._last

    def _write_manifest(self, commit: Commit) -> None:
        def remember() -> None:
            self._last = commit

        self._check_in_place()
        self._dir.commit(commit.encode(), new_name("tmp"), on_rename=remember)

    def _sweep(self, in_use: Sequence[SegmentEntry] = ()) -> None:
        if isinstance(self._last, Commit):  # beside a damaged manifest, all files stay
            kept = self._last.segments + (self._last.previous.segments if self._last.previous else [])
            self._dir.sweep({entry["name"] for entry in [*kept, *in_use]})

    def _check_open(self) -> None:
        if not self._lock.release.alive:
            raise StoreError(f"the store at {self.path} is closed, or belongs to the process that this was forked from")

    def _check_in_place(self) -> None:
        if not self._lock.is_in_place():
            raise LostRowsError(f"{self.path} was removed or replaced while it was open")

    def _opened(self) -> SegmentLog:
        self._check_open()
        log = self._log
        if not log:
            log = SegmentLog(self._dir.files, self._last_commit().segments)
            self._use(log)
        return log

    def _use(self, log: SegmentLog | None) -> None:
        old = self._log
        self._log, self._compactor = log, Compactor(log) if log else None
        if old:
            old.abandon()

    def _sync(self, segment: Segment) -> None:
        # After a failure the OS may forget the pages that it could not write, and call the next try a success.
        if segment.path in self._unsaved:
            raise StoreError(f"{segment.path} could not be saved: reopen the store, or load a checkpoint")
        try:
            sync_file(segment.path)
        except OSError:
            self._unsaved.add(segment.path)
            raise


def _lock_folder(path: Path) -> FileLock:
    make_folder(path)
    try:
        return FileLock(path / _LOCK)
    except BlockingIOError:
        raise StoreError(
            f"{path} is in use by another writer: close() the other module, even if you no longer use it, or use "
            "another path"
        ) from None
