"""Streams changed rows from a trainer, through a log, to serving replicas. docs/streaming.md is the manual.

    trainer:  publisher -> source (rows to messages) -> publisher_state (queue) -> log_writer -> logs
    replica:  logs -> log_reader -> follower -> target (messages to rows), all driven by replica

`message` and `metadata` are the stored format.
"""

from embank.stream.publisher import Publisher
from embank.stream.replica import Lag, Pinned, Replica

__all__ = ["Lag", "Pinned", "Publisher", "Replica"]
