"""`IntNBitTableBatchedEmbeddingBagsCodegen`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from embank.compat.fbgemm import encoded, updates
from embank.compat.fbgemm.arguments import Arguments, refuse, refusing
from embank.compat.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
    member,
)
from embank.compat.fbgemm.served import Served
from embank.errors import BatchError, ConfigError
from embank.kernels.precisions import HEADER
from embank.serving import Prefetcher
from embank.serving.codec import width_of

Pair = tuple[Tensor, Tensor | None]  # a table's codes and, if it has them, its scales and biases


def unpadded_row_size_in_bytes(dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = HEADER) -> int:
    if scale_bias_size_in_bytes != HEADER:
        refuse("scale_bias_size_in_bytes", scale_bias_size_in_bytes)
    return width_of(dim, member(SparseType, "weight_ty", weight_ty).value)


def rounded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, row_alignment: int, scale_bias_size_in_bytes: int = HEADER
) -> int:
    return encoded.padded(unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment)


@refusing("""
    get_cache_miss_counter get_table_wise_cache_miss initialize_logical_weights_placements_and_offsets
    initialize_physical_weights_placements_and_offsets move_to_device_with_cache prefetch_1way prefetch_32way
    print_cache_miss_counter recompute_module_buffers reset_cache_miss_counter reset_embedding_spec_location
    reset_weights_placements_and_offsets update_cache_load_factor
""")
class IntNBitTableBatchedEmbeddingBagsCodegen(Served):
    """FBGEMM's quantized tables. docs/migrating.md says of each argument and method how it compares.

    Args:
        ssd_prefetcher: With `ssd_tables`, what `register_ssd_prefetcher` takes. Given here, they never take memory.
    """

    # `QuantizedBags.from_fbgemm` reads these, as it does of FBGEMM's class.
    fp8_exponent_bits, fp8_exponent_bias = 4, 7
    index_remapping_hash_table_cpu, index_remapping_hash_table = None, torch.empty(0, 2, device="cpu")

    def __init__(
        self,
        embedding_specs: list[tuple[str, int, int, SparseType, EmbeddingLocation]],
        feature_table_map: list[int] | None = None,
        index_remapping: list[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: list[Pair] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = HEADER,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
        *,
        ssd_prefetcher: Prefetcher | None = None,
        ssd_tables: Iterable[int | str] | None = None,
    ) -> None:
        refused = "scale_bias_size_in_bytes reverse_qparam"
        arguments = Arguments(IntNBitTableBatchedEmbeddingBagsCodegen.__init__, locals(), refused)
        super().__init__(arguments)
        for name in ("fp8_exponent_bits", "fp8_exponent_bias") if SparseType.FP8 in self._kinds else ():
            if (value := getattr(arguments, name)) not in (None, getattr(self, name)):
                refuse(name, value, "embank.QuantizedBags.from_fbgemm can convert such a table")
        if row_alignment is not None and not row_alignment > 0:
            raise ConfigError(f"row_alignment must be above 0, not {row_alignment!r}")
        self.row_alignment = row_alignment or (16 if self.current_device.type == "cuda" else 1)
        self.feature_names_per_table, self.indices_dtype = feature_names_per_table, indices_dtype
        self._offload(ssd_prefetcher, ssd_tables)
        if index_remapping:
            self._set_remaps(index_remapping)
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        if not self.weight_initialized:
            self._check_initialized()
        batch, bags = self._batch(indices, offsets, per_sample_weights), self.bags
        if batch.ids.device != (device := bags.device):
            batch = batch.to(device, non_blocking=device.type != "cpu")
        return self._finish(bags.forward(batch), batch)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        self._check_initialized()
        self.bags.prefetch(self._batch(indices, offsets))

    def register_ssd_prefetcher(self, prefetcher: Prefetcher, tables: Iterable[int | str] | None = None) -> None:
        """Serves tables, given by number or name, from an `embank.Prefetcher`'s store. See docs/serving.md.

        Lists of tables add up, `ssd_tables` and the MANAGED ones included. As long as there are none, all tables move.
        """
        if prefetcher is None:
            raise ConfigError("expected an embank.Prefetcher(store), not None")
        self._offload(prefetcher, tables)

    def reset_cache_states(self) -> None:
        """Empties the cache. No write needs that, as views write through it."""
        if self.bags.offloaded:
            with self.bags.engine.lock, self.bags.engine.tables.without_caches():
                pass

    def get_feature_num_per_table(self) -> list[int]:
        return [len(names) for names in self.feature_names_per_table or ()]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Live views. Mode 0 gives whole rows, 1 the codes and their 4 bytes of header, and 2 codes, scale and bias."""
        self._check_initialized()
        if split_scale_bias_mode not in (0, 1, 2):
            raise ConfigError(f"split_scale_bias_mode must be 0, 1 or 2, not {split_scale_bias_mode!r}")
        splits: list[Any] = []
        for kind, rows in zip(self._kinds, encoded.views(self.bags), strict=True):
            if kind.is_float() or split_scale_bias_mode == 0:
                splits.append((rows, None, None))
            elif split_scale_bias_mode == 1:
                splits.append((rows[:, HEADER:], rows[:, :HEADER], None))
            elif rows.shape[1] % 2:
                refuse("split_scale_bias_mode", 2, f"rows of {rows.shape[1]} bytes have no fp16 view, so use mode 1")
            else:
                splits.append((rows[:, HEADER:], *rows[:, :HEADER].view(torch.float16).split(1, 1)))
        return splits

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Pair]:
        return [split[:2] for split in self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))]

    def fill_random_weights(self) -> None:
        """Gives every row values between -1 and 1, from torch's generator."""
        self.initialize_weights()
        if self.current_device.type != "meta":
            encoded.fill_randomly(self.bags)

    def assign_embedding_weights(self, q_weight_list: Sequence[Pair]) -> None:
        updates.check_pairs(self.bags, q_weight_list)
        self.initialize_weights()
        parts = [[codes] if header is None else [header, codes] for codes, header in q_weight_list]
        encoded.assign(self.bags, dict(enumerate(parts)))

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        """For each table, each id's stored row or -1, or None if it is not pruned."""
        self._set_remaps(index_remapping or [None] * len(self.dims))

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        self.set_index_remappings_array(index_remapping)

    def embedding_inplace_update(
        self, update_table_indices: list[int], update_row_indices: list[list[int]], update_weights: list[Tensor]
    ) -> None:
        """Replaces whole encoded rows, given for each table by their stored numbers."""
        self._check_initialized()
        if not len(update_table_indices) == len(update_row_indices) == len(update_weights):
            raise BatchError("each of update_table_indices needs a list of rows and a tensor of their weights")
        given = zip(update_table_indices, update_row_indices, update_weights, strict=True)
        updates.by_row(self.bags, given, self.row_alignment)

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """The same with a table and an original id for each row, and all their bytes in one flat tensor."""
        self._check_initialized()
        updates.by_id(self.bags, update_table_indices, update_row_indices, update_weights, self.row_alignment)
