"""How rows start. An initializer is data: a row's first value follows from it, the seed, the table and the id."""

import math
from dataclasses import dataclass
from numbers import Real

from embank.errors import ConfigError


@dataclass(frozen=True)
class Init:
    """The base of `Uniform`, `Normal` and `Constant`."""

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
