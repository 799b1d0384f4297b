"""The commit protocol that checkpoint folders and the disk store share."""

import contextlib
import os
import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

import xxhash

from embank._util.files import new_file, sync_folder, write_all


@dataclass(frozen=True)
class AtomicDir:
    """A folder of immutable files whose content changes all at once, when a new manifest is renamed into place.

    After a crash or a power cut it holds the last commit, and perhaps leftovers for `sweep`. The caller keeps other
    writers out.

    Attributes:
        manifest: The file that lists the committed files.
        files: The folder of those files.
        own_name: Matches the names of those files and of a manifest's drafts. No other file is ever deleted.
    """

    manifest: Path
    files: Path
    own_name: re.Pattern[str]

    def own_files(self) -> set[str]:
        return set(filter(self.own_name.fullmatch, os.listdir(self.files)))

    def commit(self, text: bytes, draft_name: str, on_rename: Callable[[], object] = lambda: None) -> None:
        """Replaces the manifest by `text`. The files that it lists must have been fsynced.

        `on_rename` is called once readers see the new manifest, which is before the last fsync, and that may fail.
        """
        draft = self.files / draft_name
        try:
            with new_file(draft) as file:
                write_all(file, text)
            sync_folder(self.files)
            draft.replace(self.manifest)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise
        on_rename()
        sync_folder(self.manifest.parent)

    def sweep(self, used: Set[str]) -> None:
        """Deletes our files but for `used`, which the manifest lists. What cannot be deleted waits for the next one."""
        with contextlib.suppress(OSError):
            if unused := self.own_files() - used:
                sync_folder(self.manifest.parent)  # or a power cut could bring back a manifest that needs them
                for name in unused:
                    with contextlib.suppress(OSError):
                        (self.files / name).unlink()


def with_checksum(format_name: str, body: bytes) -> bytes:
    """A manifest's text: a line that opens a JSON object and has the checksum of `body`, which is the rest of it."""
    return f'{{"format": "{format_name}", "checksum": "{xxhash.xxh3_64_hexdigest(body)}",\n'.encode() + body


def has_checksum(format_name: str, text: bytes) -> bool:
    """Whether `text` is as `with_checksum` made it."""
    return text == with_checksum(format_name, text.partition(b"\n")[2])
