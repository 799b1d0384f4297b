"""The training loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from embank import optim, prefetching
from embank.cli.clicklog.batches import epoch_batches
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.samples import Samples
from embank.cli.metrics import Metrics
from embank.cli.model import ClickModel
from embank.cli.settings import OPTIMIZERS, Settings
from embank.cli.storage import Storage


@dataclass
class Position:
    """How far training has come, and how long that took."""

    samples: int = 0
    timed_samples: int = 0
    seconds: float = 0.0

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.seconds


class Usage(NamedTuple):
    """Of all tables together. Without a cache there is no hit rate, and a hashed map counts nothing."""

    hit_rate: float | None
    rows_in_use: int | None
    capacity: int
    coverage: float


class Trainer:
    def __init__(self, log: ClickLog, settings: Settings, storage: Storage, device: torch.device) -> None:
        self.log, self.settings, self.storage, self.device = log, settings, storage, device
        torch.manual_seed(settings.seed)
        self.model = ClickModel(log.columns, torch.from_numpy(log.dense_sample), settings, storage, device)
        table_optimizer, _ = OPTIMIZERS[settings.optimizer]
        self.optimizer = optim.Combined(
            table_optimizer(self.model, lr=settings.lr),
            torch.optim.Adam(optim.dense_parameters(self.model), lr=settings.dense_lr, fused=True),
        )
        self.position = Position()

    def run(
        self, epochs: int, after_step: Callable[[Samples, Tensor], None], after_scoring: Callable[[int], None]
    ) -> Metrics:
        """Trains from `position` until `epochs` are done, and then scores the held-out rows.

        `after_step` gets each step's samples and their mean loss.
        """
        batches, position = self._batches(epochs), self.position
        if self.storage.is_cached:
            batches = iter(prefetching(batches, self.model))
        goal, warm = epochs * self.log.train_rows, False
        while position.samples < goal:
            started = time.perf_counter()
            samples = next(batches)
            loss = self._step(samples)
            position.samples += len(samples.labels)
            last = position.samples == goal
            if last:
                self.model.bags.check()  # waits for a GPU
            # The first step may compile kernels, so it is timed only if there is no other.
            if warm or last:
                position.timed_samples += len(samples.labels)
                position.seconds += time.perf_counter() - started
            warm = True
            after_step(samples, loss)
        return self._score(batches, after_scoring)

    def usage(self) -> Usage:
        bags = self.model.bags
        maps = bags.id_stats().values()
        seen = sum(one.seen for one in maps)
        return Usage(
            bags.cache_stats().total.hit_rate if self.storage.is_cached else None,
            sum(one.used for one in maps) if maps else None,
            sum(table.rows for table in bags.tables),
            sum(one.found for one in maps) / seen if seen else 1.0,
        )

    def close(self) -> None:
        """Only a checkpoint commits a store: rows without the dense layers of their step are of no use."""
        self.model.bags.close(commit=False)

    def _step(self, samples: Samples) -> Tensor:
        logits = self.model(samples.dense, samples.sparse)
        loss = F.binary_cross_entropy_with_logits(logits, samples.labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def _score(self, batches: Iterator[Samples], after_scoring: Callable[[int], None]) -> Metrics:
        metrics = Metrics()
        for samples in batches:
            metrics.add(self.model(samples.dense, samples.sparse), samples.labels)
            after_scoring(len(samples.labels))
        return metrics

    def _batches(self, epochs: int) -> Iterator[Samples]:
        """All that is left to train on. The last pass goes on into the held-out rows."""
        log, settings, done = self.log, self.settings, self.position.samples
        for epoch in range(min(done // log.train_rows, epochs - 1), epochs):
            start = max(done - epoch * log.train_rows, 0)
            stop = log.rows if epoch == epochs - 1 else log.train_rows
            for samples in epoch_batches(
                log, settings.batch_size, settings.id_space, seed=(settings.seed, epoch), start=start, stop=stop
            ):
                yield samples.to(self.device)
