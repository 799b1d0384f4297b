"""Changed rows, from a trainer through a log to serving replicas. docs/streaming.md describes them."""

from embank.stream.publisher import Publisher

__all__ = ["Publisher"]
