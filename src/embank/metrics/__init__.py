"""Cache, store, id-map and stream figures for Prometheus. See docs/metrics.md."""

from embank.metrics.collector import Collector

__all__ = ["Collector"]
