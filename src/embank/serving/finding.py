"""The id map of a quantized table, over the table's own tensors."""

import torch

from embank.errors import ConfigError
from embank.ids import Pruned
from embank.ids.finders import ArrayFinder, Finder, HashFinder, KeyFinder
from embank.kernels import Backend
from embank.serving.table import QuantizedTable


def finder_over(stored: QuantizedTable, device: torch.device, backend: Backend) -> Finder:
    """A map that uses the tensors of `stored` in place, so its `assign` changes them."""
    table = stored.table
    description = (table.ids or Pruned(table.rows)).describe(len(stored.rows))
    if stored.remap is not None:
        return ArrayFinder(description, device, backend, stored.remap)
    if stored.owners is None or stored.used is None:
        return HashFinder(description, device, backend)
    keys = KeyFinder(description, device, backend, (stored.owners, stored.used))
    rows = stored.used.nonzero()[:, 0]
    if len(twice := rows[keys.find(stored.owners[rows]) != rows]):
        raise ConfigError(f"table {table.name!r}: id {int(stored.owners[twice[0]])} owns two rows")
    return keys
