"""The click model, its hyperparameters, and the defaults that depend on the log."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from embank import Batch, EmbeddingBags, Table, optim
from embank.cli.clicklog.columns import ColumnRoles
from embank.cli.options import StorageOptions
from embank.distributed import ShardedBags
from embank.ids import Dynamic, Hashed, IdMap, Pruned

# By name: the optimizer, and its default learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., optim.TableOptimizer], float]] = {
    "rowwise-adagrad": (optim.RowwiseAdagrad, 0.03),
    "adagrad": (optim.Adagrad, 0.03),
    "rowwise-adam": (optim.RowwiseAdam, 0.003),
    "adam": (optim.Adam, 0.003),
    "sgd": (optim.SGD, 3.0),
}

_HIDDEN = 64
_MIXTURES = 3


@dataclass(frozen=True)
class Hyperparameters:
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

    def encode(self) -> dict[str, Any]:
        """These keys are in checkpoints and in the JSON result."""
        return {
            "batch_size": self.batch_size,
            "dim": self.dim,
            "rows": self.rows,
            "optimizer": self.optimizer,
            "lr": self.lr,
            "dense_lr": self.dense_lr,
            "seed": self.seed,
            "id_map": self.id_map,
            "id_space": self.id_space,
        }


def default_batch_size(train_rows: int) -> int:
    """Small for a short log, which needs enough steps. Larger batches are faster."""
    return min(max(1 << (train_rows // 512).bit_length(), 64), 4096)


def default_table_rows(train_rows: int) -> int:
    return min(4 * train_rows, 1 << 17)


class ClickModel(nn.Module):
    """A small DLRM (Naumov et al., 2019), with a linear path beside it that learns from the first few batches.

    Each embedding is dotted with a few learned mixtures of all of them, so the cost is linear in the columns.
    """

    def __init__(
        self,
        columns: ColumnRoles,
        dense_sample: Tensor,
        hparams: Hyperparameters,
        storage: StorageOptions,
        device: torch.device,
        sharded: bool,
    ) -> None:
        super().__init__()
        dim = hparams.dim
        table = partial(Table, rows=hparams.rows, dim=dim, ids=_id_map(hparams), storage=storage.store)
        tables = [table(name) for name in columns.ids] + [table(name, pooling="mean") for name in columns.multi]
        kind = ShardedBags if sharded else EmbeddingBags
        self.bags = kind(tables, seed=hparams.seed, device=device, cache=storage.cache)
        self.scale = DenseScaler(dense_sample)
        self.bottom = _mlp(self.scale.width, dim)
        self.mix = nn.Parameter(torch.randn(_MIXTURES, len(tables)) / len(tables) ** 0.5)
        self.top = _mlp(dim + (_MIXTURES + 1) * len(tables), 1)
        self.linear = nn.Linear(self.scale.width, 1)
        nn.init.zeros_(self.linear.weight)
        self.to(device)

    def forward(self, dense: Tensor, sparse: Batch) -> Tensor:
        """Returns each sample's logit of a click. `dense` is (samples, dense columns)."""
        dense = self.scale(dense)
        bottom = self.bottom(dense)
        vectors = self.bags(sparse).view(len(dense), self.mix.shape[1], bottom.shape[1])
        mixtures = torch.bmm(self.mix.expand(len(dense), -1, -1), vectors)
        products = torch.cat([mixtures, bottom[:, None]], 1) @ vectors.mT
        deep = self.top(torch.cat([bottom, products.flatten(1)], 1))
        return (deep + self.linear(dense)).squeeze(1) + vectors.sum((1, 2)) / bottom.shape[1]

    def dense_state(self) -> dict[str, Tensor]:
        """The state dict without the tables. Taking theirs would empty a GPU's cache."""
        state = chain(self.named_parameters(), self.named_buffers())
        return {name: value.detach() for name, value in state if not name.startswith("bags.")}


class DenseScaler(nn.Module):
    """Turns dense values into standardized logarithms, and adds a flag for each missing one."""

    mean: Tensor
    spread: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        logs = _signed_log(sample.double())
        mean = logs.nanmean(0)
        spread = (logs - mean).square().nanmean(0).sqrt()
        self.register_buffer("mean", mean.nan_to_num().float())
        self.register_buffer("spread", torch.where(spread > 1e-6, spread, 1).float())
        self.width = 2 * sample.shape[1] + 1

    def forward(self, dense: Tensor) -> Tensor:
        scaled = ((_signed_log(dense) - self.mean) / self.spread).clamp(-5, 5).nan_to_num()
        # The constant keeps the layers above from having no inputs when a log has no dense column.
        return torch.cat([scaled, dense.isnan(), dense.new_ones(len(dense), 1)], 1)


def _signed_log(values: Tensor) -> Tensor:
    return values.abs().log1p().copysign(values)


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))


def _id_map(hparams: Hyperparameters) -> IdMap:
    if hparams.id_map == Pruned.kind:
        assert hparams.id_space
        return Pruned(hparams.id_space)
    return Dynamic() if hparams.id_map == Dynamic.kind else Hashed()
