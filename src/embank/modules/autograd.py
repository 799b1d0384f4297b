"""A lookup as a node of the autograd graph, in eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

from embank.engine.engine import Engine
from embank.engine.mapped import MappedEngine
from embank.engine.reader import Kept
from embank.engine.schema import Form
from embank.errors import UsageError


def lookup(
    engine: Engine,
    training: bool,
    form: Form,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    """The output buffer, attached to the graph if a table or the per-sample weights need a gradient."""
    if torch.is_grad_enabled():
        tables = engine.pending.trainable()
        if tables or (weights is not None and weights.requires_grad):
            anchors, mapped = _anchors(engine, tables), None
            if isinstance(engine, MappedEngine) and training and is_first_run():
                mapped = engine.learn(form, ids, offsets, weights, inverse, tables)
            return _Lookup.apply((engine, tables, form, ids, offsets, inverse, mapped), weights, *anchors)
    return engine.forward(form, ids, offsets, weights, inverse, False)[0]


def is_first_run() -> bool:
    """False while activation checkpointing repeats a forward pass, unless that had gradients off at first."""
    node = torch._C._current_autograd_node()
    return node is None or "Checkpoint" in node.name()  # the reentrant kind, whose first run had none


def _anchors(engine: Engine, tables: frozenset[int]) -> Sequence[Tensor]:
    if not tables:
        return ()
    return engine.handles if under_ddp(engine) else engine.anchors.of(tables)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *handles: Tensor) -> Tensor:
        engine, tables, form, ids, offsets, inverse, mapped = call
        out, kept = engine.forward(form, ids, offsets, weights, inverse, True, mapped)
        ctx.call = engine, kept, tables, len(handles)
        return out

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[Any, ...]:
        engine, kept, tables, handles = take_call(ctx)
        for_weights = ctx.needs_input_grad[1]
        if for_weights and torch.is_grad_enabled():
            raise UsageError("the gradient of per-sample weights cannot be differentiated again")
        if not torch.autograd._is_checkpoint_valid():  # the pass was given `inputs`
            nodes = [node for node, _ in ctx.next_functions[-handles:]]
            listed = frozenset(table for table in tables if accumulates(nodes[table if handles > 1 else 0]))
            tables = engine.anchors.meant(listed)
            engine.anchors.selective |= bool(tables)
        engine.anchors.passes += bool(tables)
        values = values.detach() if values.requires_grad else values
        return None, backward(engine, kept, values, tables, for_weights), *(None,) * handles


def take_call(ctx: Any) -> Any:
    """What the forward pass left in `ctx.call`. It is released, unless the graph is retained."""
    if (call := ctx.call) is None:
        raise UsageError("trying to backward through a lookup a second time: pass retain_graph=True the first time")
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.call = None  # a loss that is kept for logging must not keep its batch
    return call


def backward(engine: Engine, kept: Kept, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
    if tables:
        Variable._execution_engine.queue_callback(engine.end_backward)
    return engine.backward(kept, values, tables, for_weights)


def accumulates(handle_node: Any) -> bool:
    """Whether the running backward pass is one that adds to a handle's `.grad`.

    `torch.autograd.grad` on the per-sample weights runs the same node, and must not queue an update.
    """
    try:
        return torch._C._will_engine_execute_node(handle_node)
    except RuntimeError as error:
        raise UsageError(
            "torch.autograd.grad cannot return the gradient of a table. Call backward() and read bags.gradients(), "
            "or leave tables out with embank.optim.dense_parameters(model)"
        ) from error


def under_ddp(engine: Engine) -> bool:
    """Whether DistributedDataParallel is waiting for these tables' handles. It may do so on one rank only."""
    ddp: Any = DistributedDataParallel._active_ddp_module
    if ddp is None or engine.sharding:
        return False
    trained = {id(handle) for handle in engine.handles if handle.requires_grad}
    if not any(id(parameter) in trained for parameter in ddp._module_parameters):
        return False
    if ddp.process_group.size() > 1:
        raise UsageError(
            "DistributedDataParallel does not exchange the gradients of embank tables, so each rank's copy would "
            "drift apart. Use embank.distributed.ShardedBags, or freeze the tables"
        )
    if ddp.gradient_as_bucket_view:
        raise UsageError("gradient_as_bucket_view=True would replace the gradients of embank tables: turn it off")
    return True
