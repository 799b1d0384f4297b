"""A log as a stream of batches, in an order that depends only on the seed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np

from embank.cli.clicklog.errors import DataError, brief
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.samples import Samples, Window

T = TypeVar("T")

_WINDOW_ROWS = 32_768  # shuffled together


def epoch_batches(
    log: ClickLog,
    batch_size: int,
    id_space: int | None,
    *,
    seed: tuple[int, ...],
    start: int,
    stop: int,
    rank: int = 0,
    ranks: int = 1,
) -> Iterator[Samples]:
    """Samples `start` to `stop` of one pass: the training rows, shuffled within windows, then the held-out rows.

    No batch holds both kinds. `start` must lie between two batches. Each batch is cut among `ranks`.
    """
    size = max(_WINDOW_ROWS // batch_size, 1) * batch_size
    bounds = [*range(0, log.train_rows, size), *range(log.train_rows, log.rows, size), log.rows]
    spans = [(low, high) for low, high in pairwise(bounds) if start < high <= stop]
    for (low, high), window in zip(spans, _read_ahead(_windows(log, spans, id_space)), strict=True):
        order = np.arange(high - low)
        if low < log.train_rows:
            np.random.default_rng([*seed, low]).shuffle(order)
        for first in range(max(start - low, 0), len(order), batch_size):
            yield window.take(order[first : first + batch_size], rank, ranks)


def _windows(log: ClickLog, spans: list[tuple[int, int]], id_space: int | None) -> Iterator[Window]:
    cursor = log.cursor()
    cursor.skip(spans[0][0])
    for low, high in spans:
        blocks = cursor.take(high - low)
        if sum(map(len, blocks)) < high - low:
            raise DataError(brief(log.paths), "rows were removed during training")
        yield Window(blocks, log.columns, id_space)


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Prepares the next item on a thread. Arrow, NumPy and the hash all release the GIL."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
