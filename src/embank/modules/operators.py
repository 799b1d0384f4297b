"""A lookup as registered operators, for torch.compile.

The operators name their engine by a number. Rows are not among their arguments, so nothing is compiled again
when rows, id counts or learning rates change.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.schema import Form
from embank.modules.autograd import accumulates, under_ddp

_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_keys, _serials = itertools.count(), itertools.count()
_TAGS = (torch.Tag.cudagraph_unsafe,)  # they do work in Python that a replay would leave out


def register(engine: Engine) -> int:
    _engines[key := next(_keys)] = engine
    return key


def lookup(
    key: int,
    handles: list[Any],
    form: Form,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    trained = [handle for handle in handles if handle.requires_grad and torch.is_grad_enabled()]
    keep = len(trained) > 0 or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
    numbers = [form.features, form.ranks, *form.order, *form.sizes, *form.id_counts, *form.expanded]
    lengths = [len(form.order), len(form.sizes), len(form.id_counts), len(form.expanded)]
    weights = None if weights is None else weights.float()
    return torch.ops.embank.lookup(trained, ids, offsets, weights, inverse, key, [*lengths, *numbers], keep)[0]


def _form(packed: list[int]) -> Form:
    numbers = iter(packed[6:])
    order, *rest = (tuple(itertools.islice(numbers, int(length))) for length in packed[:4])
    return Form(int(packed[4]), tuple(map(int, order)), int(packed[5]), *rest)


def _copies(keep: bool, ids: Tensor, *others: Tensor | None) -> list[Tensor]:
    # The backward pass reads these, so that the caller may reuse the batch's tensors.
    arrays = (ids, *others)
    return [
        a.clone(memory_format=torch.contiguous_format) if keep and a is not None else ids.new_empty(0) for a in arrays
    ]


@torch.library.custom_op("embank::lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    handles: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    key: int,
    form: list[int],
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if handles:
        under_ddp(_engines[key])
    out, _ = _engines[key].forward(_form(form), ids, offsets, weights, inverse, False)
    return out, *_copies(keep, ids, offsets, weights, inverse)  # type: ignore[return-value]


@_lookup.register_fake
def _(handles: Any, ids: Tensor, offsets: Any, weights: Any, inverse: Any, key: int, form: Any, keep: bool) -> Any:
    engine, described = _engines[key], _form(form)
    shape = engine.schema.output_shape(described)
    if engine.schema.joined and not described.id_counts:
        shape = (ids.shape[0], shape[1])
    return ids.new_empty(shape, dtype=engine.output_dtype), *_copies(keep, ids, offsets, weights, inverse)


@torch.library.custom_op("embank::lookup_backward", mutates_args=(), tags=_TAGS)
def _lookup_backward(
    values: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    key: int,
    form: list[int],
    handles: int,
    for_weights: bool,
    serial: int,
) -> tuple[Tensor, Tensor]:
    """Returns zeros for the handles, which keeps the compiler from dropping it, and the weights' gradient."""
    engine, node = _engines[key], torch._C._current_autograd_node()
    ours = {id(handle) for handle in engine.handles}
    inputs = [] if node is None else [entry for entry, _ in node.next_functions]
    for_tables = accumulates([entry for entry in inputs if id(getattr(entry, "variable", None)) in ours])
    kept = engine.keep(_form(form), ids, offsets, weights, inverse)
    # The compiler reuses the gradient's buffer once this call returns.
    result = engine.backward(kept, values.clone(memory_format=torch.contiguous_format), for_tables, for_weights)
    return _zeros(values, handles), _zeros(values, 0) if result is None else result


@_lookup_backward.register_fake
def _(values: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, handles, for_weights, _serial = rest
    return _zeros(values, handles), _zeros(values, ids.shape[0] if for_weights else 0)


def _zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handles, _, _, weights, inverse, ctx.key, ctx.form, _ = inputs
    ctx.handles, ctx.for_weights = len(handles), weights is not None and weights.requires_grad
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:3], None if weights is None else output[3], None if inverse is None else output[4])


def _backward(ctx: Any, values: Tensor, *_: Any) -> tuple[Any, ...]:
    # The serial number keeps the compiler from merging two calls with equal arguments: both must count.
    zeros, for_weights = _lookup_backward(
        values, *ctx.saved_tensors, ctx.key, ctx.form, ctx.handles, ctx.for_weights, next(_serials)
    )
    handles = [zeros[index : index + 1] for index in range(ctx.handles)]
    return handles, None, None, for_weights if ctx.for_weights else None, None, None, None, None


_lookup.register_autograd(_backward, setup_context=_save)
