"""Reads checked versions from a log, or from the logs of all of a sharded trainer's ranks.

Each rank numbers its versions on its own, and may skip some. Its deltas also bear a `PublishSequence`, which all ranks
count alike, so their logs give a consistent version when they are at the same one.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from embank._util.threads import new_lock
from embank.errors import StreamError
from embank.stream.logs import StreamLog
from embank.stream.message import (
    CommitPointer,
    DamagedMessageError,
    Label,
    Message,
    PublishSequence,
    RowBlock,
    SequenceRange,
    Servable,
)
from embank.stream.metadata import Description, Extra

_POINTER_READS = 3  # a read that overlaps a write looks damaged
_REQUEST_EVERY = 1.0  # seconds


class Version(NamedTuple):
    """What a delta has besides its rows."""

    label: Label
    sequence: PublishSequence = PublishSequence()
    extra: Any = None


class LogReader:
    """Reads one rank's log. It raises `DamagedMessageError` for a message that is missing, damaged or out of place.

    Attributes:
        pointer: As of the last `refresh`.
        encoded_pointer: Its bytes.
    """

    def __init__(self, log: StreamLog) -> None:
        self.log = log
        self.pointer: CommitPointer | None = None
        self.encoded_pointer = b""
        self._refreshing = new_lock()
        self._last_request: tuple[Label | None, float] = None, 0.0

    def refresh(self) -> CommitPointer | None:
        """Reads the commit pointer anew. Returns None if nothing has been published."""
        with self._refreshing, self._reading("the head"):
            for tries_left in reversed(range(_POINTER_READS)):
                try:
                    encoded = self.log.pointer()
                    if encoded != self.encoded_pointer:
                        self.pointer = CommitPointer.decode(encoded) if encoded else None
                        self.encoded_pointer = encoded
                    break
                except DamagedMessageError:
                    if not tries_left:
                        raise
        return self.pointer

    def delta(self, label: Label, description: Description) -> tuple[Version, list[RowBlock]]:
        with self._reading(label):
            parts = list(self._parts(label))
            blocks = [block for part in parts for block in part.blocks]
            description.check(blocks)
            extra = Extra.decode(np.concatenate([part.metadata for part in parts]))
            return Version(parts[0].label, PublishSequence.decode(parts[0].header), extra), blocks

    def snapshot(self, label: Label) -> tuple[Description, Iterator[list[RowBlock]]]:
        """A snapshot's tables, and an iterator that reads their rows a message at a time."""
        with self._reading(label):
            parts = self._parts(label)
            metadata = []
            for part in parts:
                metadata.append(part.metadata)
                if part.blocks:
                    break
            description = Description.decode(np.concatenate(metadata))

        def rows() -> Iterator[list[RowBlock]]:
            with self._reading(label):
                for one in itertools.chain([part], parts):
                    description.check(one.blocks)
                    yield one.blocks

        return description, rows()

    def request_snapshot(self, after: Label) -> None:
        """Asks the publisher for a snapshot newer than `after`. Does nothing if the log is read-only."""
        last, when = self._last_request
        if last != after or time.monotonic() > when + _REQUEST_EVERY:
            self._last_request = after, time.monotonic()
            with contextlib.suppress(OSError):
                self.log.request_snapshot()

    def _parts(self, label: Label) -> Iterator[Message]:
        for number in itertools.count():
            if (data := self.log.read(label.partition, label.version, number)) is None:
                raise DamagedMessageError(f"part {number} is missing")
            part = Message.decode(data)
            if (part.label[:3], part.part) != (label[:3], number):
                raise DamagedMessageError(f"in the place of part {number} is part {part.part} of {part.label}")
            yield part
            if part.last:
                return

    @contextlib.contextmanager
    def _reading(self, what: object) -> Iterator[None]:
        try:
            yield
        except DamagedMessageError as error:
            raise DamagedMessageError(f"cannot use {what} in {self.log}: {error}") from None
        except OSError as error:
            raise StreamError(f"cannot read {what} in {self.log}: {error}") from None


class ShardCursor:
    """A position in one rank's log.

    Attributes:
        at: The last delta read.
        blocks: The changes that are read but not applied, since other ranks have yet to reach the same sequence.
    """

    def __init__(self, log_reader: LogReader, servable: Servable) -> None:
        self.log_reader, self.servable = log_reader, servable
        self.at = Version(servable.delta(servable.base - 1))
        self.blocks: list[RowBlock] = []

    @property
    def has_more(self) -> bool:
        return self.at.label.version < self.servable.last

    def advance(self, description: Description) -> None:
        """Reads the next delta, and merges its changes into `blocks`."""
        new, blocks = self.log_reader.delta(self.servable.delta(self.at.label.version + 1), description)
        allowed = self.servable.sequences or SequenceRange("", 1, 0, 0)
        if new.sequence.job != allowed.job or not self.at.sequence.number <= new.sequence.number <= allowed.last:
            where = self.log_reader.log
            raise DamagedMessageError(f"cannot use {new.label} in {where}: its stamp does not fit the others")
        self.blocks = [*_without(self.blocks, blocks), *blocks]
        self.at = new

    def take_blocks(self) -> list[RowBlock]:
        blocks, self.blocks = self.blocks, []
        return blocks


class RunReader:
    """Reads a run from all ranks' logs: first a snapshot, and then one consistent version after another."""

    def __init__(self, log_readers: Sequence[LogReader], servables: Sequence[Servable]) -> None:
        self.cursors = [ShardCursor(*pair) for pair in zip(log_readers, servables, strict=False)]
        snapshots = [cursor.log_reader.snapshot(cursor.servable.snapshot) for cursor in self.cursors]
        descriptions, self._snapshot_parts = zip(*snapshots, strict=True)
        self.description: Description = functools.reduce(Description.merged, descriptions)
        self._log = log_readers[0].log
        if (ranks := self.description.ranks) != len(servables):
            raise DamagedMessageError(f"the snapshot in {self._log} has {ranks} parts, and the head {len(servables)}")

    @property
    def runs(self) -> list[str]:
        return [cursor.servable.run for cursor in self.cursors]

    def snapshot(self) -> Iterator[list[RowBlock]]:
        """The rows of all ranks' snapshots, a message at a time, and then the deltas from during their scans."""
        counts = [0] * len(self.description.tables)
        for blocks in itertools.chain(*self._snapshot_parts):
            for block in blocks:
                counts[block.table] += len(block.rows)
            yield blocks
        for table, count in zip(self.description.tables, counts, strict=True):
            if table.is_sent_whole and count != table.rows:  # the others would be whatever memory held
                raise DamagedMessageError(f"{self._log} has {count} of the {table.rows} rows of table {table.name!r}")
        for cursor in self.cursors:
            while cursor.at.label.version < cursor.servable.first:
                cursor.advance(self.description)
                yield cursor.take_blocks()

    def align(self) -> bool:
        """Advances the cursors that are behind. Returns whether all have come to the same publish sequence."""
        while len(sequences := {cursor.at.sequence for cursor in self.cursors}) > 1:
            newest = max(sequences)
            for cursor in self.cursors:
                while cursor.at.sequence < newest:
                    if not cursor.has_more:
                        return False
                    cursor.advance(self.description)
        return True


def newest_consistent(pointer_of: Callable[[int], CommitPointer | None]) -> list[Servable]:
    """Finds the newest version that every rank has published, and returns what serves it, by rank. Empty if none.

    A replica loads those snapshots, and a publisher keeps them. The first rank's pointer says how many ranks there are.
    """

    @functools.cache
    def servables_of(rank: int) -> list[Servable]:
        pointer = pointer_of(rank)
        return pointer.servables if pointer else []

    for leader in servables_of(0):
        if not leader.sequences:
            return [leader]
        job = leader.sequences[:2]
        choices: list[dict[Servable, SequenceRange]] = []  # by rank
        for rank in range(leader.sequences.ranks):
            own = {one: one.sequences for one in servables_of(rank) if one.sequences and one.sequences[:2] == job}
            choices.append(own)
            if not own:
                break
        for number in sorted({sequences.last for own in choices for sequences in own.values()}, reverse=True):
            serving = [[one for one in own if own[one].first <= number <= own[one].last] for own in choices]
            if all(serving):
                return [own[0] for own in serving]
    return []


def _without(blocks: list[RowBlock], later: list[RowBlock]) -> list[RowBlock]:
    """`blocks` without the rows that `later` ones change or delete."""
    result = []
    for table, rows, values, row_ids, deletes in blocks:
        touched = np.concatenate([rows[:0], *(run for b in later if b.table == table for run in (b.rows, b.deletes))])
        stays = ~np.isin(rows, touched)
        still_free = deletes[~np.isin(deletes, touched)]
        if stays.any() or len(still_free):
            ids = None if row_ids is None else row_ids[stays]
            result.append(RowBlock(table, rows[stays], values[stays], ids, still_free))
    return result
