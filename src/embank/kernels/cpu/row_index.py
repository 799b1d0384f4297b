"""Finds the row of any int64 id."""

from typing import Any

import numpy as np
from torch import Tensor

from embank.kernels.arrays import NO_ROW, record
from embank.kernels.cpu.index import Index, add, find
from embank.kernels.cpu.jit import helper

HEADER = record("memory", "buckets", "lone")  # `lone` is the row of the one id that buckets cannot hold
_LONE = -1


class CpuRowIndex:
    """`RowIndex` on a CPU."""

    def __init__(self, rows: int) -> None:
        self._rows, self._header = rows, np.zeros(1, HEADER)
        self.address = self._header.ctypes.data
        self.clear()

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def clear(self) -> None:
        self._index = Index(self._rows)  # which has room for all, and so never moves
        self._header[0] = self._index.address, self._index.buckets, NO_ROW

    def put(self, rows: Tensor, ids: Tensor) -> None:
        keys, values = ids.numpy(), rows.numpy()
        if (lone := keys == _LONE).any():
            self._header["lone"], keys, values = values[lone][-1], keys[~lone], values[~lone]
        self._index.put(keys, values)

    def remove(self, rows: Tensor, ids: Tensor) -> None:
        keys, values = ids.numpy(), rows.numpy()
        lone = keys == _LONE
        if self._header["lone"][0] in values[lone]:
            self._header["lone"] = NO_ROW
        self._index.remove(keys[~lone & (self._index.find(keys) == values)])  # an id may have a newer row


@helper
def row_of(header: Any, home: int, key: int) -> Any:
    return header.lone if key == _LONE else find(header.memory, header.buckets, home, key)


@helper
def give_row(header: Any, home: int, key: int, row: int) -> None:
    if key == _LONE:
        header.lone = row
    else:
        add(header.memory, header.buckets, home, key, row)
