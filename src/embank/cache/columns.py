"""A pool's memory on the compute device, and how rows of bytes get in and out of it."""

import numpy as np
import torch

from embank.kernels import Backend, allocate
from embank.kernels.cpu.lookup import copy_rows
from embank.stores.metadata import Field, spans


class Columns:
    """An array for each field of a record, and `ids`: the id in each slot, which keys its rounding noise."""

    def __init__(self, backend: Backend, fields: tuple[Field, ...], slots: int) -> None:
        self.slots, self._backend, self._fields, self._spans = slots, backend, fields, spans(fields)
        shapes = [((slots, field.size), torch.uint8) for field in fields]
        *arrays, self.ids = allocate(backend, [*shapes, ((slots,), torch.int64)])
        self.arrays = dict(zip(self._spans, arrays, strict=True))
        self._on_host = [array.numpy() for array in arrays] if self.ids.is_cpu else None

    def get(self, slots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fills `rows`, and returns it."""
        if self._on_host:
            for array, span in zip(self._on_host, self._spans.values(), strict=True):
                copy_rows(rows[:, span], None, array, slots)
        else:
            places = torch.from_numpy(slots).to(self.ids.device)
            joined = torch.cat([array.index_select(0, places) for array in self.arrays.values()], 1)
            copy_rows(rows, None, self._staging(rows).copy_(joined).numpy(), None)
        return rows

    def put(self, slots: np.ndarray, rows: np.ndarray, ids: np.ndarray) -> None:
        if self._on_host:
            for array, span in zip(self._on_host, self._spans.values(), strict=True):
                copy_rows(array, slots, rows[:, span], None)
            self.ids.numpy()[slots] = ids
        else:
            device, staged = self.ids.device, self._staging(rows)
            copy_rows(staged.numpy(), None, rows, None)
            (places, there), joined = torch.from_numpy(np.stack([slots, ids])).to(device), staged.to(device)
            for name, column in self.arrays.items():
                column.index_copy_(0, places, joined[:, self._spans[name]])
            self.ids.index_copy_(0, places, there)

    def resized(self, slots: int) -> "Columns":
        new, kept = Columns(self._backend, self._fields, slots), min(slots, self.slots)
        for target, source in zip([*new.arrays.values(), new.ids], [*self.arrays.values(), self.ids], strict=True):
            if self._on_host:
                target.numpy()[:kept] = source.numpy()[:kept]  # torch would start a second team of threads
            else:
                target[:kept] = source[:kept]
        return new

    def _staging(self, rows: np.ndarray) -> torch.Tensor:
        return torch.empty(rows.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
