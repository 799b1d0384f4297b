"""What the trainable adapters share: `EmbeddingBags` with one visible parameter, and views of its columns."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from embank.batch import Batch
from embank.cache.settings import Cache
from embank.compat.fbgemm import gradients
from embank.compat.fbgemm.arguments import Arguments
from embank.compat.fbgemm.base import Adapter
from embank.compat.fbgemm.engine import FusedBags, FusedPolicy
from embank.compat.fbgemm.enums import SparseType
from embank.compat.fbgemm.tables import Spec
from embank.compat.fbgemm.views import StoredTensor, handed_out
from embank.errors import BatchError, ConfigError
from embank.stores.metadata import WEIGHT


class Trained(Adapter):
    """A subclass may show the weights as one Parameter, `_as_parameter()`, whose memory the tables then follow."""

    bags: FusedBags

    def __init__(
        self,
        arguments: Arguments,
        tables: Sequence[Spec],
        device: torch.device,
        cache: Cache | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(arguments, [table.dim for table in tables])
        self.stochastic_rounding = getattr(arguments, "stochastic_rounding", False)
        self._max_gradient = arguments.max_gradient if getattr(arguments, "gradient_clipping", False) else None
        if self._max_gradient is not None and not self._max_gradient >= 0:
            raise ConfigError(f"max_gradient={self._max_gradient!r} is out of range")
        # Reading the seed draws nothing, so a model's other weights start as they would beside FBGEMM.
        seed = torch.initial_seed() if seed is None else seed
        policy, output_dtype = (
            FusedPolicy(self._max_gradient, self.stochastic_rounding),
            arguments.dtype("output_dtype"),
        )
        self._hold(FusedBags(tables, policy, cache, self._strict, device=device, seed=seed, output_dtype=output_dtype))

    def __getstate__(self) -> dict[str, Any]:
        # torch.multiprocessing frees a parameter's memory as it pickles it. The tables may lie there, so they go first.
        self._follow_parameter()
        state = super().__getstate__()
        return state if self._as_parameter() is None else {"bags": self.bags, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_parameter()

    def _as_parameter(self) -> Tensor | None:
        """The weights, if they are a Parameter with an ordinary gradient."""
        return None

    def _follow_parameter(self) -> None:
        if (parameter := self._as_parameter()) is not None:
            gradients.follow(parameter, self.bags)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (parameter := self._as_parameter()) is None:
            self.bags._apply(fn)
        else:
            gradients.move(parameter, self.bags, fn)
        return self

    @property
    def weights_precision(self) -> SparseType:
        return SparseType.from_dtype(self.bags.tables[0].dtype)

    def _columns(self, name: str = WEIGHT) -> list[Tensor]:
        """One column of each table, up to date. Tensors that lie back to back show it by sharing their storage."""
        self._follow_parameter()
        tables = self.bags.engine.tables
        tables.synchronize()
        if not tables.is_on_device:
            tables.write_back_to_host()
        columns = [tables.own_column(table, name) for table in range(len(self.dims))]
        return [column if isinstance(column, Tensor) else StoredTensor(column) for column in columns]

    def _views(self, name: str = WEIGHT) -> list[Tensor]:
        return [self._hand_out(column) for column in self._columns(name)]

    def _hand_out(self, column: Tensor) -> Tensor:
        return handed_out(column, self.current_device)

    def _will_replace_weights(self) -> None:
        """Tells a publisher that any row may change without an update."""
        self.bags.engine.tables.before_change(range(len(self.dims)))

    def _limit_gradient(self, batch: Batch, feature_requires_grad: Tensor) -> None:
        """Leaves a gradient only to the per-sample weights of the features that ask for one."""
        if feature_requires_grad.shape != (features := len(self.feature_table_map),):
            raise BatchError(f"feature_requires_grad must have one entry for each of the {features} features")
        if (weights := batch.weights) is not None and weights.requires_grad:
            starts = batch.offsets[list(accumulate(batch.bags_per_feature(features)))].long()
            feature = torch.bucketize(torch.arange(len(weights), device=weights.device), starts, right=True)
            wanted = feature_requires_grad.to(weights.device, torch.bool)[feature.clamp(max=features - 1)]
            batch.weights = torch.where(wanted, weights, weights.detach())
