"""The options that shape the model and its training, and the defaults that depend on the log."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from embank import optim

# Each with its default learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., optim.TableOptimizer], float]] = {
    "rowwise-adagrad": (optim.RowwiseAdagrad, 0.03),
    "adagrad": (optim.Adagrad, 0.03),
    "rowwise-adam": (optim.RowwiseAdam, 0.003),
    "adam": (optim.Adam, 0.003),
    "sgd": (optim.SGD, 3.0),
}


@dataclass(frozen=True)
class Settings:
    """Each is named as its option."""

    batch_size: int
    dim: int
    rows: int
    optimizer: str
    lr: float
    dense_lr: float
    seed: int


def default_batch_size(train_rows: int) -> int:
    """A short log needs small batches to get enough steps. A long one can have large batches, which are faster."""
    return min(max(1 << (train_rows // 512).bit_length(), 64), 4096)


def default_threads() -> int:
    """Leaves a core to the reader: torch's threads all wait for any one of them that has to share its core."""
    return min(max(torch.get_num_threads() - 1, 1), 8)


def default_table_rows(train_rows: int) -> int:
    return min(4 * train_rows, 1 << 17)
