"""`embank.Prefetcher`, and the choice of the tables that it serves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from embank.cache.settings import Cache, check_cache
from embank.errors import ConfigError
from embank.protocols import is_store
from embank.stores import Store
from embank.table import Table


@dataclass(frozen=True)
class Prefetcher:
    """Serves quantized tables from `store`, through a `cache` on the module's device: by default 256 MiB."""

    store: Store
    cache: Cache | None = None

    def __post_init__(self) -> None:
        if not is_store(self.store):
            raise ConfigError("a prefetcher needs embank.stores.Host(), Disk(path), Redis(url) or a Store of your own")
        check_cache(self.cache)


class Offloading(NamedTuple):
    """Which tables are out of memory. Until some are named, a prefetcher takes all."""

    prefetcher: Prefetcher | None = None
    names: frozenset[str] | None = None

    def covers(self, name: str) -> bool:
        return self.prefetcher is not None and (self.names is None or name in self.names)

    def extended(
        self, tables: Sequence[Table], prefetcher: Prefetcher | None, names: Iterable[str] | None
    ) -> "Offloading":
        """The same with a user's new prefetcher and further names, which are checked against `tables`."""
        if not isinstance(prefetcher, Prefetcher | None):
            raise ConfigError(f"expected an embank.Prefetcher(store), not {type(prefetcher).__name__}")
        if names is None:
            return Offloading(prefetcher or self.prefetcher, self.names)
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ConfigError(f"the tables to offload must be a list of names, not {names!r}")
        names, known = list(names), [table.name for table in tables]
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(f"cannot offload {unknown}: the tables are {known}")
        return Offloading(prefetcher or self.prefetcher, frozenset(names) | (self.names or frozenset()))
