"""Checks the ids, values and batches that a caller gives, and brings them into the form that kernels read."""

from typing import Any

import torch
from torch import Tensor

from embank.batch import INDEX_DTYPES, as_indices
from embank.engine.faults import outside
from embank.errors import BatchError, IdError
from embank.kernels.arrays import MAX_IDS, Layout
from embank.table import Table

Arrays = tuple[Tensor, Tensor, Tensor | None]  # ids or rows, offsets and weights


def last_values(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Sorted, distinct rows with the last value given for each. A parallel scatter would leave that to chance."""
    if (rows.diff() > 0).all():
        return rows, values
    rows, order = rows.sort(stable=True)
    last = rows.diff(append=rows.new_full((1,), -1)) != 0
    return rows[last], values[order[last]]


def checked_values(table: Table, count: int, values: Any) -> Tensor:
    values = torch.as_tensor(values).detach()
    if values.shape != (count, table.dim):
        raise BatchError(f"table {table.name!r} needs values of shape {(count, table.dim)}, not {tuple(values.shape)}")
    return values


def checked_ids(table: Table, ids: Any, size: int | None, device: torch.device, remapped: bool = False) -> Tensor:
    """`ids` as int64 on `device`. They must be below `size`, if there is one."""
    ids = as_indices("ids", ids).to(device, torch.int64)
    if size is not None and (bad := (ids < 0) | (ids >= size)).any():
        at = int(bad.nonzero()[0])
        raise IdError(outside(table, int(ids[at]), at, remapped))
    return ids


def checked_batch(layout: Layout, ids: Any, offsets: Tensor, weights: Any, device: torch.device) -> Arrays:
    """A batch's arrays, contiguous and on `device`. The kernels check their values."""
    for array in (ids, offsets) if weights is None else (ids, offsets, weights):
        if array.device != device:
            raise BatchError(f"the batch is on {array.device}, but the tables are on {device}: use batch.to(...)")
    if ids.numel() > MAX_IDS or layout.bags > MAX_IDS:
        raise BatchError(f"a batch can have at most {MAX_IDS:,} ids and as many bags")
    sized = offsets.numel() == layout.bags + 1 and (weights is None or weights.numel() == ids.numel())
    if not sized or ids.dtype not in INDEX_DTYPES or offsets.dtype not in INDEX_DTYPES:
        raise BatchError("the batch's tensors changed their size or dtype after it was made")
    weights = None if weights is None else in_memory(weights).float().contiguous()
    return in_memory(ids).contiguous(), in_memory(offsets).contiguous(), weights


def private_copies(offsets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Copies that the caller cannot overwrite before the backward pass."""
    return offsets.clone(), None if weights is None else weights.detach().clone()


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor` with its values at its address. Autograd's lazy zeros and tensor subclasses have none there."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach().to_dense())
