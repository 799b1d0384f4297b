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
from embank.stream.head import Head, Servable
from embank.stream.message import Block, DamagedError, Label
from embank.stream.owners import Owners
from embank.stream.pins import Pins
from embank.stream.tracks import Track, blocks_of, line_up, snapshot_of
from embank.stream.wholes import newest_whole

Blank = Callable[[Description], QuantizedReader]

_PAUSE = 0.02  # seconds between tries to join
_REST = 4  # a snapshot that failed is left alone for this many times as long as the try took
_BRIEF = 0.1  # seconds: unless the try took less


class Version(NamedTuple):
    label: Label
    extra: Any
    description: Description


class _Loaded(NamedTuple):
    """A snapshot that is loaded but not served yet. It is to replace the reader `after`, once no pin is held."""

    reader: QuantizedReader
    version: Version
    tracks: list[Track]
    after: QuantizedReader | None


class Follower:
    """A replica's progress through its log. Call `join` once and then `catch_up`, from one thread at a time.

    Attributes:
        served: The version that lookups see.
        stopped: Any thread may set it, to cut a call short.
        left: The runs that it has served and left. It never goes back to one, even if an old copy of the log turns up.
    """

    served: Version

    def __init__(self, feed: Feed) -> None:
        self.feed, self.pins, self.left, self.rows_applied, self.stopped = feed, Pins(), set[str](), 0, False
        self._loaded: _Loaded | None = None
        self._feeds, self._tracks = [feed], list[Track]()  # by part
        self._failed: tuple[list[Label], float, str] = [], 0, ""  # snapshots, until when to leave them, and why
        self._seen: list[Servable] = []  # in this try, by part

    def join(self, blank: Blank, timeout: float | None) -> QuantizedReader:
        """Waits for the log to have a snapshot, and loads it into the empty tables that `blank` makes."""
        start = time.monotonic()
        while True:
            try:
                with self._asking():
                    reader, self.served, self._tracks, _ = self._load(blank, None)
                return reader
            except StreamError as error:
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise StreamError(f"found no version to serve in {timeout:g} s: {error}") from None
            time.sleep(_PAUSE)

    def catch_up(self, module: ServingModule) -> Iterator[None]:
        """Yields after each change of version. Raises StreamError if it cannot go on, and `Held` for a pin."""
        while True:
            try:
                with self._asking():
                    yield from self._reach(module)
                return
            except DamagedError:
                if not self._were_trimmed():
                    raise

    def drop_loaded(self, serving: QuantizedReader) -> None:
        """Frees a snapshot that is still waiting to be served, if there is one."""
        if self._loaded:
            target.discard(self._loaded.reader, serving)
            self._loaded = None

    def close_logs(self) -> None:
        for feed in self._feeds:
            feed.log.close()

    def _look(self) -> list[Servable]:
        """What each rank's log can serve of the newest version that they all have."""
        if not (whole := newest_whole(self._head_of)):
            head = self.feed.head
            raise self._apart() if head and head.servable else StreamError(f"{self.feed.log} has no snapshot")
        if earlier := {servable.run for servable in whole} & self.left:
            raise StreamError(f"{self.feed.log} has gone back to the earlier run {min(earlier)[:8]}")
        return whole

    def _head_of(self, rank: int) -> Head | None:
        if rank == len(self._feeds):
            self._feeds.append(Feed(self.feed.log.part(rank)))
        return self._feeds[rank].look()

    def _were_trimmed(self) -> bool:
        """Whether a new snapshot has come during this try. If so, a missing message was trimmed, not lost."""
        return bool(self._seen) and _snapshots(self._look()) != _snapshots(self._seen)

    def _reach(self, module: ServingModule) -> Iterator[None]:
        """Applies deltas, or first loads a snapshot if the run is new or a delta is missing."""
        tracks = self._tracks
        if [seen.run for seen in self._seen] == [track.label.run for track in tracks] and not self._loaded:
            for track, seen in zip(tracks, self._seen, strict=True):
                track.servable = seen
            try:
                yield from self._apply(module)
                return
            except DamagedError:
                if all(track.servable.base <= track.label.version + 1 for track in tracks):
                    raise  # the snapshot needs that delta too
        self._resynchronise(module)
        yield
        yield from self._reach(module)

    def _apply(self, module: ServingModule) -> Iterator[None]:
        tracks, first, description = self._tracks, self._tracks[0], self.served.description
        while not self.stopped and (first.label != self.served.label or first.has_more):
            if first.label == self.served.label:
                first.advance(description)
            if not line_up(tracks, description):
                return
            owners = target.owners_in(blocks := blocks_of(tracks))
            target.warm(module.reader, blocks)
            with module.reader_lock, self.pins.change():
                self._write(module.reader, blocks, owners)
                self.served = Version(first.label, first.extra, description)
                for track in tracks:
                    track.blocks = []
            yield

    def _resynchronise(self, module: ServingModule) -> None:
        with module.reader_lock:
            old = module.reader
            if self._loaded and self._loaded.after is not old:
                self.drop_loaded(old)
            if not self._loaded:
                self._loaded = self._load(partial(target.successor, old), old)
            reader, version, tracks, _ = self._loaded
            with self.pins.change():
                self.left |= {track.label.run for track in self._tracks} - {track.label.run for track in tracks}
                module.use_reader(reader)
                self.served, self._tracks, self._loaded = version, tracks, None

    def _load(self, blank: Blank, old: QuantizedReader | None) -> _Loaded:
        """Fills new tables from a snapshot, and from the deltas that make it one whole version."""
        start, reader = time.monotonic(), None
        snapshots_tried, until, why = self._failed
        if start < until and _snapshots(self._seen) == snapshots_tried:
            raise DamagedError(why)
        try:
            tracks = [Track(*pair) for pair in zip(self._feeds, self._seen, strict=False)]
            description, snapshot = snapshot_of(tracks)
            reader = blank(description)
            owners = target.blank_owners(description, reader)
            for blocks in snapshot:
                self._fill(reader, blocks, owners)
            for track in tracks:
                while track.label.version < track.servable.first:
                    track.advance(description)
                    self._fill(reader, _taken(track), owners)
            if not line_up(tracks, description):
                raise self._apart()
            for track in tracks:
                self._fill(reader, _taken(track), owners)
            target.write(reader, [], owners)
        except BaseException as error:
            if reader:
                target.discard(reader, old)
            if isinstance(error, DamagedError) and (spent := time.monotonic() - start) > _BRIEF:
                self._failed = _snapshots(self._seen), time.monotonic() + _REST * spent, str(error)
            raise
        return _Loaded(reader, Version(tracks[0].label, tracks[0].extra, description), tracks, old)

    def _apart(self) -> StreamError:
        return StreamError(f"the ranks that publish to {self.feed.log} have no version in common yet")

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
    def _asking(self) -> Iterator[None]:
        """A context for one try, which asks for new snapshots if it meets damage."""
        self._seen = []
        try:
            self._seen = self._look()
            yield
        except DamagedError:
            for feed, seen in () if self._were_trimmed() else zip(self._feeds, self._seen, strict=False):
                feed.ask(seen.snapshot)
            raise


def _snapshots(servables: list[Servable]) -> list[Label]:
    return [servable.snapshot for servable in servables]


def _taken(track: Track) -> list[Block]:
    blocks, track.blocks = track.blocks, []
    return blocks
