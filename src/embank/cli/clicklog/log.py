"""Several files as one click log, and its batches, in an order that depends only on the seed."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch import Tensor

from embank import Batch, hashing
from embank.cli.clicklog.columns import (
    ColumnOptions,
    ColumnRoles,
    choose_columns,
    named_roles,
    parse_bags,
    parse_ids,
    parse_labels,
    parse_numbers,
)
from embank.cli.clicklog.files import CellBlock, DataError, LogFile, brief, is_unnamed, open_file

_SAMPLE_ROWS = 10_000
_WINDOW_ROWS = 32_768  # shuffled together

T = TypeVar("T")


class ClickLog:
    """A sequence of files with the same columns, whose last rows are held out.

    Opening it reads it once, to count its rows and to find bad input before training starts.

    Attributes:
        dense_sample: The dense values of the first training rows, from which the model takes its scaling.
    """

    def __init__(self, paths: Sequence[Path], choices: ColumnOptions, holdout: float) -> None:
        self.paths, self.holdout = paths, holdout
        self.files = [open_file(path) for path in paths]
        roles = named_roles(self.files[0], choices)
        used = [name for name in self.files[0].names if roles.get(name) != "ignore"]
        for file in self.files[1:]:
            _check_same_columns(self.files[0], file, used)
        head = self.reader(used).take(_SAMPLE_ROWS)
        # However long the log turns out to be, this share of its head is not held out.
        sample = BlockReader(head).take(self._train_rows_of(sum(map(len, head))))
        self.columns = choose_columns(roles, sample, choices)
        self.dense_sample = dense_values(sample, self.columns)
        self.rows, first, last = self._survey()
        self.train_rows = self._train_rows_of(self.rows)
        self._check_both_classes("training", 0, self.train_rows, first < self.train_rows)
        self._check_both_classes("held-out", self.train_rows, self.rows, last >= self.train_rows)

    def reader(self, names: Sequence[str]) -> "BlockReader":
        return BlockReader(chain.from_iterable(file.blocks(names) for file in self.files))

    def _train_rows_of(self, rows: int) -> int:
        train_rows = rows - round(rows * self.holdout)
        if not 0 < train_rows < rows:
            raise DataError(
                brief(self.paths), f"{rows} rows are too few to hold out {self.holdout:g} of them and train on the rest"
            )
        return train_rows

    def _survey(self) -> tuple[int, np.ndarray, np.ndarray]:
        """The number of rows, and the first and the last row of each class."""
        rows = 0
        first, last = np.full(2, np.inf), np.full(2, -np.inf)
        for block in self.reader(self.columns.used):
            dense_values([block], self.columns)
            labels = parse_labels(block, self.columns.label, self.columns.label_threshold)
            for label in (0, 1):
                if len(found := rows + np.flatnonzero(labels == label)):
                    first[label], last[label] = min(first[label], found[0]), found[-1]
            rows += len(block)
        return rows, first, last

    def _check_both_classes(self, part: str, start: int, stop: int, present: np.ndarray) -> None:
        if not present.all():
            raise DataError(
                f"{brief(self.paths)}, rows {start + 1} to {stop}",
                f"every {part} label is {present.argmax()}, but both classes are needed. "
                "Shuffle the rows, or change --holdout or --label-threshold",
            )


class BlockReader:
    """Cuts a stream of blocks at exact rows, so that batches do not depend on the format or on where files end."""

    def __init__(self, blocks: Iterable[CellBlock]) -> None:
        self._blocks = iter(blocks)
        self._rest: CellBlock | None = None

    def __iter__(self) -> Iterator[CellBlock]:
        while block := self._rest or next(self._blocks, None):
            self._rest = None
            yield block

    def take(self, rows: int) -> list[CellBlock]:
        return list(self._advance(rows))

    def skip(self, rows: int) -> None:
        for _ in self._advance(rows):
            pass

    def _advance(self, rows: int) -> Iterator[CellBlock]:
        for block in self:
            if rows < len(block):
                block, self._rest = block[:rows], block[rows:]
            rows -= len(block)
            yield block
            if not rows:
                return


def _check_same_columns(first: LogFile, file: LogFile, used: Sequence[str]) -> None:
    """Refuses a file with other columns. Those without a name count only if the user has given them a role."""
    wanted, found = ({n for n in one.names if not is_unnamed(n) or n in used} for one in (first, file))
    lacks, adds = sorted(wanted - found), sorted(found - wanted)
    if differences := [f"{verb} {brief(names)}" for verb, names in (("lacks", lacks), ("adds", adds)) if names]:
        raise DataError(file.path, f"its columns differ from those of {first.path}: it {'; it '.join(differences)}")


class Samples(NamedTuple):
    """One rank's share of a batch of `global_size` samples."""

    labels: Tensor
    dense: Tensor  # (samples, dense columns), with NaN for a missing value
    sparse: Batch  # the id columns, then the multi-valued ones
    global_size: int


class ShuffleWindow:
    """Consecutive rows of a log, parsed and hashed, from which batches are drawn in any order."""

    def __init__(self, blocks: Sequence[CellBlock], columns: ColumnRoles, id_space: int | None) -> None:
        labels = [parse_labels(block, columns.label, columns.label_threshold) for block in blocks]
        self._labels = np.concatenate(labels, dtype=np.float32)
        self._dense = dense_values(blocks, columns)
        self._ids = np.empty((len(columns.ids), len(self)), np.int64)
        for ids, name in zip(self._ids, columns.ids, strict=True):
            np.concatenate([hashing.hash(parse_ids(block, name), id_space).numpy() for block in blocks], out=ids)
        self._bags = [_bags_of(blocks, name, columns.multi_separator, id_space) for name in columns.multi]

    def __len__(self) -> int:
        return len(self._labels)

    def take(self, rows: np.ndarray, rank: int, ranks: int) -> Samples:
        """Returns this rank's share of the batch of `rows`."""
        global_size = len(rows)
        rows = rows[global_size * rank // ranks : global_size * (rank + 1) // ranks]
        ids = [self._ids.take(rows, axis=1).ravel()]
        offsets = [np.arange(len(ids[0]) + 1)]
        for bags in (column.take(rows) for column in self._bags):
            ids.append(bags.values.to_numpy())
            offsets.append(offsets[-1][-1] + bags.offsets.to_numpy()[1:])
        sparse = Batch(torch.from_numpy(np.concatenate(ids)), torch.from_numpy(np.concatenate(offsets)))
        return Samples(torch.from_numpy(self._labels[rows]), torch.from_numpy(self._dense[rows]), sparse, global_size)


def dense_values(blocks: Sequence[CellBlock], columns: ColumnRoles) -> np.ndarray:
    values = np.empty((len(columns.dense), sum(map(len, blocks))), np.float32)
    for column, name in zip(values, columns.dense, strict=True):
        np.concatenate([parse_numbers(block, name) for block in blocks], out=column)
    return np.ascontiguousarray(values.T)


def _bags_of(blocks: Sequence[CellBlock], name: str, separator: str, id_space: int | None) -> pa.LargeListArray:
    texts, lengths = zip(*(parse_bags(block, name, separator) for block in blocks), strict=True)
    ids = np.concatenate([hashing.hash(part, id_space).numpy() for part in texts])
    return pa.LargeListArray.from_arrays(np.concatenate([[0], *lengths]).cumsum(), ids)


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
    """Samples `start` to `stop` of one epoch: the training rows, shuffled within windows, then the held-out rows.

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


def _windows(log: ClickLog, spans: list[tuple[int, int]], id_space: int | None) -> Iterator[ShuffleWindow]:
    reader = log.reader(log.columns.used)
    reader.skip(spans[0][0])
    for low, high in spans:
        blocks = reader.take(high - low)
        if sum(map(len, blocks)) < high - low:
            raise DataError(brief(log.paths), "rows were removed during training")
        yield ShuffleWindow(blocks, log.columns, id_space)


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Prepares the next item on a thread. Arrow, NumPy and the hash all release the GIL."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


_ID_COUNTS = {"user": 100_000, "item": 20_000, "site": 1_000, "device": 10}
_TAGS = 200


def write_synthetic_log(path: Path, rows: int = 200_000) -> None:
    """Writes Parquet with Zipf-distributed ids. Each id and the price have a hidden effect on the odds of a click."""
    rng = np.random.default_rng(0)
    price = rng.lognormal(size=rows)
    columns, logit = {"price": price}, -1.5 - 0.5 * np.log(price)
    for name, count in _ID_COUNTS.items():
        columns[name] = ids = _zipf(rng, count, rows)
        logit += rng.normal(0, 0.7, count)[ids]
    lengths = rng.integers(0, 5, rows)
    tags = _zipf(rng, _TAGS, int(lengths.sum()))
    logit += np.bincount(np.repeat(np.arange(rows), lengths), rng.normal(0, 0.4, _TAGS)[tags], rows)
    columns["tags"] = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), tags)
    pa.parquet.write_table(pa.table({"click": rng.logistic(logit) > 0, **columns}), path)


def _zipf(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    weights = 1 / np.arange(1, count + 1)
    return rng.choice(count, size, p=weights / weights.sum())
