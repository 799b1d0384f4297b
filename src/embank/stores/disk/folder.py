"""A store's folder: the writer's lock, the manifest whose rename is the commit, and the sweep of leftovers."""

import base64
import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import xxhash

from embank._util.files import FileLock, make_folder, sync_file, sync_folder
from embank.errors import StoreError
from embank.formats.folder import SEGMENTS
from embank.formats.manifest import SegmentEntry
from embank.stores.disk.segment import OWN_FILE, VERSION, check_version, damaged, is_entry, new_name

MANIFEST, LOCK = "embank-store.json", "embank-store.lock"


class Commit(NamedTuple):
    segments: list[SegmentEntry]  # oldest first
    note: bytes | None


class Folder:
    """Holds the lock until it is released or dropped."""

    def __init__(self, path: Path) -> None:
        self.path, self.segments = path, path / SEGMENTS
        make_folder(path)
        try:
            self._lock = FileLock(path / LOCK)
        except BlockingIOError:
            raise StoreError(f"{self.path} is in use by another writer: close that one, or use another path") from None
        self.release = self._lock.release
        try:
            self._take()
        except BaseException:
            self.release()
            raise

    def _take(self) -> None:
        self._last = read_commit(self.path / MANIFEST)
        make_folder(self.segments)
        if self._last is None and not any(name.endswith(".rows") for name in self._own_files()):
            self.commit(Commit([], None))  # from here on, a missing manifest is damage
        self.sweep()

    @property
    def last(self) -> Commit:
        if not isinstance(self._last, Commit):
            raise damaged(self.path / MANIFEST, self._last or "it is missing")
        return self._last

    def commit(self, commit: Commit) -> None:
        """The segments' contents must be on the disk already."""
        if not self._lock.is_in_place():
            raise StoreError(f"{self.path} was replaced while it was open")
        draft = self.segments / new_name("tmp")
        try:
            draft.write_bytes(_render(commit))
            sync_file(draft)
            sync_folder(self.segments)
            draft.replace(self.path / MANIFEST)
        finally:
            draft.unlink(missing_ok=True)
        self._last = commit
        sync_folder(self.path)

    def sweep(self) -> None:
        """Deletes our files that the last commit does not name. Beside a damaged manifest, all of them stay."""
        with contextlib.suppress(OSError):
            if unused := self._own_files() - {entry["name"] for entry in self.last.segments}:
                sync_folder(self.path)  # or a power cut could bring back a manifest that needs them
                for name in unused:
                    with contextlib.suppress(OSError):
                        (self.segments / name).unlink()

    def _own_files(self) -> set[str]:
        return set(filter(OWN_FILE.fullmatch, os.listdir(self.segments)))


def _render(commit: Commit) -> bytes:
    """One JSON object. The first line has the checksum of all that follows it."""
    note = None if commit.note is None else base64.b64encode(commit.note).decode()
    body = json.dumps({"version": VERSION, "note": note, "segments": commit.segments})[1:].encode() + b"\n"
    return _first_line(body) + b"\n" + body


def read_commit(path: Path) -> Commit | str | None:
    """The commit, or what is wrong with the manifest, or None if there is none."""
    if not path.is_file():
        return "it is not a regular file" if os.path.lexists(path) else None
    try:
        fields = json.loads(text := path.read_bytes())
        version = int(fields["version"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return "it is not a store's manifest"
    check_version(path, version)  # it comes first, since a later version may change anything else
    first_line, _, body = text.partition(b"\n")
    if first_line != _first_line(body):
        return "its checksum is wrong"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        segments, note = fields["segments"], fields["note"]
        if isinstance(segments, list) and all(map(is_entry, segments)):
            return Commit(segments, None if note is None else base64.b64decode(note, validate=True))
    return "its list of segments or its note is malformed"


def _first_line(body: bytes) -> bytes:
    return f'{{"format": "embank-store", "checksum": "{xxhash.xxh3_64_hexdigest(body)}",'.encode()
