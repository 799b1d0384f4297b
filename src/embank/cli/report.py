"""`embank train --report`: records the course of a run, and plots it. Only plotting imports matplotlib."""

import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank import Batch
from embank.cache.settings import Counters
from embank.cli.clicklog.files import brief
from embank.cli.clicklog.log import Samples
from embank.cli.model import Hyperparameters
from embank.cli.terminal import plain
from embank.cli.trainer import ClickTrainer, World
from embank.errors import ConfigError
from embank.ids import Hashed
from embank.metrics import cache_counters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 256
_FLAGS = 1 << 20  # for each hashed table

_SUFFIXES = (".png", ".svg", ".pdf")
_BLUE, _ORANGE, _GREY = "#1f5fa8", "#d9730d", "#666666"
_SMOOTHING = 20  # a bold line averages over one part in this many of the run
_NO_CACHE = "There is no cache: see --storage and --cache"


class HistoryPoint(NamedTuple):
    """One moment of a run. All but `rows_in_use` are running totals, so any two points give rates."""

    samples: int
    seconds: float
    loss: float
    cache_rows: int
    cache_hits: int
    rows_in_use: float


class TrainingHistory:
    """Up to `MOST_POINTS` points of a run. When it is full, it drops every other one and takes them half as often.

    Only taking a point waits for a GPU, and nothing waits for a prefetch.

    Attributes:
        points: The first lies before the first step. It has no time, as that step may compile kernels.
    """

    def __init__(self, trainer: ClickTrainer, goal: int) -> None:
        self.points: list[HistoryPoint] = []
        self._goal = goal
        self._trainer = trainer
        tables = trainer.model.bags.tables
        self.capacity = sum(table.rows for table in tables)
        self.is_hashed = trainer.hparams.id_map == Hashed.kind
        self._hashed = _HashedRows(len(tables), trainer.hparams.rows, trainer.id_device) if self.is_hashed else None
        self._loss = torch.zeros((), dtype=torch.float64, device=trainer.device)
        self._steps, self._stride = 0, 1

    def add(self, samples: Samples, loss: Tensor) -> None:
        """Records a step that has just ended."""
        count, done = samples.global_size, self._trainer.position.samples
        if not self.points:
            self.points.append(HistoryPoint(done - count, math.nan, 0.0, 0, 0, math.nan))
        self._loss.add_(loss, alpha=count)
        if self._hashed and len(samples.labels):
            self._hashed.add(samples.sparse, len(samples.labels))
        self._steps += 1
        if self._steps % self._stride == 0 or done == self._goal:
            self.points.append(self._point(done))
        if len(self.points) > MOST_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride

    def _point(self, done: int) -> HistoryPoint:
        bags, world = self._trainer.model.bags, self._trainer.world
        cache = cache_counters(bags) or Counters()
        used = sum(one.used for one in bags.id_stats().values())
        loss, rows, misses, used_by_all = world.totals(float(self._loss), cache.unique, cache.unique_misses, used)
        in_use = self._hashed.count(world) if self._hashed else used_by_all
        return HistoryPoint(done, time.perf_counter(), loss, int(rows), int(rows - misses), in_use)


class _HashedRows:
    """Counts the rows of hashed tables that batches reach, which their id map does not.

    Past `_FLAGS` rows a table, it flags only the first ones. As the hash is even, those are a fair sample.
    """

    def __init__(self, tables: int, rows: int, device: torch.device) -> None:
        self._map = Hashed().build(rows, device)
        self._watched = min(rows, _FLAGS)
        self._flags = torch.zeros(tables, self._watched + 1, dtype=torch.bool, device=device)  # the last is for others

    def add(self, batch: Batch, size: int) -> None:
        tables = torch.repeat_interleave(batch.offsets[::size].diff(), output_size=len(batch.ids))
        rows = self._map.find(batch.ids).clamp(max=self._watched)
        self._flags.view(-1).index_fill_(0, tables * self._flags.shape[1] + rows, True)

    def count(self, world: World) -> float:
        world.sum(self._flags)
        flagged = int(self._flags.count_nonzero() - self._flags[:, -1].count_nonzero())
        return flagged * self._map.rows / self._watched


def check_path(path: Path) -> None:
    """Refuses now what `draw` would refuse after training."""
    if find_spec("matplotlib") is None:
        raise ConfigError("--report needs matplotlib. In a clone of embank, run: pip install '.[cli]'")
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--report must name a file that ends in {', '.join(_SUFFIXES)}, not {path}")
    with _draft_of(path):
        if path.exists() and not path.is_file():
            raise ConfigError(f"--report {path} is a folder or a device, not a file")


def title_of(files: list[Path] | None, hparams: Hyperparameters) -> str:
    data = brief((path.name[-40:] for path in files), 2) if files else "a generated log"
    options = f"{hparams.optimizer}, dim {hparams.dim}, batches of {hparams.batch_size:,}, {hparams.id_map} ids"
    return f"{plain(data)}: {options}"


def draw(path: Path, title: str, history: TrainingHistory, result: dict[str, Any] | None) -> None:
    """Replaces `path` whole, or not at all. `result` is the command's JSON object, unless the run was stopped."""
    with _draft_of(path) as draft:
        figure_of(title, history, result).savefig(draft, format=path.suffix[1:].lower(), dpi=130)
        draft.replace(os.path.realpath(path))


def figure_of(title: str, history: TrainingHistory, result: dict[str, Any] | None) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(10, 6.5), layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1))
    outcome = f"Held-out AUC {result['auc']:.4f}" if result else "Stopped before scoring"
    figure.suptitle(f"{outcome}\n{title}", parse_math=False)
    if not history.points:
        figure.text(0.5, 0.5, "The checkpoint left no step to train", color=_GREY, ha="center")
        return figure
    (loss, hits), (speed, rows) = figure.subplots(2, 2, sharex=True)
    samples, seconds, losses, cache_rows, cache_hits, used = np.array(history.points).T
    since = " since resuming" if history.is_hashed and samples[0] else ""

    _panel(loss, "Training log loss", samples[1:], _rates(losses, samples), "It was never finite")
    _panel(hits, "Cache hit rate, of distinct rows", samples[1:], _rates(cache_hits, cache_rows), _NO_CACHE)
    _panel(speed, "Samples per second", samples[2:], _rates(samples[1:], seconds[1:]), "The first step is not timed")
    _panel(rows, f"Rows in use{since}, of {history.capacity:,}", samples[1:], [used[1:]], "")
    if result:
        loss.axhline(result["log_loss"], color=_ORANGE, linestyle="--", label=f"held out: {result['log_loss']:.4f}")
        loss.legend(frameon=False)
    hits.set_ylim(0, 1.02)
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (speed, rows):
        axes.set(xlabel="Samples trained on", xlim=samples[[0, -1]], ylim=(0, 1.05 * axes.get_ylim()[1]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _rates(above: np.ndarray, below: np.ndarray) -> list[np.ndarray]:
    """How one running total grows with another: from point to point, and then over wider windows, if there are many."""
    steps, curves = np.arange(len(above) - 1), []
    for reach in sorted({0, len(steps) // (2 * _SMOOTHING)}):
        first, last = np.maximum(steps - reach, 0), np.minimum(steps + reach + 1, len(steps))
        with np.errstate(invalid="ignore", divide="ignore"):
            curves.append((above[last] - above[first]) / (below[last] - below[first]))
    return curves


def _panel(axes: "Axes", title: str, x: np.ndarray, curves: list[np.ndarray], why_empty: str) -> None:
    """Draws one panel, with the last curve in bold."""
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    if not np.isfinite(curves[0]).any():
        axes.text(0.5, 0.5, why_empty, color=_GREY, ha="center", transform=axes.transAxes)
        axes.set_yticks([])
        return
    axes.grid(alpha=0.25)
    for y in curves[:-1]:
        axes.plot(x, y, color=_BLUE, alpha=0.25, linewidth=1)
    axes.plot(x, curves[-1], color=_BLUE, linewidth=2, marker="o" if len(x) < 20 else "", markersize=4, clip_on=False)


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which is gone afterwards."""
    draft = Path(os.path.realpath(path)).with_name(f".embank-{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write --report {path}: {error.strerror or error}") from None
