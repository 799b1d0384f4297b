"""`DenseTableBatchedEmbeddingBagsCodegen`: FBGEMM's tables with a dense gradient."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from embank.compat.fbgemm.arguments import Arguments, declare, device_of, fields_of
from embank.compat.fbgemm.enums import PoolingMode, SparseType
from embank.compat.fbgemm.training import FusedBags, Trained
from embank.engine.engine import SavedBatch
from embank.errors import CheckpointError
from embank.init import Constant
from embank.optim import Row, TableOptimizer


class DenseTableBatchedEmbeddingBagsCodegen(Trained):
    """Tables in one Parameter, `weights`, which gets a dense gradient. TorchRec's data-parallel tables are these."""

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        arguments = Arguments(DenseTableBatchedEmbeddingBagsCodegen.__init__, locals(), refused="use_mtia")
        rows, dims = fields_of(embedding_specs, "rows", "dim")
        tables = declare(arguments, None, rows, dims, dtype=arguments.dtype("weights_precision"), init=Constant())
        super().__init__(arguments, tables, device=device_of("cpu" if use_cpu else None))
        self._keeper = KeepGradient(self.bags, {}, in_backward=True)
        self.weights = nn.Parameter(self.bags.flat().normal_())
        self.weights_physical_offsets = [0, *accumulate(table.rows * table.dim for table in tables)]
        self._set_buffers()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        batch = self._batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank)
        if feature_requires_grad is not None:
            self._limit_gradient(batch, feature_requires_grad)
        return self._finish(self.bags.look_up_in(self.weights, batch, _dense_gradient), batch)

    def split_embedding_weights(self) -> list[Tensor]:
        return self._views()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)

    def _as_parameter(self) -> Tensor:
        return self.weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn)
        self._set_buffers()
        return self

    def _spec_buffers(self) -> dict[str, Tensor]:
        buffers = super()._spec_buffers()
        del buffers["rows_per_table"]
        starts = torch.tensor(self.weights_physical_offsets, device="cpu")
        return buffers | {"weights_offsets": starts[self.feature_table_map]}

    def _set_buffers(self) -> None:
        self._buffers.update({name: one.to(self.current_device) for name, one in self._spec_buffers().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, error_msgs = rest
        try:
            self._check_spec_buffers(state_dict, prefix)
        except CheckpointError as error:
            error_msgs.append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)
            self._follow_parameter()  # `assign=True` replaces it


class KeepGradient(TableOptimizer):
    """An optimizer that changes no row, and leaves each row's gradient in a column."""

    def rule(self, row: Row) -> None:
        row.state("gradient")
        row.store(gradient=row.grad)


def _dense_gradient(bags: FusedBags, saved: SavedBatch, values: Tensor, for_weights: bool) -> tuple[Tensor, Any]:
    sums = bags.flat("gradient").zero_()
    of_weights = bags.trainer.backward(saved, values, bags.trainer.all_tables, for_weights)
    return sums.to(bags.tables[0].dtype, copy=True), of_weights
