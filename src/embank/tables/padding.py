"""A table's padding id outside the kernels. In a batch, `Kernels.rows_of` maps it to `PADDING`."""

import numpy as np
from torch import Tensor

from embank.errors import IdError
from embank.kernels.arrays import NO_ROW
from embank.table import Table


def describe_padding(table: Table, record: np.void) -> None:
    record["padded"], record["padding_id"] = table.padding_id is not None, table.padding_id or 0


def padding_as_no_row(table: Table, ids: Tensor, rows: Tensor) -> Tensor:
    return rows if table.padding_id is None else rows.masked_fill(ids == table.padding_id, NO_ROW)


def without_padding(table: Table, ids: Tensor) -> Tensor:
    """For a map's ids. A `Pruned` one starts with 0, 1, 2 and so on, and keeps the padding id until a sweep."""
    return ids if table.padding_id is None else ids[ids != table.padding_id]


def refuse_padding(table: Table, ids: Tensor) -> None:
    """For a write."""
    if table.padding_id is not None and len(found := (ids == table.padding_id).nonzero()):
        raise IdError(
            f"id {table.padding_id} at position {int(found[0])} is the padding id of table {table.name!r}, which "
            "always reads zeros: leave it out"
        )
