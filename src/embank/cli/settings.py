"""The options that shape the model and its training, and the defaults that depend on the log."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from embank import optim
from embank.ids import Pruned

# By name: the optimizer, and its default learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., optim.TableOptimizer], float]] = {
    "rowwise-adagrad": (optim.RowwiseAdagrad, 0.03),
    "adagrad": (optim.Adagrad, 0.03),
    "rowwise-adam": (optim.RowwiseAdam, 0.003),
    "adam": (optim.Adam, 0.003),
    "sgd": (optim.SGD, 3.0),
}


@dataclass(frozen=True)
class Settings:
    """The options that decide a run's result. Each is named as its option, except that `--ids` gives `id_map`."""

    batch_size: int
    dim: int
    rows: int
    optimizer: str
    lr: float
    dense_lr: float
    seed: int
    id_map: str
    id_space: int | None  # of a pruned map


def default_batch_size(train_rows: int) -> int:
    """A short log needs small batches to get enough steps. A long one can have large batches, which are faster."""
    return min(max(1 << (train_rows // 512).bit_length(), 64), 4096)


def default_threads() -> int:
    """Leaves a core to the reader: torch's threads all wait for any one of them that has to share its core."""
    return min(max(torch.get_num_threads() - 1, 1), 8)


def default_table_rows(train_rows: int) -> int:
    return min(4 * train_rows, 1 << 17)


def default_id_space(rows: int) -> int:
    """An id takes 4 bytes, so the map is about half as large as a table of the default width."""
    return min(8 * rows, Pruned.max_rows)
