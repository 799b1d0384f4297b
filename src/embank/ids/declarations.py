"""The values of `Table(ids=...)`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

from embank.errors import ConfigError
from embank.ids.dynamic import DynamicIndex
from embank.ids.index import MAX_INT32, Device, HashIndex
from embank.ids.pruned import PrunedIndex
from embank.kernels import Backend
from embank.kernels.arrays import MOST_USES
from embank.table import MAX_STORED_ROWS, IdMap, checked_size


@dataclass(frozen=True)
class Hashed(IdMap):
    """An id map in which any int64 reads the row that it hashes to. It takes no memory, and ids may share a row.

    Example:
        >>> table = embank.Table("user", rows=1_000_000, dim=16, ids=embank.ids.Hashed())
    """

    kind, max_rows = "hashed", MAX_STORED_ROWS

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> HashIndex:
        return HashIndex(self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


@dataclass(frozen=True)
class Pruned(IdMap):
    """An id map that prunes in training: of the ids below `id_space`, the most used have rows. Others read zeros.

    Args:
        interval: Steps between sweeps that hand the rows of cold ids to hot ones. Before the first, there are
            sweeps after steps 1, 2, 4, 8 and so on. By default it is 1000, and from then on a quick sweep every 250
            steps gives rows to the ids that are clearly hotter.
        decay: What every count is multiplied by, once in an interval.
        counting: Ids are counted in one step of this many, or in the steps, from 0, for which this function is true.
            By default in every step of the first interval, and in about 128 of each later one.

    Example:
        >>> table = embank.Table("item", rows=100_000, dim=16, ids=embank.ids.Pruned(id_space=5_000_000))
    """

    kind = "pruned"

    id_space: int
    _: KW_ONLY
    interval: int | None = None
    decay: float = 0.9
    counting: int | Callable[[int], bool] | None = None

    def __post_init__(self) -> None:
        _check_integer(self, "id_space")
        if self.interval is not None:
            _check_integer(self, "interval")
        if not (self.counting is None or callable(self.counting)):
            _check_integer(self, "counting")
        _check_share(self, "decay")

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> PrunedIndex:
        return PrunedIndex(self, self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


@dataclass(frozen=True)
class Dynamic(IdMap):
    """An id map in which any int64 gets a row of its own. Cold ids make room for new ones.

    Args:
        admit_after: How often training must have seen an id before it gets a row.
        evict: Who makes room: the ids used least often of late (`"lfu"`), or least recently (`"lru"`).
        max_age: An id that has gone this many steps without use loses its row, whether or not room is short.
        interval: Steps between sweeps, which evict by age and ahead of need. By default 16, or 1 under 64 rows.
        spare: The share of rows that a full table frees at once.
        sightings: How many counters track the ids that await admission. By default 2 per row, and at least 65,536.
            With `admit_after`, a table needs it to grow beyond 32,768 rows.

    Example:
        >>> table = embank.Table("user", rows=100_000, dim=16, ids=embank.ids.Dynamic(admit_after=2))
    """

    kind = "dynamic"

    _: KW_ONLY
    admit_after: int = 1
    evict: Literal["lru", "lfu"] = "lfu"
    max_age: int | None = None
    interval: int | None = None
    spare: float = 0.05
    sightings: int | None = None

    def __post_init__(self) -> None:
        _check_integer(self, "admit_after", MOST_USES)
        for name in ("interval", "max_age", "sightings"):
            if getattr(self, name) is not None:
                _check_integer(self, name)
        _check_share(self, "spare")
        if self.evict not in ("lru", "lfu"):
            raise ConfigError(f"evict must be 'lru' or 'lfu', not {self.evict!r}. For eviction by age, set max_age")
        if self.sightings and self.admit_after == 1:
            raise ConfigError("sightings are counted only if admit_after is above 1")

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> DynamicIndex:
        return DynamicIndex(self, self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


def torchrec_schedule(step: int) -> bool:
    """The steps in which TorchRec counts ids, for `Pruned(counting=...)`: the first ten, and then ever fewer."""
    return step < 10 or (step < 100 and (step + 1) % 19 == 0) or (step + 1) % 39 == 0


def declaration_of(description: Any) -> IdMap:
    """The inverse of `IdMap.describe`. The options for training get their defaults."""
    kinds: dict[str, type[IdMap]] = {kind.kind: kind for kind in (Hashed, Pruned, Dynamic)}
    if not isinstance(description, Mapping) or str(description.get("kind")) not in kinds:
        raise ConfigError(f"{description!r} does not describe an id map")
    if description.get("version") != IdMap.version:
        raise ConfigError(
            f"this id map has version {description.get('version')!r}, not {IdMap.version}: upgrade embank"
        )
    kind = kinds[description["kind"]]
    return Pruned(description.get("id_space", 0)) if kind is Pruned else kind()


def _check_integer(declared: IdMap, name: str, most: int = MAX_INT32) -> None:
    object.__setattr__(declared, name, checked_size(name, getattr(declared, name), most))


def _check_share(declared: IdMap, name: str) -> None:
    value = getattr(declared, name)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ConfigError(f"{name} must be above 0 and at most 1, not {value!r}")
