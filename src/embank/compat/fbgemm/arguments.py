"""Translates the arguments of FBGEMM's constructors into tables, a cache and an optimizer, or refuses them by name."""

import enum
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from embank import optim
from embank.cache.settings import Cache
from embank.compat.fbgemm.enums import (
    CacheAlgorithm,
    EmbeddingLocation,
    Member,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member,
)
from embank.errors import ConfigError, UsageError
from embank.kernels.symbolic import Value
from embank.optim.rules import adam_direction
from embank.stream.logs import LogLocation
from embank.table import DTYPES, Pooling, Table

DEFAULT_ASSOC = 32  # rows in one of FBGEMM's cache sets
MANAGED = (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)

_POOLINGS: dict[PoolingMode, Pooling] = {PoolingMode.SUM: "sum", PoolingMode.MEAN: "mean", PoolingMode.NONE: None}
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
    """FBGEMM's streaming settings, with the `log`, `precision` and `every` of an `embank.Publisher` added."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    log: LogLocation | None = None
    precision: str | Mapping[str, str] = "fp32"
    every: int | None = 1


class Arguments(SimpleNamespace):
    """A constructor's arguments, from its `locals()`. Those named in `refused` must be at their defaults."""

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
    """A class decorator that adds FBGEMM's unsupported methods, each of which raises an error that names it."""

    def method(name: str) -> Callable[..., NoReturn]:
        def refused(*_: Any, **__: Any) -> NoReturn:
            raise UsageError(f"embank does not offer FBGEMM's {name}(): {_SEE}")

        return refused

    def decorate(kind: type) -> type:
        for name in names.split():
            setattr(kind, name, method(name))
        return kind

    return decorate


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
    """The device given, or by default the current GPU, or else the CPU."""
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
    arguments: Arguments, names: Sequence[str] | None, rows: Sequence[int], dims: Sequence[int], **options: Any
) -> list[Spec]:
    """The module's tables, which all take `options`. A feature is named by its number."""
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
        Spec(name, count, dim, features=own, pooling=pooling, **options)
        for name, count, dim, own in zip(names, rows, dims, features, strict=True)
    ]


def cache_for(arguments: Arguments, cached: Sequence[tuple[int, int]], device: torch.device) -> Cache | None:
    """A cache of as many rows as FBGEMM's. `cached` has the rows and bytes per row of each cached table."""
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


class RowCountingAdam(optim.TableOptimizer):
    """AdamW whose bias correction follows each row's own count of updates."""

    def __init__(self, model: nn.Module, lr: float, betas: Any, eps: float, weight_decay: float, **common: Any) -> None:
        super().__init__(model, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay), **common)

    def rule(self, row: optim.Row, lr: Value, betas: Any, eps: Value, weight_decay: Value) -> None:
        count = row.state("row_counter", per_row=True) + 1
        row.store(row_counter=count)
        row.weight -= lr * (adam_direction(row, row.grad, betas, eps, step=count) + weight_decay * row.weight)


class StateSpec(NamedTuple):
    """A column of optimizer state, with the prefix of FBGEMM's flat buffers for it."""

    prefix: str
    column: str
    per_row: bool = False


class OptimizerSpec(NamedTuple):
    """An optimizer's class, its constructor's options, and its state in FBGEMM's order."""

    kind: type[optim.TableOptimizer]
    options: dict[str, Any]
    states: tuple[StateSpec, ...]

    def state_bytes(self, dim: int) -> int:
        return sum(4 if state.per_row else 4 * dim for state in self.states)


_FIRST, _SECOND = StateSpec("momentum1", "exp_avg"), StateSpec("momentum2", "exp_avg_sq")
_ROWWISE_SECOND = _SECOND._replace(per_row=True)
_MOMENTUM = StateSpec("momentum1", "momentum_buffer")
_ADAM = ("betas", "eps", "weight_decay")
# For each of FBGEMM's optimizers: embank's, the arguments that it takes besides the rate, and its state.
_RULES: dict[OptimType, tuple[type[optim.TableOptimizer], tuple[str, ...], tuple[StateSpec, ...]]] = {
    OptimType.EXACT_SGD: (optim.SGD, (), ()),
    OptimType.EXACT_ADAGRAD: (optim.Adagrad, ("eps",), (StateSpec("momentum1", "sum"),)),
    OptimType.EXACT_ROWWISE_ADAGRAD: (optim.RowwiseAdagrad, ("eps",), (StateSpec("momentum1", "sum", True),)),
    OptimType.ADAM: (optim.AdamW, (*_ADAM, "lazy"), (_FIRST, _SECOND)),
    OptimType.PARTIAL_ROWWISE_ADAM: (optim.RowwiseAdam, _ADAM, (_FIRST, _ROWWISE_SECOND)),
    OptimType.LAMB: (optim.Lamb, _ADAM, (_FIRST, _SECOND)),
    OptimType.PARTIAL_ROWWISE_LAMB: (optim.RowwiseLamb, _ADAM, (_FIRST, _ROWWISE_SECOND)),
    OptimType.LARS_SGD: (optim.Lars, ("momentum", "eta", "weight_decay"), (_MOMENTUM,)),
}
# The modes that match each optimizer's weight decay. That of the Adam and LAMB families is always decoupled.
_DECOUPLED = (WeightDecayMode.NONE, WeightDecayMode.DECOUPLE)
_DECAY_MODES = {
    OptimType.EXACT_SGD: (),
    OptimType.EXACT_ADAGRAD: (),
    OptimType.EXACT_ROWWISE_ADAGRAD: (WeightDecayMode.L2, WeightDecayMode.DECOUPLE),
    OptimType.LARS_SGD: (WeightDecayMode.NONE, WeightDecayMode.L2),
}


def optimizer_for(arguments: Arguments, counts_rows: bool) -> OptimizerSpec:
    """The optimizer that the arguments ask for. `counts_rows` is FBGEMM's `use_rowwise_bias_correction`."""
    optimizer, mode = arguments.member(OptimType, "optimizer"), arguments.member(WeightDecayMode, "weight_decay_mode")
    if optimizer not in _RULES:
        refuse("optimizer", optimizer, f"it can be {', '.join(one.name for one in _RULES)}")
    if mode > WeightDecayMode.DECOUPLE:
        refuse("weight_decay_mode", mode, "it can be NONE, L2 or DECOUPLE")
    for dtype in (arguments.optimizer_state_dtypes or {}).values():
        if member(SparseType, "optimizer_state_dtypes", dtype) is not SparseType.FP32:
            refuse("optimizer_state_dtypes", dtype, "state is FP32")
    kind, names, states = _RULES[optimizer]
    given = {**vars(arguments), "betas": (arguments.beta1, arguments.beta2), "lazy": True}
    options = {"lr": float(arguments.learning_rate), **{name: given[name] for name in names}}
    if optimizer is OptimType.EXACT_ROWWISE_ADAGRAD and mode:
        options |= dict(weight_decay=arguments.weight_decay, decoupled_weight_decay=mode is WeightDecayMode.DECOUPLE)
    check_decay(optimizer, mode, arguments.weight_decay)
    if optimizer is OptimType.EXACT_SGD and arguments.momentum not in (0, 0.9):  # the default says nothing
        refuse("momentum", arguments.momentum, "EXACT_SGD has none, and FBGEMM would ignore it")
    if counts_rows:
        if optimizer is not OptimType.ADAM:
            refuse("use_rowwise_bias_correction", True, "it is for ADAM")
        del options["lazy"]
        kind, states = RowCountingAdam, (*states, StateSpec("row_counter", "row_counter", True))
    return OptimizerSpec(kind, options | {"max_norm": arguments.max_norm or None}, states)


def check_decay(optimizer: OptimType, mode: WeightDecayMode, weight_decay: float) -> None:
    """Refuses a decay that FBGEMM would ignore, or would apply in another way than `mode` asks for."""
    if weight_decay and mode not in (modes := _DECAY_MODES.get(optimizer, _DECOUPLED)):
        if not modes:
            refuse("weight_decay", weight_decay, f"{optimizer.name} has none, and FBGEMM would ignore it")
        wanted = " or ".join(one.name for one in modes)
        refuse("weight_decay", weight_decay, f"{optimizer.name} needs weight_decay_mode {wanted}, not {mode.name}")
