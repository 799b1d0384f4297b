"""A constructor's arguments: the small classes that some of them are, and the refusal of others by name."""

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from embank.compat.fbgemm.enums import Member, SparseType, member
from embank.errors import ConfigError, UsageError
from embank.stream.logs import LogLocation
from embank.table import DTYPES

_SEE = "see docs/migrating.md"


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 << 20


@dataclass(frozen=True)
class UserEnabledConfigDefinition:
    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclass
class RESParams:
    """FBGEMM's fields, and then where the rows go: `log`, `precision` and `every` are `embank.Publisher`'s."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    log: LogLocation | None = None
    precision: str | Mapping[str, str] = "fp32"
    every: int | None = 1


class Arguments(SimpleNamespace):
    """What `constructor` was called with, from its `locals()`. The `refused` must be at their defaults."""

    def __init__(self, constructor: Callable[..., None], given: Mapping[str, Any], refused: str) -> None:
        parameters = inspect.signature(constructor).parameters
        super().__init__(**{name: given[name] for name in parameters if name != "self"})
        for name in refused.split():
            if (value := given[name]) is not None and value != parameters[name].default:
                refuse(name, value)
        if any(given.get("record_cache_metrics") or ()):
            refuse("record_cache_metrics", given["record_cache_metrics"], "use gather_uvm_cache_stats=True")

    def member(self, kind: type[Member], name: str) -> Member:
        return member(kind, name, getattr(self, name))

    def dtype(self, name: str) -> torch.dtype:
        if (dtype := self.member(SparseType, name).as_dtype()) not in DTYPES:
            refuse(name, getattr(self, name), "it can be FP32, FP16 or BF16")
        return dtype


def refuse(name: str, value: Any, advice: str = _SEE) -> NoReturn:
    shown = value.name if isinstance(value, enum.Enum) else repr(value)
    raise ConfigError(f"embank cannot honour {name}={shown if len(shown) < 80 else '...'}: {advice}")


def refusing(names: str) -> Callable[[type], Any]:
    """Gives a class the methods of FBGEMM's that it does not offer. Each raises by its name."""

    def method(name: str) -> Callable[..., NoReturn]:
        def refused(*_: Any, **__: Any) -> NoReturn:
            raise UsageError(f"embank does not offer FBGEMM's {name}(): {_SEE}")

        return refused

    def decorate(kind: type) -> type:
        for name in names.split():
            setattr(kind, name, method(name))
        return kind

    return decorate
