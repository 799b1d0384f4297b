"""A lookup as a node of the autograd graph, in eager mode."""

from typing import Any

import torch
from torch import Tensor

from embank._util import torch_internals as internals
from embank.engine.data_parallel import before_lookup, has_ranks, on_gradient
from embank.engine.engine import NO_TRACING, BatchArrays, SavedBatch
from embank.engine.schema import BatchShape
from embank.engine.trainer import Trainer
from embank.errors import UsageError
from embank.tables.table_set import NO_TABLES


def lookup(trainer: Trainer, training: bool, shape: BatchShape, arrays: BatchArrays) -> Tensor:
    """The output buffer, attached to the graph if a table or the per-sample weights need a gradient."""
    if trainer.policy:
        trainer.policy.on_lookup()
    if torch.is_grad_enabled():
        if has_ranks():
            before_lookup(trainer)
        tables, weights = trainer.trainable(), arrays[2]
        if shape.chosen:
            tables = tables.intersection(trainer.engine.schema.part(shape.chosen).tables)
        if tables or (weights is not None and weights.requires_grad):
            if torch.jit.is_tracing():  # the engine cannot tell, as tracing pauses inside a Function
                raise UsageError(NO_TRACING)
            call = trainer, tables, shape, arrays, training
            return _Lookup.apply(call, weights, *(trainer.leaves(is_under_ddp(trainer)) if tables else ()))
    return trainer.engine.forward(shape, arrays, False, learning_tables(trainer, training, False))[0]


def learning_tables(trainer: Trainer, training: bool, has_gradients: bool) -> frozenset[int]:
    """The tables whose id maps learn from a lookup. Under activation checkpointing, only the first run counts."""
    if not (training and trainer.has_learning_maps()):
        return NO_TABLES
    learns = (has_gradients or internals.is_in_reentrant_checkpoint()) and not internals.is_recomputing()
    return trainer.trainable() if learns else NO_TABLES


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *leaves: Tensor) -> Tensor:
        trainer, tables, shape, arrays, training = call
        out, saved, _ = trainer.engine.forward(shape, arrays, True, learning_tables(trainer, training, True))
        assert saved
        saved.training = training
        ctx.call = trainer, saved, tables, len(leaves)
        return out

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[Any, ...]:
        trainer, saved, tables, leaves = take_call(ctx)
        for_weights = ctx.needs_input_grad[1]
        if for_weights and torch.is_grad_enabled():
            raise UsageError("the gradient of per-sample weights cannot be differentiated again")
        if not internals.is_full_backward():
            tables &= trainer.tables_reached(ctx)
        values = values.detach() if values.requires_grad else values
        return None, backward(trainer, saved, values, tables, for_weights), *(None,) * leaves


def take_call(ctx: Any) -> Any:
    """What the forward pass left in `ctx.call`. It is released, unless the graph is retained."""
    if (call := ctx.call) is None:
        raise UsageError("trying to backward through a lookup a second time: pass retain_graph=True the first time")
    if not internals.retains_graph():
        ctx.call = None  # a loss that is kept for logging must not keep its batch
    return call


def backward(
    trainer: Trainer, saved: SavedBatch, values: Tensor, tables: frozenset[int], for_weights: bool
) -> Tensor | None:
    if tables:
        if has_ranks():
            on_gradient(trainer)
        internals.after_backward(trainer.end_backward)
    return trainer.backward(saved, values, tables, for_weights)


def is_under_ddp(trainer: Trainer) -> bool:
    """Whether DistributedDataParallel is waiting for an adapter's handles. It may do so on one rank only."""
    if not trainer.policy or trainer.tables.sharding or (ddp := internals.running_ddp()) is None:
        return False
    trained = {id(trainer.handles[table]) for table in trainer.trainable()}
    if not any(id(parameter) in trained for parameter in internals.ddp_parameters(ddp)):
        return False
    if ddp.process_group.size() > 1:
        raise UsageError(
            "DistributedDataParallel does not exchange the gradients of FBGEMM's tables, so each rank's copy would "
            "drift apart. Use embank.EmbeddingBags or embank.distributed.ShardedBags, or freeze the tables"
        )
    if ddp.gradient_as_bucket_view:
        raise UsageError("gradient_as_bucket_view=True would replace the gradients of embank tables: turn it off")
    return True
