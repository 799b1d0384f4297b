"""The parts of one delta, in bounded memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import numpy as np

from embank._util.files import explained, write_all
from embank.errors import StreamError

IN_MEMORY = 256 << 20  # bytes


class Spool:
    """What exceeds `IN_MEMORY` goes to a temporary file, which has no name and so is never left behind."""

    def __init__(self) -> None:
        self.size, self._kept, self._spilled = 0, list[np.ndarray](), list[int]()
        self._file: IO[bytes] | None = None

    def add(self, part: np.ndarray) -> None:
        self.size += len(part)
        if self.size <= IN_MEMORY:
            self._kept.append(part)
            return
        with explained("cannot keep a large delta in a temporary file (TMPDIR says where)", StreamError):
            if not self._file:
                # With a buffer, closing it would fail again on a full disk.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            write_all(self._file, part.data)
        self._spilled.append(len(part))

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self._kept
        offset = 0
        for size in self._spilled:
            assert self._file
            yield np.frombuffer(os.pread(self._file.fileno(), size, offset), np.uint8)
            offset += size
