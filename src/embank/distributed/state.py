"""A sharded module's state dict. It has the keys of the whole module's on every rank, and `Part`s as values."""

from collections.abc import Mapping, Sequence
from typing import Any

from embank.engine.engine import Engine
from embank.engine.parts import Part
from embank.engine.sharding import Sharding
from embank.engine.splits import Split
from embank.kernels.arrays import CONTIGUOUS
from embank.modules import map_state
from embank.stores.metadata import WEIGHT


def as_parts(sharding: Sharding, keys: Sequence[str], own: Mapping[str, Any]) -> dict[str, Any]:
    """From the state dict of this rank's shards and stand-ins, whose weights have `keys`."""
    result: dict[str, Any] = {}
    for table, (key, split) in enumerate(zip(keys, sharding.splits, strict=True)):
        result[key] = sharding.part(table, own[key])
        for name, whole in _whole_map(split, key).items():
            is_hash = split.rule == CONTIGUOUS  # which has no state to divide
            result[name] = whole if is_hash else Part(own.get(name), whole.shape, whole.dtype, 0, split.count == 1)
    return result


def from_parts(engine: Engine, sharding: Sharding, keys: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse. It also takes whole tensors, and raises ValueError for what does not fit."""
    result = dict(given)
    for table, (key, split) in enumerate(zip(keys, sharding.splits, strict=True)):
        if key in given:
            result[key] = sharding.own(table, given[key], engine.rows.weight(table))
        for name, whole in _whole_map(split, key).items():
            value = result.pop(name, None)
            if split.rule == CONTIGUOUS:
                if key in given and (value is None or value.tolist() != whole.tolist()):
                    raise ValueError(f"table {split.table.name!r} is hashed, and that of the state dict is not")
            elif value is not None and table in sharding.shards:
                result[name] = value.local if isinstance(value, Part) else value
    return result


def _whole_map(split: Split, key: str) -> dict[str, Any]:
    """The state of the table's id map if it were not divided. It has no values, unless it is a hash's."""
    ids, device = split.table.ids, "cpu" if split.rule == CONTIGUOUS else "meta"
    return map_state.state_of(ids.build(split.table.rows, device) if ids else None, key.removesuffix(WEIGHT))
