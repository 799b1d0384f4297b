"""The declaration of one embedding table."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch

from embank.errors import ConfigError
from embank.init import Constant, FromFile, Init, Normal, Uniform
from embank.protocols import Store, is_store

Pooling = Literal["sum", "mean"] | None

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_ROWS = 2**32 - 1  # in memory: the update groups rows by 32-bit keys
MAX_STORED_ROWS = 2**47  # a store's key is a table's number and an id
MAX_DIM = 16_384  # a kernel holds one row on the stack, or in one GPU block's registers
_DEFAULT_INIT = Uniform()


class IdMap:
    """The base of the values of `Table(ids=...)`: `Hashed`, `Pruned` and `Dynamic` in `embank.ids`."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1  # of the hashes, and of the maps' saved state
    max_rows: ClassVar[int] = 2**31 - 1

    def describe(self, rows: int) -> dict[str, Any]:
        """The map's kind and sizes, as they are stored in JSON."""
        return {"kind": self.kind, "version": self.version, "rows": rows, "id_space": getattr(self, "id_space", None)}

    def build(self, rows: int, device: Any = "cpu", backend: Any = None) -> Any:
        """A new `IdIndex` onto `rows` rows. A module builds its own."""
        raise NotImplementedError


@dataclass(frozen=True)
class Table:
    """The declaration of an embedding table: `rows` vectors of `dim` numbers, read by one or more features.

    Args:
        features: The features that read this table; by default one, named as the table. A dict gives each
            feature its own pooling.
        pooling: `"sum"` or `"mean"` gives one vector per bag, `None` one per id.
        dtype: fp32, fp16 or bf16. Updates to the last two are rounded stochastically.
        init: A value from `embank.init`; by default uniform in ±0.01.
        storage: A value from `embank.stores`, or your own store; by default the compute device's memory.
        ids: A value from `embank.ids`, which maps ids to the `rows`; by default an id is its row's number.
        padding_id: An id that reads zeros, trains nothing, is left out of a mean and takes no row of an id map. It may
            lie outside the table: -1 is the id -1, and not the last row as in torch.

    Example:
        >>> table = embank.Table("item", rows=50_000, dim=32, features=["clicked", "bought"], pooling="mean")
    """

    name: str
    rows: int
    dim: int
    _: KW_ONLY
    features: Sequence[str] | Mapping[str, Pooling] | None = None
    pooling: Pooling = "sum"
    dtype: torch.dtype = torch.float32
    init: Init | None = None
    storage: Store | None = None
    ids: IdMap | None = None
    padding_id: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"a table's name must be a non-empty string, not {self.name!r}")
        self._set("rows", self._size("rows", MAX_STORED_ROWS))
        self._set("dim", self._size("dim", MAX_DIM))
        self._set("features", self._copy_of_features())
        self._set("init", _DEFAULT_INIT if self.init is None else self.init)
        for pooling in (self.pooling, *self.poolings.values()):
            if pooling not in ("sum", "mean", None):
                raise self._error(f"pooling must be 'sum', 'mean' or None, not {pooling!r}")
        if self.dtype not in DTYPES:
            raise self._error(f"dtype must be torch.float32, float16 or bfloat16, not {self.dtype!r}")
        if not isinstance(self.init, Uniform | Normal | Constant | FromFile):
            raise self._error(f"init must be embank.init.Uniform, Normal, Constant or FromFile, not {self.init!r}")
        if self.storage is not None and not is_store(self.storage):
            raise self._error("storage must be embank.stores.Host(), Disk(path), Redis(url) or a Store of your own")
        if (padding := self.padding_id) is not None:
            if isinstance(padding, bool) or not hasattr(padding, "__index__") or not -(2**63) <= padding < 2**63:
                raise self._error(f"padding_id must be a 64-bit integer or None, not {padding!r}")
            self._set("padding_id", operator.index(padding))
        if self.ids is not None:
            if not isinstance(self.ids, IdMap):
                raise self._error("ids must be embank.ids.Hashed(), Pruned(id_space), Dynamic() or None")
            self._size("rows", self.ids.max_rows)
            if self.ids.kind == "hashed" and isinstance(self.init, FromFile):
                raise self._error("Hashed() would give each id another id's row of the file: leave ids= out")

    @property
    def poolings(self) -> dict[str, Pooling]:
        """Each feature of this table, in order, with its pooling."""
        if isinstance(self.features, Mapping):
            return dict(self.features)
        return dict.fromkeys(self.features or [self.name], self.pooling)

    @property
    def id_limit(self) -> int | None:
        """What all ids lie below, or None if any int64 is an id."""
        return getattr(self.ids, "id_space", None) if self.ids else self.rows

    @property
    def numbering(self) -> tuple[int, int]:
        """`(first, step)`: id `i` gets the random numbers of id `first + i * step`. Only a shard changes it."""
        return 0, 1

    def _copy_of_features(self) -> Any:
        features = self.features
        if features is None:
            return None
        if isinstance(features, str) or not isinstance(features, Sequence | Mapping) or not features:
            raise self._error(f"features must be a non-empty list or dict of names, not {features!r}")
        if not all(isinstance(name, str) for name in features) or len(set(features)) < len(features):
            raise self._error(f"features must be distinct strings, not {features!r}")
        return dict(features) if isinstance(features, Mapping) else tuple(features)

    def _size(self, field: str, limit: int) -> int:
        return checked_size(f"table {self.name!r}: {field}", getattr(self, field), limit)

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"table {self.name!r}: {problem}")


@dataclass(frozen=True, kw_only=True)
class FrozenRowTable(Table):
    """A table without an id map, one of whose rows gets no gradient from lookups: `nn.Embedding`'s `padding_idx`.

    Unlike a `padding_id`, it reads what the row holds, and can be written. So it needs nothing of a served table.
    """

    frozen_row: int


def checked_size(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= most:
        raise ConfigError(f"{name} must be an integer from 1 to {most:,}, not {value!r}")
    return operator.index(value)
