"""The `Disk` store, and the manifest of its folder. docs/disk.md has the guarantees, and docs/formats.md the files.

Rows are appended to segment files, which never change once they are sealed. The manifest lists the committed ones.
"""

import base64
import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from embank._util.files import local_path
from embank.errors import ConfigError, LostRowsError, StoreError
from embank.formats.atomic_dir import has_checksum, with_checksum
from embank.formats.manifest import SegmentEntry

if TYPE_CHECKING:
    from embank.stores.disk.records import DiskRecords

VERSION = 1
MANIFEST = "embank-store.json"
PART = "embank-part-"  # and a name: the folder of one rank's part
OWN_FILE = re.compile(r"embank-[0-9a-f]{32}\.(rows|tmp)")  # segments, and drafts that a crash may leave
_FORMAT = "embank-store"


@dataclass(frozen=True, init=False)
class Disk:
    """A store that keeps rows in the folder `path`, which is made when the store is first opened."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
            raise ConfigError(f"Disk needs the path of a folder, not {path!r}")
        object.__setattr__(self, "path", Path(os.path.realpath(local_path(path, "the path of a Disk"))))

    def part(self, name: str) -> "Disk":
        return Disk(self.path / f"{PART}{name}")

    def open(self) -> "DiskRecords":
        if os.name != "posix":
            raise ConfigError("Disk needs a POSIX system, such as Linux or macOS")
        from embank.stores.disk.records import DiskRecords  # it needs POSIX, and Numba

        return DiskRecords(self.path)


class Commit(NamedTuple):
    """What a disk store's manifest holds: its segments, oldest first, and the metadata committed with them.

    While the commit can be undone, it has the `previous` one too.
    """

    segments: list[SegmentEntry]
    note: bytes | None
    previous: "Commit | None" = None

    def encode(self) -> bytes:
        body = json.dumps({"version": VERSION, **self.to_json()})[1:]
        return with_checksum(_FORMAT, body.encode() + b"\n")

    def to_json(self) -> dict[str, Any]:
        note = None if self.note is None else base64.b64encode(self.note).decode()
        previous = {"previous": self.previous.to_json()} if self.previous else {}
        return {"note": note, "segments": self.segments, **previous}

    @classmethod
    def from_json(cls, fields: Any) -> "Commit":
        segments, note = fields["segments"], fields["note"]
        if not (isinstance(segments, list) and all(map(is_segment_entry, segments))):
            raise ValueError
        previous = cls.from_json(fields["previous"]) if "previous" in fields else None
        return cls(segments, None if note is None else base64.b64decode(note, validate=True), previous)

    @classmethod
    def decode(cls, text: bytes, path: Path) -> "Commit | str":
        """The inverse of `encode`. For a damaged manifest it returns what is wrong, as a load can repair it."""
        try:
            fields = json.loads(text)
            version = int(fields["version"])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return "it is not a store's manifest"
        check_version(path, version)  # it comes first, since a later version may change anything else
        if not has_checksum(_FORMAT, text):
            return "its checksum is wrong"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return cls.from_json(fields)
        return "its list of segments or its note is malformed"


def read_commit(path: Path) -> Commit | str | None:
    """Reads a manifest. Returns its commit, or what is wrong with it, or None if there is no such file."""
    if not path.is_file():
        return "it is not a regular file" if os.path.lexists(path) else None
    return Commit.decode(path.read_bytes(), path)


def is_segment_entry(entry: Any) -> bool:
    complete = isinstance(entry, dict) and entry.keys() >= SegmentEntry.__required_keys__
    return complete and isinstance(entry["name"], str) and bool(OWN_FILE.fullmatch(entry["name"]))


def damaged(path: Path, problem: str) -> StoreError:
    return LostRowsError(f"{path} is damaged: {problem}")


def check_version(path: Path, version: int) -> None:
    if version > VERSION:
        raise StoreError(f"{path} has format version {version}, and this embank reads {VERSION}: upgrade it")
