"""How rows start. An initializer is data: a row's first value follows from it, the seed, the table and the id."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from embank._util.files import local_path
from embank.errors import ConfigError


@dataclass(frozen=True)
class Init:
    """The base of `Uniform`, `Normal`, `Constant` and `FromFile`."""

    def __post_init__(self) -> None:
        if not all(isinstance(value, Real) and math.isfinite(value) for value in self.values):
            raise ConfigError(f"{self} needs finite numbers")

    @property
    def values(self) -> tuple[float, ...]:
        """Its fields, in order."""
        return tuple(vars(self).values())


@dataclass(frozen=True)
class Uniform(Init):
    """Evenly spread between `low` and `high`."""

    low: float = -0.01
    high: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise ConfigError(f"{self} has low above high")


@dataclass(frozen=True)
class Normal(Init):
    """Normally distributed."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise ConfigError(f"{self} has a negative std")


@dataclass(frozen=True)
class Constant(Init):
    """The same `value` everywhere."""

    value: float = 0.0


@dataclass(frozen=True)
class FromFile(Init):
    """The rows of a pretrained table, in float32, float16 or bfloat16: id `i` starts as row `i` of the file.

    A table in a store reads the file in place, and stores only the rows that change. Keep the file for as long as the
    store, its checkpoints or its streams: they name it by its path and a fingerprint.

    Args:
        path: A safetensors file, a folder of them as Hugging Face shards a model, or a `.npy` file.
        key: The tensor's name, unless there is only one. A list joins several tensors, one below the other.
        others: How ids start that the file has no row for, such as new tokens.

    Example:
        >>> import numpy
        >>> numpy.save("words.npy", numpy.ones((500, 4), numpy.float16))
        >>> table = embank.Table("word", 500, 4, init=embank.init.FromFile("words.npy"))
        >>> embank.EmbeddingBags([table]).read("word", [7]).tolist()
        [[1.0, 1.0, 1.0, 1.0]]
    """

    path: str | os.PathLike[str]
    key: str | Sequence[str] | None = None
    _: KW_ONLY
    others: Uniform | Normal | Constant = Uniform()
    file: Any = field(default=None, init=False, compare=False, repr=False)  # a module's `PretrainedFile`

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ConfigError(f"FromFile needs a path, not {type(self.path).__name__}")
        object.__setattr__(self, "path", str(local_path(self.path, "FromFile's path").absolute()))
        if isinstance(self.key, list | tuple) and self.key and all(isinstance(key, str) for key in self.key):
            object.__setattr__(self, "key", tuple(self.key))
        elif not isinstance(self.key, str | None):
            raise ConfigError(f"FromFile's key must be a tensor's name or a list of names, not {self.key!r}")
        if not isinstance(self.others, Uniform | Normal | Constant):
            raise ConfigError(f"FromFile's others must be Uniform, Normal or Constant, not {self.others!r}")

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else tuple(self.key or ())
