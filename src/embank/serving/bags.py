"""`QuantizedBags`."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from embank.engine.inputs import checked_ids
from embank.engine.memory import check_has_rows
from embank.errors import BatchError, ConfigError, UsageError
from embank.formats.folder import StrPath
from embank.modules.from_torch import TorchModules
from embank.modules.lookup import check_output_dtype, is_strict
from embank.serving import files, interop
from embank.serving.codec import Ids, check_finite, encode
from embank.serving.module import ServingModule
from embank.serving.placing import place
from embank.serving.prefetcher import Offloading, Prefetcher
from embank.serving.reader import QuantizedReader, Settings
from embank.serving.table import QuantizedTable

Device = torch.device | str | int | None
OutOfRange = Literal["raise", "skip"]


class QuantizedBags(ServingModule):
    """Embedding tables for inference. It takes the batches of `EmbeddingBags` and gives the same layout.

    Get one from `embank.quantize`, `open`, `from_fbgemm` or `from_torch`. The constructor checks and copies rows that
    are already encoded. Any number of threads may look up at once. The output has no gradient.
    """

    def __init__(
        self,
        tables: Iterable[QuantizedTable],
        *,
        device: Device = None,
        out_of_range: OutOfRange = "raise",
        output_dtype: torch.dtype = torch.float32,
        prefetcher: Prefetcher | None = None,
        offload: Iterable[str] | None = None,
    ) -> None:
        settings = settings_with(Settings(True, output_dtype, False), out_of_range, output_dtype)
        super().__init__(_copied(tables, device, settings, prefetcher, offload))

    @classmethod
    def _over(cls, reader: QuantizedReader) -> Self:
        """A module around `reader`, without the constructor's checks and copy."""
        bags = cls.__new__(cls)
        ServingModule.__init__(bags, reader)
        return bags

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
        saved = QuantizedReader(saved.rows, settings_with(saved.settings, out_of_range, output_dtype))
        offloading = Offloading().extended(saved.rows.tables, prefetcher, offload)
        return cls._over(saved.placed(saved.rows.stored, target, offloading))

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
        return cls._over(_copied(tables, device, settings_with(theirs, out_of_range, output_dtype)))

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
        return tuple(one.table.name for one in self.reader.rows.stored if not isinstance(one.rows, Tensor))

    def _place(self, prefetcher: Prefetcher | None, tables: Iterable[str] | None) -> None:
        with self.reader_lock:
            reader, rows = self.reader, self.reader.rows
            offloading = rows.offloading.extended(rows.tables, prefetcher, tables)
            if offloading.prefetcher:
                self.use_reader(reader.placed(rows.stored, rows.device, offloading))
            else:
                rows.offloading = offloading

    def save(self, path: StrPath) -> None:
        """Saves to the folder `path`, atomically. Lookups go on meanwhile, and writes wait."""
        with self.reader_lock:
            if self.device.type == "meta":
                raise UsageError("these tables are on the meta device, so there is nothing to save")
            files.save(path, self.reader.rows.views(), self.reader.settings)

    def verify(self) -> None:
        """Verifies, and so loads, all of an opened file now. No lookup has to wait for that afterwards."""
        self.reader.rows.verify_all()

    def stored(self) -> dict[str, QuantizedTable]:
        """Each table's precision, bytes and id map, by name. The tensors are the module's own memory."""
        return {one.table.name: one for one in self.reader.rows.views()}

    def fbgemm_weights(self) -> list[tuple[Tensor, Tensor | None]]:
        """The rows as FBGEMM's `weight_lists` and `assign_embedding_weights` take them."""
        return [interop.for_fbgemm(one) for one in self.reader.rows.views()]

    def read(self, name: str, ids: Ids) -> Tensor:
        """The float32 values that `ids` of table `name` are served as. An id without a row has zeros."""
        reader = self.reader
        return reader.read(*_located(reader, name, ids))

    def write(self, name: str, ids: Ids, values: Tensor) -> None:
        """Replaces rows in place. A lookup sees all of the new rows or none, and after an error none has changed.

        Args:
            ids: Each must have a row. If a row repeats, its last value counts.
            values: (ids, dim) numbers, or a uint8 tensor of rows that are already encoded.
        """
        with self.reader_lock:
            reader, values = self.reader, torch.as_tensor(values)
            (table, ids), encoded = _located(reader, name, ids), values.dtype == torch.uint8
            stored = reader.rows.stored[table]
            if values.shape != (shape := (len(ids), stored.rows.shape[1] if encoded else stored.table.dim)):
                what = "encoded rows" if encoded else "values"
                raise BatchError(f"table {name!r} needs {what} of shape {shape}, not {tuple(values.shape)}")
            if encoded:
                check_finite(values, stored.precision, name, ids)
            reader.write(table, ids, values if encoded else encode(values, stored.precision, name, ids))

    def close(self) -> None:
        """Closes the prefetcher's store, and frees the tables' memory by moving them to the meta device."""
        self.to("meta")


def settings_with(settings: Settings, out_of_range: str | None, output_dtype: torch.dtype | None) -> Settings:
    """`settings`, overridden by the options that the user gave."""
    strict = settings.strict if out_of_range is None else is_strict(out_of_range)
    check_output_dtype(dtype := settings.output_dtype if output_dtype is None else output_dtype)
    return Settings(strict, dtype, settings.joined)


def _copied(
    tables: Iterable[QuantizedTable],
    device: Device,
    settings: Settings,
    prefetcher: Prefetcher | None = None,
    offload: Iterable[str] | None = None,
) -> QuantizedReader:
    tables = list(tables) if isinstance(tables, Iterable) else []
    if not tables or not all(isinstance(table, QuantizedTable) for table in tables):
        raise ConfigError("tables must be a non-empty list of embank.serving.QuantizedTable: see embank.quantize")
    for table in tables:
        table.check()
    offloading = Offloading().extended([one.table for one in tables], prefetcher, offload)
    return QuantizedReader(
        place(tables, tables[0].rows.device if device is None else torch.device(device), offloading), settings
    )


def _located(reader: QuantizedReader, name: str, ids: Ids) -> tuple[int, Tensor]:
    check_has_rows(reader.rows.device)
    table = reader.rows.tables[index := reader.rows.index(name)]
    return index, checked_ids(table, ids, table.id_limit, reader.rows.device, index in reader.rows.remapped)
