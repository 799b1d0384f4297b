"""`SplitTableBatchedEmbeddingBagsCodegen`: FBGEMM's trainable tables in memory.

FBGEMM keeps the weights, and each column of optimizer state, in five parts: a flat buffer for each kind of memory, and
the tables' offsets and placements. This class offers the same attributes and state dict, as views of its tables.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from embank.batch import Batch
from embank.compat.fbgemm.arguments import (
    MANAGED,
    Arguments,
    OptimizerSpec,
    RESParams,
    Spec,
    StateSpec,
    UserEnabledConfigDefinition,
    buffer_of,
    cache_for,
    declare,
    device_of,
    fields_of,
    locations_of,
    optimizer_for,
    refuse,
    refusing,
)
from embank.compat.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member,
)
from embank.compat.fbgemm.training import PLACEHOLDER, Fused, FusedBags, names_of
from embank.compat.fbgemm.views import Joined, StoredTensor, as_buffer, as_one, in_memory, spans
from embank.engine.engine import SavedBatch
from embank.errors import BatchError, CheckpointError, ConfigError, UsageError
from embank.init import Constant
from embank.modules.base import OwnStateDict, check_assigns
from embank.stores import Host
from embank.stores.metadata import WEIGHT
from embank.tables.inputs import checked_ids

_REFUSED = """
    ensemble_mode emainplace_mode counter_based_regularization cowclip_regularization global_weight_decay
    stats_reporter_config tbe_input_multiplexer_config is_qr_tbe preallocated_host_buffers
"""
_BUFFERS = ("dev", "host", "uvm")
_WEIGHTS = StateSpec("weights", WEIGHT)
_ATTRIBUTE = re.compile(r"(weights|momentum[12]|row_counter)_(dev|host|uvm|(?:physical_)?(?:offsets|placements))")
_PARTS = (*_BUFFERS, "offsets", "placements")
# What else FBGEMM saves: its cache and its counters.
_IGNORED = re.compile(r"(lxu_|cache_|total_cache_|uvm_cache_|local_uvm_cache_|table_wise_cache_|res_)\w+|iter")

_latest_views = WeakValueDictionary[tuple[int, str], Tensor]()  # by a module's id and a buffer's name


@refusing("""
    ema_inplace ensemble_and_swap get_cache_miss_counter get_prefetch_passes get_table_wise_cache_miss
    get_table_name_for_logging prepare_inputs raw_embedding_stream should_log writeback_hook
""")
class SplitTableBatchedEmbeddingBagsCodegen(Fused, OwnStateDict):
    """FBGEMM's tables that train in backward. docs/migrating.md says of each argument and method how it compares."""

    def __init__(
        self,
        embedding_specs: list[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType = OptimType.EXACT_SGD,
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: None = None,
        emainplace_mode: None = None,
        counter_based_regularization: None = None,
        cowclip_regularization: None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: None = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: Any = None,
        global_weight_decay: None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: None = None,
    ) -> None:
        arguments = Arguments(SplitTableBatchedEmbeddingBagsCodegen.__init__, locals(), _REFUSED)
        rows, dims, locations, computers = fields_of(embedding_specs, "rows", "dim", "location", "compute device")
        target, dtype = _device(device, computers), arguments.dtype("weights_precision")
        declared, tables = declare(arguments, names_of(arguments), rows, dims, dtype=dtype, init=Constant()), []
        for table, location in zip(declared, locations_of(locations, target), strict=True):
            storage = Host() if location in MANAGED and table.rows and not enforce_hbm else None
            tables.append(replace(table, storage=storage, location=location))
        spec = _optimizer(arguments, tables)
        cached = [
            (table.rows, table.dim * dtype.itemsize + (spec.state_bytes(table.dim) if spec else 0))
            for table in tables
            if table.location == EmbeddingLocation.MANAGED_CACHING and table.storage
        ]
        if cached and cache_precision is not None and arguments.dtype("cache_precision") != dtype:
            refuse("cache_precision", cache_precision, "the cache holds rows in their weights_precision")
        super().__init__(arguments, tables, spec, device=target, cache=cache_for(arguments, cached, target))
        if spec is None:
            self._parameters["weights_dev"] = nn.Parameter(self.bags.flat().view(-1, self.max_D))

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: None = None,
        hash_zch_runtime_meta: None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            refuse("hash_zch_runtime_meta" if hash_zch_identities is None else "hash_zch_identities", ...)
        batch = self._batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank)
        return self._run(batch, feature_requires_grad, vbe_output, vbe_output_offsets)

    def _look_up(self, batch: Batch) -> Tensor:
        if self.table_optimizer is None:
            return self.bags.look_up_in(self.weights_dev, batch, _sparse_gradient)
        return super()._look_up(batch)

    def _as_parameter(self) -> Tensor | None:
        return self._parameters.get("weights_dev")

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        self.bags.prefetch(self._batch(indices, offsets, None, batch_size_per_feature_per_rank))

    def split_embedding_weights(self) -> list[Tensor]:
        """A live (rows, dim) view of each table."""
        return self._views()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self._will_replace_weights()
        for weight in self._views():
            for span in spans(weight):
                weight[span].uniform_(min_val, max_val)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Live views of each table's state. SGD has none, and gives an empty list."""
        return self._state_views()

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Live views of each table's state, by name."""
        return [dict(zip((one.column for one in self._states), own, strict=True)) for own in self._state_views()]

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes rows and their state. Table `logical_table_ids[i]` loses run `buffer_ids[i]` of `pruned_indices`."""
        bounds, tables = pruned_indices_offsets.tolist(), self.bags.tables
        pruned = []  # nothing changes until all ids are checked
        for table, run in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            if not (0 <= table < len(tables) and 0 <= run < len(bounds) - 1):
                raise BatchError(
                    f"logical_table_ids and buffer_ids name table {table} and run {run}, but there are "
                    f"{len(tables)} tables and {len(bounds) - 1} runs"
                )
            ids = pruned_indices[bounds[run] : bounds[run + 1]]
            pruned.append((table, checked_ids(tables[table], ids, torch.device("cpu"))))
        self._follow_parameter()
        states = [self._views(state.column) for state in self._states]
        for table, ids in pruned:
            self.bags.write(tables[table].name, ids, torch.zeros(len(ids), tables[table].dim))
            for views in states:
                views[table][ids.to(views[table].device)] = 0

    def __getattr__(self, name: str) -> Any:
        """Gives FBGEMM's buffers: `weights_host`, `momentum1_physical_offsets` and the like."""
        if "_states" in vars(self) and name not in self._parameters and (match := _ATTRIBUTE.fullmatch(name)):
            for state in self._all_states():
                if state.prefix == match[1]:
                    part = self._part(state, match[2])
                    if match[2] in _BUFFERS:
                        _latest_views[id(self), name] = as_buffer(part)
                    return part
        if name in ("hash_size_cumsum", "rows_per_table"):
            return self._spec_buffers()[name].to(self.current_device)
        # torch.distributed.checkpoint looks each key of a state dict up as an attribute.
        if name in (PLACEHOLDER, "table_wise_cache_miss", "lxu_cache_weights") and name not in self._parameters:
            return self._extras()[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_parameters", ()) or not _ATTRIBUTE.fullmatch(name):
            super().__setattr__(name, value)
        elif value is not _latest_views.get((id(self), name), ...):  # `+=` assigns the view that it has changed
            raise UsageError(f"{name} is a view of the tables, and cannot be replaced: use {name}.copy_(...)")

    def _all_states(self) -> tuple[StateSpec, ...]:
        return _WEIGHTS, *self._states

    def _part(self, state: StateSpec, part: str) -> Any:
        """FBGEMM's attribute `<state.prefix>_<part>`. A physical part is by table, and the others by feature."""
        tables = self.bags.specs
        placements = [table.location if state is _WEIGHTS else table.state_location(state.per_row) for table in tables]
        if part not in _BUFFERS:
            sizes = [table.rows * (1 if state.per_row else table.dim) for table in tables]
            values = _offsets(placements, sizes) if part.endswith("offsets") else placements
            if part.startswith("physical_"):
                return values
            dtype = torch.int64 if part == "offsets" else torch.int32
            return torch.tensor([values[t] for t in self.feature_table_map], dtype=dtype, device=self.current_device)
        columns = self._columns(state.column)
        members = [column for column, location in zip(columns, placements, strict=True) if buffer_of(location) == part]
        if not members:
            return torch.empty(0, dtype=columns[0].dtype, device=self.current_device)
        if (flat := as_one(members)) is not None:
            return self._hand_out(flat)
        return StoredTensor(Joined([self._hand_out(member) for member in members]))

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The three buffers of `prefix`, and each table's placement and offset."""
        if prefix not in (prefixes := [state.prefix for state in self._all_states()]):
            raise UsageError(f"this module has the states {prefixes}, and not {prefix!r}")
        dev, host, uvm = (getattr(self, f"{prefix}_{buffer}") for buffer in _BUFFERS)
        placements = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, placements, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        return [self.get_states(state.prefix) for state in self._all_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._group()
        if not isinstance(buffer := getattr(self, state, None), Tensor):
            raise UsageError(f"this module has no buffer {state!r}")
        return buffer

    def _extras(self) -> dict[str, Tensor]:
        """The rest of FBGEMM's state dict. Only `iter` has a meaning here."""
        device = self.current_device
        extras = {
            PLACEHOLDER: torch.zeros(0, device=device),
            "bounds_check_warning": torch.zeros(1, dtype=torch.int64, device=device),
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64, device=device),
            "lxu_cache_weights": torch.zeros(0, 0, device=device),
        }
        return extras | {"iter": self.iter} if len(self._states) > 1 else extras  # Adam and LAMB depend on it

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        own = self._spec_buffers() | self._extras()
        for state in self._all_states():
            own |= {f"{state.prefix}_{part}": in_memory(self._part(state, part)) for part in _PARTS}
        if self.table_optimizer is None and own["weights_dev"].numel():
            own["weights_dev"] = self.weights_dev if keep_vars else self.weights_dev.detach()
        return own

    def _state_keys(self, given: Collection[str]) -> tuple[list[str], list[str]]:
        extras = self._extras()
        needed = [key for state in self._all_states() for key in _keys_of(state)]
        accepted = [*self._spec_buffers(), *extras, *filter(_IGNORED.fullmatch, given)]
        return [*needed, "iter"] if "iter" in extras else needed, accepted

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        self._check_spec_buffers(given)
        states = [state for state in self._all_states() if _is_saved(given, _keys_of(state))]
        saved = [self._saved_columns(given, state) for state in states]
        cached = self._cached_rows(given) if _WEIGHTS in states else {}
        if saved:
            if self.current_device.type == "meta":
                check_assigns(assign)
                self.to_empty(device=given[f"{states[0].prefix}_offsets"].device)
            self._will_replace_weights()
        for state, sources in zip(states, saved, strict=True):
            for column, source in zip(self._columns(state.column), sources, strict=True):
                for span in spans(column):
                    column[span] = source[span]
        for name, (ids, rows) in cached.items():
            self.bags.write(name, ids, rows)
        if "iter" in given and self.table_optimizer:
            self.set_optimizer_step(int(given["iter"]))

    def _saved_columns(self, given: Mapping[str, Any], state: StateSpec) -> list[Tensor]:
        """Each table's part of a state dict's flat buffers, wherever the module that saved them had put it."""
        prefix, features = state.prefix, len(self.feature_table_map)
        placements, offsets = given[f"{prefix}_placements"].tolist(), given[f"{prefix}_offsets"].tolist()
        if not len(placements) == len(offsets) == features:
            raise CheckpointError(f"{prefix} was saved for {len(offsets)} features, not {features}.")
        columns, parts, sizes = self._columns(state.column), [], Counter[str]()
        for table, column in enumerate(columns):
            feature = self.feature_table_map.index(table)
            key, start = f"{prefix}_{buffer_of(placements[feature])}", offsets[feature]
            if start != sizes[key]:
                raise CheckpointError(f"size mismatch for {key}: table {table} starts at {start}, not at {sizes[key]}.")
            sizes[key] += column.numel()
            parts.append(given[key].detach().flatten()[start : sizes[key]])
        for key in (f"{prefix}_{buffer}" for buffer in _BUFFERS):
            if given[key].numel() != sizes[key]:
                raise CheckpointError(f"size mismatch for {key}: it has {given[key].numel()} values, not {sizes[key]}.")
            if sizes[key] and not given[key].is_floating_point():
                raise CheckpointError(f"{key} is {given[key].dtype}, and only floating-point tables can be trained.")
        return [part.view(column.shape) for part, column in zip(parts, columns, strict=True)]

    def _cached_rows(self, given: Mapping[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
        """The ids and rows in a state dict's cache, by table. Unless flushed, they are newer than its buffers."""
        if "lxu_cache_state" not in given or not (keys := given["lxu_cache_state"].flatten().cpu()).numel():
            return {}
        placements, found, first = given["weights_placements"].tolist(), {}, 0
        for number, table in enumerate(self.bags.tables):
            if placements[self.feature_table_map.index(number)] == EmbeddingLocation.MANAGED_CACHING:
                slots = ((keys >= first) & (keys < first + table.rows)).nonzero()[:, 0]
                found[table.name] = keys[slots] - first, given["lxu_cache_weights"][slots, : table.dim]
                first += table.rows
        return found


def _offsets(placements: Sequence[EmbeddingLocation], sizes: Sequence[int]) -> list[int]:
    """Where each table starts in the flat buffer of its placement."""
    offsets, ends = [], Counter[str]()
    for buffer, size in zip(map(buffer_of, placements), sizes, strict=True):
        offsets.append(ends[buffer])
        ends[buffer] += size
    return offsets


def _keys_of(state: StateSpec) -> list[str]:
    return [f"{state.prefix}_{part}" for part in _PARTS]


def _is_saved(given: dict[str, Any], keys: list[str]) -> bool:
    if 0 < (found := sum(key in given for key in keys)) < len(keys):
        raise CheckpointError(f"{', '.join(keys)} must be loaded together.")
    return found > 0


def _sparse_gradient(bags: FusedBags, saved: SavedBatch, values: Tensor, for_weights: bool) -> tuple[Tensor, Any]:
    """The `Backward` of OptimType.NONE, which gives an entry for each distinct row."""
    trainer, tables = bags.trainer, bags.tables
    of_weights = trainer.backward(saved, values, trainer.all_tables, for_weights)
    found = trainer.take_sums()
    starts = [0, *accumulate(table.rows for table in tables)]
    rows = torch.cat([found[table][0] + starts[table] for table in sorted(found)])
    sums = torch.cat([found[table][1] for table in sorted(found)]).to(tables[0].dtype)
    shape = starts[-1], tables[0].dim
    return torch.sparse_coo_tensor(rows[None], sums, shape, is_coalesced=True, check_invariants=False), of_weights


def _device(device: Any, compute_devices: tuple[Any, ...]) -> torch.device:
    kinds = {member(ComputeDevice, "a compute device in embedding_specs", one) for one in compute_devices}
    if len(kinds) > 1:
        raise ConfigError("embedding_specs must give all tables the same compute device")
    if (kind := kinds.pop()) is ComputeDevice.MTIA:
        refuse("embedding_specs", kind, "it runs on CPUs and CUDA")
    target = device_of("cpu" if device is None and kind is ComputeDevice.CPU else device)
    if target.type not in (kind.name.lower(), "meta"):
        raise ConfigError(f"embedding_specs ask for ComputeDevice.{kind.name}, but the device is {target}")
    return target


def _optimizer(arguments: Arguments, tables: list[Spec]) -> OptimizerSpec | None:
    for name in ("embedding_table_index_type", "embedding_table_offset_type"):
        if getattr(arguments, name) not in (torch.int32, torch.int64):
            refuse(name, getattr(arguments, name), "it can be torch.int32 or torch.int64")
    extra = arguments.extra_optimizer_config or UserEnabledConfigDefinition()
    if extra.use_writeback_bwd_prehook:
        refuse("extra_optimizer_config.use_writeback_bwd_prehook", True)
    if arguments.member(OptimType, "optimizer") is OptimType.NONE:
        if len({(table.dim, table.location) for table in tables}) > 1 or tables[0].location in MANAGED:
            raise ConfigError("OptimType.NONE needs tables of one dim, all on the DEVICE or all on the HOST")
        for name in ("weight_decay", "max_norm", "enable_raw_embedding_streaming"):
            if getattr(arguments, name):
                refuse(name, getattr(arguments, name), "OptimType.NONE makes no updates")
        return None
    spec = optimizer_for(arguments, extra.use_rowwise_bias_correction)
    on_device = any(table.location == EmbeddingLocation.DEVICE for table in tables)
    if arguments.uvm_non_rowwise_momentum and on_device and not all(state.per_row for state in spec.states):
        refuse("uvm_non_rowwise_momentum", True, "state lies beside its table, so make the table MANAGED")
    return spec
