"""A log's head: the one message that is ever replaced. A version is published when the head names it."""

import re
from typing import Any, NamedTuple

import numpy as np

from embank.engine.ranks import MAX_RANKS
from embank.stream import message
from embank.stream.message import DamagedError, Kind, Label, Stamp, is_count


class Span(NamedTuple):
    """The numbers of the `Stamp`s, `first` to `last`, that one rank's log can serve. Its `job` has `parts` ranks."""

    job: str
    parts: int
    first: int
    last: int


class Servable(NamedTuple):
    """Snapshot `base` of `run`, with the deltas from `base` on, gives every version from `first` to `last`."""

    run: str
    base: int
    first: int
    last: int
    span: Span | None = None

    @property
    def snapshot(self) -> Label:
        return Label(Kind.SNAPSHOT, self.run, self.base)

    def delta(self, version: int) -> Label:
        return Label(Kind.DELTA, self.run, version)

    def extended(self, delta: Label, stamp: Stamp | None) -> "Servable":
        """The same with one more delta, if that is of this run."""
        if delta.run != self.run:
            return self
        return self._replace(last=delta.version, span=self.span and stamp and self.span._replace(last=stamp.number))


class Head(NamedTuple):
    """The newest delta, and what can be served. Until a run's first snapshot is whole, that is the run before it.

    Attributes:
        earlier: In a sharded trainer's log, an older snapshot that is kept until all ranks have a newer one.
    """

    run: str
    version: int
    time: float
    servable: Servable | None = None
    earlier: Servable | None = None

    @property
    def servables(self) -> list[Servable]:
        """The newest first."""
        return [one for one in (self.servable, self.earlier) if one]

    def render(self) -> bytes:
        label = Label(Kind.HEAD, self.run, self.version, self.time)
        fields = {"servable": self.servable and _listed(self.servable)}
        fields |= {"earlier": _listed(self.earlier)} if self.earlier else {}
        return message.draft(label, 0, True, 0, (), **fields).sealed().tobytes()

    @classmethod
    def parse(cls, data: bytes) -> "Head":
        found = message.parse(np.frombuffer(data, np.uint8))
        (kind, run, version, time), header = found.label, found.header
        if kind != Kind.HEAD or not is_count(version):
            raise DamagedError("it is not a head")
        return cls(run, version, time, _servable(header.get("servable", ())), _servable(header.get("earlier")))


def _listed(servable: Servable) -> tuple[Any, ...]:
    return servable if servable.span else servable[:-1]


def _servable(listed: Any) -> Servable | None:
    match listed:
        case None:
            return None
        case [str(run), base, first, last] if _rise(base, first, last) and re.fullmatch("[0-9a-f]{32}", run):
            return Servable(run, base, first, last)  # the run becomes part of a path
        case [*plain, [str(job), parts, first, last]] if _rise(first, last) and _rise(1, parts, MAX_RANKS):
            if len(plain) == 4 and (servable := _servable(plain)):
                return servable._replace(span=Span(job, parts, first, last))
    raise DamagedError("it is not a head")


def _rise(*counts: Any) -> bool:
    return all(map(is_count, counts)) and list(counts) == sorted(counts)
