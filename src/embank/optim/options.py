"""An optimizer's options: their limits, and how they become the numbers that kernels read."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from embank.errors import ConfigError

# What each option may be, where it is more than "a number, not negative".
_BELOW_ONE = ("betas",)
_POSITIVE = ("clip_value", "max_norm")


def check_options(options: Mapping[str, Any]) -> None:
    for name, option in options.items():
        for value in option if isinstance(option, tuple | list) else [option]:
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ConfigError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}")
            elif isinstance(value, Real) and not (
                0 <= float(value) < math.inf
                and (name not in _BELOW_ONE or float(value) < 1)
                and (name not in _POSITIVE or float(value) > 0)
            ):
                raise ConfigError(f"{name}={option!r} is out of range")


def is_number(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Real) and not isinstance(value, bool))


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def traced_value(value: Any) -> float:
    # A tensor may change unseen, so a rule must treat it as switched on.
    return math.nan if isinstance(value, Tensor) else float(value)


def flatten(options: Mapping[str, Any], names: Iterable[str]) -> tuple[list[Any], list[Any]]:
    """The options' numbers, and a signature of all that a rule can branch on. A new one needs a new trace."""
    values, shape = [], []
    for name in names:
        option = options[name]
        for value in option if isinstance(option, tuple | list) else [option]:
            if number := is_number(value):
                values.append(value)
            # No rule branches on lr, and warm-up often starts at 0.
            shape.append((name, number, name == "lr" or bool(traced_value(value)) if number else value))
    return values, shape
