"""A log's head: the one message that is ever replaced. A version is published when the head names it."""

import re
from typing import NamedTuple

import numpy as np

from embank.stream import message
from embank.stream.message import DamagedError, Kind, Label, is_count


class Servable(NamedTuple):
    """Snapshot `base` of `run`, with the deltas from `base` on, gives every version from `first` to `last`."""

    run: str
    base: int
    first: int
    last: int

    @property
    def snapshot(self) -> Label:
        return Label(Kind.SNAPSHOT, self.run, self.base)

    def delta(self, version: int) -> Label:
        return Label(Kind.DELTA, self.run, version)


class Head(NamedTuple):
    """The newest delta, and what can be served. Until a run's first snapshot is whole, that is the run before it."""

    run: str
    version: int
    time: float
    servable: Servable | None

    def render(self) -> bytes:
        label = Label(Kind.HEAD, self.run, self.version, self.time)
        return message.draft(label, 0, True, servable=self.servable).sealed().tobytes()

    @classmethod
    def parse(cls, data: bytes) -> "Head":
        found = message.parse(np.frombuffer(data, np.uint8))
        kind, run, version, time = found.label
        match found.header.get("servable", ()) if kind == Kind.HEAD and is_count(version) else ():
            case None:
                return cls(run, version, time, None)
            case [str(own), base, first, last] if all(map(is_count, (base, first, last))) and base <= first <= last:
                if re.fullmatch("[0-9a-f]{32}", own):  # it becomes part of a path
                    return cls(run, version, time, Servable(own, base, first, last))
        raise DamagedError("it is not a head")
