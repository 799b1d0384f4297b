"""Moves bytes between tensors and a file, block by block, in a few threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from io import FileIO
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from embank._util.files import write_all

BLOCK = 1 << 20  # part of the format: checksums are taken block by block
_RUN = 16  # adjacent blocks that one thread takes at once, so that the kernel reads ahead for it
_MAX_THREADS = 8

Job = Callable[["Buffer"], Any]


def spans(size: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))


class Checksum:
    """The hash of the hashes of a tensor's blocks, which may arrive in any order."""

    def __init__(self, size: int) -> None:
        self._digests = bytearray(8 * -(-size // BLOCK))

    def add(self, span: slice, data: Any) -> None:
        at = 8 * (span.start // BLOCK)
        self._digests[at : at + 8] = xxhash.xxh3_64_digest(data)

    def __str__(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._digests)


class RunningChecksum:
    """The same, of bytes that arrive in order and in pieces of any size."""

    def __init__(self) -> None:
        self._whole, self._block, self._filled = xxhash.xxh3_64(), xxhash.xxh3_64(), 0

    def add(self, data: np.ndarray) -> None:
        rest = data.reshape(-1).data
        while rest:
            part, rest = rest[: BLOCK - self._filled], rest[BLOCK - self._filled :]
            self._block.update(part)
            self._filled = (self._filled + len(part)) % BLOCK
            if not self._filled:
                self._whole.update(self._block.digest())
                self._block.reset()

    def __str__(self) -> str:
        whole = self._whole.copy()
        whole.update(self._block.digest() if self._filled else b"")
        return whole.hexdigest()


def bytes_of(tensor: Tensor) -> np.ndarray | Tensor:
    """A contiguous tensor's memory: an array on the host, and a tensor on a device."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if flat.is_cpu:
        return from_dlpack(to_dlpack(flat)).numpy()  # numpy() on the original would forbid resizing it for good
    torch.accelerator.synchronize(flat.device)  # the threads do not share the caller's stream
    return flat


class Buffer:
    """One thread's room for a block."""

    def __init__(self) -> None:
        self._tensor = torch.empty(BLOCK, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_initialized())
        self._array = self._tensor.numpy()

    def room(self, span: slice) -> np.ndarray:
        return self._array[: span.stop - span.start]

    def take(self, memory: np.ndarray | Tensor, span: slice) -> np.ndarray:
        room = self.room(span)
        if isinstance(memory, Tensor):
            _copy(self._tensor[: len(room)], memory[span])
        else:
            room[:] = memory[span]
        return room

    def give(self, memory: Tensor, span: slice) -> None:
        _copy(memory[span], self._tensor[: span.stop - span.start])


def _copy(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode():  # the caller may be in it, and the threads do not inherit that
        target.copy_(source)


class Workers(contextlib.AbstractContextManager["Workers"]):
    """As many threads as PyTorch uses, the caller's among them."""

    def __init__(self) -> None:
        self._buffers = [Buffer() for _ in range(min(torch.get_num_threads(), _MAX_THREADS))]
        self._pool = ThreadPoolExecutor(len(self._buffers), "embank-checkpoint")

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def run(self, jobs: Iterable[Job], size: int) -> None:
        """Does `jobs`, which move `size` bytes in all. The first error stops the rest."""
        queue, lock, stop = iter(jobs), threading.Lock(), threading.Event()
        share = min(_RUN, 1 + size // (BLOCK * len(self._buffers)))

        def work(buffer: Buffer) -> None:
            try:
                while not stop.is_set():
                    with lock:
                        mine = list(islice(queue, share))
                    if not mine:
                        return
                    for job in mine:
                        job(buffer)
            finally:
                stop.set()

        helpers: list[Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # an atexit handler gets no threads
                helpers.extend(self._pool.submit(work, buffer) for buffer in self._buffers[1 : -(-size // BLOCK)])
            work(self._buffers[0])
        finally:
            stop.set()
            wait(helpers)
        for helper in helpers:
            helper.result()


class SharedFile:
    """A file that many threads read or write, each at its own offset."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._lock, self.fileno = file, threading.Lock(), file.fileno
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def write(self, data: Any, offset: int) -> None:
        with self._lock:  # file systems take buffered writes one at a time anyway
            self._file.seek(offset)
            write_all(self._file, data)

    def read_into(self, room: Any, offset: int) -> None:
        rest = memoryview(room)
        while rest:
            if not (count := self._read_some(rest, offset)):
                raise OSError(f"{self._file.name} ends early, at byte {offset:,}")
            rest, offset = rest[count:], offset + count

    def _read_some(self, room: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [room], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(room)
