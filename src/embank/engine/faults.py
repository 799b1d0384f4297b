"""Puts a fault that a kernel found into the user's terms."""

from embank.engine.memory import Memory
from embank.engine.schema import Schema
from embank.errors import BatchError, IdError
from embank.kernels.arrays import BadInput, Problem
from embank.table import Table


def outside(table: Table, value: int, position: int, remapped: bool) -> str:
    id_space = table.id_limit if remapped or table.ids else None
    size = f"{id_space} ids" if id_space else f"{table.rows} rows"
    return f"id {value} at position {position} is outside table {table.name!r}, which has {size}"


def explain(fault: BadInput, schema: Schema, rows: Memory, is_late: bool) -> BatchError:
    """`is_late` says that a GPU found it, perhaps in an earlier batch."""
    problem, feature, position, value = fault
    where = f"feature {schema.names[feature]!r}" if feature >= 0 else "a feature that this module skips"
    late = ". It may be from an earlier batch; no step was applied since" if is_late else ""
    if problem == Problem.ID:
        table = schema.tables[feature]
        return IdError(f"{where}: {outside(rows.tables[table], value, position, table in rows.remapped)}{late}")
    details = {
        Problem.OFFSET: f"offset {value} at position {position} is bad: offsets rise from 0 to the number of ids",
        Problem.ID_COUNT: f"the {value} ids from position {position} do not agree with id_counts",
        Problem.INVERSE: f"inverse names a missing bag, at position {position} of the expanded batch",
    }
    return BatchError(f"{where}: {details[problem]}{late}")
