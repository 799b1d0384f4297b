"""What this process takes of a saved table, however that was divided then and is now."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from embank.checkpoint.redealing import redeal
from embank.checkpoint.rollback import Mismatch
from embank.checkpoint.shards import Fresh, picked, shards_of
from embank.checkpoint.stores import SavedColumn
from embank.engine.engine import Engine
from embank.engine.splits import Split
from embank.kernels.arrays import CONTIGUOUS
from embank.stores.metadata import WEIGHT, InitSpec


class Share:
    """For a table of which this process has rows. `weights` and `saved_map` are the checkpoint's values, unread."""

    def __init__(self, engine: Engine, table: int, weights: Any, saved_map: Mapping[str, Any], seed: int) -> None:
        self._rows, self._table, self._saved_map, self._seed = engine.rows, table, saved_map, seed
        sharding, self._own = engine.sharding, engine.rows.tables[table]
        self._split = sharding.splits[table] if sharding else Split(self._own, 1)
        self._shard, self._count = sharding.shards[table] if sharding else 0, len(shards_of(weights))

    def column(self, name: str, saved: Any) -> Any:
        """Of the weights, or of a column of the optimizer's. What does not fit is left for the caller to refuse."""
        if getattr(saved, "shape", ())[:1] != (self._split.table.rows,):
            return saved
        shards = shards_of(saved)
        if len(shards) == self._split.count:
            column = shards[self._shard]
            shards = [column]
        elif self._split.rule == CONTIGUOUS:
            column = picked(shards, self._split.rows(self._shard), None, self._own.numbering)
            shards = [shards[shard] for shard in column.needed]
        else:
            column = picked(shards, self._redealt[0], self._fresh(name), self._own.numbering)
        for shard in shards:
            if isinstance(shard, SavedColumn):
                shard.store.open()
        return column

    def map_array(self, name: str) -> Any:
        saved = self._saved_map[name]
        if self._split.rule == CONTIGUOUS:
            return saved
        return shards_of(saved)[self._shard] if self._count == self._split.count else self._redealt[1][name]

    @cached_property
    def _redealt(self) -> tuple[np.ndarray, Mapping[str, Any]]:
        try:
            saved = {name: shards_of(value) for name, value in self._saved_map.items() if name != "sightings"}
            states = ({name: shards[n].read() for name, shards in saved.items()} for n in range(self._count))
            return redeal(states, self._count, self._split, self._shard, self._rows.maps[self._table].state())
        except (ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise Mismatch(f"the id map of table {self._own.name!r} does not fit: {error}") from error

    def _fresh(self, name: str) -> Fresh:
        if name == WEIGHT:
            weights, owners = InitSpec.of(self._own, self._seed).weights, self._redealt[1]["owners"].numpy()
            return lambda rows: weights(owners[rows].astype(np.int64))
        columns = self._rows.columns[self._table]
        width = columns.state[name].shape[1:].numel() if name in columns.state else 1
        return lambda rows: np.full((len(rows), width), columns.initials.get(name, 0), np.float32).view(np.uint8)
