"""A lookup for torch.export. Its operator holds the rows as constants, so the program runs in any process."""

import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from embank.engine.engine import Engine
from embank.engine.reader import Reader
from embank.engine.schema import Form
from embank.errors import UsageError
from embank.modules.registry import TAGS
from embank.table import Table

_VERSION = 1  # of the operators' arguments, which saved programs hold


def lookup(
    engine: Engine, form: Form, ids: Tensor, offsets: Tensor, weights: Tensor | None, inverse: Tensor | None
) -> Tensor:
    rows = [engine.rows.weight(table) for table in range(len(engine.rows.tables))]
    shape = engine.schema.result_shape(form, ids)
    return _lookup(rows, describe(engine), ids, offsets, weights, inverse, form.packed(), shape, engine.output_dtype)


def describe(reader: Reader, **more: Any) -> str:
    """JSON with all that is needed, besides the rows, to build the reader again."""
    tables = [[table.name, table.poolings] for table in reader.rows.tables]
    general = {"version": _VERSION, "strict": reader.strict, "joined": reader.schema.joined, "tables": tables}
    return json.dumps(general | more)


def define(name: str, reader_over: Callable[[list[Tensor], dict[str, Any], torch.dtype], Reader]) -> Any:
    """An operator that builds a reader from its constants once, and then looks up in it."""
    readers: dict[tuple[Any, ...], Reader] = {}

    @torch.library.custom_op(name, mutates_args=(), tags=TAGS)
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
        if (reader := readers.get(key)) is None:
            if (fields := json.loads(description))["version"] != _VERSION:
                raise UsageError("this program was exported by a newer embank")
            # New objects, so that the program's own can die.
            reader = readers[key] = reader_over([tensor.detach().contiguous() for tensor in rows], fields, dtype)
            weakref.finalize(rows[0], readers.pop, key, None)
        return reader.forward(Form.unpacked(form), ids, offsets, weights, inverse, False)[0]

    @operator.register_fake
    def _(rows: Any, description: str, ids: Tensor, *rest: Any) -> Tensor:
        *_, shape, dtype = rest
        return ids.new_empty(shape, dtype=dtype)

    return operator


def _engine_over(rows: list[Tensor], description: dict[str, Any], dtype: torch.dtype) -> Engine:
    tables = [
        Table(name, weight.shape[0], weight.shape[1], features=features, dtype=weight.dtype)
        for (name, features), weight in zip(description["tables"], rows, strict=True)
    ]
    return Engine(tables, rows[0].device, 0, description["strict"], dtype, description["joined"], weights=rows)


_lookup = define("embank::lookup_rows", _engine_over)
