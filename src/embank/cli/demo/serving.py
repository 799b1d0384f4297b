"""The replica: it follows the log, answers requests all the time, and moves to disk when it is told to."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from embank import Cache, Prefetcher, Replica
from embank.cli.demo.traffic import DemoConfig, new_head
from embank.stores import Disk

_PAUSE = 0.005  # seconds between requests


class ReplicaReport(NamedTuple):
    """A report of the replica. All but the AUC are since the one before. Times are medians, in seconds.

    Attributes:
        lag: From the end of a published step until a request is answered with it.
    """

    auc: float
    on_disk: bool
    hit_rate: float | None
    lag: float | None
    latency: float | None


class OffloadReport(NamedTuple):
    seconds: float
    requests: int  # that were answered meanwhile
    slowest: float


class RankingService:
    """A replica, and a thread that sends it requests and times them."""

    def __init__(self, config: DemoConfig) -> None:
        self._config = config
        self._traffic = config.traffic(seed=2)
        self._replica = Replica(config.log, timeout=None).follow()
        self._latencies, self._lags = list[float](), list[float]()
        self._closed = threading.Event()
        self._answering = ThreadPoolExecutor(1).submit(self._answer)

    def close(self) -> None:
        self._closed.set()
        wait([self._answering])
        self._replica.close()

    def score(self, version: int) -> ReplicaReport:
        """Waits for `version`, and scores the held-out requests with it."""
        replica, head = self._replica, new_head()
        while replica.version < version:
            if replica.error:
                raise replica.error
            time.sleep(_PAUSE)
        if self._answering.done():
            self._answering.result()  # a request has failed
        cache = replica.cache_stats().total
        lag, latency = _median(self._lags), _median(self._latencies)
        with replica.pinned() as served:  # so that the rows and the dense layer are of one step
            head.load_state_dict(served.extra["head"])
            auc = self._traffic.auc(served, head)
        replica.reset_cache_stats()
        self._latencies, self._lags = [], []
        return ReplicaReport(auc, bool(replica.offloaded), cache.hit_rate if cache.unique else None, lag, latency)

    def move_to_disk(self) -> OffloadReport:
        before, started = len(self._latencies), time.perf_counter()
        disk, cache = Disk(self._config.folder / "replica"), Cache(self._config.cache_bytes // 4)
        self._replica.register_prefetcher(Prefetcher(disk, cache))
        meanwhile = self._latencies[before:]
        return OffloadReport(time.perf_counter() - started, len(meanwhile), max(meanwhile, default=0.0))

    @torch.no_grad()
    def _answer(self) -> None:
        head, version = new_head(), None
        while not self._closed.wait(_PAUSE):
            request, started = self._traffic.draw(1).batch, time.perf_counter()
            with self._replica.pinned() as served:
                if served.version != version:
                    head.load_state_dict(served.extra["head"])
                head(served(request))
            self._latencies.append(time.perf_counter() - started)
            if version not in (None, served.version):
                self._lags.append(time.time() - served.extra["time"])
            version = served.version


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
