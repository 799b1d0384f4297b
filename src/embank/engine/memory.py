"""What a lookup needs of its tables, whether they are trained or served."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from embank.errors import ConfigError, UsageError
from embank.kernels import Backend
from embank.table import Table

if TYPE_CHECKING:
    from embank.cache.caches import Caches


LARGE = 32 << 20  # bytes. glibc recycles no larger block, so torch's CPU allocator gets fresh small pages for each


class Memory:
    """Tables where kernels can address them. `version` changes whenever `records()` would."""

    tables: tuple[Table, ...]
    remapped: frozenset[int] = frozenset()  # served pruned tables, whose declared `rows` counts ids
    device: torch.device
    _backend: Backend | None

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise UsageError("these tables are on the meta device: call module.to_empty(device=...) first")
        return self._backend

    def new_result(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory for rows that a caller asks for now and then. On a CPU, a large one lies on huge pages."""
        if math.prod(shape) * dtype.itemsize < LARGE:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return self.backend.allocate([(shape, dtype)])[0].data

    def index(self, name: str) -> int:
        if name not in self._index:
            raise ConfigError(f"there is no table {name!r}; the tables are {list(self._index)}")
        return self._index[name]

    @cached_property
    def _index(self) -> dict[str, int]:
        return {table.name: index for index, table in enumerate(self.tables)}

    @property
    def version(self) -> int:
        raise NotImplementedError

    @property
    def caches(self) -> "Caches | None":
        raise NotImplementedError

    def records(self) -> np.ndarray:
        """A `TABLE` record for each table."""
        raise NotImplementedError

    def held(self) -> object:
        """The objects that own the memory which `records()` points to. A lookup keeps them alive."""
        raise NotImplementedError


def check_has_rows(device: torch.device) -> None:
    if device.type == "meta":
        raise UsageError("these tables are on the meta device, so they have no rows")
