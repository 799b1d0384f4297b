"""The course of a training run, for `--report`: a bounded number of points, however long the run."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from embank import Batch
from embank.cache.settings import Counters
from embank.cli.clicklog.samples import Samples
from embank.cli.team import Team
from embank.cli.trainer import Trainer
from embank.ids import Hashed
from embank.metrics import cache_counters

MOST_POINTS = 256
_FLAGS = 1 << 20  # for each hashed table


class Point(NamedTuple):
    """One moment of a run. All but `rows_in_use` are running totals, so any two points give rates."""

    samples: int
    seconds: float
    loss: float
    cache_rows: int
    cache_hits: int
    rows_in_use: float


class History:
    """When it is full, it drops every other point and takes them half as often.

    Only taking a point waits for a GPU, and nothing waits for a prefetch.

    Attributes:
        points: The first lies before the first step. It has no time, as that step may compile kernels.
    """

    def __init__(self, trainer: Trainer, goal: int) -> None:
        self.points, self._goal, self._trainer = list[Point](), goal, trainer
        tables = trainer.model.bags.tables
        self.capacity, self.is_hashed = sum(table.rows for table in tables), trainer.settings.id_map == Hashed.kind
        self._hashed = _HashedRows(len(tables), trainer.settings.rows, trainer.id_device) if self.is_hashed else None
        self._loss, self._steps, self._stride = torch.zeros((), dtype=torch.float64, device=trainer.device), 0, 1

    def add(self, samples: Samples, loss: Tensor) -> None:
        """Follows each step."""
        count, done = samples.joined, self._trainer.position.samples
        if not self.points:
            self.points.append(Point(done - count, math.nan, 0.0, 0, 0, math.nan))
        self._loss.add_(loss, alpha=count)
        if self._hashed and len(samples.labels):
            self._hashed.add(samples.sparse, len(samples.labels))
        self._steps += 1
        if self._steps % self._stride == 0 or done == self._goal:
            self.points.append(self._point(done))
        if len(self.points) > MOST_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride

    def _point(self, done: int) -> Point:
        bags, team = self._trainer.model.bags, self._trainer.team
        cache, used = cache_counters(bags) or Counters(), sum(one.used for one in bags.id_stats().values())
        loss, rows, misses, used_by_all = team.totals(float(self._loss), cache.unique, cache.unique_misses, used)
        in_use = self._hashed.count(team) if self._hashed else used_by_all
        return Point(done, time.perf_counter(), loss, int(rows), int(rows - misses), in_use)


class _HashedRows:
    """A hashed map keeps no count, so this flags the rows that batches reach.

    Past `_FLAGS` rows a table, it flags only the first ones. As the hash is even, those are a fair sample.
    """

    def __init__(self, tables: int, rows: int, device: torch.device) -> None:
        self._map, self._watched = Hashed().build(rows, device), min(rows, _FLAGS)
        self._flags = torch.zeros(tables, self._watched + 1, dtype=torch.bool, device=device)  # the last is for others

    def add(self, batch: Batch, size: int) -> None:
        tables = torch.repeat_interleave(batch.offsets[::size].diff(), output_size=len(batch.ids))
        rows = self._map.find(batch.ids).clamp(max=self._watched)
        self._flags.view(-1).index_fill_(0, tables * self._flags.shape[1] + rows, True)

    def count(self, team: Team) -> float:
        team.sum(self._flags)
        flagged = int(self._flags.count_nonzero() - self._flags[:, -1].count_nonzero())
        return flagged * self._map.rows / self._watched
