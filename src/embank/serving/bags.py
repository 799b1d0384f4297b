"""`QuantizedBags`, the module that serves."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from embank._util.threads import between_calls, uninterrupted
from embank._util.torch_internals import constant_result, is_exporting
from embank.engine.engine import BatchArrays, Engine
from embank.engine.schema import BatchShape, check_declared
from embank.errors import BatchError, ConfigError, UsageError
from embank.formats.folder import StrPath
from embank.ids import Dynamic
from embank.ids.declarations import declaration_of
from embank.kernels import cpu
from embank.kernels.precisions import PRECISIONS, has_codes
from embank.modules import ops
from embank.modules.base import LookupModule, TorchModules, check_assigns, settings_with
from embank.serving import files, interop
from embank.serving.codec import Ids, check_finite, decode, encode
from embank.serving.placement import Offloading, Prefetcher, blank_like, place, serve_in_place
from embank.serving.table import QuantizedTable, tables_in
from embank.serving.weight_gradient import RefusingGradient
from embank.stores.metadata import chunks
from embank.table import Table
from embank.tables.items import LiveItems
from embank.tables.storage import Location, Settings
from embank.tables.table_set import TableSet
from embank.tables.watched import unwatched

Device = torch.device | str | int | None
OutOfRange = Literal["raise", "skip"]


class Placed(NamedTuple):
    """Tables that are ready to serve. `QuantizedBags` takes them as they are, without its checks and copy."""

    tables: TableSet
    offloading: Offloading = Offloading()


class QuantizedBags(LookupModule):
    """A module of embedding tables for inference. It takes the batches of `EmbeddingBags` and gives the same layout.

    Get one from `embank.quantize`, `open`, `from_fbgemm` or `from_torch`. The constructor checks and copies rows that
    are already encoded. Any number of threads may look up at once. The output has no gradient.

    Example:
        >>> served = embank.quantize(embank.EmbeddingBags([embank.Table("item", 500, 4)]), "int8")
        >>> served(embank.Batch.from_dict({"item": [[1, 2], [5]]})).shape
        torch.Size([2, 4])
    """

    _maps_change = False

    def __init__(
        self,
        tables: Iterable[QuantizedTable] | Placed,
        *,
        device: Device = None,
        out_of_range: OutOfRange = "raise",
        output_dtype: torch.dtype = torch.float32,
        prefetcher: Prefetcher | None = None,
        offload: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(tables, Placed):
            tables = _copied(tables, device, settings_with(Settings(), out_of_range, output_dtype), prefetcher, offload)
        self.offloading, self._served = tables.offloading, _Served(Engine(tables.tables))
        self._connect()

    def _connect(self) -> None:
        self.engine = self._served.engine
        self._key = ops.register(self.engine)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("engine", "_key")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    @classmethod
    def open(
        cls,
        path: StrPath,
        *,
        device: Device = None,
        out_of_range: OutOfRange | None = None,
        output_dtype: torch.dtype | None = None,
        prefetcher: Prefetcher | None = None,
        offload: Iterable[str] | None = None,
    ) -> Self:
        """The module that `save` wrote. Options that are left out are as they were saved.

        On the CPU the rows stay in their memory-mapped file, and each MiB is verified before its first use.

        Raises:
            CheckpointError: The folder is missing or damaged. A later call may raise it too, instead of serving damage.
        """
        saved, target = files.open_mapped(path), torch.get_default_device() if device is None else torch.device(device)
        settings = settings_with(saved.settings, out_of_range, output_dtype)
        offloading = Offloading().extended(saved.declared, prefetcher, offload)
        return cls(Placed(place(tables_in(saved), target, settings, offloading, saved), offloading))

    @classmethod
    def from_fbgemm(
        cls,
        module: nn.Module,
        *,
        features: Sequence[str] | None = None,
        device: Device = None,
        out_of_range: OutOfRange = "raise",
        output_dtype: torch.dtype | None = None,
    ) -> Self:
        """A copy of an `IntNBitTableBatchedEmbeddingBagsCodegen`, which gives the same output for the same arrays."""
        tables, theirs = interop.from_fbgemm(module, features, output_dtype)
        return cls(_copied(tables, device, settings_with(theirs, out_of_range, output_dtype)))

    @classmethod
    def from_torch(cls, modules: TorchModules, **options: Any) -> Self:
        """A copy of `torch.ao.nn.quantized` embedding modules, given by name. A list's are named "0", "1" and so on."""
        return cls(interop.from_torch(modules), **options)

    def register_prefetcher(self, prefetcher: Prefetcher, tables: Iterable[str] | None = None) -> None:
        """Serves `tables` from the prefetcher's store, and frees their memory. Lookups go on meanwhile.

        A store that holds the same rows already is adopted. After an error, the module is as it was.

        Args:
            tables: Names, which add to those given before. As long as none were ever given, all tables move.
        """
        if prefetcher is None:
            raise ConfigError("expected an embank.Prefetcher(store), not None")
        self._place(prefetcher, tables)

    def offload(self, tables: Iterable[str]) -> None:
        """Names tables for the prefetcher. They move now if there is one, or else when one is registered."""
        if tables is None:
            raise ConfigError("the tables to offload must be a list of names, not None")
        self._place(None, tables)

    @property
    def offloaded(self) -> tuple[str, ...]:
        """The tables that are not in memory."""
        return tuple(one.table.name for one in tables_in(self.engine.tables) if not isinstance(one.rows, Tensor))

    @between_calls
    def _place(self, prefetcher: Prefetcher | None, names: Iterable[str] | None) -> None:
        with self.engine.lock:
            offloading = self.offloading.extended(self.tables, prefetcher, names)
            if offloading.prefetcher:
                self._replace(tables_in(self.engine.tables), self.device, offloading)
            self.offloading = offloading

    def _replace(self, sources: Sequence[QuantizedTable], device: torch.device, offloading: Offloading) -> None:
        """New memory takes the place of the old, so lookups go on meanwhile and never see a mixture."""
        current = self.engine.tables
        self.engine.use(place(sources, device, current.settings, offloading, current))

    def _look_up(self, shape: BatchShape, arrays: BatchArrays) -> Tensor:
        engine, (ids, offsets, weights, inverse) = self.engine, arrays
        if weights is not None and weights.requires_grad and torch.is_grad_enabled() and not is_exporting():
            out = self._look_up(shape, (ids, offsets, weights.detach(), inverse))
            return RefusingGradient.apply(out, weights)
        if not torch.compiler.is_compiling():
            return engine.forward(shape, arrays)[0]
        arrays = ids, offsets, None if weights is None else weights.detach(), inverse
        call = *arrays, shape.packed(), engine.schema.result_shape(shape, ids), self._output_dtype
        if not is_exporting():
            return torch.ops.embank.serve(self._key, *call)
        self._served.refuse_offloaded("exported")
        tensors = []
        for number, table in enumerate(self.tables):
            if self._maps_change and isinstance(table.ids, Dynamic):  # the program would have an index of its own
                raise UsageError(f"table {table.name!r} is dynamic, so a replica cannot be exported: use save and open")
            index = engine.tables.index(number)
            tensors += [engine.tables.own_column(number), *(index.served_arrays().values() if index else ())]
        return torch.ops.embank.serve_rows(tensors, self._served.verified_description(), *call)

    @between_calls
    def save(self, path: StrPath) -> None:
        """Saves to the folder `path`, atomically. Lookups go on meanwhile, and writes wait."""
        with self.engine.lock:
            if self.device.type == "meta":
                raise UsageError("these tables are on the meta device, so there is nothing to save")
            files.save(path, tables_in(self.engine.tables, for_user=True), self.engine.tables.settings)

    def verify(self) -> None:
        """Verifies, and so loads, all of an opened file now. No lookup has to wait for that afterwards."""
        self.engine.tables.verify_all()

    def stored(self) -> dict[str, QuantizedTable]:
        """Each table's precision, bytes and id map, by name. The tensors are the module's own memory."""
        return {one.table.name: one for one in tables_in(self.engine.tables, for_user=True)}

    def fbgemm_weights(self) -> list[tuple[Tensor, Tensor | None]]:
        """The rows as FBGEMM's `weight_lists` and `assign_embedding_weights` take them."""
        return [interop.for_fbgemm(one) for one in tables_in(self.engine.tables, for_user=True)]

    @uninterrupted
    def read(self, name: str, ids: Ids) -> Tensor:
        """The float32 values that `ids` of table `name` are served as. An id without a row has zeros."""
        with self.engine.lookup_lock:
            tables = self.engine.tables
            rows = tables.read(table := tables.number(name), ids)
        return _decoded(tables, table, rows)

    def _chunks(self, name: str, size: int, copy: bool) -> Iterator[tuple[Tensor, Tensor]]:
        # Half, so that a decoded chunk is still in cache when it is used.
        return iter(LiveItems(lambda: self.engine.tables, name, size // 2, copy, _decoded))

    @uninterrupted
    def write(self, name: str, ids: Ids, values: Tensor) -> None:
        """Replaces rows in place. A lookup sees all of the new rows or none, and after an error none has changed.

        Args:
            ids: Each must have a row. If a row repeats, its last value counts.
            values: (ids, dim) numbers, or a uint8 tensor of rows that are already encoded.
        """
        with self.engine.lock:
            tables, values = self.engine.tables, torch.as_tensor(values)
            ids, is_encoded = tables.checked_ids(table := tables.number(name), ids), values.dtype == torch.uint8
            storage = tables.storage(table)
            if values.shape != (shape := (len(ids), storage.weight.shape[1] if is_encoded else storage.table.dim)):
                what = "encoded rows" if is_encoded else "values"
                raise BatchError(f"table {name!r} needs {what} of shape {shape}, not {tuple(values.shape)}")
            precision = PRECISIONS[storage.precision]
            if is_encoded:
                check_finite(values, precision, name, ids)
            tables.write(table, ids, values if is_encoded else encode(values, precision, name, ids))

    def close(self) -> None:
        """Closes the prefetcher's store, and frees the tables' memory by moving them to the meta device."""
        self.to("meta")

    def extra_repr(self) -> str:
        return "\n".join(
            f"{t.table.name}: {len(t.rows)}{'' if t.remap is None else f' of {t.table.rows}'} x {t.table.dim}, "
            f"{t.precision}, {t.table.poolings}{f', {t.kind}' if t.table.ids else ''}"
            f"{'' if isinstance(t.rows, Tensor) else ', offloaded'}"
            for t in tables_in(self.engine.tables)
        )

    def _move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        """A new dtype is the output's: rows keep their precision."""
        tables = self.engine.tables
        if device != tables.device:
            tables.synchronize()
            if tables.device.type == "meta":
                self.engine.use(blank_like(tables_in(tables), device, tables.settings))
            else:
                self._replace(tables_in(tables), device, self.offloading)
        self.engine.set_output_dtype(dtypes[self._output_dtype])

    def _state(self, keep_vars: bool) -> dict[str, Any]:
        tables, state = self.engine.tables, dict[str, Any]()
        for number, one in enumerate(tables_in(tables, for_user=True)):
            rows, *arrays = one.tensors.items()
            state.update([rows], **(tables.live_map(number, dict(arrays)) if arrays else {}))
        return state

    def _state_keys(self, given: Collection[str]) -> tuple[Collection[str], Collection[str]]:
        return [key for one in tables_in(self.engine.tables) for key in one.tensors], ()

    def _load_state(self, given: dict[str, Any], prefix: str, assign: bool) -> None:
        with self.engine.lock:
            own = tables_in(self.engine.tables)
            if any(key in given for one in own for key in one.tensors):
                self._load(own, [_loaded(one, given) for one in own], assign)

    def _load(self, own: list[QuantizedTable], given: list[QuantizedTable], assign: bool) -> None:
        device = self.device
        if device.type == "meta":
            check_assigns(assign)
            device = given[0].rows.device
        for new, old in zip(given, own, strict=True):
            if new is not old:
                new.check()
        self._replace(given, device, self.offloading)


class _Served:
    """A module's engine, with what copying, pickling and exporting it take."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._pickled: list[QuantizedTable] = []

    def refuse_offloaded(self, what: str) -> None:
        tables = self.engine.tables
        for number, table in enumerate(tables.declared):
            if tables.storage(number).location is Location.STORE:
                raise UsageError(
                    f"table {table.name!r} is not in memory, so its module cannot be {what}: use save and open"
                )

    @constant_result  # on a method, because torch 2.10 cannot pass an engine to such a function
    def verified_description(self) -> str:
        """Verifies all rows, and describes the tables for an exported program."""
        self.engine.tables.verify_all()
        formats = [
            [t.table.rows, t.table.dim, t.precision, t.table.ids and t.table.ids.describe(t.table.rows), list(t.parts)]
            for t in tables_in(self.engine.tables)
        ]
        return ops.encode_description(self.engine.tables, formats=formats)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Served":
        self.refuse_offloaded("copied")
        with self.engine.lookup_lock:
            tables = self.engine.tables
            return _restore(tables_in(tables, for_user=True), tables.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        self.refuse_offloaded("pickled")
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = tables_in(self.engine.tables, for_user=True)
        return _restore, (self._pickled, self.engine.tables.settings)


def _decoded(tables: TableSet, table: int, rows: Tensor) -> Tensor:
    dim, precision = tables.declared[table].dim, PRECISIONS[tables.storage(table).precision]
    if rows.is_cpu and has_codes(code := tables.storage(table).precision):
        cpu.decode_rows(rows.contiguous(), code, values := tables.new_result((len(rows), dim), torch.float32))
        return values
    if len(spans := list(chunks(len(rows), 16 * dim))) == 1:  # small, so that their temporaries stay in cache
        return decode(rows, dim, precision)
    values = tables.new_result((len(rows), dim), torch.float32)
    for span in spans:
        values[span] = decode(rows[span], dim, precision)
    return values


def _restore(sources: list[QuantizedTable], settings: Settings) -> _Served:
    return _Served(Engine(place(sources, sources[0].rows.device, settings, Offloading())))


def _exported_tables(tensors: list[Tensor], description: dict[str, Any], settings: Settings) -> TableSet:
    sources, rest = [], iter(tensors)
    for (name, features), listed in zip(description["tables"], description["formats"], strict=True):
        rows, dim, precision, ids, parts = listed
        padding_id = description["padding_ids"].get(name)
        table = Table(name, rows, dim, features=features, ids=ids and declaration_of(ids), padding_id=padding_id)
        sources.append(QuantizedTable(table, precision, **{part: next(rest) for part in parts}))
    return serve_in_place(sources, tensors[0].device, settings)


ops.define_exported("embank::serve_rows", _exported_tables)


def _copied(
    tables: Iterable[QuantizedTable],
    device: Device,
    settings: Settings,
    prefetcher: Prefetcher | None = None,
    offload: Iterable[str] | None = None,
) -> Placed:
    tables = list(tables) if isinstance(tables, Iterable) else []
    if not tables or not all(isinstance(table, QuantizedTable) for table in tables):
        raise ConfigError("tables must be a non-empty list of embank.serving.QuantizedTable: see embank.quantize")
    check_declared([one.table for one in tables])
    for table in tables:
        table.check()
    offloading = Offloading().extended([one.table for one in tables], prefetcher, offload)
    target = tables[0].rows.device if device is None else torch.device(device)
    return Placed(place(tables, target, settings, offloading), offloading)


def _loaded(own: QuantizedTable, given: dict[str, Any]) -> QuantizedTable:
    """The table as a state dict has it. If it does not, the table stays as it is."""
    found = [unwatched(given[key]) for key in own.tensors if key in given]
    if found and len(found) < len(own.tensors):
        raise ConfigError(f"{' and '.join(own.tensors)} must be loaded together.")
    return own.over(found) if found else own
