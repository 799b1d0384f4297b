"""One table in its stored form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import ConfigError, IdError
from embank.kernels.arrays import NO_ROW
from embank.modules.lookup import escape
from embank.serving.codec import Ids, check_finite, width_of
from embank.serving.lazy import LazyRows
from embank.table import Table

MAX_KEPT = 2**31 - 1  # a remap's entries are int32


@dataclass(frozen=True, eq=False)
class QuantizedTable:
    """A table's declaration and its bytes.

    Attributes:
        table: Gives the name, dim, features and poolings. Its `rows` is the number of ids, pruned ones included.
        rows: A (stored rows, bytes per row) uint8 tensor, in FBGEMM's layout without padding. For a table in
            a store, it is a stand-in that can be indexed.
        remap: For a pruned table, each id's stored row, or -1.
    """

    table: Table
    precision: str
    rows: Tensor | LazyRows
    remap: Tensor | None = None

    def __post_init__(self) -> None:
        table, rows, remap = self.table, self.rows, self.remap
        if not isinstance(table, Table):
            raise ConfigError(f"expected an embank.Table, not {type(table).__name__}")
        width = width_of(table.dim, self.precision)
        if not isinstance(rows, Tensor | LazyRows) or rows.dtype != torch.uint8 or rows.shape[1:] != (width,):
            found = f"{rows.dtype} of shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            raise self._error(f"{self.precision} rows of dim {table.dim} are {width} uint8 each, not {found}")
        if remap is None and len(rows) != table.rows:
            raise self._error(f"it has {table.rows} ids and {len(rows)} rows, so it needs a remap")
        if remap is not None:
            object.__setattr__(self, "remap", remap := as_indices("remap", remap))
            if len(remap) != table.rows:
                raise self._error(f"it has {table.rows} ids, but its remap has {len(remap)}")
            if len(rows) > MAX_KEPT:
                raise self._error(f"a pruned table can keep at most {MAX_KEPT:,} rows")

    @property
    def tensors(self) -> dict[str, Any]:
        """The rows and then any remap, by their keys in a state dict. Rows of another precision cannot fit."""
        named = {self.precision: self.rows, "remap": self.remap}
        return {f"{escape(self.table.name)}.{name}": tensor for name, tensor in named.items() if tensor is not None}

    def check(self) -> None:
        """Reads every row and remap entry, and refuses those that cannot be served."""
        if any(tensor.is_meta for tensor in self.tensors.values()):
            raise self._error("it is on the meta device, so it has no values")
        if isinstance(self.rows, Tensor):  # the others were checked on their way in
            check_finite(self.rows, self.precision, self.table.name, range(len(self.rows)))
        for entry in () if self.remap is None else map(int, self.remap.aminmax()):
            if not NO_ROW <= entry < len(self.rows):
                raise self._error(f"its remap names row {entry}, but it stores {len(self.rows)} rows")

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"table {self.table.name!r}: {problem}")


def checked_ids(table: Table, ids: Ids, device: torch.device) -> Tensor:
    ids = as_indices("ids", ids).to(device, torch.int64)
    bad = (ids < 0) | (ids >= table.rows)
    if bad.any():
        at = int(bad.nonzero()[0])
        raise IdError(
            f"id {int(ids[at])} at position {at} is outside table {table.name!r}, which has {table.rows} rows"
        )
    return ids
