"""The logs through which messages reach replicas: a folder, or Redis. A log keeps bytes, and never decodes them."""

import os
import re
from typing import NamedTuple, Protocol

import numpy as np

from embank._util.files import local_path
from embank.errors import ConfigError
from embank.stores import Redis

LogLocation = str | os.PathLike[str] | Redis

PARTITION = re.compile(r"[0-9a-f]{32}-(deltas|[0-9]+)")


class CommitResult(NamedTuple):
    """A log's answer to `commit`. That has not `succeeded` if the pointer was not the one expected."""

    succeeded: bool
    snapshot_requested: bool = False


class StreamLog(Protocol):
    """A commit pointer, and partitions of messages that are ordered by version and part.

    docs/formats.md calls them the head and the lanes. Any thread may call, and failures are OSError.
    """

    def of_rank(self, rank: int) -> "StreamLog":
        """The log to which a trainer's rank publishes, with a connection of its own. Rank 0's is this same log."""

    def other_ranks(self) -> set[int]:
        """For rank 0's log: all other ranks whose logs may hold messages, those of earlier jobs too."""

    def pointer(self) -> bytes:
        """The commit pointer's bytes, which are empty if there is none."""

    def wait(self, pointer: bytes, seconds: float) -> None:
        """Returns soon after the commit pointer differs from `pointer`, or after `seconds`."""

    def read(self, partition: str, version: int, part: int) -> np.ndarray | None:
        """A message's bytes, or None if it is missing."""

    def request_snapshot(self) -> None:
        """Asks the publisher for a new snapshot. It finds out at its next `commit`."""

    def close(self) -> None: ...

    def acquire(self) -> None:
        """Becomes the log's one publisher, or raises StreamError. The methods below are for that publisher."""

    def append(self, partition: str, version: int, part: int, data: np.ndarray) -> None:
        """Adds a message to a partition. To repeat the call does no harm."""

    def commit(self, pointer: bytes, expected: bytes) -> CommitResult:
        """Replaces the commit pointer if that is `expected`. To repeat the call does no harm."""

    def sync(self, since: int) -> None:
        """Makes the pointer, and the messages from that version on, last through a power cut, if a publisher can."""

    def partitions(self) -> list[str]: ...

    def count(self, partition: str) -> int:
        """How many messages a partition has."""

    def trim(self, partition: str, before: int | None = None) -> None:
        """Removes a partition's earlier versions, or else all of it."""


def open_log(location: LogLocation) -> StreamLog:
    """The log at a folder or a Redis URL. No file or connection is opened yet."""
    if isinstance(location, str) and re.match(r"\w+://", location):
        location = Redis(location)
    if isinstance(location, Redis):
        from embank.stream.logs.redis import RedisLog  # which imports Numba

        return RedisLog(location)
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ConfigError("log must be a folder's path, a redis:// URL or an embank.stores.Redis")
    from embank.stream.logs.folder import FolderLog

    return FolderLog(local_path(location, "log"))
