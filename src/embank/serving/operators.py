"""A quantized lookup as registered operators.

Under torch.compile the operator finds its module by a number in a tensor, and so follows every change to it.
For torch.export it holds the rows as constants, so the program runs in any process.
"""

from typing import Any

import torch
from torch import Tensor

from embank.engine.schema import Form
from embank.errors import UsageError
from embank.ids.declarations import declaration_of
from embank.modules import export
from embank.modules.registry import TAGS, registered
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.rows import QuantizedRows
from embank.serving.table import QuantizedTable
from embank.table import Table


def lookup(
    reader: QuantizedReader,
    key: Tensor,
    maps_change: bool,
    form: Form,
    ids: Tensor,
    offsets: Tensor,
    weights: Any,
    inverse: Any,
) -> Tensor:
    arrays = ids, offsets, None if weights is None else weights.detach(), inverse
    call = *arrays, form.packed(), reader.schema.result_shape(form, ids), reader.output_dtype
    if not torch.compiler._is_exporting_flag:  # torch 2.11 traces is_exporting() as always true
        return torch.ops.embank.serve(key, *call)
    reader.refuse_offloaded("exported")
    for one in reader.rows.stored:
        if maps_change and one.owners is not None:  # the program would share the rows, but have an index of its own
            raise UsageError(f"table {one.table.name!r} is dynamic, so a replica cannot be exported: use save and open")
    tensors = [tensor for one in reader.rows.stored for tensor in one.tensors.values()]
    return torch.ops.embank.serve_rows(tensors, reader.verified_description(), *call)


@torch.library.custom_op("embank::serve", mutates_args=(), tags=TAGS)
def _serve(
    key: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    inverse: Tensor | None,
    form: list[int],
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return registered(key).reader.look_up(Form.unpacked(form), ids, offsets, weights, inverse)


@_serve.register_fake
def _(key: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    *_, shape, dtype = rest
    return ids.new_empty(shape, dtype=dtype)


def _reader_over(tensors: list[Tensor], description: dict[str, Any], dtype: torch.dtype) -> QuantizedReader:
    stored, rest = [], iter(tensors)
    for (name, features), form in zip(description["tables"], description["formats"], strict=True):
        rows, dim, precision, ids, parts = form
        table = Table(name, rows, dim, features=features, ids=ids and declaration_of(ids))
        stored.append(QuantizedTable(table, precision, **{part: next(rest) for part in parts}))
    return QuantizedReader(QuantizedRows(stored), Settings(description["strict"], dtype, description["joined"]))


export.define("embank::serve_rows", _reader_over)
