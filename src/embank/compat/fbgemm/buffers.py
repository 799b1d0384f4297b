"""FBGEMM's flat buffers: where each table's column lies in them, to write and to read its state dict."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embank._util.torch_internals import base_of
from embank.compat.fbgemm.enums import EmbeddingLocation
from embank.compat.fbgemm.tables import Spec, buffer_of
from embank.errors import CheckpointError
from embank.table import Table
from embank.tables.storage import alias

PLACES = ("dev", "host", "uvm")


class BufferLayout(NamedTuple):
    """For each table: the location of one of its columns, and the element of that buffer at which it starts."""

    placements: list[EmbeddingLocation]
    offsets: list[int]

    @classmethod
    def of(cls, tables: Sequence[Spec], is_weight: bool, per_row: bool) -> "BufferLayout":
        layout, sizes = cls([], []), Counter[str]()
        for table in tables:
            location = table.location if is_weight else table.state_location(per_row)
            layout.placements.append(location)
            layout.offsets.append(sizes[buffer_of(location)])
            sizes[buffer_of(location)] += table.rows * (1 if per_row else table.dim)
        return layout

    def members(self, columns: Sequence[Tensor], place: str) -> list[Tensor]:
        """Those of the tables' `columns` that lie in the buffer `place`."""
        return [one for one, location in zip(columns, self.placements, strict=True) if buffer_of(location) == place]


def as_one(columns: Sequence[Tensor]) -> Tensor | None:
    """Columns as one live, flat tensor, if they lie back to back."""
    columns = [column for column in columns if column.numel()] or columns[:1]
    first, size = columns[0], sum(column.numel() for column in columns)
    if any(type(column) is not Tensor or base_of(column) is not base_of(first) for column in columns):
        return None
    if any(one.storage_offset() + one.numel() != after.storage_offset() for one, after in pairwise(columns)):
        return None
    return alias(first.as_strided((size,), (1,)))


def saved_columns(
    state: Mapping[str, Any], prefix: str, columns: Sequence[Tensor], feature_table_map: list[int]
) -> list[Tensor]:
    """Each table's part of the buffers `prefix` of a state dict, wherever its module had put them."""
    placements, offsets = state[f"{prefix}_placements"].tolist(), state[f"{prefix}_offsets"].tolist()
    if not len(placements) == len(offsets) == len(feature_table_map):
        raise CheckpointError(f"{prefix} was saved for {len(offsets)} features, not {len(feature_table_map)}.")
    parts, sizes = [], Counter[str]()
    for table, column in enumerate(columns):
        feature = feature_table_map.index(table)
        key, start = f"{prefix}_{buffer_of(placements[feature])}", offsets[feature]
        if start != sizes[key]:
            raise CheckpointError(f"size mismatch for {key}: table {table} starts at {start}, not at {sizes[key]}.")
        sizes[key] += column.numel()
        parts.append(state[key].detach().flatten()[start : sizes[key]])
    for key in (f"{prefix}_{place}" for place in PLACES):
        if state[key].numel() != sizes[key]:
            raise CheckpointError(f"size mismatch for {key}: it has {state[key].numel()} values, not {sizes[key]}.")
        if sizes[key] and not state[key].is_floating_point():
            raise CheckpointError(f"{key} is {state[key].dtype}, and only floating-point tables can be trained.")
    return [part.view(column.shape) for part, column in zip(parts, columns, strict=True)]


def cached_rows(
    state: Mapping[str, Any], tables: Sequence[Spec], feature_table_map: list[int]
) -> dict[int, tuple[Tensor, Tensor]]:
    """By table, the ids and rows in a state dict's cache. Unless that was flushed, they are newer than its buffers."""
    if "lxu_cache_state" not in state or not (keys := state["lxu_cache_state"].flatten().cpu()).numel():
        return {}
    placements, found, first = state["weights_placements"].tolist(), {}, 0
    for number, table in enumerate(tables):
        if placements[feature_table_map.index(number)] == EmbeddingLocation.MANAGED_CACHING:
            lines = ((keys >= first) & (keys < first + table.rows)).nonzero()[:, 0]
            found[number] = keys[lines] - first, state["lxu_cache_weights"][lines, : table.dim]
            first += table.rows
    return found


def dim_offsets(feature_dims: Sequence[int]) -> Tensor:
    """FBGEMM's `D_offsets`: where each feature's columns start in the output, and where the last one's end."""
    return torch.tensor([0, *accumulate(feature_dims)], dtype=torch.int32, device="cpu")


def description(tables: Sequence[Table], feature_table_map: list[int]) -> dict[str, Tensor]:
    """The buffers of FBGEMM's that only repeat the specs."""
    starts = torch.tensor([0, *(table.rows for table in tables)], device="cpu").cumsum(0)
    dims = [tables[table].dim for table in feature_table_map]
    return {
        "D_offsets": dim_offsets(dims),
        "hash_size_cumsum": starts[[*feature_table_map, -1]],
        "rows_per_table": starts.diff()[feature_table_map],
        "feature_dims": torch.tensor(dims, device="cpu"),
    }
