"""Where one table's columns live, and the kernels that are bound to those addresses."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.cache.caches import CacheSet
from embank.errors import PretrainedFileError, UsageError
from embank.ids.index import IdIndex
from embank.ids.trainable import TrainableIdIndex
from embank.init import Constant
from embank.kernels import Backend, Kernels, Updater, allocate
from embank.kernels.arrays import TABLE, Problem
from embank.kernels.precisions import FP32
from embank.kernels.rng import table_key
from embank.kernels.rules import LAST_STEP, Program, Rule, initializer
from embank.stores import Host
from embank.stores.metadata import WEIGHT, Field, InitSpec, fresh_state, width_of
from embank.table import Table
from embank.tables.padding import describe_padding
from embank.tables.row_source import FirstRows, StoreRows

ON_META = "these tables are on the meta device: call module.to_empty(device=...) first"

_MAX_UPDATERS = 256


class Settings(NamedTuple):
    """A module's options, apart from its tables.

    Attributes:
        strict: Whether a bad id is an error. If not, it is skipped and counted.
        sequence_output: Whether the output is that of `Embeddings`: one matrix with a row for each id.
    """

    strict: bool = True
    output_dtype: torch.dtype = torch.float32
    sequence_output: bool = False


class Location(Enum):
    DEVICE = auto()  # the compute device's own memory
    FILE = auto()  # a file that is mapped into it
    HOST = auto()  # pinned host memory that a GPU reads, with or without a cache
    STORE = auto()  # a store, behind a cache


@dataclass(eq=False)
class Update:
    """How an optimizer's group trains some tables of one module.

    Attributes:
        options: The rule's options as float64, on the tables' device, where a CUDA graph can follow them.
        optimizer: Its optimizer, and `kind` the name of that one's class.
        in_backward: If each backward pass ends in a step: a call that first brings the options up to date.
        retired: The state of tables that a newer optimizer took over. It lasts as long as the older one.
    """

    rule: Rule
    options: Tensor
    optimizer: weakref.ref[Any]
    kind: str
    in_backward: Callable[[], None] | None = None
    stochastic_rounding: bool = True
    retired: dict[int, dict[str, Any]] = field(default_factory=dict)


class ColumnRequest(NamedTuple):
    """A column that needs memory, on the device or else pinned on the host."""

    table: Table
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool


Allocator = Callable[[Backend | None, Sequence[ColumnRequest]], list[Tensor]]


def allocate_columns(backend: Backend | None, requests: Sequence[ColumnRequest]) -> list[Tensor]:
    """The default `Allocator`. Without a back end, the columns are on the meta device."""
    memory = {
        on_host: iter(allocate(backend, [(r.shape, r.dtype) for r in requests if r.on_host == on_host], on_host))
        for on_host in (False, True)
    }
    return [next(memory[request.on_host]) for request in requests]


@dataclass(eq=False)
class TableStorage:
    """One table's columns, all in one `location`: its weights, and its optimizer's state by name.

    Attributes:
        precision: Of the weights, as an index into `PRECISIONS`. A quantized table's weights are uint8.
        index: From ids to rows, if the table has an id map.
        seed: Keys the rounding noise, and the first values unless there is an `init_key`.
        init_key: Keys the first values, if the module was given no seed. A store's own key comes before it.
        initials: The first value of each state.
        resumable: Whether its next optimizer may go on from the state that its store has.
        is_loaded: Whether its rows came from a state dict or a checkpoint.
        changed: While changes are recorded, a byte per row that an update sets. In a store, the cache has those.
        checksum: That of the file which the weights are mapped from, until they may have changed.
    """

    table: Table
    location: Location
    weight: Tensor | StoreRows
    precision: int
    index: IdIndex | None = None
    seed: int = 0
    init_key: int | None = None
    state: dict[str, Tensor | StoreRows] = field(default_factory=dict)
    initials: dict[str, float] = field(default_factory=dict)
    update: Update | None = None
    resumable: bool = True
    is_loaded: bool = False
    changed: Tensor | None = None
    checksum: str | None = None

    @property
    def is_quantized(self) -> bool:
        return self.weight.dtype == torch.uint8

    @property
    def is_mapped(self) -> bool:
        """Whether some id is not its row's number."""
        return self.index is not None or self.table.padding_id is not None

    @property
    def has_moving_ids(self) -> bool:
        """Whether training decides which id a row has."""
        return isinstance(self.index, TrainableIdIndex)

    @property
    def in_store(self) -> StoreRows:
        assert isinstance(self.weight, StoreRows)
        return self.weight

    @cached_property
    def init(self) -> InitSpec:
        is_stores = self.init_key is not None and self.location is Location.STORE
        return InitSpec.of(self.table, self.seed, self.in_store.stored.init.key if is_stores else self.init_key)

    def has_own_rows(self) -> bool:
        """Whether its store has had a step or a write. The zeros that a frozen row starts with do not count."""
        store, stored, frozen = self.in_store.store, self.in_store.stored, getattr(self.table, "frozen_row", -1)
        return bool(stored.step) or any((rows != frozen).any() for rows in store.written(stored))

    def reseed(self, seed: int, init_key: int | None) -> None:
        self.seed, self.init_key = seed, init_key
        vars(self).pop("init", None)

    def column(self, name: str) -> Tensor | StoreRows:
        return self.weight if name == WEIGHT else self.state[name]

    def used_columns(self) -> dict[str, Any]:
        """The weights and the state that the current rule uses, in the order that kernels expect."""
        names = [column.name for column in self.update.rule.columns[1:]] if self.update else []
        return {WEIGHT: self.weight, **{name: self.state[name] for name in names}}

    def program(self) -> Program | None:
        """Its update, as the kernels take it."""
        if self.update is None:
            return None
        if self.update.stochastic_rounding:
            return self.update.rule.program(self.precision)
        # An fp32 program has no rounding, so a narrower store takes the nearest value.
        return self.update.rule.program(FP32)._replace(dtype=self.precision)

    def describe(self, record: np.void) -> None:
        """Fills in a `TABLE` record, but for what a cache or an id map adds."""
        table, arrays = self.table, [array for array in self.used_columns().values() if isinstance(array, Tensor)]
        record["rows"], record["dim"], record["dtype"] = len(self.weight), table.dim, self.precision
        describe_padding(table, record)
        record["columns"][: len(arrays)] = [array.data_ptr() for array in arrays]
        record["strides"][: len(arrays)] = [math.prod(array.shape[1:]) * array.itemsize for array in arrays]
        if not self.is_quantized:
            first_id, id_step = table.numbering
            record["key"] = table_key(self.seed, table.name)
            record["first_id"], record["id_gap"] = first_id, id_step - 1
            record["options"] = self.update.options.data_ptr() if self.update else 0
            record["changed"] = 0 if self.changed is None else self.changed.data_ptr()

    def fill(self, backend: Backend, device: torch.device, first: int = 0) -> None:
        """Gives weights that are in memory their first values, from row `first` on."""
        assert isinstance(self.weight, Tensor)
        if not len(rows := self.weight[first:]):
            return
        if self.init.file:
            return FirstRows(self.init, first, len(rows)).copy_into(rows)
        if self.table.init == Constant() and math.copysign(1, self.init.values[0]) > 0:
            rows.zero_()  # which needs no kernel to be compiled
            return
        rule, values = initializer(self.table.init)
        record, options = np.zeros(1, TABLE), torch.tensor(values, dtype=torch.float64, device=device)
        self.describe(record[0])
        record["key"], record["options"] = self.init.key, options.data_ptr()
        record["rows"], record["columns"][0, 0] = len(rows), rows.data_ptr()
        record["first_id"] += first * self.table.numbering[1]
        backend.fill(record, rule.program(self.precision))

    # Whole rows as bytes, with all columns side by side

    def tensors(self) -> dict[str, Any]:
        """The columns of a table in memory, in that order."""
        return {name: self.column(name) for name in (WEIGHT, *sorted(self.state))}

    @property
    def width(self) -> int:
        if isinstance(self.weight, StoreRows):
            return width_of(self.weight.stored.fields)
        return sum(column[0].nbytes for column in self.tensors().values())

    def first_rows(self, ids: np.ndarray, init: InitSpec | None = None) -> np.ndarray:
        """The ids' first weights, by `init` or else its own, and a fresh optimizer state."""
        if isinstance(self.weight, StoreRows):
            state = fresh_state(self.weight.stored.fields)
        else:
            _, *columns = self.tensors().items()
            initials = np.array([self.initials[name] for name, _ in columns], np.float32)
            state = initials.repeat([column[0].numel() for _, column in columns]).view(np.uint8)
        weights = (init or self.init).weights(ids)
        return np.concatenate([weights, np.broadcast_to(state, (len(ids), len(state)))], axis=1)

    def by_column(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Each column of a table in memory, and its values in these whole rows, on its device."""
        for column in self.tensors().values():
            own, rows = np.hsplit(rows, [column[0].nbytes])
            yield column, torch.from_numpy(own.copy()).view(column.dtype).view(-1, *column.shape[1:]).to(column.device)

    # In a store

    def lay_out(self, update: Update) -> int | None:
        """Gives its store the columns of `update`. If that is a new one, returns the count of steps to go on from."""
        stored, step = self.in_store.stored, None
        kept = stored.fields
        if self.update is not update:
            if not self.resumable or stored.optimizer != update.kind:
                stored.step, kept = 0, kept[:1]
            stored.optimizer, step, self.resumable = update.kind, stored.step, False
        state = [Field(c.name, 4 if c.per_row else 4 * self.table.dim, c.initial) for c in update.rule.columns[1:]]
        kept = tuple(old for old in kept if all(new.name != old.name or new.size == old.size for new in state))
        kept = tuple(old for old in kept if old.name != LAST_STEP or update.rule.counts_idle_steps)
        added = [new for new in state if all(new.name != old.name for old in kept)]
        self.in_store.store.lay_out(stored, (*kept, *added), frozenset(str(new.name) for new in added))
        return step

    def restart_in_store(self, name: str, start: InitSpec | float) -> None:
        """Has every row of one column read as `start` until it is written again. No cache may hold the table."""
        store, stored = self.in_store.store, self.in_store.stored
        if isinstance(start, InitSpec):
            if problem := self.init.other_file(start):  # the store would no longer open as it is declared
                raise PretrainedFileError(f"{self.table.name!r} cannot load that table, as {problem}: use warm_start")
            if start.file:
                start.file.open()
            store.reinitialize(stored, start)
            vars(self).pop("init", None)
        else:
            fields = tuple(one._replace(initial=start) if one.name == name else one for one in stored.fields)
            store.lay_out(stored, fields, frozenset([name]))
            store.changed = True


class KernelCache(dict[torch.dtype, Kernels]):
    """The kernels over some tables, by output dtype, each bound at first use.

    It is valid until a column, a cache or an update rule changes. Then its `TableSet` makes a new one.

    Attributes:
        updaters: What `updater` has made, by the tables that it updates.
        reinitializer: What `IdMapTrainer` has bound to these addresses.
    """

    def __init__(
        self,
        storages: Sequence[TableStorage],
        backend: Backend | None,
        caches: CacheSet | None,
        steps: Tensor,
        settings: Settings,
    ) -> None:
        self._storages, self._backend, self._caches, self._steps = storages, backend, caches, steps
        self._settings = settings
        self.updaters: dict[frozenset[int], Updater] = {}
        self.reinitializer: Callable[[], object] | None = None

    def __missing__(self, dtype: torch.dtype) -> Kernels:
        if self._backend is None:
            raise UsageError(ON_META)
        caches = self._caches.built() if self._caches else []
        with self._caches.memory_lock if self._caches else contextlib.nullcontext():
            # The kernels keep this alive, so that a saved batch never points to freed memory.
            memory = [(one.weight, one.index, one.changed) for one in self._storages], [c.memory() for c in caches]
            on_bad_id = Problem.ID if self._settings.strict else None
            kernels = self[dtype] = self._backend.bind(self.records(), dtype, on_bad_id, memory)
        return kernels

    @property
    def default(self) -> Kernels:
        """Those for the module's own output dtype. They also serve all work that has no output."""
        return self[self._settings.output_dtype]

    def updater(self, tables: frozenset[int]) -> Updater:
        if (updater := self.updaters.get(tables)) is None:
            programs = [one.program() if table in tables else None for table, one in enumerate(self._storages)]
            if len(self.updaters) >= _MAX_UPDATERS:
                self.updaters.clear()
            updater = self.updaters[tables] = self.default.updater(programs)
        return updater

    def records(self) -> np.ndarray:
        """A `TABLE` record for each table."""
        records = np.zeros(len(self._storages), TABLE)
        is_mapped = any(storage.is_mapped for storage in self._storages)
        for table, (storage, record) in enumerate(zip(self._storages, records, strict=True)):
            storage.describe(record)
            for cache in self._caches.built() if self._caches else ():
                cache.describe(table, record, list(storage.used_columns()))
            if not storage.is_quantized:
                record["step"] = self._steps.data_ptr() + 8 * table
            if is_mapped:  # then every table's ids pass through `rows_of`
                record["id_space"] = storage.table.rows
            if storage.index:
                storage.index.describe(record)
        return records


def has_external_store(table: Table) -> bool:
    """Whether its rows are in any store but `Host`. Such a store stays open when the module moves."""
    return not isinstance(table.storage, Host | None)


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that nothing a caller does can move the original."""
    return tensor if tensor.is_meta else torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
