"""A table's id map, read from a checkpoint without its model."""

import torch
from torch import Tensor

from embank.batch import INDEX_DTYPES
from embank.checkpoint.reading import Contents
from embank.checkpoint.shards import shards_of
from embank.errors import CheckpointError
from embank.formats.manifest import TableEntry
from embank.formats.tensor_file import FileTensor
from embank.ids import Dynamic, Hashed, IdMap, Pruned
from embank.ids.finders import VERSION
from embank.modules.map_state import found_in
from embank.stores.metadata import WEIGHT


def saved_map(contents: Contents, table: TableEntry) -> tuple[IdMap | None, tuple[Tensor, Tensor] | None]:
    """Its declaration and, if rows have owners, what the map's `owners` would give."""
    found = found_in(contents.checkpoint["model"], table["key"].removesuffix(WEIGHT))
    label, subject = " and ".join(found), f"the id map of table {table['name']!r}"

    def arrays(name: str) -> list[FileTensor]:
        """One for each shard."""
        shards = shards_of(contents.lazy(found[label].get(name), "model"))
        if not all(isinstance(one, FileTensor) and len(one.shape) == 1 and one.dtype in INDEX_DTYPES for one in shards):
            raise CheckpointError(f"{subject} is damaged: it has no {name}")
        return shards

    def by_row(name: str) -> list[Tensor]:
        if (count := sum(one.shape[0] for one in arrays(name))) != table["rows"]:
            raise CheckpointError(f"{subject} is damaged: it has {count} {name} for {table['rows']} rows")
        return [one.read().long() for one in arrays(name)]

    declared: IdMap
    if not found or label == f"{Hashed.kind}_v{VERSION}":
        return Hashed() if found else None, None
    if label == f"{Pruned.kind}_v{VERSION}":
        id_space, owners = sum(one.shape[0] for one in arrays("entries")), by_row("owners")
        ids = torch.cat([own * len(owners) + shard for shard, own in enumerate(owners)])  # they are dealt in turn
        declared, used = Pruned(id_space), ids >= 0
        if ids.max() >= id_space:
            raise CheckpointError(f"{subject} is damaged: id {int(ids.max())} is outside its {id_space} ids")
    elif label == f"{Dynamic.kind}_v{VERSION}":
        declared, ids, used = Dynamic(), torch.cat(by_row("owners")), torch.cat(by_row("stamps")) != 0
    else:
        raise CheckpointError(f"{subject} is {label}, which this embank does not know: upgrade it")
    if len(ids[used].unique()) != used.sum():
        raise CheckpointError(f"{subject} is damaged: an id owns two rows")
    return declared, (ids, used)
