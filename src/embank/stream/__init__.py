"""Changed rows, from a trainer through a log to serving replicas. docs/streaming.md describes them."""

from embank.stream.publisher import Publisher
from embank.stream.replica import Lag, Pinned, Replica

__all__ = ["Lag", "Pinned", "Publisher", "Replica"]
