"""A lookup for torch.export. Its operator holds the rows as constants, so the program runs in any process."""

import json
import weakref
from typing import Any

import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.schema import Form
from embank.errors import UsageError
from embank.table import Table

_VERSION = 1  # of the operator's arguments, which saved programs hold
_engines: dict[tuple[Any, ...], Engine] = {}


def lookup(
    engine: Engine, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None
) -> Tensor:
    tables = [[table.name, table.poolings] for table in engine.rows.tables]
    description = json.dumps(
        {"version": _VERSION, "strict": engine.strict, "joined": engine.schema.joined, "tables": tables}
    )
    rows, shape = [engine.rows.weight(table) for table in range(len(tables))], engine.schema.result_shape(form, ids)
    return _lookup(rows, description, ids, offsets, weights, inverse, form.packed(), shape, engine.output_dtype)


@torch.library.custom_op("embank::lookup_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _lookup(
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
    key = description, dtype, *((weight.data_ptr(), weight.shape, weight.dtype) for weight in rows)
    if (engine := _engines.get(key)) is None:
        engine = _engines[key] = _engine_over(rows, json.loads(description), dtype)
        weakref.finalize(rows[0], _engines.pop, key, None)
    return engine.forward(Form.unpacked(form), ids, offsets, weights, inverse, False)[0]


@_lookup.register_fake
def _(rows: Any, description: str, ids: Tensor, *rest: Any) -> Tensor:
    *_, shape, dtype = rest
    return ids.new_empty(shape, dtype=dtype)


def _engine_over(rows: list[Tensor], description: dict[str, Any], dtype: torch.dtype) -> Engine:
    if description["version"] != _VERSION:
        raise UsageError("this program was exported by a newer embank")
    tables = [
        Table(name, weight.shape[0], weight.shape[1], features=features, dtype=weight.dtype)
        for (name, features), weight in zip(description["tables"], rows, strict=True)
    ]
    weights = [weight.detach().contiguous() for weight in rows]  # new objects, so that the program's own can die
    return Engine(tables, rows[0].device, 0, description["strict"], dtype, description["joined"], weights=weights)
