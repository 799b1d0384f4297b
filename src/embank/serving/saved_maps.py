"""A table's id map, read from a checkpoint without its model."""

import torch
from torch import Tensor

from embank.checkpoint.manifest import TableEntry
from embank.checkpoint.reading import Contents
from embank.checkpoint.tensors import Stored
from embank.errors import CheckpointError
from embank.ids import Dynamic, Hashed, IdMap, Pruned
from embank.ids.finders import VERSION
from embank.modules.map_state import found_in
from embank.stores.entries import WEIGHT


def saved_map(contents: Contents, table: TableEntry) -> tuple[IdMap | None, tuple[Tensor, Tensor] | None]:
    """Its declaration and, if rows have owners, what the map's `owners` would give."""
    found = found_in(contents.checkpoint["model"], table["key"].removesuffix(WEIGHT))
    label, subject = " and ".join(found), f"the id map of table {table['name']!r}"

    def array(name: str) -> Stored:
        stored = contents.lazy(found[label].get(name), "model")
        if not isinstance(stored, Stored) or len(stored.shape) != 1 or stored.dtype not in (torch.int32, torch.int64):
            raise CheckpointError(f"{subject} is damaged: it has no {name}")
        return stored

    def by_row(name: str) -> Tensor:
        if (stored := array(name)).shape[0] != table["rows"]:
            raise CheckpointError(f"{subject} is damaged: it has {stored.shape[0]} {name} for {table['rows']} rows")
        stored.file.verify([stored])
        return stored.read().long()

    declared: IdMap
    if not found or label == f"{Hashed.kind}_v{VERSION}":
        return Hashed() if found else None, None
    if label == f"{Pruned.kind}_v{VERSION}":
        declared, used = Pruned(id_space := array("entries").shape[0]), (ids := by_row("owners")) >= 0
        if ids.max() >= id_space:
            raise CheckpointError(f"{subject} is damaged: id {int(ids.max())} is outside its {id_space} ids")
    elif label == f"{Dynamic.kind}_v{VERSION}":
        declared, ids, used = Dynamic(), by_row("owners"), by_row("stamps") != 0
    else:
        raise CheckpointError(f"{subject} is {label}, which this embank does not know: upgrade it")
    if len(ids[used].unique()) != used.sum():
        raise CheckpointError(f"{subject} is damaged: an id owns two rows")
    return declared, (ids, used)
