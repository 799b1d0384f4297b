"""Changed rows, from a trainer through a log to serving replicas. docs/streaming.md describes them.

In the trainer, `Publisher` asks a `Copier` for each version. That has a `Source` encode the rows into messages, which
the `Sender` (deltas) and the `Scanner` (snapshots) take to one of the `logs`. In a replica, a `Follower` reads each log
through a `Feed`, keeps its place in a `Track`, and writes the rows with `target`.
"""

from embank.stream.publisher import Publisher
from embank.stream.replica import Lag, Pinned, Replica

__all__ = ["Lag", "Pinned", "Publisher", "Replica"]
