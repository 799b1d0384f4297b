"""The training loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from embank import optim
from embank.cli.clicklog.batches import epoch_batches
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.samples import Samples
from embank.cli.metrics import Metrics
from embank.cli.model import ClickModel
from embank.cli.settings import OPTIMIZERS, Settings


@dataclass
class Position:
    """How far training has come, and how long that took."""

    samples: int = 0
    timed_samples: int = 0
    seconds: float = 0.0

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.seconds


class Trainer:
    def __init__(self, log: ClickLog, settings: Settings, device: torch.device) -> None:
        self.log, self.settings, self.device = log, settings, device
        torch.manual_seed(settings.seed)
        self.model = ClickModel(log.columns, torch.from_numpy(log.dense_sample), settings, device)
        table_optimizer, _ = OPTIMIZERS[settings.optimizer]
        self.optimizer = optim.Combined(
            table_optimizer(self.model, lr=settings.lr),
            torch.optim.Adam(optim.dense_parameters(self.model), lr=settings.dense_lr, fused=True),
        )
        self.position = Position()

    def run(self, epochs: int, after_step: Callable[[], None], after_scoring: Callable[[int], None]) -> Metrics:
        """Trains from `position` until `epochs` are done, and then scores the held-out rows."""
        batches, position = self._batches(epochs), self.position
        goal, warm = epochs * self.log.train_rows, False
        while position.samples < goal:
            started = time.perf_counter()
            samples = next(batches)
            self._step(samples)
            position.samples += len(samples.labels)
            last = position.samples == goal
            if last:
                self.model.bags.check()  # waits for a GPU
            # The first step may compile kernels, so it is timed only if there is no other.
            if warm or last:
                position.timed_samples += len(samples.labels)
                position.seconds += time.perf_counter() - started
            warm = True
            after_step()
        return self._score(batches, after_scoring)

    def _step(self, samples: Samples) -> None:
        logits = self.model(samples.dense, samples.sparse)
        F.binary_cross_entropy_with_logits(logits, samples.labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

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
                log, settings.batch_size, settings.rows, seed=(settings.seed, epoch), start=start, stop=stop
            ):
                yield samples.to(self.device)
