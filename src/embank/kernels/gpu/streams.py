"""Streams, uploads and CUDA graphs. In Triton's interpreter the device is the CPU, and all of this does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
        self.stream = torch.cuda.current_stream(device) if cuda else None
        self.ready = self.stream.record_event() if self.stream else None


class Streams:
    """The caller's stream, and a side stream on which a batch is sorted while the model runs.

    The side stream waits for the caller's before each use. So memory that it allocates can be used by the
    caller's stream and then freed, with no further bookkeeping.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._captured: list[object] = []

    @contextmanager
    def current(self, *uploads: Upload, keep: object = None) -> Iterator[Any]:
        """Makes the device current and `uploads` safe to read. A CUDA graph keeps them, and `keep`, for good."""
        if self._side is None:
            yield None
            return
        with torch.cuda.device(self.device.index):
            stream = torch.cuda.current_stream(self.device.index)
            if torch.cuda.is_current_stream_capturing():
                self._captured.append((uploads, keep))
            else:
                for upload in uploads:
                    if upload.stream != stream:
                        stream.wait_event(upload.ready)
                        upload.whole.record_stream(stream)
            yield stream

    @contextmanager
    def aside(self, stream: Any, follow: bool) -> Iterator[list[Any]]:
        """Runs the body on the side stream, after `stream` if `follow`. The list then gets the closing event."""
        events: list[Any] = []
        if self._side is None:
            yield events
            return
        if follow:
            self._side.wait_stream(stream)
        torch.cuda.set_stream(self._side)
        try:
            yield events
        finally:
            torch.cuda.set_stream(stream)
            events.append(self._side.record_event())


def join(stream: Any, events: list[Any]) -> None:
    for event in events:
        stream.wait_event(event)


def capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
