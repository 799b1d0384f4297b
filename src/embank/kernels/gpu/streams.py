"""Streams, uploads and page-locked memory, safe under CUDA graphs. In Triton's interpreter they do little."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import UsageError
from embank.kernels.arrays import Shape, allocate_host, zeros


class Upload:
    """Small int64 arrays, copied to the device in one piece without waiting for it."""

    def __init__(self, device: torch.device, *arrays: np.ndarray) -> None:
        words = [np.ascontiguousarray(array).reshape(-1).view(np.int64) for array in arrays]
        # Even lengths keep each array on 16 bytes, so that Triton sees one signature.
        sizes = [len(part) + len(part) % 2 for part in words]
        cuda = device.type == "cuda"
        if cuda and torch.cuda.is_current_stream_capturing():
            raise UsageError("before capturing a CUDA graph, run one whole step on a batch of the same sizes")
        host, start = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=cuda), 0
        staged = host.numpy()
        for part, size in zip(words, sizes, strict=True):
            staged[start : start + len(part)] = part
            start += size
        self.whole = host.to(device, non_blocking=True)
        self.parts = self.whole.split_with_sizes(sizes)
        self.stream = torch.accelerator.current_stream(device) if cuda else None
        self.ready: Any = self.stream.record_event() if self.stream else None


class OnDevice:
    """A context in which `device` is current and `uploads` are safe to read on `stream`, the caller's.

    A CUDA graph reads memory for as long as it lives, so one that is being captured keeps `uploads` and `keep`.
    """

    __slots__ = ("_guard", "capturing", "stream")

    def __init__(self, streams: "Streams", *uploads: Upload, keep: object = None) -> None:
        self._guard, self.capturing, self.stream = None, False, None
        if (index := streams.device.index) is None:
            return
        if torch.cuda.current_device() != index:
            self._guard = torch.cuda.device(index)
            self._guard.__enter__()
        self.stream, self.capturing = torch.accelerator.current_stream(index), torch.cuda.is_current_stream_capturing()
        if self.capturing:
            streams.captured.append((uploads, keep))
            return
        for upload in uploads:
            if upload.stream != self.stream:
                self.stream.wait_event(upload.ready)
                upload.whole.record_stream(self.stream)

    def __enter__(self) -> "OnDevice":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._guard:
            self._guard.__exit__(*error)

    def wait_for(self, event: Any) -> None:
        if self.stream and event:
            self.stream.wait_event(event)


class Streams:
    """A side stream, on which a batch is sorted while the model runs.

    It waits for the caller's stream before each use. So memory that it allocates can be used on the caller's
    stream and then freed, with no further bookkeeping.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.captured = device, list[object]()
        self._side = torch.Stream(device, priority=-1) if device.type == "cuda" else None

    def share(self, upload: Upload) -> None:
        """`lend` for an upload that the side stream reads, since nothing else may wait for that work."""
        self.lend(upload.whole)

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps `tensor`'s memory from being used again until the side stream is done with it."""
        if self._side and tensor.is_cuda:
            tensor.record_stream(self._side)
        return tensor

    def follow(self, stream: Any) -> None:
        """Has the side stream wait for all that `stream` holds so far."""
        if self._side:
            self._side.wait_stream(stream)

    def switch(self, stream: Any = None) -> None:
        """Makes `stream` current, or else the side stream."""
        if self._side:
            torch.accelerator.set_stream(stream or self._side)

    def mark(self) -> Any:
        """Records an event after the side stream's work so far."""
        return self._side.record_event() if self._side else None


_FOR_EVERY_DEVICE, _MAPPED = 1, 2
_LINE = 512  # a GPU sends a request for each 128-byte line that a row touches, and translates each page


def allocate_pinned(shapes: Sequence[Shape], device: torch.device) -> list[Tensor]:
    """Allocates host tensors that a GPU reads in place. PyTorch's own pinned memory rounds up to a power of two."""
    return allocate_host(shapes, partial(_pinned, device) if device.type == "cuda" else zeros, _LINE)


def _pinned(device: torch.device, size: int) -> np.ndarray:
    block: Any = zeros(size)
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
