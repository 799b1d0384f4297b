"""A lookup as a node of the autograd graph, in eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from embank.engine.engine import Engine
from embank.engine.schema import Form
from embank.errors import UsageError


def lookup(
    engine: Engine, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None
) -> Tensor:
    if torch.is_grad_enabled():
        # One handle puts the lookup in the graph for all tables, which saves microseconds per table.
        for handle in engine.handles:
            if handle.requires_grad:
                handles = engine.handles if under_ddp(engine) else (handle,)
                return _Lookup.apply((engine, form, ids, offsets, inverse), weights, *handles)
        if weights is not None and weights.requires_grad:
            return _Lookup.apply((engine, form, ids, offsets, inverse), weights)
    return engine.forward(form, ids, offsets, weights, inverse, False)[0]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *handles: Tensor) -> Tensor:
        engine, form, ids, offsets, inverse = call
        out, kept = engine.forward(form, ids, offsets, weights, inverse, True)
        ctx.call = engine, kept, len(handles)
        return out

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[Any, ...]:
        engine, kept, handles = ctx.call
        for_weights = ctx.needs_input_grad[1]
        if values.requires_grad or (for_weights and torch.is_grad_enabled()):
            if for_weights:
                raise UsageError("the gradient of per-sample weights cannot be differentiated again")
            values = values.detach()
        for_tables = handles and accumulates([node for node, _ in ctx.next_functions[-handles:]])
        return None, engine.backward(kept, values, for_tables, for_weights), *(None,) * handles


def accumulates(handle_nodes: Sequence[Any]) -> bool:
    """Whether the running backward pass is one that adds to the handles' `.grad`.

    `torch.autograd.grad` on the per-sample weights runs the same node, and must not queue an update.
    """
    try:
        return any(node is not None and torch._C._will_engine_execute_node(node) for node in handle_nodes)
    except RuntimeError as error:
        raise UsageError(
            "torch.autograd.grad cannot return the gradient of a table. Call backward() and read bags.gradients(), "
            "or leave tables out with embank.optim.dense_parameters(model)"
        ) from error


def under_ddp(engine: Engine) -> bool:
    """Whether DistributedDataParallel is waiting for these tables' handles. It may do so on one rank only."""
    ddp: Any = DistributedDataParallel._active_ddp_module
    if ddp is None:
        return False
    trained = {id(handle) for handle in engine.handles if handle.requires_grad}
    if not any(id(parameter) in trained for parameter in ddp._module_parameters):
        return False
    if ddp.process_group.size() > 1:
        raise UsageError(
            "DistributedDataParallel does not exchange the gradients of embank tables, so each rank's copy would "
            "drift apart. Freeze the tables, or train them in one process"
        )
    return True
