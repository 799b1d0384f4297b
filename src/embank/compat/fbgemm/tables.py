"""FBGEMM's specs as tables, and its cache settings as a `Cache`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from embank.cache.settings import Cache
from embank.compat.fbgemm.arguments import Arguments, refuse
from embank.compat.fbgemm.enums import CacheAlgorithm, EmbeddingLocation, PoolingMode, member
from embank.errors import ConfigError
from embank.table import Pooling, Table

DEFAULT_ASSOC = 32  # rows in one of FBGEMM's cache sets
MANAGED = (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)

_POOLINGS: dict[PoolingMode, Pooling] = {PoolingMode.SUM: "sum", PoolingMode.MEAN: "mean", PoolingMode.NONE: None}


@dataclass(frozen=True)
class Spec(Table):
    """A table with the location that FBGEMM would give it. It may have no rows, as one of TorchRec's shards may."""

    location: EmbeddingLocation = EmbeddingLocation.HOST

    def state_location(self, per_row: bool) -> EmbeddingLocation:
        """Where FBGEMM would put a column of optimizer state, which it never caches."""
        if self.location not in MANAGED:
            return self.location
        return EmbeddingLocation.DEVICE if per_row else EmbeddingLocation.MANAGED

    def _size(self, field: str, limit: int) -> int:
        return 0 if field == "rows" and self.rows == 0 else super()._size(field, limit)


def buffer_of(location: int) -> str:
    """The suffix of FBGEMM's flat buffer for a location, as in `weights_dev`."""
    return "host" if location == EmbeddingLocation.HOST else "uvm" if location in MANAGED else "dev"


def fields_of(embedding_specs: Any, *fields: str) -> list[tuple[Any, ...]]:
    """The specs transposed: for each of `fields`, its value in every table."""
    specs = list(embedding_specs) if isinstance(embedding_specs, Sequence) else []
    if not specs or not all(isinstance(spec, Sequence) and len(spec) == len(fields) for spec in specs):
        raise ConfigError(f"embedding_specs must be a non-empty list of ({', '.join(fields)})")
    return list(zip(*specs, strict=True))


def device_of(given: str | int | torch.device | None) -> torch.device:
    """By default the current GPU, or else the CPU."""
    if given is not None:
        return torch.device(given)
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def locations_of(given: Sequence[Any], device: torch.device) -> list[EmbeddingLocation]:
    locations = [member(EmbeddingLocation, "a location in embedding_specs", one) for one in given]
    if EmbeddingLocation.MTIA in locations:
        refuse("embedding_specs", EmbeddingLocation.MTIA, "it runs on CPUs and CUDA")
    if EmbeddingLocation.HOST in locations and device.type not in ("cpu", "meta"):
        raise ConfigError(f"EmbeddingLocation.HOST is for the CPU. On {device}, host memory is MANAGED")
    return locations


def table_map(arguments: Arguments) -> list[int]:
    """The table of each feature."""
    tables, given = range(len(arguments.embedding_specs)), arguments.feature_table_map
    found = list(tables) if given is None else [int(table) for table in given]
    if set(found) != set(tables):
        raise ConfigError(f"feature_table_map must name each table from 0 to {tables[-1]}, and no other: {found}")
    return found


def declare(
    arguments: Arguments, names: Sequence[str] | None, rows: Sequence[int], dims: Sequence[int]
) -> list[dict[str, Any]]:
    """For each table, the arguments of `Table` that all adapters give. A feature is named by its number."""
    names = names or [""] * len(rows)
    if len(names) != len(rows):
        raise ConfigError(f"there are {len(names)} table_names for {len(rows)} tables")
    pooling = _POOLINGS[arguments.member(PoolingMode, "pooling_mode")]
    if pooling is None and len(set(dims)) > 1:
        raise ConfigError(f"PoolingMode.NONE needs one dim for all tables, not {sorted(set(dims))}")
    features: list[list[str]] = [[] for _ in rows]
    for feature, table in enumerate(table_map(arguments)):
        features[table].append(str(feature))
    # TorchRec gives the column shards of a table the same name.
    counts = Counter(names)
    names = [name if name and counts[name] == 1 else f"{name}#{n}" if name else str(n) for n, name in enumerate(names)]
    return [
        dict(name=name, rows=count, dim=dim, features=own, pooling=pooling)
        for name, count, dim, own in zip(names, rows, dims, features, strict=True)
    ]


def cache_for(arguments: Arguments, cached: Sequence[tuple[int, int]], device: torch.device) -> Cache | None:
    """Room for as many rows as FBGEMM's cache has. `cached` has the rows and bytes per row of each cached table."""
    if not cached:
        return None
    if arguments.cache_sets < 0 or not (arguments.cache_sets or arguments.cache_load_factor > 0):
        raise ConfigError("MANAGED_CACHING needs cache_sets or cache_load_factor above 0")
    rows, widths = zip(*cached, strict=True)
    sets = arguments.cache_sets or max(1, math.ceil(int(arguments.cache_load_factor * sum(rows)) / DEFAULT_ASSOC))
    size = sets * DEFAULT_ASSOC * max(widths)
    if device.type == "cuda" and not arguments.cache_sets:
        size = max(0, min(size, torch.cuda.mem_get_info(device)[0] - int(arguments.cache_reserved_memory)))
    return Cache(size, "lru" if arguments.member(CacheAlgorithm, "cache_algorithm") is CacheAlgorithm.LRU else "lfu")
