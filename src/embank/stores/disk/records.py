"""An open disk store."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from embank._util.files import explained, sync_file, total_size
from embank.errors import StoreError, UsageError
from embank.formats.manifest import SegmentEntry
from embank.protocols import Size
from embank.stores.disk.compaction import Compactor
from embank.stores.disk.folder import Commit, Folder
from embank.stores.disk.log import Log, Segment
from embank.stores.disk.segment import checked_keys, read_keys
from embank.stores.disk.snapshots import link_segments


class DiskRecords:
    """`Records` on disk. Segments are indexed at first use, so a damaged store can still be restored or cleared."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explained(f"cannot open a store at {path}", StoreError):
            self._folder = Folder(path)
        self._log: Log | None = None
        self._compactor: Compactor | None = None
        self._unsaved: set[Path] = set()

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._opened().read(keys, out)

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        log, keys, done = self._opened(), checked_keys(keys, records), 0
        assert self._compactor
        with explained(f"cannot write to {self.path}", StoreError):
            while done < len(keys):
                count = log.append(keys[done:], records[done:])
                self._compactor.wrote(count, records.shape[1])
                done += count

    def keys(self) -> Iterator[np.ndarray]:
        return self._opened().keys()

    def commit(self, note: bytes) -> None:
        log = self._opened()
        assert self._compactor
        with explained(f"cannot commit to {self.path}", StoreError):
            self._compactor.before_commit()
            segments = log.sealed()
            for segment in segments:
                if not segment.committed:
                    self._sync(segment)
                    segment.committed = True
            self._folder.commit(Commit([segment.entry for segment in segments if segment.entry], bytes(note)))
        self._folder.sweep()

    def note(self) -> bytes | None:
        return self._held().last.note

    def clear(self) -> None:
        self._use(Log(self._held().segments, []))

    def close(self) -> None:
        if self._folder.release.alive:
            self._use(None)
            self._folder.release()

    def size(self) -> Size:
        """The bytes are those of the files, so replaced records count until they are compacted away."""
        log, size = self._log, 0
        with suppress(OSError):
            size = total_size(self._folder.segments.iterdir())
        return Size(log.live_rows() if log else None, size)

    def segments(self) -> dict[Path, SegmentEntry]:
        """The files of the last commit, oldest first. They never change, and they stay until the next commit."""
        return {self._folder.segments / entry["name"]: entry.copy() for entry in self._held().last.segments}

    def snapshot(self, folder: Path) -> list[SegmentEntry]:
        """Hard-links or copies the files of the last commit into `folder`, keeping those that it has already."""
        entries = list(self.segments().values())
        link_segments(self._folder.segments, entries, Path(folder))
        return entries

    def restore(self, folder: Path, entries: Sequence[SegmentEntry], note: bytes) -> None:
        """Commits these segments of `folder` as the store's whole content. It checks their keys but not their rows."""
        store = self._held()
        for entry in entries:
            read_keys(Path(folder), entry)
        link_segments(Path(folder), entries, store.segments, distrust=True)
        with explained(f"cannot commit to {self.path}", StoreError):
            store.commit(Commit([entry.copy() for entry in entries], bytes(note)))
        self._use(None)
        store.sweep()

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"the open store at {self.path} cannot be copied or pickled, as it has one writer only")

    def _held(self) -> Folder:
        if not self._folder.release.alive:
            raise StoreError(f"the store at {self.path} is closed, or belongs to the process that this was forked from")
        return self._folder

    def _opened(self) -> Log:
        folder = self._held()
        if not (log := self._log):
            self._use(log := Log(folder.segments, folder.last.segments))
        return log

    def _use(self, log: Log | None) -> None:
        old, self._log, self._compactor = self._log, log, Compactor(log) if log else None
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
