"""The values of `Table(ids=...)`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import torch

from embank.errors import ConfigError
from embank.ids.admitter import Admitter
from embank.ids.finders import MAX_INT32, VERSION, ArrayFinder, Finder, HashFinder, KeyFinder
from embank.ids.pruner import Pruner
from embank.kernels import Backend
from embank.kernels.arrays import MOST_USES
from embank.table import MAX_STORED_ROWS, checked_size

Device = torch.device | str | int


class IdMap:
    """The base of `Hashed`, `Pruned` and `Dynamic`."""

    kind: ClassVar[str]
    max_rows: ClassVar[int] = MAX_INT32

    def describe(self, rows: int) -> dict[str, Any]:
        """The map's kind and sizes, ready for JSON and for `finder_for`. The rows' owners are not part of it."""
        return {"kind": self.kind, "version": VERSION, "rows": rows, "id_space": getattr(self, "id_space", None)}

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> Finder:
        """A new map onto `rows` rows. A module builds its own."""
        raise NotImplementedError

    def _check_integer(self, name: str, most: int = MAX_INT32) -> None:
        object.__setattr__(self, name, checked_size(name, getattr(self, name), most))

    def _check_share(self, name: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
            raise ConfigError(f"{name} must be above 0 and at most 1, not {value!r}")


@dataclass(frozen=True)
class Hashed(IdMap):
    """Any int64 reads the row that it hashes to. It takes no memory, and ids that collide share a row."""

    kind, max_rows = "hashed", MAX_STORED_ROWS

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> HashFinder:
        return HashFinder(self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


@dataclass(frozen=True)
class Pruned(IdMap):
    """In-training pruning: of the ids below `id_space`, those used most have rows, and the others read zeros.

    Args:
        interval: Steps between passes that hand the rows of cold ids to hot ones. Before the first, there are
            passes after steps 1, 2, 4, 8 and so on.
        decay: What every count is multiplied by, once in an interval.
        counting: Ids are counted in one step of this many, or in the steps, from 0, for which this function is true.
            By default in every step of the first interval, and in about 128 of each later one.
    """

    kind = "pruned"

    id_space: int
    _: KW_ONLY
    interval: int = 1000
    decay: float = 0.9
    counting: int | Callable[[int], bool] | None = None

    def __post_init__(self) -> None:
        self._check_integer("id_space")
        self._check_integer("interval")
        if not (self.counting is None or callable(self.counting)):
            self._check_integer("counting")
        self._check_share("decay")

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> Pruner:
        return Pruner(self, self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


@dataclass(frozen=True)
class Dynamic(IdMap):
    """Any int64 gets a row of its own while there is room. An id without one reads zeros.

    Args:
        admit_after: How often training must have seen an id before it gets a row.
        evict: Who makes room: the ids used least recently (`"lru"`), or least often (`"lfu"`).
        max_age: An id that has gone this many steps without use loses its row, whether or not room is short.
        interval: Steps between passes that evict. By default 16, or 1 for a table of under 64 rows.
        spare: The share of rows that a pass frees, once the table has had to turn an id away.
        sightings: How many counters track the ids that await admission. By default 2 per row, and at least 65,536.
    """

    kind = "dynamic"

    _: KW_ONLY
    admit_after: int = 1
    evict: Literal["lru", "lfu"] = "lru"
    max_age: int | None = None
    interval: int | None = None
    spare: float = 0.05
    sightings: int | None = None

    def __post_init__(self) -> None:
        self._check_integer("admit_after", MOST_USES)
        for name in ("interval", "max_age", "sightings"):
            if getattr(self, name) is not None:
                self._check_integer(name)
        self._check_share("spare")
        if self.evict not in ("lru", "lfu"):
            raise ConfigError(f"evict must be 'lru' or 'lfu', not {self.evict!r}. For eviction by age, set max_age")
        if self.sightings and self.admit_after == 1:
            raise ConfigError("sightings are counted only if admit_after is above 1")

    def build(self, rows: int, device: Device = "cpu", backend: Backend | None = None) -> Admitter:
        return Admitter(self, self.describe(checked_size("rows", rows, self.max_rows)), device, backend)


def torchrec_schedule(step: int) -> bool:
    """The steps in which TorchRec counts ids, for `Pruned(counting=...)`: the first ten, and then ever fewer."""
    return step < 10 or (step < 100 and (step + 1) % 19 == 0) or (step + 1) % 39 == 0


def declaration_of(description: Any) -> IdMap:
    """The inverse of `IdMap.describe`. The options for training get their defaults."""
    kinds: dict[str, type[IdMap]] = {kind.kind: kind for kind in (Hashed, Pruned, Dynamic)}
    if not isinstance(description, Mapping) or str(description.get("kind")) not in kinds:
        raise ConfigError(f"{description!r} does not describe an id map")
    if description.get("version") != VERSION:
        raise ConfigError(f"this id map has version {description.get('version')!r}, not {VERSION}: upgrade embank")
    kind = kinds[description["kind"]]
    return Pruned(description.get("id_space", 0)) if kind is Pruned else kind()


def finder_for(description: Any, device: Device = "cpu", backend: Backend | None = None) -> Finder:
    """A map that only looks up, from another's `description`. No id has a row until `assign`, unless it is hashed."""
    declared = declaration_of(description)
    finder = {"hashed": HashFinder, "pruned": ArrayFinder, "dynamic": KeyFinder}[declared.kind]
    return finder(declared.describe(checked_size("rows", description.get("rows"), declared.max_rows)), device, backend)
