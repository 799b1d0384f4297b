"""Maps that find each id's row, and know each row's id. Serving needs no more, and training builds on them."""

from collections.abc import Mapping, Sequence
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

VERSION = 1  # of the hashes, and of the maps' state
MAX_INT32 = 2**31 - 1

_FIELDS = {name: place for place, name in enumerate(MAP.names or ())}


class Finder:
    """A table's id map. Nothing may look up in it while `assign` or `clear` runs.

    Attributes:
        description: What `finder_for` takes.
        id_space: Ids are below it, or else it is None and they may be any int64.
        version: Rises whenever an id's row may have changed.
    """

    _kind: ClassVar[int]

    def __init__(self, description: dict[str, Any], device: torch.device | str | int, backend: Backend | None) -> None:
        self.description, self.rows, self.id_space = description, description["rows"], description["id_space"]
        self.device, self.version = resolved(device), 0
        self._backend = backend or (None if self.device.type == "meta" else backend_for(self.device, 1))
        self._arrays: list[Tensor] = []
        self._record = self._new(len(_FIELDS), torch.int64).zero_()
        self._set(kind=self._kind, rows=self.rows)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def describe(self, record: np.void) -> None:
        """Points a `TABLE` record at this map, which must then outlive it. The map's addresses never change."""
        record["id_space"], record["map"] = self.id_space or ANY_ID, self._record.data_ptr()

    def find(self, ids: Any) -> Tensor:
        """Each id's row as int64: -1 if it has none, and -2 if it is outside the id space."""
        return self._kernels.rows_of(*self._as_batch(ids), check=False)

    def owners(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        """For a slice or an array of rows: the int64 id of each or 0, and whether it has one.

        That is as of the last step, so another thread may ask during a forward pass. `latest` adds what came since.
        """
        raise NotImplementedError

    def assign(self, rows: Any, ids: Any, used: Any) -> None:
        """Gives distinct `rows` the owners that `owners` reported of another map."""
        rows, ids = (as_indices(*named).to(self.device, torch.int64) for named in (("rows", rows), ("ids", ids)))
        used = torch.as_tensor(used).to(self.device, torch.bool)
        if not rows.shape == ids.shape == used.shape:
            raise BatchError(f"{len(rows)} rows need as many ids and flags, not {len(ids)} and {used.numel()}")
        check_inside(rows, self.rows, "the map's rows")
        check_inside(ids[used], self.id_space, "the id space")
        before, was_used = self.owners(rows, latest=True)
        changed = (used != was_used) | (used & (ids != before))
        self._free(rows[changed & was_used])
        self._give(rows[changed & used], ids[changed & used])
        self.version += 1

    def clear(self) -> None:
        """Leaves every row without an owner."""
        self.version += 1

    def state(self) -> dict[str, Tensor]:
        """Its part of a training module's state dict. The large tensors are not copies."""
        return {"rows": torch.tensor([self.rows], device=self.device)}

    def flaw_in(self, state: Mapping[str, Tensor]) -> str | None:
        """Why `state`, whose shapes and dtypes fit, cannot be loaded."""
        return None

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Takes the values of `state`, which may share memory with this map."""

    def reset(self) -> None:
        """Makes it as it was when it was built."""
        self.clear()

    def _free(self, rows: Tensor) -> None:
        """Takes rows from their owners."""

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


class HashFinder(Finder):
    """The map of a hashed table. Every row is in use, and has its own number as owner."""

    _kind = HASHED

    def owners(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.rows))
        rows = torch.as_tensor(rows).to(self.device, torch.int64)
        return rows, torch.from_numpy(np.ones(len(rows), bool)).to(self.device)


class ArrayFinder(Finder):
    """The map of a pruned table. `entries`, which it takes or makes, has each id's row or a negative int32."""

    _kind = PRUNED

    def __init__(
        self,
        description: dict[str, Any],
        device: torch.device | str | int,
        backend: Backend | None,
        entries: Tensor | None = None,
    ) -> None:
        super().__init__(description, device, backend)
        self.entries = self._new(self.id_space, torch.int32).fill_(NO_ROW) if entries is None else entries
        self._owners = self._new(self.rows, torch.int32).fill_(-1)
        self._set(row_ids=self._owners.data_ptr())
        if entries is not None:
            ids = (entries >= 0).nonzero()[:, 0]
            self._owners[entries[ids]] = ids.int()

    def describe(self, record: np.void) -> None:
        super().describe(record)
        record["remap"] = self.entries.data_ptr()

    def owners(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        ids = _take(self._owners, rows)
        return _owners_of(ids, ids >= 0)

    def clear(self) -> None:
        super().clear()
        self.entries.fill_(NO_ROW)
        self._owners.fill_(-1)

    def _free(self, rows: Tensor) -> None:
        ids = self._owners[rows]
        self.entries[ids[self.entries[ids] == rows]] = NO_ROW  # an id may have a newer row
        self._owners[rows] = -1

    def _give(self, rows: Tensor, ids: Tensor) -> None:
        self.entries[ids], self._owners[rows] = rows.int(), ids.int()


class KeyFinder(Finder):
    """The map of a dynamic table: a hash table over each row's id and state. `over` gives it those two arrays."""

    _kind = DYNAMIC

    def __init__(
        self,
        description: dict[str, Any],
        device: torch.device | str | int,
        backend: Backend | None,
        over: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(description, device, backend)
        self._owners, self._states = over or (self._new(self.rows, kind).zero_() for kind in (torch.int64, torch.uint8))
        if self._backend:
            with torch.inference_mode(False):
                self._index = self._backend.row_index(self._owners, self._states)
            self._set(row_ids=self._owners.data_ptr(), states=self._states.data_ptr(), index=self._index.address)
            if over:
                rows = self._states.nonzero()[:, 0]
                self._index.put(rows, self._owners[rows])

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._index.nbytes if self._backend else 0)

    def owners(self, rows: Any = slice(None), latest: bool = False) -> tuple[Tensor, Tensor]:
        states = _take(self._states, rows)
        return _owners_of(_take(self._owners, rows), states != FREE if latest else states == USED)

    def clear(self) -> None:
        self._owners.zero_()
        self._forget()

    def _forget(self) -> None:
        self.version += 1
        self._states.zero_()
        if self._backend:
            self._index.clear()

    def _free(self, rows: Tensor) -> None:
        ids = self._owners[rows]
        self._states[rows], self._owners[rows] = FREE, 0
        self._index.remove(rows, ids)

    def _give(self, rows: Tensor, ids: Tensor) -> None:
        self._owners[rows], self._states[rows] = ids, USED
        self._index.put(rows, ids)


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


def _owners_of(ids: Any, used: Any) -> tuple[Tensor, Tensor]:
    if isinstance(ids, Tensor):
        return ids.long() * used, used
    return torch.from_numpy(ids.astype(np.int64) * used), torch.from_numpy(used)
