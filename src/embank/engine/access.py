"""Reads and writes single rows, wherever they live."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import BatchError, IdError

if TYPE_CHECKING:
    from embank.engine.rows import Rows


def read(rows: "Rows", name: str, ids: Any) -> Tensor:
    table, ids = rows.index(name), _checked(rows, name, ids)
    with rows.exposed(table, ids, changing=False):
        weight = rows.columns[table].weight
        return (weight.index_select(0, ids) if isinstance(weight, Tensor) else weight[ids]).to(rows.device)


def write(rows: "Rows", name: str, ids: Any, values: Any) -> None:
    table, ids = rows.index(name), _checked(rows, name, ids)
    weight = rows.columns[table].weight
    values = torch.as_tensor(values).detach().to(weight.device, weight.dtype)
    if values.shape != (len(ids), weight.shape[1]):
        raise BatchError(
            f"table {name!r} needs values of shape {(len(ids), weight.shape[1])}, not {tuple(values.shape)}"
        )
    if not (ids.diff() > 0).all():
        # Of an id's several values the last one counts, which a parallel scatter would leave to chance.
        ids, order = ids.sort(stable=True)
        last = ids.diff(append=ids.new_full((1,), -1)) != 0
        ids, values = ids[last], values[order[last]]
    if rows.changes:
        rows.will_change()
        rows.changes.note(table, ids.cpu().numpy().copy())
    with rows.exposed(table, ids, changing=True):
        if isinstance(weight, Tensor):
            weight.index_copy_(0, ids, values)
        else:
            weight[ids] = values


def _checked(rows: "Rows", name: str, ids: Any) -> Tensor:
    index = rows.index(name)
    ids, size = as_indices("ids", ids).to(rows.columns[index].weight.device, torch.int64), rows.tables[index].rows
    bad = (ids < 0) | (ids >= size)
    if bad.any():
        at = int(bad.nonzero()[0])
        raise IdError(f"id {int(ids[at])} at position {at} is outside table {name!r}, which has {size} rows")
    return ids
