"""`SSDTableBatchedEmbeddingBags`: FBGEMM's trainable tables in a store."""

import os
from typing import Any

import torch
from torch import Tensor

from embank.cache.settings import Cache
from embank.compat.fbgemm.arguments import (
    DEFAULT_ASSOC,
    Arguments,
    RESParams,
    declare,
    device_of,
    fields_of,
    optimizer_for,
    refuse,
    refusing,
)
from embank.compat.fbgemm.enums import (
    BackendType,
    BoundsCheckMode,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from embank.compat.fbgemm.training import PLACEHOLDER, Fused, names_of
from embank.errors import ConfigError
from embank.init import Uniform
from embank.modules.base import LookupModule
from embank.stores import Disk, Host, Store

_REFUSED = """
    ssd_rate_limit_mbps counter_based_regularization cowclip_regularization ps_hosts ps_max_key_per_request
    ps_client_thread_num ps_max_local_index_length use_passed_in_path stats_reporter_config kv_zch_params
"""


@refusing("""
    apply_state_dict clear_cache create_rocksdb_hard_link_snapshot direct_write_embedding enable_load_state_dict_mode
    enrichment_query_id evict fetch_from_l1_sp_w_row_ids fetch_sids_sync get_embedding_dim_for_kvt
    get_free_cpu_memory_gb may_trigger_eviction parse_dram_kv_perf_stats prepare_inputs raw_embedding_stream
    raw_embedding_stream_sync record_function_via_dummy_profile_factory register_backward_hook_before_eviction
    reset_inference_mode set_free_mem_eviction_trigger_config set_global_id_per_rank_for_table
    set_local_weight_counts_for_table streaming_write_weight_and_id_per_table tbe_has_ongoing_eviction to_pinned_cpu
    to_pinned_cpu_on_stream_wait_on_another_stream trigger_evict_in_all_tbes
""")
class SSDTableBatchedEmbeddingBags(Fused):
    """FBGEMM's tables on SSD, in an `embank.stores.Disk`. docs/migrating.md compares each argument and method.

    Args:
        device: By default the current GPU, or else the CPU.
        store: Takes the place of `backend_type` and the directory: `embank.stores.Redis(url)` is the parameter server.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None,
        cache_sets: int,
        ssd_storage_directory: str | os.PathLike[str],
        ssd_rocksdb_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_rocksdb_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 4,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_block_cache_size_per_tbe: int = 0,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: OptimType = OptimType.EXACT_ROWWISE_ADAGRAD,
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
        counter_based_regularization: None = None,
        cowclip_regularization: None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        ps_hosts: None = None,
        ps_max_key_per_request: None = None,
        ps_client_thread_num: None = None,
        ps_max_local_index_length: None = None,
        tbe_unique_id: int = -1,
        use_passed_in_path: bool = True,
        gather_ssd_cache_stats: bool | None = False,
        stats_reporter_config: None = None,
        l2_cache_size: int = 0,
        prefetch_pipeline: bool = False,
        uvm_host_mapped: bool = False,
        enable_async_update: bool = True,
        bulk_init_chunk_size: int = 0,
        lazy_bulk_init_enabled: bool = False,
        backend_type: BackendType = BackendType.SSD,
        kv_zch_params: None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        flushing_block_size: int = 2_000_000_000,
        table_names: list[str] | None = None,
        use_rowwise_bias_correction: bool = False,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        pg: Any = None,
        *,
        device: str | int | torch.device | None = None,
        store: Store | None = None,
    ) -> None:
        arguments = Arguments(SSDTableBatchedEmbeddingBags.__init__, locals(), _REFUSED)
        arguments.gather_uvm_cache_stats = gather_ssd_cache_stats
        rows, dims = fields_of(embedding_specs, "rows", "dim")
        dtype, init = arguments.dtype("weights_precision"), Uniform(ssd_uniform_init_lower, ssd_uniform_init_upper)
        storage = _store(arguments) if store is None else store
        tables = declare(arguments, names_of(arguments), rows, dims, dtype=dtype, init=init, storage=storage)
        spec, dim = optimizer_for(arguments, use_rowwise_bias_correction), max(table.dim for table in tables)
        if not cache_sets > 0:
            raise ConfigError(f"cache_sets must be above 0, not {cache_sets!r}")
        cache = Cache(cache_sets * DEFAULT_ASSOC * (dim * dtype.itemsize + spec.state_bytes(dim)))
        # Each module's rows start differently, and `torch.manual_seed` decides how.
        seed = int(torch.randint(2**62, (), device="cpu"))
        super().__init__(arguments, tables, spec, device=device_of(device), cache=cache, seed=seed)

    def _hold(self, bags: LookupModule) -> None:
        self.add_module("bags", bags)  # so that `embank.save` and `embank.load` find the store

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """Saves nothing: the state is that of the child, `bags`."""

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        placeholder = self._parameters.pop(PLACEHOLDER)
        try:
            super()._load_from_state_dict(*args, **options)
        finally:
            self._parameters[PLACEHOLDER] = placeholder

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        _refuse_scores(weights)
        batch = self._batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank)
        return self._run(batch, feature_requires_grad, vbe_output, vbe_output_offsets)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        _refuse_scores(weights)
        self.bags.prefetch(self._batch(indices, offsets, None, batch_size_per_feature_per_rank))

    def flush(self, force: bool = False) -> None:
        """Commits the store, so that it reopens as it is now, and waits until all has been streamed."""
        super().flush()

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> tuple[list[Tensor], None, None, None]:
        """A lazy, live view of each table. The other three results are for FBGEMM's virtual tables."""
        self._before_reading(None, no_snapshot, should_flush)
        return self._views(), None, None, None

    def debug_split_embedding_weights(self) -> list[Tensor]:
        """A copy of each table."""
        return [view.clone() for view in self._views()]

    def split_optimizer_states(
        self, sorted_id_tensor: None = None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[list[Tensor]]:
        self._before_reading(sorted_id_tensor, no_snapshot, should_flush)
        return self._state_views()

    def get_optimizer_state(
        self, sorted_id_tensor: None = None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[dict[str, Tensor]]:
        states = self.split_optimizer_states(sorted_id_tensor, no_snapshot, should_flush)
        return [dict(zip((state.prefix for state in self._states), own, strict=True)) for own in states]

    def _before_reading(self, sorted_id_tensor: None, no_snapshot: bool, should_flush: bool) -> None:
        if sorted_id_tensor is not None:
            refuse("sorted_id_tensor", ..., "index the views by those ids")
        if not no_snapshot:
            refuse("no_snapshot", no_snapshot, "views are live, and embank.save takes a snapshot")
        if should_flush:
            self.flush()


def _refuse_scores(weights: Tensor | None) -> None:
    if weights is not None:
        refuse("weights", ..., "those are scores for FBGEMM's virtual tables. Did you mean per_sample_weights?")


def _store(arguments: Arguments) -> Store:
    backend, folder = arguments.member(BackendType, "backend_type"), arguments.ssd_storage_directory
    if backend is BackendType.DRAM:
        return Host()
    if backend is not BackendType.SSD:
        refuse("backend_type", backend, "use SSD, DRAM or, for a parameter server, store=embank.stores.Redis(url)")
    if isinstance(folder, str) and "," in folder:
        refuse("ssd_storage_directory", folder, "FBGEMM takes a comma for a list of folders, and a store has one")
    disk = Disk(folder)
    return disk if arguments.tbe_unique_id < 0 else Disk(disk.path / f"tbe-{arguments.tbe_unique_id}")
