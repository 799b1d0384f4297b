"""Lookups as registered operators, for torch.compile and torch.export. Saved programs hold the operators' names.

Under torch.compile an operator finds its trainer or engine by a number in a tensor, and is told the output's size and
dtype. So compiled code holds nothing of one module, and serves its copies, new rows and new learning rates, from any
process's cache. Under torch.export an operator holds the rows as constants, so the program runs in any process.
"""

import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.torch_internals import current_node, traced_as_constant
from embank.engine.data_parallel import before_lookup, has_ranks
from embank.engine.engine import BatchArrays, Engine
from embank.engine.schema import BatchShape
from embank.engine.trainer import Trainer
from embank.errors import UsageError
from embank.modules.autograd import backward, is_under_ddp, learning_tables
from embank.table import Table
from embank.tables.placement import new_tables
from embank.tables.storage import Settings, alias
from embank.tables.table_set import NO_TABLES, TableSet

_TAGS = (torch.Tag.cudagraph_unsafe,)  # the operators do work in Python that a replay would leave out
_EXPORT_VERSION = 2  # of the exported operators' arguments. The second adds padding ids and `BatchShape.chosen`

_registered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


def register(owner: Trainer | Engine) -> Tensor:
    """The key by which an operator finds `owner`."""
    _registered[id(owner)] = owner
    with torch.inference_mode(False):
        return torch.tensor([id(owner)], device="cpu")


def _output_like(ids: Tensor, *arguments: Any) -> Tensor:
    *_, size, dtype = arguments
    return ids.new_empty(size, dtype=dtype)


# Training under torch.compile


def lookup(trainer: Trainer, key: Tensor, training: bool, shape: BatchShape, arrays: BatchArrays) -> Tensor:
    ids, offsets, weights, inverse = arrays
    read = trainer.engine.schema.part(shape.chosen).tables if shape.chosen else ()
    handles = [handle for table, handle in enumerate(trainer.handles) if not read or table in read]
    trained = [handle for handle in handles if handle.requires_grad and torch.is_grad_enabled()]
    leaves = [trainer.anchor, *trained] if trained else []
    save = len(trained) > 0 or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
    arrays = ids, offsets, None if weights is None else weights.float(), inverse
    engine = trainer.engine
    output = engine.schema.result_shape(shape, ids), engine.tables.settings.output_dtype
    flags = save, save and engine.tables.is_mapped, training
    serial = _next_serial() if trainer.has_learning_maps() else 0  # id maps count each lookup
    return torch.ops.embank.lookup(leaves, key, *arrays, shape.packed(), *output, *flags, serial)[0]


@traced_as_constant
def _next_serial() -> int:
    """An argument that an operator ignores. It keeps the compiler from merging two calls that must both count."""
    return next(_serials)


def _copies(save: bool, ids: Tensor, *others: Tensor | None) -> list[Tensor]:
    # The backward pass reads these, so that the caller may reuse the batch's tensors.
    arrays = (ids, *others)
    return [
        a.clone(memory_format=torch.contiguous_format) if save and a is not None else ids.new_empty(0) for a in arrays
    ]


@torch.library.custom_op("embank::lookup", mutates_args=(), tags=_TAGS)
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
    serial: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, copies of the batch, each id's row if there are id maps, and three fields of `SavedBatch`."""
    trainer: Trainer = _registered[int(key)]
    if trainer.policy:
        trainer.policy.on_lookup()
    if has_ranks() and (handles or (training and not trainer.trainable())):
        before_lookup(trainer)
    if handles:
        is_under_ddp(trainer)
    observe = learning_tables(trainer, training, bool(handles))
    out, _, rows = trainer.engine.forward(BatchShape.unpacked(form), (ids, offsets, weights, inverse), False, observe)
    rows = rows if keep_rows else ids.new_empty(0, dtype=torch.int64)
    fields = torch.from_numpy(np.array([trainer.tables.version << 2 | bool(observe) << 1 | training], np.int64))
    return out, *_copies(keep, ids, offsets, weights, inverse), rows, fields  # type: ignore[return-value]


@_lookup.register_fake
def _(handles: Any, key: Tensor, ids: Tensor, *rest: Any) -> Any:
    *arrays, _form, size, dtype, save, save_rows, _training, _serial = rest
    rows = ids.new_empty(ids.shape[0] if save_rows else 0, dtype=torch.int64)
    return ids.new_empty(size, dtype=dtype), *_copies(save, ids, *arrays), rows, torch.empty_like(key)


@torch.library.custom_op("embank::lookup_backward", mutates_args=(), tags=_TAGS)
def _lookup_backward(
    values: Tensor,
    key: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    rows: Tensor,
    fields: Tensor,
    form: list[int],
    handles: int,
    for_weights: bool,
    serial: int,
) -> tuple[Tensor, Tensor]:
    """Returns a zero for the anchor, which keeps the compiler from dropping it, and the weights' gradient."""
    trainer: Trainer = _registered[int(key)]
    tables = trainer.tables_reached(node) if (node := current_node()) else NO_TABLES
    version, flags = divmod(int(fields), 4)
    saved = trainer.engine.save(BatchShape.unpacked(form), (ids, offsets, weights, inverse), rows, version)
    saved.observed, saved.training = bool(flags & 2), bool(flags & 1)
    # The compiler reuses the gradient's buffer once this call returns.
    result = backward(trainer, saved, values.clone(memory_format=torch.contiguous_format), tables, for_weights)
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
    ctx.save_for_backward(key, *output[1:3], *optional, *output[5:])


def _backward(ctx: Any, values: Tensor, *_: Any) -> tuple[Any, ...]:
    settings = ctx.form, min(ctx.handles, 1), ctx.for_weights, _next_serial()
    zeros, for_weights = _lookup_backward(values, *ctx.saved_tensors, *settings)
    handles = [None if index else zeros.view(1, 1) for index in range(ctx.handles)]
    return handles, None, None, None, for_weights if ctx.for_weights else None, *[None] * 8


_lookup.register_autograd(_backward, setup_context=_save)


# Serving under torch.compile


@torch.library.custom_op("embank::serve", mutates_args=(), tags=_TAGS)
def serve(
    key: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    form: list[int],
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return _registered[int(key)].forward(BatchShape.unpacked(form), (ids, offsets, weights, inverse))[0]


serve.register_fake(lambda key, *rest: _output_like(*rest))


# torch.export


def export_lookup(engine: Engine, shape: BatchShape, arrays: BatchArrays) -> Tensor:
    """The lookup of a module that trains, without its gradient."""
    tables = engine.tables
    if not tables.is_on_device:
        raise UsageError("an exported program holds its rows, so tables with a storage= cannot be exported")
    if any(table.ids for table in tables.declared):
        raise UsageError("tables with ids= cannot be exported as they are: use embank.quantize")
    rows = [alias(tables.own_column(table)) for table in range(len(tables.declared))]
    output = engine.schema.result_shape(shape, arrays[0]), tables.settings.output_dtype
    return _lookup_rows(rows, encode_description(tables), *arrays, shape.packed(), *output)


def encode_description(tables: TableSet, **more: Any) -> str:
    """The JSON from which an exported operator builds its tables again, around their rows."""
    padding_ids = {table.name: table.padding_id for table in tables.declared if table.padding_id is not None}
    description = {
        "version": _EXPORT_VERSION,
        "padding_ids": padding_ids,
        "strict": tables.settings.strict,
        "joined": tables.settings.sequence_output,
        "tables": [[table.name, table.poolings] for table in tables.declared],
    }
    return json.dumps(description | more)


def define_exported(name: str, tables_over: Callable[[list[Tensor], dict[str, Any], Settings], TableSet]) -> Any:
    """An operator that builds an engine from its constants and its decoded description once, and looks up in it."""
    engines: dict[tuple[Any, ...], Engine] = {}

    @torch.library.custom_op(name, mutates_args=(), tags=_TAGS)
    def operator(
        rows: list[Tensor],
        description: str,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        inverse: Tensor | None,
        form: list[int],
        shape: list[int],
        dtype: torch.dtype,
    ) -> Tensor:
        key = description, dtype, *((tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in rows)
        if (engine := engines.get(key)) is None:
            if (fields := {"padding_ids": {}} | json.loads(description))["version"] > _EXPORT_VERSION:
                raise UsageError("this program was exported by a newer embank")
            own = [tensor.detach().contiguous() for tensor in rows]  # new objects, so that the program's can die
            engine = engines[key] = Engine(
                tables_over(own, fields, Settings(fields["strict"], dtype, fields["joined"]))
            )
            weakref.finalize(rows[0], engines.pop, key, None)
        return engine.forward(BatchShape.unpacked(form), (ids, offsets, weights, inverse))[0]

    operator.register_fake(lambda rows, description, *rest: _output_like(*rest))
    return operator


def _float_tables(rows: list[Tensor], description: dict[str, Any], settings: Settings) -> TableSet:
    padding_ids = description["padding_ids"]
    declared = [
        Table(name, *weight.shape, features=features, dtype=weight.dtype, padding_id=padding_ids.get(name))
        for (name, features), weight in zip(description["tables"], rows, strict=True)
    ]
    return new_tables(declared, rows[0].device, settings, weights=rows)


_lookup_rows = define_exported("embank::lookup_rows", _float_tables)
