"""Host memory that a GPU reads in place. PyTorch's own pinned memory would round each table up to a power of two."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.kernels.cpu import memory

_FOR_EVERY_DEVICE, _MAPPED = 1, 2
_LINE = 512  # a GPU sends a request for each 128-byte line that a row touches, and translates each page


def allocate(shapes: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> list[Tensor]:
    return memory.allocate(shapes, partial(_pinned, device) if device.type == "cuda" else memory.zeros, _LINE)


def _pinned(device: torch.device, size: int) -> np.ndarray:
    block: Any = memory.zeros(size)
    with contextlib.suppress(AttributeError, OSError):  # Linux would copy every pinned page for each DataLoader worker
        block.base.base.obj.madvise(mmap.MADV_DONTFORK)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, size, _FOR_EVERY_DEVICE | _MAPPED)):
            with contextlib.suppress(RuntimeError):  # takes the error, or the next launch would raise it
                torch.zeros(1, device=device)
            raise MemoryError(f"cannot pin {size / 2**30:,.1f} GiB of host memory for embedding tables")
    weakref.finalize(block.base, _unpin, device, block.ctypes.data).atexit = False
    return block


def _unpin(device: torch.device, address: int) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
