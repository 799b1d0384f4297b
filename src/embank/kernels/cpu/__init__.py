"""The CPU back end: Numba kernels on PyTorch's thread pool. Each dim and dtype gets its own inner loop."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import Fault, Problem
from embank.kernels.cpu.fill import fill, restarter
from embank.kernels.cpu.memory import Outputs, allocate
from embank.kernels.cpu.row_index import CpuRowIndex
from embank.kernels.cpu.tables import CpuTables
from embank.kernels.rules import Program


class CpuBackend:
    """`Backend` on a CPU."""

    reaches_host = False
    upload = staticmethod(torch.from_numpy)
    restarter = staticmethod(restarter)

    def __init__(self, features: int) -> None:
        self.empty, self.empty_rows = Outputs().empty, Outputs().empty  # apart, since their sizes differ
        self.skip_counts = np.zeros(features, np.int64)
        self.faults: dict[int, Fault] = {}  # by thread

    def allocate(self, shapes: Sequence[tuple[tuple[int, ...], torch.dtype]], on_host: bool = False) -> list[Tensor]:
        return allocate(shapes)

    def fill(self, tables: np.ndarray, program: Program) -> None:
        fill(tables, [program] * len(tables))

    def row_index(self, owners: Tensor, states: Tensor) -> CpuRowIndex:
        return CpuRowIndex(len(owners))

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> CpuTables:
        return CpuTables(self, tables, dtype, on_bad_id, memory)

    def take_fault(self, wait: bool = False) -> Fault | None:
        return self.faults.pop(threading.get_ident(), None) if self.faults else None

    def skipped(self) -> list[int]:
        return self.skip_counts.tolist()
