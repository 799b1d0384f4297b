"""A log as a replica reads it. Nothing gets past here that is not whole, checked, and the message that was wanted."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embank.errors import StreamError
from embank.stream import extra, message
from embank.stream.description import Description
from embank.stream.head import Head
from embank.stream.logs import Log
from embank.stream.message import Block, DamagedError, Label, Message, Stamp

_HEAD_READS = 3  # a read that overlaps a write looks damaged
_ASK_EVERY = 1.0  # seconds


class Delta(NamedTuple):
    label: Label
    stamp: Stamp
    extra: Any
    blocks: list[Block]


class Feed:
    """Reads one log's head, deltas and snapshots. Raises `DamagedError` for a message that is missing or wrong.

    Attributes:
        head: As of the last `look`.
        rendered: That head's bytes.
    """

    def __init__(self, log: Log) -> None:
        self.log, self.rendered, self._looking = log, b"", threading.Lock()
        self.head: Head | None = None
        self._asked: tuple[Label | None, float] = None, 0.0

    def look(self) -> Head | None:
        """Reads the log's head anew. Gives None if nothing has been published."""
        with self._looking, self._reading("the head"):
            for left in reversed(range(_HEAD_READS)):
                if (rendered := self.log.head()) == self.rendered:
                    break
                with contextlib.suppress(*[DamagedError] if left else []):
                    self.head, self.rendered = Head.parse(rendered) if rendered else None, rendered
                    break
        return self.head

    def delta(self, label: Label, description: Description) -> Delta:
        with self._reading(label):
            parts = list(self._parts(label))
            blocks = [block for part in parts for block in part.blocks]
            description.check(blocks)
            value = extra.unpack(np.concatenate([part.note for part in parts]))
            return Delta(parts[0].label, parts[0].stamp, value, blocks)

    def snapshot(self, label: Label) -> tuple[Description, Iterator[list[Block]]]:
        """A snapshot's tables, and an iterator that reads their rows a message at a time."""
        with self._reading(label):
            parts, notes = self._parts(label), []
            for part in parts:
                notes.append(part.note)
                if part.blocks:
                    break
            description = Description.parse(np.concatenate(notes))

        def rows() -> Iterator[list[Block]]:
            with self._reading(label):
                for one in itertools.chain([part], parts):
                    description.check(one.blocks)
                    yield one.blocks

        return description, rows()

    def ask(self, after: Label) -> None:
        """Asks the publisher for a snapshot newer than `after`. Does nothing if the log is read-only."""
        if self._asked[0] != after or time.monotonic() > self._asked[1] + _ASK_EVERY:
            self._asked = after, time.monotonic()
            with contextlib.suppress(OSError):
                self.log.ask()

    def _parts(self, label: Label) -> Iterator[Message]:
        for number in itertools.count():
            if (data := self.log.read(label.lane, label.version, number)) is None:
                raise DamagedError(f"part {number} is missing")
            part = message.parse(data)
            if (part.label[:3], part.part) != (label[:3], number):
                raise DamagedError(f"in the place of part {number} is part {part.part} of {part.label}")
            yield part
            if part.last:
                return

    @contextlib.contextmanager
    def _reading(self, what: object) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(f"cannot use {what} in {self.log}: {error}") from None
        except OSError as error:
            raise StreamError(f"cannot read {what} in {self.log}: {error}") from None
