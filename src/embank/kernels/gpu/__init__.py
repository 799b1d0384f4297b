"""The GPU back end: Triton kernels. Nothing in a training step waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embank.kernels.arrays import Fault, Problem
from embank.kernels.gpu import update
from embank.kernels.gpu.common import Tile, blocks
from embank.kernels.gpu.faults import Faults
from embank.kernels.gpu.restart import GpuRestarter
from embank.kernels.gpu.row_index import GpuRowIndex
from embank.kernels.gpu.streams import OnDevice, Streams, Upload
from embank.kernels.gpu.tables import GpuTables
from embank.kernels.gpu.updater import detached, functions_for, settle
from embank.kernels.rules import Program


class GpuBackend:
    """`Backend` on a GPU."""

    reaches_host = True

    def __init__(self, device: torch.device, features: int) -> None:
        self.skip_counts = torch.zeros(features, dtype=torch.int64, device=device)
        self.device = self.skip_counts.device
        self.faults, self.streams = Faults(self.device), Streams(self.device)
        self.sort_early = True  # unless the last step joined several batches, and so had to sort them again

    def allocate(self, shapes: Sequence[tuple[tuple[int, ...], torch.dtype]], on_host: bool = False) -> list[Tensor]:
        if on_host and shapes:
            from embank.kernels.gpu.pinned import allocate  # which imports Numba

            return allocate(shapes, self.device)
        return [self.empty(shape, dtype) for shape, dtype in shapes]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, array: np.ndarray) -> Tensor:
        return Upload(self.device, array).whole[: len(array)]

    def fill(self, tables: np.ndarray, program: Program) -> None:
        for index in range(len(tables)):
            table = detached(tables[index : index + 1])
            tile, upload = Tile.of(int(table["dim"][0]), 16, 4), Upload(self.device, table, np.ones(1, np.int64))
            with OnDevice(self.streams, upload):
                arrays = upload.parts[0], settle(program, 1, upload.parts[0], upload.parts[1], None, None)
                constants = *functions_for(program, table, exact=True), tile.rows, tile.width
                update.fill(blocks(int(table["rows"][0]), tile.rows), arrays, (), *constants, warps=tile.warps)

    def restarter(self, tables: np.ndarray, programs: Sequence[Program]) -> GpuRestarter:
        return GpuRestarter(self.streams, tables, programs)

    def row_index(self, owners: Tensor, states: Tensor) -> GpuRowIndex:
        return GpuRowIndex(owners, states, self.streams)

    def bind(
        self, tables: np.ndarray, dtype: torch.dtype, on_bad_id: Problem | None, memory: object = None
    ) -> GpuTables:
        return GpuTables(self, tables, on_bad_id, memory)

    def take_fault(self, wait: bool = False) -> Fault | None:
        return self.faults.take(wait)

    def skipped(self) -> list[int]:
        return self.skip_counts.tolist()
