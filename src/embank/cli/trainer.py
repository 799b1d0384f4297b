"""The training loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from embank import optim, prefetching
from embank.cache.settings import Counters
from embank.cli.clicklog.batches import epoch_batches
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.samples import Samples
from embank.cli.model import ClickModel
from embank.cli.scores import Scores
from embank.cli.settings import OPTIMIZERS, Settings
from embank.cli.storage import Storage
from embank.cli.team import Team
from embank.ids import Hashed


@dataclass
class Position:
    """How far training has come, and how long that took."""

    samples: int = 0
    timed_samples: int = 0
    seconds: float = 0.0

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.seconds if self.seconds else 0.0  # 0 if only a first step was saved


class Usage(NamedTuple):
    """Figures for all tables together. Without a cache there is no hit rate, and a hashed map counts no rows."""

    hit_rate: float | None
    rows_in_use: int | None
    capacity: int
    coverage: float


class Trainer:
    """The model, its optimizer and their position in the log."""

    def __init__(self, log: ClickLog, settings: Settings, storage: Storage, device: torch.device, team: Team) -> None:
        self.log, self.settings, self.storage, self.device, self.team = log, settings, storage, device, team
        self.id_device = torch.device("cpu") if team.ranks else device  # the host deals ids out to shards
        torch.manual_seed(settings.seed)
        self.model = ClickModel(
            log.columns, torch.from_numpy(log.dense_sample), settings, storage, device, bool(team.ranks)
        )
        self._forward = DistributedDataParallel(self.model) if team.ranks else self.model
        table_optimizer, _ = OPTIMIZERS[settings.optimizer]
        self.optimizer = optim.Combined(
            table_optimizer(self.model, lr=settings.lr),
            torch.optim.Adam(optim.dense_parameters(self.model), lr=settings.dense_lr, fused=True),
        )
        self.position = Position()

    def run(
        self, epochs: int, after_step: Callable[[Samples, Tensor], None], after_scoring: Callable[[int], None]
    ) -> Scores:
        """Trains from `position` until `epochs` are done, and then scores the held-out rows.

        `after_step` gets each step's samples, and their part of its mean loss.
        """
        batches, position = self._batches(epochs), self.position
        if self.storage.is_cached or self.team.ranks:
            batches = iter(prefetching(batches, self.model))
        goal, warm = epochs * self.log.train_rows, False
        while position.samples < goal:
            started = time.perf_counter()
            samples = next(batches)
            loss = self._step(samples)
            position.samples += samples.joined
            last = position.samples == goal
            if last:
                self.model.bags.check()  # waits for a GPU
            # The first step may compile kernels, so it is timed only if there is no other.
            if warm or last:
                position.timed_samples += samples.joined
                position.seconds += time.perf_counter() - started
            warm = True
            after_step(samples, loss)
        return self._score(batches, after_scoring)

    def usage(self) -> Usage:
        """The figures of all ranks together. Every rank must call it."""
        bags = self.model.bags
        maps, cache = bags.id_stats().values(), bags.cache_stats().total
        own = (sum(getattr(one, name) for one in maps) for name in ("used", "seen", "found"))
        used, seen, found, unique, misses = map(int, self.team.totals(*own, cache.unique, cache.unique_misses))
        return Usage(
            Counters(unique=unique, unique_misses=misses).hit_rate if self.storage.is_cached else None,
            None if self.settings.id_map == Hashed.kind else used,
            sum(table.rows for table in bags.tables),
            found / seen if seen else 1.0,
        )

    def close(self) -> None:
        """Only a checkpoint commits a store: rows without the dense layers of their step are of no use."""
        self.model.bags.close(commit=False)

    def _step(self, samples: Samples) -> Tensor:
        logits = self._forward(samples.dense, samples.sparse)
        loss = F.binary_cross_entropy_with_logits(logits, samples.labels, reduction="sum") / samples.joined
        (loss * self.team.size if self.team.ranks else loss).backward()  # the ranks' gradients are averaged
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def _score(self, batches: Iterator[Samples], after_scoring: Callable[[int], None]) -> Scores:
        scores = Scores()
        for samples in batches:
            scores.add(self._forward(samples.dense, samples.sparse), samples.labels)
            after_scoring(samples.joined)
        scores.join(self.team)
        return scores

    def _batches(self, epochs: int) -> Iterator[Samples]:
        """All that is left to train on. The last pass goes on into the held-out rows."""
        log, settings, done = self.log, self.settings, self.position.samples
        for epoch in range(min(done // log.train_rows, epochs - 1), epochs):
            start = max(done - epoch * log.train_rows, 0)
            stop = log.rows if epoch == epochs - 1 else log.train_rows
            span = dict(start=start, stop=stop, rank=self.team.rank, ranks=self.team.size)
            for samples in epoch_batches(
                log, settings.batch_size, settings.id_space, seed=(settings.seed, epoch), **span
            ):
                yield samples.to(self.device, self.id_device)
