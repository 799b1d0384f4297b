"""The training loop, in one process or under torchrun, and its held-out scores."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from embank import optim, prefetching
from embank._util.communicator import Communicator
from embank.cache.settings import Counters
from embank.cli.clicklog.log import ClickLog, Samples, epoch_batches
from embank.cli.model import OPTIMIZERS, ClickModel, Hyperparameters
from embank.cli.options import StorageOptions
from embank.cli.terminal import stderr
from embank.errors import UsageError
from embank.ids import Hashed

_BINS = 1 << 18
_RANGE = 8.0  # of asinh(logit), which gives the finest bins to the logits that are common


class World(NamedTuple):
    """The processes that train one model: those that torchrun started, or this one alone. Methods are collective."""

    ranks: Communicator | None = None
    rank: int = 0
    size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        """All-reduces a CPU tensor in place. Booleans become whether any rank has them set."""
        if self.ranks:
            operation = dist.ReduceOp.MAX if values.dtype is torch.bool else dist.ReduceOp.SUM
            dist.all_reduce(values, operation, self.ranks.host)
        return values

    def totals(self, *numbers: float) -> list[float]:
        """Sums each number over the ranks."""
        return self.sum(torch.tensor(numbers, dtype=torch.float64)).tolist() if self.ranks else list(numbers)


def local_rank() -> int:
    """This process's rank on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _was_launched() else 0


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """Sets up torch.distributed if torchrun started several processes. Then only the first one prints progress."""
    if not _was_launched():
        yield World()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _stdout_to_stderr():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        ranks = Communicator()
    stderr.quiet = ranks.rank > 0
    try:
        yield World(ranks, ranks.rank, ranks.size)
    finally:
        stderr.quiet = False
    dist.destroy_process_group()  # not after an error: it would wait for calls that the others never join


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The gloo of torch 2.10 prints as it connects, which would spoil `--json`."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _was_launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched() and os.environ.get("WORLD_SIZE") != "1"


class Scores:
    """AUC and log loss over any number of samples, in constant memory.

    It counts each class in a histogram of logits. Only logits less than about 0.0002 apart count as tied.
    """

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS))
        self._loss = 0.0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels = logits.cpu().double(), labels.cpu().double()
        if not logits.isfinite().all():
            raise UsageError("training diverged: lower --lr or --dense-lr")
        self._loss += float(F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"))
        bins = ((logits.asinh() + _RANGE) * (_BINS / (2 * _RANGE))).clamp(0, _BINS - 1)
        np.add.at(self._counts, (labels.long().numpy(), bins.long().numpy()), 1)

    def all_reduce(self, world: World) -> None:
        """Adds what the other ranks have counted."""
        world.sum(torch.from_numpy(self._counts))
        (self._loss,) = world.totals(self._loss)

    @property
    def auc(self) -> float:
        negatives, positives = self._counts
        beaten = negatives.cumsum() - negatives / 2
        return float((positives * beaten).sum() / (positives.sum() * negatives.sum()))

    @property
    def log_loss(self) -> float:
        return self._loss / float(self._counts.sum())


@dataclass
class TrainingPosition:
    """How far training has come, and how long that took."""

    samples: int = 0
    timed_samples: int = 0
    seconds: float = 0.0

    @property
    def samples_per_second(self) -> float:
        return self.timed_samples / self.seconds if self.seconds else 0.0  # 0 if only a first step was saved


class TableUsage(NamedTuple):
    """Statistics of all tables together. Without a cache there is no hit rate, and a hashed map counts no rows."""

    hit_rate: float | None
    rows_in_use: int | None
    capacity: int
    coverage: float


class ClickTrainer:
    """Holds the click model, its optimizer and their position in the log, and runs the training loop."""

    def __init__(
        self, log: ClickLog, hparams: Hyperparameters, storage: StorageOptions, device: torch.device, world: World
    ) -> None:
        self.log = log
        self.hparams = hparams
        self._is_cached = storage.is_cached
        self.device = device
        self.world = world
        self.id_device = torch.device("cpu") if world.ranks else device  # ids are bucketized on the host
        torch.manual_seed(hparams.seed)
        self.model = ClickModel(
            log.columns, torch.from_numpy(log.dense_sample), hparams, storage, device, bool(world.ranks)
        )
        self._forward = DistributedDataParallel(self.model) if world.ranks else self.model
        table_optimizer, _ = OPTIMIZERS[hparams.optimizer]
        self.optimizer = optim.Combined(
            table_optimizer(self.model, lr=hparams.lr),
            torch.optim.Adam(optim.dense_parameters(self.model), lr=hparams.dense_lr, fused=True),
        )
        self.position = TrainingPosition()

    def run(
        self, epochs: int, after_step: Callable[[Samples, Tensor], None], after_scoring: Callable[[int], None]
    ) -> Scores:
        """Trains from `position` until `epochs` are done, and then scores the held-out rows.

        `after_step` gets each step's samples, and their part of its mean loss.
        """
        position = self.position
        batches = self._batches(epochs)
        if self._is_cached or self.world.ranks:
            batches = iter(prefetching(batches, self.model))
        goal = epochs * self.log.train_rows
        warm = False
        while position.samples < goal:
            started = time.perf_counter()
            samples = next(batches)
            loss = self._step(samples)
            position.samples += samples.global_size
            last = position.samples == goal
            if last:
                self.model.bags.check()  # waits for a GPU
            # The first step may compile kernels, so it is timed only if there is no other.
            if warm or last:
                position.timed_samples += samples.global_size
                position.seconds += time.perf_counter() - started
            warm = True
            after_step(samples, loss)
        scores = Scores()
        with torch.no_grad():
            for samples in batches:
                scores.add(self._forward(samples.dense, samples.sparse), samples.labels)
                after_scoring(samples.global_size)
        scores.all_reduce(self.world)
        return scores

    def usage(self) -> TableUsage:
        """Sums the statistics of all ranks. Every rank must call it."""
        bags = self.model.bags
        maps, cache = bags.id_stats().values(), bags.cache_stats().total
        own = sum(one.used for one in maps), sum(one.seen for one in maps), sum(one.found for one in maps)
        used, seen, found, unique, misses = map(int, self.world.totals(*own, cache.unique, cache.unique_misses))
        return TableUsage(
            Counters(unique=unique, unique_misses=misses).hit_rate if self._is_cached else None,
            None if self.hparams.id_map == Hashed.kind else used,
            sum(table.rows for table in bags.tables),
            found / seen if seen else 1.0,
        )

    def close(self) -> None:
        """Closes the tables without a commit: rows are of no use without the dense layers of their step."""
        self.model.bags.close(commit=False)

    def _step(self, samples: Samples) -> Tensor:
        logits = self._forward(samples.dense, samples.sparse)
        loss = F.binary_cross_entropy_with_logits(logits, samples.labels, reduction="sum") / samples.global_size
        (loss * self.world.size if self.world.ranks else loss).backward()  # the ranks' gradients are averaged
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _batches(self, epochs: int) -> Iterator[Samples]:
        """Yields the batches that are left to train on, and then those of the held-out rows."""
        log, hparams, done = self.log, self.hparams, self.position.samples
        for epoch in range(min(done // log.train_rows, epochs - 1), epochs):
            start = max(done - epoch * log.train_rows, 0)
            stop = log.rows if epoch == epochs - 1 else log.train_rows
            span = dict(start=start, stop=stop, rank=self.world.rank, ranks=self.world.size)
            for samples in epoch_batches(log, hparams.batch_size, hparams.id_space, seed=(hparams.seed, epoch), **span):
                labels, dense = samples.labels.to(self.device), samples.dense.to(self.device)
                yield Samples(labels, dense, samples.sparse.to(self.id_device), samples.global_size)
