"""Single rows and gradients, by the ids that a batch would use."""

from typing import Any

import torch
from torch import Tensor

from embank._util.threads import signals_deferred
from embank.engine.engine import Engine
from embank.engine.inputs import checked_ids, checked_values, last_values
from embank.engine.mapped import MappedEngine
from embank.engine.rows import Rows
from embank.errors import IdError
from embank.ids import Dynamic
from embank.ids.admitter import Admitter
from embank.ids.learner import Learner
from embank.table import Table


def rows_of(engine: Engine, name: str, ids: Any) -> Tensor:
    """Each id's row, or -1."""
    rows, index = engine.rows, engine.rows.index(name)
    table, finder = rows.tables[index], rows.maps.get(index)
    ids = checked_ids(table, ids, table.id_limit, rows.device)
    with engine.lock:
        rows.check_maps()
        return finder.find(ids) if finder else ids.clone()


def read(engine: Engine, name: str, ids: Any) -> Tensor:
    engine.settle()
    if engine.rows.index(name) not in engine.rows.maps:
        return _read_rows(engine.rows, name, ids)
    with engine.lock:
        places = rows_of(engine, name, ids)
        values = _read_rows(engine.rows, name, places.clamp(min=0))
    return values.index_fill_(0, (places < 0).nonzero()[:, 0], 0)


def write(engine: Engine, name: str, ids: Any, values: Any) -> None:
    engine.settle()
    rows, index = engine.rows, engine.rows.index(name)
    if (finder := rows.maps.get(index)) is None:
        return _write_rows(rows, name, ids, values)
    with engine.lock:
        ids = checked_ids(rows.tables[index], ids, finder.id_space, rows.device)
        values, places = checked_values(rows.tables[index], len(ids), values), rows_of(engine, name, ids)
        if (missing := places < 0).any():
            if not (isinstance(finder, Admitter) and isinstance(engine, MappedEngine)):
                at = int(missing.nonzero()[0])
                raise IdError(f"id {int(ids[at])} at position {at} has no row in the pruned table {name!r}")
            rows.will_change()
            engine.restarts.needed = True
            with signals_deferred():
                finder.admit(ids[missing], name)
            engine.restarts.finish()
            places = finder.find(ids)
        return _write_rows(rows, name, places, values)


def gradients(engine: Engine) -> dict[str, Tensor]:
    engine.settle()
    result = {}
    with engine.lock:
        for index, (ids, values) in sorted(engine.pending.sums(engine.pending.all).items()):
            table = engine.rows.tables[index]
            if isinstance(finder := engine.rows.maps.get(index), Learner):
                ids, order = finder.owners(ids, latest=True)[0].sort()
                values = values[order]
            result[table.name] = torch.sparse_coo_tensor(
                ids[None], values, (sparse_rows(table), table.dim), is_coalesced=True, check_invariants=False
            )
    return result


def sparse_rows(table: Table) -> int:
    """The first axis of a table's sparse gradient. No sparse tensor is large enough for all of int64."""
    if isinstance(table.ids, Dynamic):
        return torch.iinfo(torch.int64).max // table.dim
    return table.id_limit or table.rows


def _read_rows(rows: Rows, name: str, numbers: Any) -> Tensor:
    """Here and below, rows are given by their numbers, whatever id map the table has."""
    table, numbers = _checked_numbers(rows, name, numbers)
    with rows.exposed(table, numbers, changing=False):
        weight = rows.columns[table].weight
        if not isinstance(weight, Tensor) or weight.device != rows.device:
            return weight[numbers].to(rows.device)
        return torch.index_select(
            weight, 0, numbers, out=rows.new_result((len(numbers), weight.shape[1]), weight.dtype)
        )


def _write_rows(rows: Rows, name: str, numbers: Any, values: Any) -> None:
    table, numbers = _checked_numbers(rows, name, numbers)
    weight = rows.columns[table].weight
    values = checked_values(rows.tables[table], len(numbers), values).to(weight.device, weight.dtype)
    numbers, values = last_values(numbers, values)
    if rows.changes:
        rows.will_change()
        rows.changes.note(table, numbers.cpu().numpy().copy())
    with rows.exposed(table, numbers, changing=True):
        if isinstance(weight, Tensor):
            weight.index_copy_(0, numbers, values)
        else:
            weight[numbers] = values


def _checked_numbers(rows: Rows, name: str, numbers: Any) -> tuple[int, Tensor]:
    table = rows.tables[index := rows.index(name)]
    return index, checked_ids(table, numbers, table.rows, rows.columns[index].weight.device)
