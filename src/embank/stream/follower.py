"""Brings a module's rows up to a log's newest version: by deltas in place, or else by a snapshot in new memory."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from embank.errors import StreamError
from embank.serving.module import ServingModule
from embank.serving.reader import QuantizedReader
from embank.stream import target
from embank.stream.description import Description
from embank.stream.feed import Feed
from embank.stream.head import Servable
from embank.stream.message import Block, DamagedError, Label
from embank.stream.owners import Owners
from embank.stream.pins import Pins

Blank = Callable[[Description], QuantizedReader]

_PAUSE = 0.02  # seconds between tries to join
_REST = 4  # a snapshot that failed is left alone for this many times as long as the try took
_BRIEF = 0.1  # seconds: unless the try took less


class Version(NamedTuple):
    label: Label
    extra: Any
    description: Description


class _Loaded(NamedTuple):
    """A snapshot in new memory, to take the place of the reader `after`."""

    reader: QuantizedReader
    version: Version
    after: QuantizedReader


class Follower:
    """Calls come one at a time. `join` is the first.

    Attributes:
        stopped: Any thread may set it, to cut a call short.
        left: The runs that it has gone on from. It never goes back to one, even if an old copy of the log turns up.
    """

    served: Version

    def __init__(self, feed: Feed) -> None:
        self.feed, self.pins, self.left, self.rows_applied, self.stopped = feed, Pins(), set[str](), 0, False
        self._loaded: _Loaded | None = None
        self._failed: tuple[Label, float, str] | None = None  # a snapshot, until when to leave it, and why

    def join(self, blank: Blank, timeout: float | None) -> QuantizedReader:
        start = time.monotonic()
        while True:
            try:
                servable = self._servable()
                with self._asking(servable):
                    reader, self.served = self._load(servable, blank, None)
                return reader
            except StreamError as error:
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise StreamError(f"found no version to serve in {timeout:g} s: {error}") from None
            time.sleep(_PAUSE)

    def catch_up(self, module: ServingModule) -> Iterator[None]:
        """Yields after each change of version. Raises StreamError if it cannot go on, and `Held` for a pin."""
        servable = self._servable()
        while True:
            try:
                with self._asking(servable):
                    yield from self._reach(servable, module)
                return
            except DamagedError:
                if (newer := self._servable()).snapshot == servable.snapshot:
                    raise
                servable = newer  # the log was trimmed meanwhile

    def drop_loaded(self, serving: QuantizedReader) -> None:
        if self._loaded:
            target.discard(self._loaded.reader, serving)
            self._loaded = None

    def _servable(self) -> Servable:
        head = self.feed.look()
        if not head or not head.servable:
            raise StreamError(f"{self.feed.log} has no snapshot")
        if head.servable.run in self.left:
            raise StreamError(f"{self.feed.log} has gone back to the earlier run {head.servable.run[:8]}")
        return head.servable

    def _reach(self, servable: Servable, module: ServingModule) -> Iterator[None]:
        if servable.run == self.served.label.run and not self._loaded:
            try:
                yield from self._apply(servable, module)
                return
            except DamagedError:
                if servable.base <= self.served.label.version + 1:  # the snapshot needs that delta too
                    raise
        self._resynchronise(servable, module)
        yield
        yield from self._reach(servable, module)

    def _apply(self, servable: Servable, module: ServingModule) -> Iterator[None]:
        while self.served.label.version < servable.last and not self.stopped:
            description = self.served.description
            label, extra, blocks = self.feed.delta(servable.delta(self.served.label.version + 1), description)
            owners = target.owners_in(blocks)
            target.warm(module._reader, blocks)
            with module._changing, self.pins.change():
                self._write(module._reader, blocks, owners)
                self.served = Version(label, extra, description)
            yield

    def _resynchronise(self, servable: Servable, module: ServingModule) -> None:
        with module._changing:
            old = module._reader
            if self._loaded and self._loaded.after is not old:
                self.drop_loaded(old)
            if not self._loaded:
                self._loaded = _Loaded(*self._load(servable, partial(target.successor, old), old), old)
            reader, version, _ = self._loaded
            with self.pins.change():
                if version.label.run != self.served.label.run:
                    self.left.add(self.served.label.run)
                module._switch(reader)
                self.served, self._loaded = version, None

    def _load(self, servable: Servable, blank: Blank, old: QuantizedReader | None) -> tuple[QuantizedReader, Version]:
        start, reader = time.monotonic(), None
        if self._failed and self._failed[0] == servable.snapshot and start < self._failed[1]:
            raise DamagedError(self._failed[2])
        try:
            description, parts = self.feed.snapshot(servable.snapshot)
            reader = blank(description)
            owners = {n: Owners.none(table.rows) for n, table in enumerate(description.tables) if table.owned}
            for blocks in parts:
                self._fill(reader, blocks, owners)
            for version in range(servable.base, servable.first + 1):
                delta = self.feed.delta(servable.delta(version), description)
                self._fill(reader, delta.blocks, owners)
            target.write(reader, [], owners)
        except BaseException as error:
            if reader:
                target.discard(reader, old)
            if isinstance(error, DamagedError) and (spent := time.monotonic() - start) > _BRIEF:
                self._failed = servable.snapshot, time.monotonic() + _REST * spent, str(error)
            raise
        return reader, Version(delta.label, delta.extra, description)

    def _fill(self, reader: QuantizedReader, blocks: list[Block], owners: dict[int, Owners]) -> None:
        if self.stopped:
            raise StreamError("the replica is being closed")
        self._write(reader, blocks, {})
        for block in blocks:
            if block.table in owners:
                owners[block.table].note(block)

    def _write(self, reader: QuantizedReader, blocks: list[Block], owners: dict[int, Owners]) -> None:
        target.write(reader, blocks, owners)
        self.rows_applied += sum(len(block.rows) + len(block.deletes) for block in blocks)

    @contextlib.contextmanager
    def _asking(self, servable: Servable) -> Iterator[None]:
        try:
            yield
        except DamagedError:
            if self._servable().snapshot == servable.snapshot:
                self.feed.ask(servable.snapshot)
            raise
