"""A lookup as registered operators, for torch.compile.

The operators find their engine by a number in a tensor, and are told the output's shape and dtype. So compiled code
holds nothing of one module, and serves its copies, new rows and new learning rates, from any process's cache.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.mapped import MappedEngine
from embank.engine.pending import NO_TABLES
from embank.engine.schema import Form
from embank.modules.autograd import accumulates, backward, is_first_run, under_ddp
from embank.modules.registry import TAGS, registered

_serials = itertools.count()


def lookup(
    engine: Engine,
    key: Tensor,
    training: bool,
    form: Form,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    trained = [handle for handle in engine.handles if handle.requires_grad and torch.is_grad_enabled()]
    keep = len(trained) > 0 or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
    arrays = ids, offsets, None if weights is None else weights.float(), inverse
    shape = engine.schema.result_shape(form, ids)
    flags = keep, keep and isinstance(engine, MappedEngine), training
    return torch.ops.embank.lookup(trained, key, *arrays, form.packed(), shape, engine.output_dtype, *flags)[0]


def _copies(keep: bool, ids: Tensor, *others: Tensor | None) -> list[Tensor]:
    # The backward pass reads these, so that the caller may reuse the batch's tensors.
    arrays = (ids, *others)
    return [
        a.clone(memory_format=torch.contiguous_format) if keep and a is not None else ids.new_empty(0) for a in arrays
    ]


@torch.library.custom_op("embank::lookup", mutates_args=(), tags=TAGS)
def _lookup(
    handles: list[Tensor],
    key: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    form: list[int],
    shape: list[int],
    dtype: torch.dtype,
    keep: bool,
    keep_rows: bool,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, copies of the batch and, from id maps, each id's row."""
    engine, unpacked, mapped = registered(key), Form.unpacked(form), None
    if handles:
        under_ddp(engine)
    if keep_rows and isinstance(engine, MappedEngine):
        learning = engine.pending.trainable() if handles and training and is_first_run() else NO_TABLES
        mapped = engine.learn(unpacked, ids, offsets, weights, inverse, learning)
    out, _ = engine.forward(unpacked, ids, offsets, weights, inverse, False, mapped)
    rows = mapped[0] if mapped else ids.new_empty(0, dtype=torch.int64)
    return out, *_copies(keep, ids, offsets, weights, inverse), rows  # type: ignore[return-value]


@_lookup.register_fake
def _(handles: Any, key: Tensor, ids: Tensor, *rest: Any) -> Any:
    *arrays, _form, shape, dtype, keep, keep_rows, _training = rest
    rows = ids.new_empty(ids.shape[0] if keep_rows else 0, dtype=torch.int64)
    return ids.new_empty(shape, dtype=dtype), *_copies(keep, ids, *arrays), rows


# `serial` is unused on purpose: see `_backward`.
@torch.library.custom_op("embank::lookup_backward", mutates_args=(), tags=TAGS)
def _lookup_backward(
    values: Tensor,
    key: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    rows: Tensor,
    form: list[int],
    handles: int,
    for_weights: bool,
    serial: int,
) -> tuple[Tensor, Tensor]:
    """Returns zeros for the handles, which keeps the compiler from dropping it, and the weights' gradient."""
    engine, node = registered(key), torch._C._current_autograd_node()
    places = {id(handle): table for table, handle in enumerate(engine.handles)}
    inputs: list[Any] = (
        [] if node is None else [entry for entry, _ in node.next_functions if hasattr(entry, "variable")]
    )
    listed = frozenset(places[id(e.variable)] for e in inputs if id(e.variable) in places and accumulates(e))
    tables, unpacked = engine.anchors.meant(listed), Form.unpacked(form)
    if isinstance(engine, MappedEngine):
        ids = engine.still_owned(unpacked, ids, offsets, rows)
    kept = engine.keep(unpacked, ids, offsets, weights, inverse)
    # The compiler reuses the gradient's buffer once this call returns.
    result = backward(engine, kept, values.clone(memory_format=torch.contiguous_format), tables, for_weights)
    return _zeros(values, handles), _zeros(values, 0) if result is None else result


@_lookup_backward.register_fake
def _(values: Tensor, key: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, handles, for_weights, _serial = rest
    return _zeros(values, handles), _zeros(values, ids.shape[0] if for_weights else 0)


def _zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handles, key, _, _, weights, inverse, ctx.form, *_ = inputs
    ctx.handles, ctx.for_weights = len(handles), weights is not None and weights.requires_grad
    ctx.mark_non_differentiable(*output[1:])
    optional = None if weights is None else output[3], None if inverse is None else output[4]
    ctx.save_for_backward(key, *output[1:3], *optional, output[5])


def _backward(ctx: Any, values: Tensor, *_: Any) -> tuple[Any, ...]:
    # The serial number keeps the compiler from merging two calls with equal arguments: both must count.
    settings = ctx.form, ctx.handles, ctx.for_weights, next(_serials)
    zeros, for_weights = _lookup_backward(values, *ctx.saved_tensors, *settings)
    handles = [zeros[index : index + 1] for index in range(ctx.handles)]
    return handles, None, None, None, for_weights if ctx.for_weights else None, *[None] * 7


_lookup.register_autograd(_backward, setup_context=_save)
