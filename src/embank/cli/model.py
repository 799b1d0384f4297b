"""A small DLRM (Naumov et al., 2019) with a linear path beside it, which learns from the first few batches."""

import torch
from torch import Tensor, nn

from embank import Batch, EmbeddingBags, Table
from embank.cli.clicklog.columns import Columns
from embank.cli.settings import Settings

_HIDDEN = 64


class ClickModel(nn.Module):
    def __init__(self, columns: Columns, dense_sample: Tensor, settings: Settings, device: torch.device) -> None:
        super().__init__()
        rows, dim = settings.rows, settings.dim
        tables = [Table(name, rows, dim) for name in columns.ids]
        tables += [Table(name, rows, dim, pooling="mean") for name in columns.multi]
        self.bags = EmbeddingBags(tables, seed=settings.seed, device=device)
        self.scale = DenseScaler(dense_sample)
        self.bottom = _mlp(self.scale.width, dim)
        self.top = _mlp(dim + (len(tables) + 1) ** 2, 1)
        self.linear = nn.Linear(self.scale.width, 1)
        nn.init.zeros_(self.linear.weight)
        self.to(device)

    def forward(self, dense: Tensor, sparse: Batch) -> Tensor:
        """The logit of a click."""
        dense = self.scale(dense)
        bottom, pooled = self.bottom(dense), self.bags(sparse)
        vectors = torch.cat([bottom, pooled], 1).unflatten(1, (-1, bottom.shape[1]))
        products = (vectors @ vectors.mT).flatten(1)
        deep = self.top(torch.cat([bottom, products], 1))
        return (deep + self.linear(dense)).squeeze(1) + pooled.sum(1) / bottom.shape[1]


class DenseScaler(nn.Module):
    """Standardized logarithms of the dense values, and a flag for each missing one."""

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
