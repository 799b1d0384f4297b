"""Tables as one Parameter with an ordinary gradient, which FBGEMM's dense class and its OptimType.NONE have."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from embank._util.torch_internals import base_of, eager
from embank.batch import Batch
from embank.compat.fbgemm.buffers import as_one
from embank.compat.fbgemm.engine import FusedBags, back_to_back
from embank.engine.engine import SavedBatch
from embank.errors import UsageError
from embank.optim import Row, TableOptimizer
from embank.tables.storage import alias

Backward = Callable[[FusedBags, SavedBatch, Tensor, bool], tuple[Tensor, Tensor | None]]


class KeepGradient(TableOptimizer):
    """An update that changes no row, and leaves its gradient in a column."""

    def rule(self, row: Row) -> None:
        row.state("gradient")
        row.store(gradient=row.grad)


def flat_weights(bags: FusedBags) -> Tensor:
    flat = as_one([bags.engine.tables.own_column(table) for table in range(len(bags.tables))])
    assert flat is not None
    return flat


def follow(parameter: Tensor, bags: FusedBags) -> None:
    """If `parameter` has new memory, as after a copy or `.data = ...`, the tables take it and leave their own alone."""
    weight = bags.engine.tables.own_column(0)
    if parameter.data_ptr() == base_of(weight).data_ptr() or not parameter.numel():
        return
    size = sum(table.rows * table.dim for table in bags.tables)
    if parameter.numel() != size or not parameter.is_contiguous():
        raise UsageError(f"the tables' parameter must be contiguous, with {size:,} values: it is {parameter.shape}")
    if (parameter.device, parameter.dtype) != (weight.device, weight.dtype):
        bags.to_empty(device=parameter.device).to(parameter.dtype)
    with torch.inference_mode(False):
        shapes = [(table.rows, table.dim) for table in bags.tables]
        bags.engine.tables.adopt_weights(back_to_back(alias(parameter.detach().view(-1)), shapes))


def move(parameter: Tensor, bags: FusedBags, fn: Callable[[Tensor], Tensor]) -> None:
    """Moves or converts the tables as `Module._apply` would, and `parameter` with them."""
    follow(parameter, bags)
    bags._apply(fn)
    flat = flat_weights(bags).view(parameter.shape)
    if "meta" in (parameter.device.type, flat.device.type):
        torch.utils.swap_tensors(parameter, nn.Parameter(flat, parameter.requires_grad))
    else:
        parameter.data = flat
        if parameter.grad is not None:
            parameter.grad.data = parameter.grad.to(flat)


@eager
def look_up(bags: FusedBags, parameter: Tensor, batch: Batch, backward: Backward) -> Tensor:
    follow(parameter, bags)
    if not torch.is_grad_enabled():
        return bags.forward(batch)
    return _ParameterLookup.apply((bags, batch, backward), parameter, batch.weights)


def dense(bags: FusedBags, saved: SavedBatch, values: Tensor, for_weights: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of the tables, which must have a `KeepGradient`, and that of the per-sample weights."""
    trainer = bags.trainer
    sums = as_one([trainer.tables.own_column(table, "gradient") for table in range(len(bags.tables))])
    assert sums is not None
    sums.zero_()
    of_weights = trainer.backward(saved, values, trainer.all_tables, for_weights)
    return sums.to(bags.tables[0].dtype, copy=True), of_weights


def sparse(bags: FusedBags, saved: SavedBatch, values: Tensor, for_weights: bool) -> tuple[Tensor, Tensor | None]:
    """The same with an entry for each distinct row, for tables of one dim that have no optimizer."""
    trainer, tables = bags.trainer, bags.tables
    of_weights = trainer.backward(saved, values, trainer.all_tables, for_weights)
    found = trainer.take_sums()
    starts = [0, *accumulate(table.rows for table in tables)]
    rows = torch.cat([found[table][0] + starts[table] for table in sorted(found)])
    sums = torch.cat([found[table][1] for table in sorted(found)]).to(tables[0].dtype)
    shape = starts[-1], tables[0].dim
    return torch.sparse_coo_tensor(rows[None], sums, shape, is_coalesced=True, check_invariants=False), of_weights


class _ParameterLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedBags, Batch, Backward], parameter: Tensor, weights: Tensor | None) -> Tensor:
        bags, batch, backward = call
        engine = bags.engine
        out, saved, _ = engine.forward(engine.schema.shape_of(batch), (batch.ids, batch.offsets, weights, None), True)
        ctx.call = bags, saved, backward
        if ctx.needs_input_grad[2]:  # the gradient of per-sample weights is made from the rows
            ctx.save_for_backward(parameter)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        bags, saved, backward = ctx.call
        for parameter in ctx.saved_tensors:  # a `functional_call` may have had the tables follow another since
            follow(parameter, bags)
        if not ctx.needs_input_grad[1]:
            return None, None, bags.trainer.backward(saved, values, frozenset(), True)
        with bags.engine.lock:
            return None, *backward(bags, saved, values, ctx.needs_input_grad[2])
