"""`IntNBitTableBatchedEmbeddingBagsCodegen`: FBGEMM's quantized tables for inference."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from embank.batch import as_indices
from embank.compat.fbgemm.arguments import (
    MANAGED,
    Arguments,
    cache_for,
    declare,
    device_of,
    fields_of,
    locations_of,
    refuse,
    refusing,
)
from embank.compat.fbgemm.base import Adapter
from embank.compat.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
    member,
)
from embank.compat.fbgemm.views import StoredTensor
from embank.errors import BatchError, CheckpointError, ConfigError, UsageError
from embank.kernels.arrays import NO_ROW
from embank.kernels.precisions import HEADER, PRECISIONS
from embank.modules.base import OwnStateDict, check_assigns
from embank.serving import Prefetcher, QuantizedBags, QuantizedTable
from embank.serving.bags import Placed
from embank.serving.codec import InitialRows, check_finite, encode, width_of
from embank.serving.placement import Offloading, place, serve_in_place
from embank.serving.table import tables_in
from embank.stores import Host
from embank.stores.metadata import chunks
from embank.tables.inputs import checked_ids, last_values
from embank.tables.row_source import RowSource
from embank.tables.storage import Settings

Pair = tuple[Tensor, Tensor | None]  # a table's codes and, if it has them, its scales and biases

_CPU = torch.device("cpu")
_ARRAY, _BOUNDS = "index_remappings_array", "index_remappings_array_offsets"


def unpadded_row_size_in_bytes(dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = HEADER) -> int:
    if scale_bias_size_in_bytes != HEADER:
        refuse("scale_bias_size_in_bytes", scale_bias_size_in_bytes)
    return width_of(dim, member(SparseType, "weight_ty", weight_ty).value)


def rounded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, row_alignment: int, scale_bias_size_in_bytes: int = HEADER
) -> int:
    return _padded(unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment)


@refusing("""
    get_cache_miss_counter get_table_wise_cache_miss initialize_logical_weights_placements_and_offsets
    initialize_physical_weights_placements_and_offsets move_to_device_with_cache prefetch_1way prefetch_32way
    print_cache_miss_counter recompute_module_buffers reset_cache_miss_counter reset_embedding_spec_location
    reset_weights_placements_and_offsets update_cache_load_factor
""")
class IntNBitTableBatchedEmbeddingBagsCodegen(Adapter, OwnStateDict):
    """FBGEMM's quantized tables. docs/migrating.md says of each argument and method how it compares.

    Until the weights are initialized, `bags` is on the meta device. While it is there, `_device` and `_remaps` keep
    what the real tables will be built with.

    Args:
        ssd_prefetcher: With `ssd_tables`, what `register_ssd_prefetcher` takes. Given here, they never take memory.
    """

    bags: QuantizedBags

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
        names, rows, dims, kinds, locations = fields_of(embedding_specs, "name", "rows", "dim", "type", "location")
        tables = declare(arguments, names, rows, dims)
        super().__init__(arguments, tables)
        self._specs, self._device = tables, device_of(device)
        self._kinds = [member(SparseType, "a type in embedding_specs", kind) for kind in kinds]
        if others := [kind for kind in self._kinds if kind.value not in PRECISIONS]:
            refuse("embedding_specs", others[0], f"a table can be {', '.join(PRECISIONS).upper()}")
        self._widths = [width_of(dim, kind.value) for dim, kind in zip(self.dims, self._kinds, strict=True)]
        self._remaps: list[Tensor | None] = [None] * len(tables)
        self.feature_names, self.weight_initialized = list(names), False
        settings = Settings(self._strict, arguments.dtype("output_dtype"), self.is_nobag)
        self._hold(self._zeros(torch.device("meta"), settings, Offloading()))
        if not enforce_hbm:
            self._offload_managed(arguments, locations_of(locations, self._device))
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
        """Live views of each table: whole rows in mode 0, codes and header in 1, and codes, scale and bias in 2."""
        self._check_initialized()
        if split_scale_bias_mode not in (0, 1, 2):
            raise ConfigError(f"split_scale_bias_mode must be 0, 1 or 2, not {split_scale_bias_mode!r}")
        splits: list[Any] = []
        for kind, rows in zip(self._kinds, self._views(), strict=True):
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
        if not self._has_memory:
            return
        for table, kind, view in zip(self._specs, self._kinds, self._views(), strict=True):
            for span in chunks(table.rows, 4 * table.dim):
                values = torch.empty(span.stop - span.start, table.dim, device=_CPU).uniform_(-1, 1)
                view[span] = encode(values, kind.value, table.name, range(span.start, span.stop))

    def assign_embedding_weights(self, q_weight_list: Sequence[Pair]) -> None:
        """Replaces all rows. It refuses those that do not fit, or would be served as NaN or infinity."""
        if len(q_weight_list) != (count := len(self._specs)):
            raise ConfigError(f"there are weights for {len(q_weight_list)} tables, and the module has {count}")
        pairs = [[codes] if header is None else [codes, header] for codes, header in q_weight_list]
        for table, kind, width, parts in zip(self._specs, self._kinds, self._widths, pairs, strict=True):
            name, precision = table.name, kind.value
            wanted = [(table.rows, width)] if kind.is_float() else [(table.rows, width - HEADER), (table.rows, HEADER)]
            if [tuple(part.shape) for part in parts] != wanted or any(part.dtype != torch.uint8 for part in parts):
                found = [(part.dtype, tuple(part.shape)) for part in parts]
                raise ConfigError(f"the {precision} table {name!r} needs uint8 of shapes {wanted}, not {found}")
            if not parts[0].is_meta:
                check_finite(parts[-1], precision, name, range(table.rows))
        self._assign({table: parts[::-1] for table, parts in enumerate(pairs)})  # a stored row starts with its header

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        """Sets the remappings: for each table, each id's stored row or -1, or None if it is not pruned."""
        self._set_remaps(index_remapping or [None] * len(self._specs))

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
        self._update_rows(zip(update_table_indices, update_row_indices, update_weights, strict=True))

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """Replaces rows given by a table and an original id each, from one flat tensor. Pruned ids are skipped."""
        self._check_initialized()
        tables = as_indices("the indices", update_table_indices).to(_CPU, torch.int64)
        ids = as_indices("the indices", update_row_indices).to(_CPU, torch.int64)
        named = [self._checked_table(table) for table in tables.unique().tolist()]
        widths = _padded(torch.tensor(self._widths, device=_CPU)[tables], self.row_alignment)
        if len(tables) != len(ids) or update_weights.shape != (int(widths.sum()),):
            raise BatchError(f"{len(tables)} table indices need as many row indices, and all their rows' bytes in 1-D")
        starts, values, updates = widths.cumsum(0) - widths, update_weights.cpu(), []
        for table in named:
            own, remap = tables == table, self._remap(table)
            rows = checked_ids(self.bags.tables[table], ids[own], _CPU, remap is not None)
            rows = rows if remap is None else remap[rows.to(remap.device)].cpu()
            windows = values.unfold(0, self._widths[table], 1)
            updates.append((table, rows[rows >= 0], windows[starts[own][rows >= 0]]))
        self._update_rows(updates)

    def initialize_weights(self) -> None:
        """Gives the tables their memory, full of zeros, unless they have it."""
        if not self.weight_initialized:
            self._build()

    def close(self) -> None:
        """Closes the prefetcher's store, and frees the tables."""
        self.to("meta")

    # Where the tables are

    @property
    def current_device(self) -> torch.device:
        return self.bags.device if self.weight_initialized else self._device

    @property
    def _has_memory(self) -> bool:
        return self.bags.device.type != "meta"

    def _check_initialized(self) -> None:
        if not self.weight_initialized:
            raise UsageError("the tables have no weights yet: call initialize_weights() or assign_embedding_weights()")

    def _zeros(self, device: torch.device, settings: Settings, offloading: Offloading) -> QuantizedBags:
        """A module whose tables are all zeros, under `_remaps`. Those that are offloaded take no room yet."""
        tables = []
        for table, kind, width, remap in zip(self._specs, self._kinds, self._widths, self._remaps, strict=True):
            rows: Any = torch.zeros((), dtype=torch.uint8, device=_CPU).expand(table.rows, width)
            if offloading.covers(table.name) and table.rows:
                rows = InitialRows(table.rows, table.dim, kind.value)
            # A table whose rows were all pruned has one id, without a row, until its remapping is set.
            no_rows = None if table.rows else torch.tensor([NO_ROW], device=_CPU)
            zeros = QuantizedTable(replace(table, rows=table.rows or 1), kind.value, rows, no_rows)
            tables.append(_remapped(zeros, remap, device))
        return QuantizedBags(Placed(place(tables, device, settings, offloading), offloading))

    def _build(self) -> None:
        self._hold(self._zeros(self._device, self.bags.engine.tables.settings, self.bags.offloading))
        self.weight_initialized = True
        if self._has_memory:
            self._remaps = [None] * len(self._specs)

    def _offload_managed(self, arguments: Arguments, locations: Sequence[EmbeddingLocation]) -> None:
        # A CPU reads MANAGED tables where they lie. A GPU serves from host memory only through a cache.
        cached = [n for n, location in enumerate(locations) if location == EmbeddingLocation.MANAGED_CACHING]
        managed = cached if self._device.type == "cpu" else [n for n, one in enumerate(locations) if one in MANAGED]
        if managed:
            sizes = [(self._rows[table], self._widths[table]) for table in cached]
            self._offload(Prefetcher(Host(), cache_for(arguments, sizes, self._device)), managed)

    def _offload(self, prefetcher: Prefetcher | None, tables: Any) -> None:
        if isinstance(tables, Iterable) and not isinstance(tables, str):
            names = {number: table.name for number, table in enumerate(self._specs)}
            tables = [names.get(table, table) for table in tables]
        self.bags._place(prefetcher, tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._has_memory:
            self.bags._apply(fn)
            if not self._has_memory:
                self._remaps = [self._remap(table) for table in range(len(self._specs))]
        else:
            example = fn(torch.empty(1, dtype=self.bags._output_dtype, device=self.current_device))
            self.bags.to(example.dtype)
            self._device = example.device
            if self.weight_initialized:
                self._build()
        return self

    # Stored rows

    def _remap(self, table: int) -> Tensor | None:
        if not self.weight_initialized:
            return self._remaps[table]
        index = self.bags.engine.tables.index(table)
        return index.served_arrays()["remap"] if index else None

    def _set_remaps(self, remaps: Sequence[Tensor | None]) -> None:
        if len(remaps) != len(self._specs):
            raise ConfigError(f"index_remapping has {len(remaps)} entries for {len(self._specs)} tables")
        bags = self.bags
        with bags.engine.lock:
            current = bags.engine.tables
            tables = [_remapped(*pair, bags.device) for pair in zip(tables_in(current), remaps, strict=True)]
            bags.engine.use(serve_in_place(tables, bags.device, current.settings, bags.offloading, current))
        if not self._has_memory:
            self._remaps = [None if remap is None else remap.clone() for remap in remaps]

    def _columns(self) -> list[Any]:
        """Each table's bytes, as a live tensor or a `StoredColumn`."""
        return [self.bags.engine.tables.column(table) for table in range(len(self._specs))]

    def _views(self) -> list[Tensor]:
        columns = enumerate(self._columns())
        return [one if isinstance(one, Tensor) else StoredTensor(_Offloaded(self.bags, n)) for n, one in columns]

    def _assign(self, tables: Mapping[int, Sequence[Tensor]]) -> None:
        """Replaces all rows of some tables. The parts of each are put side by side, a chunk at a time."""
        self.initialize_weights()
        if self._has_memory:
            views = self._views()
            for table, parts in tables.items():
                for span in chunks(*views[table].shape):
                    views[table][span] = torch.cat([part[span] for part in parts], 1)

    def _update_rows(self, updates: Iterable[tuple[int, Any, Tensor]]) -> None:
        """Checks all updates, each a table with stored rows and their bytes, and then applies them as one."""
        found = defaultdict(list)
        for table, rows, values in updates:
            name, count = self._specs[self._checked_table(table)].name, self._rows[table]
            rows = as_indices("update_row_indices", rows).to(_CPU, torch.int64)
            if (bad := (rows < 0) | (rows >= count)).any():
                raise BatchError(f"row {int(rows[bad][0])} is outside table {name!r}, which stores {count} rows")
            if len(rows):
                found[int(table)].append((rows, self._checked_rows(table, rows, values, self.row_alignment).cpu()))
        last = {table: last_values(*map(torch.cat, zip(*parts, strict=True))) for table, parts in found.items()}
        with self.bags.engine.lock:
            self.bags.engine.tables.replace_rows([last])

    def _checked_table(self, table: int) -> int:
        if not 0 <= table < len(self._specs):
            raise BatchError(f"there is no table {table}: the module has {len(self._specs)}")
        return table

    def _checked_rows(self, table: int, rows: Tensor | range, values: Any, alignment: int) -> Tensor:
        """The bytes for `rows` of a table, without the padding that FBGEMM may have given them."""
        name, width = self._specs[table].name, self._widths[table]
        shapes = {(len(rows), width), (len(rows), _padded(width, alignment))}
        is_tensor = isinstance(values, Tensor)
        if not is_tensor or values.dtype != torch.uint8 or values.shape not in shapes:
            found = f"{values.dtype} of shape {tuple(values.shape)}" if is_tensor else type(values).__name__
            raise BatchError(f"table {name!r} needs uint8 rows of shape {max(shapes)}, not {found}")
        values = values[:, :width]
        check_finite(values, self._kinds[table].value, name, rows)
        return values

    # The state dict

    def __getattr__(self, name: str) -> Any:
        """Gives the entries of the state dict, which torch.distributed.checkpoint looks up as attributes."""
        if name in ("rows_per_table", "weights_tys"):
            return self._spec_buffers()[name]
        if (name in (_ARRAY, _BOUNDS) or name.startswith("rows_")) and name in (state := self._state(False)):
            return state[name]
        return super().__getattr__(name)

    def _spec_buffers(self) -> dict[str, Tensor]:
        kinds = [self._kinds[table].as_int() for table in self.feature_table_map]
        return {
            "D_offsets": self._dim_offsets(),
            "rows_per_table": torch.tensor([self._rows[table] for table in self.feature_table_map], device=_CPU),
            "weights_tys": torch.tensor(kinds, dtype=torch.uint8, device=_CPU),
        }

    def _row_keys(self) -> list[str]:
        return [f"rows_{table}" for table in range(len(self._specs))]

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        none = torch.empty(0, dtype=torch.int32, device=self.current_device)
        remaps = [none if remap is None else remap.to(none) for remap in map(self._remap, range(len(self._specs)))]
        state = self._spec_buffers()
        state[_ARRAY] = torch.cat(remaps)
        state[_BOUNDS] = torch.tensor([0, *accumulate(map(len, remaps))], device=_CPU)
        if self.weight_initialized:
            state.update(zip(self._row_keys(), self._columns(), strict=True))
        return state

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        if "original_rows_per_table" in given:  # it is FBGEMM's, which has no rows, and more bookkeeping
            return [], given
        rows = self._row_keys()
        return [_ARRAY, _BOUNDS, *(rows if self.weight_initialized else ())], [*self._spec_buffers(), *rows]

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        self._check_spec_buffers(given)
        bounds = given[_BOUNDS].tolist() if {_ARRAY, _BOUNDS} <= given.keys() else []
        ids = given["original_rows_per_table"].tolist() if "original_rows_per_table" in given else []
        if ids and not bounds and ids != [self.bags.tables[table].rows for table in self.feature_table_map]:
            raise CheckpointError("FBGEMM's hash map of pruned rows cannot be read: call set_index_remappings first.")
        found = {}
        for table, key in enumerate(self._row_keys()):
            if key in given:
                values = StoredTensor(given[key]) if isinstance(given[key], RowSource) else given[key]
                found[table] = self._checked_rows(table, range(self._rows[table]), values, 1)
        if found and self.current_device.type == "meta":
            check_assigns(assign)
            self.to_empty(device=next(iter(found.values())).device)
        if bounds:
            self._set_remaps([given[_ARRAY][start:end] for start, end in pairwise(bounds)])
        if found:
            self._assign({table: [values] for table, values in found.items()})


def _padded(width: Any, alignment: int) -> Any:
    return -(-width // alignment) * alignment


def _remapped(stored: QuantizedTable, remap: Tensor | None, device: torch.device) -> QuantizedTable:
    """The table with the same rows, and a checked copy of `remap`."""
    if remap is None or not len(remap):
        if not len(stored.rows):
            return stored
        return replace(stored, table=replace(stored.table, rows=len(stored.rows)), remap=None)
    result = replace(stored, table=replace(stored.table, rows=len(remap)), remap=remap)
    if remap.is_meta:  # as after `to_empty`, no id has a row until the real remapping is loaded
        return replace(result, remap=torch.full(remap.shape, NO_ROW, dtype=torch.int32, device=device))
    result.check_map()
    return replace(result, remap=remap.to(device, torch.int32, copy=True).contiguous())


class _Offloaded:
    """A table in a prefetcher's store. Unlike a `StoredColumn`, it follows the module when its tables are replaced."""

    dtype = torch.uint8

    def __init__(self, bags: QuantizedBags, table: int) -> None:
        self._bags, self._table = bags, table
        self.shape = bags.engine.tables.own_column(table).shape

    def __getitem__(self, rows: Any) -> Tensor:
        return self._bags.engine.tables.own_column(self._table)[rows]

    def __setitem__(self, rows: Any, values: Tensor) -> None:
        with self._bags.engine.lock:
            self._bags.engine.tables.own_column(self._table)[rows] = values
