"""An adapter over `QuantizedBags`: when its memory appears, where its tables are, and its state dict."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from embank.compat.fbgemm import encoded
from embank.compat.fbgemm.arguments import Arguments, refuse
from embank.compat.fbgemm.base import Adapter
from embank.compat.fbgemm.buffers import dim_offsets
from embank.compat.fbgemm.enums import EmbeddingLocation, SparseType, member
from embank.compat.fbgemm.state import DescribedState
from embank.compat.fbgemm.tables import MANAGED, cache_for, declare, device_of, fields_of, locations_of
from embank.compat.fbgemm.views import StoredTensor
from embank.errors import CheckpointError, UsageError
from embank.kernels.precisions import PRECISIONS
from embank.serving import Prefetcher, QuantizedBags
from embank.serving.codec import check_finite, width_of
from embank.serving.placement import Offloading
from embank.serving.table import tables_in
from embank.stores import Host
from embank.tables.row_source import RowSource
from embank.tables.storage import Settings

_ARRAY, _BOUNDS = "index_remappings_array", "index_remappings_array_offsets"


class Served(Adapter, DescribedState):
    """Until its weights are initialized, `bags` is on the meta device.

    While it is there, `_device`, `_remaps` and `_offloading` keep what the real tables will be built with.
    """

    bags: QuantizedBags

    def __init__(self, arguments: Arguments) -> None:
        specs = arguments.embedding_specs
        names, rows, dims, kinds, places = fields_of(specs, "name", "rows", "dim", "type", "location")
        super().__init__(arguments, dims)
        self._device = device_of(arguments.device)
        self._kinds = [member(SparseType, "a type in embedding_specs", kind) for kind in kinds]
        if others := [kind for kind in self._kinds if kind.value not in PRECISIONS]:
            refuse("embedding_specs", others[0], f"a table can be {', '.join(PRECISIONS).upper()}")
        self._declared = declare(arguments, names, rows, dims)
        self._remaps: list[Tensor | None] = [None] * len(rows)
        self.feature_names, self.weight_initialized = list(names), False
        self._hold(self._blank(torch.device("meta"), arguments.dtype("output_dtype"), Offloading()))

        # A CPU reads MANAGED tables where they lie. A GPU serves from host memory only through a cache.
        locations = [] if arguments.enforce_hbm else locations_of(places, self._device)
        cached = [n for n, location in enumerate(locations) if location == EmbeddingLocation.MANAGED_CACHING]
        managed = cached if self._device.type == "cpu" else [n for n, one in enumerate(locations) if one in MANAGED]
        sizes = [(rows[n], width_of(dims[n], self._kinds[n].value)) for n in cached]
        self._offloading = Offloading()
        if managed:
            self._offload(Prefetcher(Host(), cache_for(arguments, sizes, self._device)), managed)

    def __getattr__(self, name: str) -> Any:
        """The entries of the state dict, which torch.distributed.checkpoint looks up as attributes."""
        if name in ("rows_per_table", "weights_tys"):
            return self._description()[name]
        if (name in (_ARRAY, _BOUNDS) or name.startswith("rows_")) and name in (saved := self._saved(False)):
            return saved[name]
        return super().__getattr__(name)

    def _blank(self, device: torch.device, dtype: torch.dtype, offloading: Offloading) -> QuantizedBags:
        settings, precisions = Settings(self._strict, dtype, self.is_nobag), [kind.value for kind in self._kinds]
        return encoded.blank(self._declared, precisions, device, settings, offloading)

    @property
    def current_device(self) -> torch.device:
        return self.bags.device if self.weight_initialized else self._device

    def initialize_weights(self) -> None:
        """Gives the tables their memory, full of zeros, unless they have it."""
        if not self.weight_initialized:
            self._build()

    def _build(self) -> None:
        bags = self._blank(self._device, self.bags.engine.tables.settings.output_dtype, self._offloading)
        if any(remap is not None for remap in self._remaps):
            encoded.set_remaps(bags, self._remaps)
        self._hold(bags)
        self.weight_initialized = True
        if self._has_memory:
            self._remaps = [None] * len(self.dims)

    @property
    def _has_memory(self) -> bool:
        return self.bags.device.type != "meta"

    def _check_initialized(self) -> None:
        if not self.weight_initialized:
            raise UsageError("the tables have no weights yet: call initialize_weights() or assign_embedding_weights()")

    def _set_remaps(self, remaps: Sequence[Tensor | None]) -> None:
        encoded.set_remaps(self.bags, remaps)
        if not self._has_memory:
            self._remaps = [None if remap is None else remap.clone() for remap in remaps]

    def _offload(self, prefetcher: Prefetcher | None, tables: Iterable[int | str] | None) -> None:
        names: Any = tables
        if isinstance(tables, Iterable) and not isinstance(tables, str):
            by_number: dict[Any, str] = {number: table.name for number, table in enumerate(self.bags.tables)}
            names = [by_number.get(table, table) for table in tables]
        if self.weight_initialized:
            self.bags._place(prefetcher, names)
        self._offloading = self._offloading.extended(self.bags.tables, prefetcher, names)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._has_memory:
            self.bags._apply(fn)
            if not self._has_memory:
                self._remaps = [one.remap for one in tables_in(self.bags.engine.tables)]
        else:
            example = fn(
                torch.empty(1, dtype=self.bags.engine.tables.settings.output_dtype, device=self.current_device)
            )
            self.bags.to(example.dtype)
            self._device = example.device
            if self.weight_initialized:
                self._build()
        return self

    def close(self) -> None:
        """Closes the prefetcher's store, and frees the tables."""
        self.to("meta")

    def _current_remaps(self) -> list[Tensor | None]:
        return [one.remap for one in tables_in(self.bags.engine.tables)] if self.weight_initialized else [*self._remaps]

    def _description(self) -> dict[str, Tensor]:
        tables = self.feature_table_map
        return {
            "D_offsets": dim_offsets(self._feature_dims),
            "rows_per_table": torch.tensor([self._declared[table]["rows"] for table in tables], device="cpu"),
            "weights_tys": torch.tensor([self._kinds[t].as_int() for t in tables], dtype=torch.uint8, device="cpu"),
        }

    def _saved(self, keep_vars: bool) -> dict[str, Any]:
        none = torch.empty(0, dtype=torch.int32, device=self.current_device)
        remaps = [none if remap is None else remap.to(none) for remap in self._current_remaps()]
        own = {_ARRAY: torch.cat(remaps), _BOUNDS: torch.tensor([0, *accumulate(map(len, remaps))], device="cpu")}
        stored = self.bags.stored().values() if self.weight_initialized else ()
        return {**own, **{key: one.rows for key, one in zip(self._row_keys(), stored, strict=False)}}

    def _row_keys(self) -> list[str]:
        return [f"rows_{table}" for table in range(len(self.dims))]

    def _keys(self, given: Collection[str]) -> tuple[list[str], list[str]]:
        if "original_rows_per_table" in given:  # it is FBGEMM's, which has no rows, and more bookkeeping
            return [], list(given)
        rows = self._row_keys()
        return [_ARRAY, _BOUNDS, *(rows if self.weight_initialized else ())], rows

    def _load(self, given: dict[str, Any], assign: bool) -> None:
        bounds = given[_BOUNDS].tolist() if {_ARRAY, _BOUNDS} <= given.keys() else []
        ids = given["original_rows_per_table"].tolist() if "original_rows_per_table" in given else []
        if ids and not bounds and ids != [self.bags.tables[table].rows for table in self.feature_table_map]:
            raise CheckpointError("FBGEMM's hash map of pruned rows cannot be read: call set_index_remappings first.")
        found = {table: given[key] for table, key in enumerate(self._row_keys()) if key in given}
        found = {table: StoredTensor(one) if isinstance(one, RowSource) else one for table, one in found.items()}
        for table, rows in found.items():
            stored = tables_in(self.bags.engine.tables)[table]
            encoded.unpadded(stored, rows, len(stored.rows), 1)
            check_finite(rows, stored.precision, stored.table.name, range(len(rows)))
        if found and self.current_device.type == "meta":
            self._leave_meta(assign, next(iter(found.values())).device)
        if bounds:
            self._set_remaps([given[_ARRAY][start:end] for start, end in pairwise(bounds)])
        if found:
            self.initialize_weights()
            encoded.assign(self.bags, {table: [rows] for table, rows in found.items()})
