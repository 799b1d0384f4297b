"""A sharded module's state dict. It has the keys of the whole module's on every rank, and `Part`s as values."""

from collections.abc import Mapping, Sequence
from typing import Any

from embank.ids.state import state_dict_of
from embank.kernels.arrays import CONTIGUOUS
from embank.stores.metadata import WEIGHT
from embank.tables.sharding import Part, Sharding, ShardSpec
from embank.tables.table_set import TableSet


def as_parts(sharding: Sharding, keys: Sequence[str], own: Mapping[str, Any]) -> dict[str, Any]:
    """From the state dict of this rank's shards and stand-ins, whose weights have `keys`."""
    result: dict[str, Any] = {}
    for table, (key, split) in enumerate(zip(keys, sharding.specs, strict=True)):
        result[key] = sharding.part(table, own[key])
        for name, whole in _whole_map(split, key).items():
            is_hash = split.rule == CONTIGUOUS  # which has no state to divide
            result[name] = whole if is_hash else Part(own.get(name), whole.shape, whole.dtype, 0, split.count == 1)
    return result


def from_parts(tables: TableSet, sharding: Sharding, keys: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse. It also takes whole tensors, and raises ValueError for what does not fit."""
    result = dict(given)
    for table, (key, split) in enumerate(zip(keys, sharding.specs, strict=True)):
        if key in given:
            result[key] = sharding.own(table, given[key], tables.column(table))
        for name, whole in _whole_map(split, key).items():
            value = result.pop(name, None)
            if split.rule == CONTIGUOUS:
                if key in given and (value is None or value.tolist() != whole.tolist()):
                    raise ValueError(f"table {split.table.name!r} is hashed, and that of the state dict is not")
            elif value is not None and table in sharding.shards:
                result[name] = value.local if isinstance(value, Part) else value
    return result


def map_keys(sharding: Sharding, keys: Sequence[str]) -> list[str]:
    """Those of all id maps, also of tables that this rank has no shard of."""
    return [name for key, split in zip(keys, sharding.specs, strict=True) for name in _whole_map(split, key)]


def _whole_map(split: ShardSpec, key: str) -> dict[str, Any]:
    """The state of the table's id map if it were not divided. It has no values, unless it is a hash's."""
    ids, device = split.table.ids, "cpu" if split.rule == CONTIGUOUS else "meta"
    return state_dict_of(ids.build(split.table.rows, device) if ids else None, key.removesuffix(WEIGHT))
