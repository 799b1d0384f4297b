"""`SplitTableBatchedEmbeddingBagsCodegen`."""

from typing import Any

import torch
from torch import Tensor, nn

from embank.batch import Batch
from embank.compat.fbgemm import gradients
from embank.compat.fbgemm.arguments import Arguments, RESParams, UserEnabledConfigDefinition, refuse, refusing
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
from embank.compat.fbgemm.flat import Flat
from embank.compat.fbgemm.fused import names_of
from embank.compat.fbgemm.optimizers import Choice, choose
from embank.compat.fbgemm.tables import MANAGED, Spec, cache_for, declare, device_of, fields_of, locations_of
from embank.compat.fbgemm.views import spans
from embank.errors import BatchError, ConfigError
from embank.init import Constant
from embank.stores import Host
from embank.tables.inputs import checked_ids

_REFUSED = """
    ensemble_mode emainplace_mode counter_based_regularization cowclip_regularization global_weight_decay
    stats_reporter_config tbe_input_multiplexer_config is_qr_tbe preallocated_host_buffers
"""


@refusing("""
    ema_inplace ensemble_and_swap get_cache_miss_counter get_prefetch_passes get_table_wise_cache_miss
    get_table_name_for_logging prepare_inputs raw_embedding_stream should_log writeback_hook
""")
class SplitTableBatchedEmbeddingBagsCodegen(Flat):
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
        place, dtype = _device(device, computers), arguments.dtype("weights_precision")
        declared, tables = declare(arguments, names_of(arguments), rows, dims), []
        for one, location in zip(declared, locations_of(locations, place), strict=True):
            storage = Host() if location in MANAGED and one["rows"] and not enforce_hbm else None
            tables.append(Spec(**one, dtype=dtype, init=Constant(), storage=storage, location=location))
        choice = _choose(arguments, tables)
        cached = [
            (table.rows, table.dim * dtype.itemsize + (choice.state_bytes(table.dim) if choice else 0))
            for table in tables
            if table.location == EmbeddingLocation.MANAGED_CACHING and table.storage
        ]
        if cached and cache_precision is not None and arguments.dtype("cache_precision") != dtype:
            refuse("cache_precision", cache_precision, "the cache holds rows in their weights_precision")
        super().__init__(arguments, tables, choice, place, cache_for(arguments, cached, place))
        if choice is None:
            self._parameters["weights_dev"] = nn.Parameter(gradients.flat_weights(self.bags).view(-1, self.max_D))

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
            return gradients.look_up(self.bags, self.weights_dev, batch, gradients.sparse)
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
        """The same by name."""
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


def _device(device: Any, compute_devices: tuple[Any, ...]) -> torch.device:
    kinds = {member(ComputeDevice, "a compute device in embedding_specs", one) for one in compute_devices}
    if len(kinds) > 1:
        raise ConfigError("embedding_specs must give all tables the same compute device")
    if (kind := kinds.pop()) is ComputeDevice.MTIA:
        refuse("embedding_specs", kind, "it runs on CPUs and CUDA")
    place = device_of("cpu" if device is None and kind is ComputeDevice.CPU else device)
    if place.type not in (kind.name.lower(), "meta"):
        raise ConfigError(f"embedding_specs ask for ComputeDevice.{kind.name}, but the device is {place}")
    return place


def _choose(arguments: Arguments, tables: list[Spec]) -> Choice | None:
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
    choice = choose(arguments, extra.use_rowwise_bias_correction)
    on_device = any(table.location == EmbeddingLocation.DEVICE for table in tables)
    if arguments.uvm_non_rowwise_momentum and on_device and not all(state.per_row for state in choice.states):
        refuse("uvm_non_rowwise_momentum", True, "state lies beside its table, so make the table MANAGED")
    return choice
