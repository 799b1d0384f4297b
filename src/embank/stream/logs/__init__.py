"""Where messages wait for replicas. A log keeps bytes, and knows nothing of their meaning."""

import os
import re
from typing import NamedTuple, Protocol

import numpy as np

from embank.errors import ConfigError
from embank.stores import Redis

Location = str | os.PathLike[str] | Redis

LANE = re.compile(r"[0-9a-f]{32}-(deltas|[0-9]+)")


class Announced(NamedTuple):
    """`intact` is false if the head was not the one expected. `asked` is true if a replica needs a snapshot."""

    intact: bool
    asked: bool = False


class Log(Protocol):
    """A head, and lanes of messages in the order of version and part. Any thread may call, and failures are OSError."""

    def again(self) -> "Log":
        """The same log with a connection of its own, for a thread that blocks in `wait`."""

    def part(self, rank: int) -> "Log":
        """Where a sharded trainer's rank publishes. The first rank's part is this log again."""

    def head(self) -> bytes:
        """The head's bytes, which are empty if there is none."""

    def wait(self, head: bytes, seconds: float) -> None:
        """Returns soon after the head differs from `head`, or after `seconds`."""

    def read(self, lane: str, version: int, part: int) -> np.ndarray | None:
        """A message's bytes, or None if it is missing."""

    def ask(self) -> None:
        """Leaves word for the publisher that a snapshot is needed."""

    def close(self) -> None: ...

    def claim(self) -> None:
        """Becomes the log's one publisher, or raises StreamError. The methods below are for that publisher."""

    def append(self, lane: str, version: int, part: int, data: np.ndarray) -> None:
        """Adds a message to a lane. To repeat the call does no harm."""

    def announce(self, head: bytes, expected: bytes) -> Announced:
        """Replaces the head if that is `expected`. To repeat the call does no harm."""

    def sync(self, since: int) -> None:
        """Makes the head, and the messages from that version on, last through a power cut, if a publisher can."""

    def lanes(self) -> list[str]: ...

    def count(self, lane: str) -> int:
        """How many messages a lane has."""

    def trim(self, lane: str, before: int | None = None) -> None:
        """Removes a lane's earlier versions, or else all of it."""


def open_log(location: Location) -> Log:
    """The log at a folder or a Redis URL. No file or connection is opened yet."""
    if isinstance(location, str) and re.match(r"\w+://", location):
        location = Redis(location)
    if isinstance(location, Redis):
        from embank.stream.logs.redis import RedisLog  # which imports Numba

        return RedisLog(location)
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ConfigError("log must be a folder's path, a redis:// URL or an embank.stores.Redis")
    from embank.stream.logs.folder import FolderLog

    return FolderLog(location)
