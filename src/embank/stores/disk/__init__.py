"""Rows in a folder of immutable segment files. docs/disk.md has the guarantees, and docs/formats.md the files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from embank.errors import ConfigError

if TYPE_CHECKING:
    from embank.stores.disk.records import DiskRecords


PART = "embank-part-"  # and a name: the folder of one rank's part


@dataclass(frozen=True, init=False)
class Disk:
    """Keeps rows in the folder `path`, which is made when the store is first opened."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
            raise ConfigError(f"Disk needs the path of a folder, not {path!r}")
        object.__setattr__(self, "path", Path(os.path.realpath(os.fsdecode(path))))

    def part(self, name: str) -> "Disk":
        return Disk(self.path / f"{PART}{name}")

    def open(self) -> "DiskRecords":
        if os.name != "posix":
            raise ConfigError("Disk needs a POSIX system, such as Linux or macOS")
        from embank.stores.disk.records import DiskRecords  # it imports Numba

        return DiskRecords(self.path)
