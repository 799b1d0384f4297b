"""`QuantizedTable`: one served table as a value."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import ConfigError
from embank.ids import Dynamic, Pruned
from embank.ids.index import MAX_INT32, label_of
from embank.ids.state import SERVED_DTYPES, flaw_in_served, served_arrays
from embank.kernels.precisions import PRECISIONS
from embank.modules.base import escape
from embank.serving.codec import check_finite, width_of
from embank.table import Table
from embank.tables.row_source import RowSource
from embank.tables.storage import alias
from embank.tables.table_set import TableSet

PARTS = {"rows": torch.uint8, **SERVED_DTYPES}


@dataclass(frozen=True, eq=False)
class QuantizedTable:
    """A quantized table's declaration, rows and id map, from which `QuantizedBags` is built.

    Attributes:
        table: Gives the name, dim, features, poolings and padding. Its `rows` is the number of ids, pruned ones too,
            unless its `ids` are `Hashed` or `Dynamic`. One that is `Pruned` becomes a table with a remap.
        rows: A (stored rows, bytes per row) uint8 tensor, in FBGEMM's layout without padding. For a table in
            a store, it is a stand-in that can be indexed.
        remap: For a pruned table, each id's stored row, or -1.
        owners: For a `Dynamic` table, each row's int64 id, or 0.
        used: And for each row a uint8: 1 if it has an id, or else 0.
    """

    table: Table
    precision: str
    rows: Tensor | RowSource
    remap: Tensor | None = None
    owners: Tensor | None = None
    used: Tensor | None = None

    def __post_init__(self) -> None:
        table, rows, remap = self.table, self.rows, self.remap
        if not isinstance(table, Table):
            raise ConfigError(f"expected an embank.Table, not {type(table).__name__}")
        object.__setattr__(self, "table", table := _declared(table))
        width = width_of(table.dim, self.precision)
        if not isinstance(rows, Tensor | RowSource) or rows.dtype != torch.uint8 or rows.shape[1:] != (width,):
            found = f"{rows.dtype} of shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            raise self._error(f"{self.precision} rows of dim {table.dim} are {width} uint8 each, not {found}")
        if remap is None and len(rows) != table.rows:
            raise self._error(f"it has {table.rows} ids and {len(rows)} rows, so it needs a remap")
        if remap is not None:
            object.__setattr__(self, "remap", remap := as_indices("remap", remap))
            if len(remap) != table.rows:
                raise self._error(f"it has {table.rows} ids, but its remap has {len(remap)}")
            if len(rows) > MAX_INT32:
                raise self._error(f"a pruned table can keep at most {MAX_INT32:,} rows")
        if table.ids and remap is not None:
            raise self._error(f"a {table.ids.kind} table cannot have a remap")
        for name, array in (("owners", self.owners), ("used", self.used)):
            if not isinstance(table.ids, Dynamic):
                if array is not None:
                    raise self._error(f"only a dynamic table has {name}")
            elif not isinstance(array, Tensor) or (array.dtype, array.shape) != (PARTS[name], (table.rows,)):
                raise self._error(f"a dynamic table needs {name}, a tensor of {table.rows} {PARTS[name]}")

    @property
    def parts(self) -> dict[str, Any]:
        """The rows and then the arrays of any map, by field."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    @property
    def map_arrays(self) -> dict[str, Tensor]:
        return {name: part for name, part in self.parts.items() if name != "rows"}

    @property
    def tensors(self) -> dict[str, Any]:
        """`parts` by their keys in a state dict. Those name the precision and id map, so no others can load."""
        table = self.table
        prefix = escape(table.name) + (f".{label_of(table.ids.describe(table.rows))}" if table.ids else "")
        return {f"{prefix}.{self.precision if name == 'rows' else name}": part for name, part in self.parts.items()}

    @property
    def kind(self) -> str | None:
        """The kind of its id map, if it has one."""
        return self.table.ids.kind if self.table.ids else None if self.remap is None else Pruned.kind

    def over(self, tensors: Iterable[Any]) -> "QuantizedTable":
        """The same with other `parts`."""
        return replace(self, **dict(zip(self.parts, tensors, strict=True)))

    def check(self) -> None:
        """Reads every row and all of its map, and refuses those that cannot be served."""
        if any(tensor.is_meta for tensor in self.tensors.values()):
            raise self._error("it is on the meta device, so it has no values")
        if isinstance(self.rows, Tensor):  # the others were checked on their way in
            check_finite(self.rows, self.precision, self.table.name, range(len(self.rows)))
        self.check_map()

    def check_map(self) -> None:
        """Checks the map's values. An id that owns two rows is found later, when the map is indexed."""
        if problem := flaw_in_served(self.map_arrays, len(self.rows)):
            raise self._error(problem)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"table {self.table.name!r}: {problem}")


def with_row_ids(table: Table, precision: str, rows: RowSource, ids: Tensor, used: Tensor) -> QuantizedTable:
    """A `Pruned` or `Dynamic` table, from what its index's `row_ids` gives for all rows."""
    return QuantizedTable(table, precision, rows, **served_arrays(table.id_limit, ids, used))


def tables_in(tables: TableSet, for_user: bool = False) -> list[QuantizedTable]:
    """The served tables over their own memory. Only those `for_user` are verified, and may be changed or resized."""
    if for_user:
        tables.verify_all()
    result = []
    for number, table in enumerate(tables.declared):
        rows, arrays = tables.own_column(number), index.served_arrays() if (index := tables.index(number)) else {}
        if for_user:
            rows, arrays = tables.column(number), {name: alias(array) for name, array in arrays.items()}
        result.append(QuantizedTable(table, PRECISIONS[tables.storage(number).precision], rows, **arrays))
    return result


def _declared(table: Table) -> Table:
    """`table` without the options that only training needs."""
    is_pruned = isinstance(table.ids, Pruned)
    rows, ids = table.id_limit or table.rows, type(table.ids)() if table.ids and not is_pruned else None
    return Table(table.name, rows, table.dim, features=table.poolings, ids=ids, padding_id=table.padding_id)
