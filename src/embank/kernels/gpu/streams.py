"""Streams, uploads and CUDA graphs. In Triton's interpreter the device is the CPU, and all of this does little."""

from typing import Any

import numpy as np
import torch

from embank.errors import UsageError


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
        for upload in () if self.capturing else uploads:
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
        """`lend` for an upload that a sort reads. If the sort's output is dropped, nothing else waits for it."""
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
        """An event after the side stream's work so far."""
        return self._side.record_event() if self._side else None
