"""Reads and writes single rows, wherever they live."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.engine.faults import outside
from embank.errors import BatchError, IdError
from embank.table import Table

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
    values = checked_values(rows.tables[table], len(ids), values).to(weight.device, weight.dtype)
    ids, values = last_values(ids, values)
    if rows.changes:
        rows.will_change()
        rows.changes.note(table, ids.cpu().numpy().copy())
    with rows.exposed(table, ids, changing=True):
        if isinstance(weight, Tensor):
            weight.index_copy_(0, ids, values)
        else:
            weight[ids] = values


def last_values(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Distinct rows, sorted. Of a row's several values the last counts, which a parallel scatter leaves to chance."""
    if (rows.diff() > 0).all():
        return rows, values
    rows, order = rows.sort(stable=True)
    last = rows.diff(append=rows.new_full((1,), -1)) != 0
    return rows[last], values[order[last]]


def checked_values(table: Table, count: int, values: Any) -> Tensor:
    values = torch.as_tensor(values).detach()
    if values.shape != (count, table.dim):
        raise BatchError(f"table {table.name!r} needs values of shape {(count, table.dim)}, not {tuple(values.shape)}")
    return values


def checked_ids(table: Table, ids: Any, size: int | None, device: torch.device, remapped: bool = False) -> Tensor:
    ids = as_indices("ids", ids).to(device, torch.int64)
    if size is not None and (bad := (ids < 0) | (ids >= size)).any():
        at = int(bad.nonzero()[0])
        raise IdError(outside(table, int(ids[at]), at, remapped))
    return ids


def _checked(rows: "Rows", name: str, ids: Any) -> Tensor:
    index = rows.index(name)
    return checked_ids(rows.tables[index], ids, rows.tables[index].rows, rows.columns[index].weight.device)
