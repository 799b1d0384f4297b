"""Checks the ids and values that a caller gives, and puts what the kernels find wrong into the user's terms."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import BatchError, IdError
from embank.kernels.arrays import BadInput, Problem
from embank.table import Table


def checked_ids(table: Table, ids: Any, device: torch.device, remapped: bool = False) -> Tensor:
    """`ids` as int64 on `device`, all inside the table or padding. `remapped` says that its `rows` counts ids."""
    ids = as_indices("ids", ids).to(device, torch.int64)
    if (limit := table.id_limit) is not None:
        bad = (ids < 0) | (ids >= limit)
        if table.padding_id is not None:
            bad &= ids != table.padding_id
        if bad.any():
            at = int(bad.nonzero()[0])
            raise IdError(_outside(table, int(ids[at]), at, remapped))
    return ids


def checked_values(table: Table, count: int, values: Any) -> Tensor:
    values = torch.as_tensor(values).detach()
    if values.shape != (count, table.dim):
        raise BatchError(f"table {table.name!r} needs values of shape {(count, table.dim)}, not {tuple(values.shape)}")
    return values


def last_values(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Sorted, distinct rows with the last value given for each. A parallel scatter would leave that to chance."""
    if (rows.diff() > 0).all():
        return rows, values
    rows, order = rows.sort(stable=True)
    last = rows.diff(append=rows.new_full((1,), -1)) != 0
    return rows[last], values[order[last]]


def batch_error(bad: BadInput, tables: Sequence[Table], is_late: bool, remapped: Container[int] = ()) -> BatchError:
    """The error for what a kernel has found. `is_late` says that a GPU found it, perhaps in an earlier batch."""
    problem, feature, position, value = bad
    features = [(number, name) for number, table in enumerate(tables) for name in table.poolings]
    where = f"feature {features[feature][1]!r}" if feature >= 0 else "a feature that this module skips"
    late = ". It may be from an earlier batch; no step was applied since" if is_late else ""
    if problem == Problem.ID:
        table = features[feature][0]
        return IdError(f"{where}: {_outside(tables[table], value, position, table in remapped)}{late}")
    details = {
        Problem.OFFSET: f"offset {value} at position {position} is bad: offsets rise from 0 to the number of ids",
        Problem.ID_COUNT: f"the {value} ids from position {position} do not agree with id_counts",
        Problem.INVERSE: f"inverse names a missing bag, at position {position} of the expanded batch",
    }
    return BatchError(f"{where}: {details[problem]}{late}")


def _outside(table: Table, value: int, position: int, remapped: bool) -> str:
    id_space = table.id_limit if remapped or table.ids else None
    size = f"{id_space} ids" if id_space else f"{table.rows} rows"
    return f"id {value} at position {position} is outside table {table.name!r}, which has {size}"
