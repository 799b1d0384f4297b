"""Blocks of cells, turned into the tensors that the model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from embank import Batch
from embank.cli.clicklog import cells
from embank.cli.clicklog.columns import Columns
from embank.cli.clicklog.files import Block
from embank.cli.clicklog.hashing import ids_of


class Samples(NamedTuple):
    """One process's share of a batch of `joined` samples."""

    labels: Tensor
    dense: Tensor  # (samples, dense columns), with NaN for a missing value
    sparse: Batch  # the id columns, then the multi-valued ones
    joined: int

    def to(self, device: torch.device, for_ids: torch.device) -> "Samples":
        return Samples(self.labels.to(device), self.dense.to(device), self.sparse.to(for_ids), self.joined)


class Window:
    """Consecutive rows of a log, parsed and hashed, from which batches are drawn in any order."""

    def __init__(self, blocks: Sequence[Block], columns: Columns, id_space: int | None) -> None:
        labels = [cells.labels(block, columns.label, columns.label_threshold) for block in blocks]
        self._labels = np.concatenate(labels, dtype=np.float32)
        self._dense = dense_values(blocks, columns)
        self._ids = np.empty((len(columns.ids), len(self)), np.int64)
        for ids, name in zip(self._ids, columns.ids, strict=True):
            np.concatenate([ids_of(cells.ids(block, name), id_space) for block in blocks], out=ids)
        self._bags = [_bags_of(blocks, name, columns.multi_separator, id_space) for name in columns.multi]

    def __len__(self) -> int:
        return len(self._labels)

    def take(self, rows: np.ndarray, rank: int, ranks: int) -> Samples:
        joined, rows = len(rows), rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks]
        ids = [self._ids.take(rows, axis=1).ravel()]
        offsets = [np.arange(len(ids[0]) + 1)]
        for bags in (column.take(rows) for column in self._bags):
            ids.append(bags.values.to_numpy())
            offsets.append(offsets[-1][-1] + bags.offsets.to_numpy()[1:])
        sparse = Batch(torch.from_numpy(np.concatenate(ids)), torch.from_numpy(np.concatenate(offsets)))
        return Samples(torch.from_numpy(self._labels[rows]), torch.from_numpy(self._dense[rows]), sparse, joined)


def dense_values(blocks: Sequence[Block], columns: Columns) -> np.ndarray:
    values = np.empty((len(columns.dense), sum(map(len, blocks))), np.float32)
    for column, name in zip(values, columns.dense, strict=True):
        np.concatenate([cells.numbers(block, name) for block in blocks], out=column)
    return np.ascontiguousarray(values.T)


def _bags_of(blocks: Sequence[Block], name: str, separator: str, id_space: int | None) -> pa.LargeListArray:
    texts, lengths = zip(*(cells.bags(block, name, separator) for block in blocks), strict=True)
    ids = np.concatenate([ids_of(part, id_space) for part in texts])
    return pa.LargeListArray.from_arrays(np.concatenate([[0], *lengths]).cumsum(), ids)
