"""Indexes from ids to rows. Serving needs only these, and training builds on them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from embank.batch import as_indices
from embank.errors import BatchError, IdError, UsageError
from embank.kernels import Backend, Kernels, allocate, backend_for, resolved
from embank.kernels.arrays import (
    ANY_ID,
    DYNAMIC,
    FREE,
    HASHED,
    MAP,
    MAX_IDS,
    NO_ROW,
    PRUNED,
    SEGMENT,
    TABLE,
    UNPOOLED,
    USED,
    Layout,
)

MAX_INT32 = 2**31 - 1

Device = torch.device | str | int
State = Mapping[str, Tensor]

_FIELDS = {name: position for position, name in enumerate(MAP.names or ())}


class IdIndex:
    """Maps one table's ids to its rows, and knows the id of each row. Nothing may look up while it is changed.

    Attributes:
        description: The map's kind and sizes, from `IdMap.describe`.
        id_space: Ids are below it, or else it is None and they may be any int64.
    """

    _kind: ClassVar[int]

    def __init__(self, description: dict[str, Any], device: Device, backend: Backend | None) -> None:
        self.description, self.rows, self.id_space = description, description["rows"], description["id_space"]
        self.device = resolved(device)
        self._backend = backend or (None if self.device.type == "meta" else backend_for(self.device, 1))
        self._arrays: list[Tensor] = []
        self._record = self._new(len(_FIELDS), torch.int64).zero_()
        self._set(kind=self._kind, rows=self.rows)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    @property
    def label(self) -> str:
        """Its kind and version as a state dict's keys have them, such as "dynamic_v1"."""
        return label_of(self.description)

    def describe(self, record: np.void) -> None:
        """Points a `TABLE` record at this index, which must then outlive it. Its addresses never change."""
        record["id_space"], record["map"] = self.id_space or ANY_ID, self._record.data_ptr()

    def find(self, ids: Any) -> Tensor:
        """Each id's row as int64: -1 if it has none, and -2 if it is outside the id space."""
        return self._kernels.rows_of(*self._as_batch(ids), check=False)

    def row_ids(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        """For a slice or an array of rows: the int64 id of each or 0, and whether it has one.

        That is as of the last step, so another thread may ask during a forward pass. `latest` adds what came since.
        """
        raise NotImplementedError

    def assign(self, rows: Any, ids: Any, used: Any) -> None:
        """Gives distinct `rows` the ids that `row_ids` reported of another index."""
        rows, ids = (as_indices(*named).to(self.device, torch.int64) for named in (("rows", rows), ("ids", ids)))
        used = torch.as_tensor(used).to(self.device, torch.bool)
        if not rows.shape == ids.shape == used.shape:
            raise BatchError(f"{len(rows)} rows need as many ids and flags, not {len(ids)} and {used.numel()}")
        check_inside(rows, self.rows, "the map's rows")
        check_inside(ids[used], self.id_space, "the id space")
        before, was_used = self.row_ids(rows, latest=True)
        changed = (used != was_used) | (used & (ids != before))
        self._free(rows[changed & was_used])
        self._give(rows[changed & used], ids[changed & used])

    def served_arrays(self) -> dict[str, Tensor]:
        """The arrays that `ids.state.served_index` built it over, by their names in a `QuantizedTable`."""
        return {}

    def state(self) -> dict[str, Tensor]:
        """Its arrays, by their names in a training module's state dict. The large ones are not copies."""
        return {"rows": torch.tensor([self.rows], device=self.device)}

    def flaw_in(self, state: State) -> str | None:
        """Why `state`, whose shapes and dtypes fit, cannot be loaded."""
        return None

    def load(self, state: State) -> None:
        """Takes the values of `state`, which may share memory with this index."""

    def reset(self) -> None:
        """Makes it as it was when it was built."""

    def _free(self, rows: Tensor) -> None:
        """Takes rows from their ids."""

    def _give(self, rows: Tensor, ids: Tensor) -> None:
        """Gives free rows to `ids`."""

    def _new(self, size: int, dtype: torch.dtype) -> Tensor:
        (array,) = allocate(self._backend, [((size,), dtype)])
        self._arrays.append(array)
        return array

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[_FIELDS[name]].fill_(value)

    def _get(self, *names: str) -> list[int]:
        """Fields of its `MAP` record. It waits for a GPU."""
        words = self._record.tolist() if self._backend else [0] * len(_FIELDS)
        return [words[_FIELDS[name]] for name in names]

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError("this id map is on the meta device: call module.to_empty(device=...) first")
        return self._backend

    @cached_property
    def _kernels(self) -> Kernels:
        table = np.zeros(1, TABLE)
        table["rows"], table["dim"] = self.rows, 1
        self.describe(table[0])
        return self.backend.bind(table, torch.float32, None)

    @cached_property
    def _one_bag(self) -> Layout:
        segment = np.zeros(1, SEGMENT)
        segment["pooling"], segment["bags"], segment["ids"], segment["stride"] = UNPOOLED, 1, -1, 1
        return Layout(segment, 1, (-1, 1))

    def _as_batch(self, ids: Any) -> tuple[Layout, Tensor, Tensor]:
        ids = as_indices("ids", ids).to(self.device).resolve_neg().contiguous()
        if len(ids) > MAX_IDS:
            raise BatchError(f"at most {MAX_IDS:,} ids can be mapped at once")
        return self._one_bag, ids, self.backend.upload(np.array([0, len(ids)]))


class HashIndex(IdIndex):
    """The index of a `Hashed` table. It has no state: every row is in use, and counts as its own id."""

    _kind = HASHED

    def row_ids(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.rows))
        rows = torch.as_tensor(rows).to(self.device, torch.int64)
        return rows, torch.from_numpy(np.ones(len(rows), bool)).to(self.device)


class RemapIndex(IdIndex):
    """The index of a pruned table: `remap`, which it takes or makes, has each id's row or a negative int32."""

    _kind = PRUNED

    def __init__(
        self, description: dict[str, Any], device: Device, backend: Backend | None, remap: Tensor | None = None
    ) -> None:
        super().__init__(description, device, backend)
        self._remap = self._new(self.id_space, torch.int32).fill_(NO_ROW) if remap is None else remap

    @cached_property
    def _row_ids(self) -> Tensor:
        """The inverse of the remap, or -1. A served table needs it only when its ids change."""
        row_ids = self._new(self.rows, torch.int32).fill_(-1)
        ids = (self._remap >= 0).nonzero()[:, 0]
        row_ids[self._remap[ids]] = ids.int()
        return row_ids

    @cached_property
    def shares_rows(self) -> bool:
        """Whether several ids read one row, as a remap that was made elsewhere may have it. `row_ids` gives one."""
        return type(self) is RemapIndex and bool((self._remap >= 0).sum() > (self._row_ids >= 0).sum())

    def describe(self, record: np.void) -> None:
        record["id_space"], record["remap"] = self.id_space, self._remap.data_ptr()

    def row_ids(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        ids = _take(self._row_ids, rows)
        return _masked(ids, ids >= 0)

    def served_arrays(self) -> dict[str, Tensor]:
        return {"remap": self._remap}

    def _free(self, rows: Tensor) -> None:
        ids = self._row_ids[rows]
        self._remap[ids[self._remap[ids] == rows]] = NO_ROW  # an id may have a newer row
        self._row_ids[rows] = -1

    def _give(self, rows: Tensor, ids: Tensor) -> None:
        self._remap[ids], self._row_ids[rows] = rows.int(), ids.int()


class KeyIndex(IdIndex):
    """The index of a dynamic table: a hash table over two arrays, each row's id and state, which it takes or makes."""

    _kind = DYNAMIC

    def __init__(
        self,
        description: dict[str, Any],
        device: Device,
        backend: Backend | None,
        arrays: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__(description, device, backend)
        self._row_ids, self._states = arrays or (self._new(self.rows, t).zero_() for t in (torch.int64, torch.uint8))
        if self._backend:
            with torch.inference_mode(False):
                self._hash_table = self._backend.row_index(self._row_ids, self._states)
            self._set(row_ids=self._row_ids.data_ptr(), states=self._states.data_ptr(), index=self._hash_table.address)
            if arrays:
                rows = self._states.nonzero()[:, 0]
                self._hash_table.put(rows, self._row_ids[rows])

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._hash_table.nbytes if self._backend else 0)

    def row_ids(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        states = _take(self._states, rows)
        return _masked(_take(self._row_ids, rows), states != FREE if latest else states == USED)

    def served_arrays(self) -> dict[str, Tensor]:
        return {"owners": self._row_ids, "used": self._states}

    def _free(self, rows: Tensor) -> None:
        ids = self._row_ids[rows]
        self._states[rows], self._row_ids[rows] = FREE, 0
        self._hash_table.remove(rows, ids)

    def _give(self, rows: Tensor, ids: Tensor) -> None:
        self._row_ids[rows], self._states[rows] = ids, USED
        self._hash_table.put(rows, ids)


def label_of(description: Mapping[str, Any]) -> str:
    return f"{description['kind']}_v{description['version']}"


def check_inside(values: Tensor, size: int | None, what: str) -> None:
    if size is not None and (bad := (values < 0) | (values >= size)).any():
        at = int(bad.nonzero()[0])
        raise IdError(f"{int(values[at])} at position {at} is outside {what}, from 0 to {size - 1}")


def _take(array: Tensor, rows: Any) -> Any:
    """On a CPU it gives a NumPy array: torch would start a team of threads, which a background thread must not."""
    if not isinstance(rows, slice):
        rows = torch.as_tensor(rows, dtype=torch.int64).to(array.device)
        rows = np.from_dlpack(rows) if array.is_cpu else rows
    return (array.numpy() if array.is_cpu else array)[rows]


def _masked(ids: Any, used: Any) -> tuple[Tensor, Tensor]:
    if isinstance(ids, Tensor):
        return ids.long() * used, used
    return torch.from_numpy(ids.astype(np.int64) * used), torch.from_numpy(used)
