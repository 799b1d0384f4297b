"""Safetensors files with checksums, streamed block by block in a few threads.

The safetensors library itself needs a whole file's tensors in host memory, and has no checksums.
"""

import contextlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from embank import table
from embank._util.files import write_all
from embank._util.threads import Worker, new_lock
from embank.formats.manifest import DamagedError, TensorEntry

BLOCK = 1 << 20  # part of the format: checksums are taken block by block
_RUN = 16  # adjacent blocks that one thread takes at once, so that the kernel reads ahead for it
_MAX_THREADS = 8

# Torch's names, and those of safetensors. A complex number is stored as a pair.
DTYPES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"complex{2 * bits}": f"F{bits}" for bits in (32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_MAX_DIMS = 64

BlockJob = Callable[["BlockBuffer"], Any]


def block_spans(size: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))


class Checksum:
    """A tensor's checksum: the hash of the hashes of its blocks, which may arrive in any order."""

    def __init__(self, size: int) -> None:
        self._digests = bytearray(8 * -(-size // BLOCK))

    def add(self, span: slice, data: Any) -> None:
        at = 8 * (span.start // BLOCK)
        self._digests[at : at + 8] = xxhash.xxh3_64_digest(data)

    def __str__(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._digests)


class RunningChecksum:
    """The same value as `Checksum`, for bytes that arrive in order and in pieces of any size."""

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


class BlockBuffer:
    """One thread's staging memory for a block. It is page-locked if CUDA is in use."""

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


class BlockThreadPool(contextlib.AbstractContextManager["BlockThreadPool"]):
    """Threads that read, write and hash blocks. There are as many as PyTorch uses, the caller's among them."""

    def __init__(self) -> None:
        self._buffers = [BlockBuffer() for _ in range(min(torch.get_num_threads(), _MAX_THREADS))]
        self._helpers = [Worker("embank-checkpoint") for _ in self._buffers[1:]]

    def __exit__(self, *_: object) -> None:
        self._helpers = []  # which ends their threads

    def run(self, jobs: Iterable[BlockJob], size: int) -> None:
        """Does `jobs`, which move `size` bytes in all. The first error stops the rest."""
        queue, lock, stop = iter(jobs), new_lock(), threading.Event()
        share = min(_RUN, 1 + size // (BLOCK * len(self._buffers)))

        def work(buffer: BlockBuffer) -> None:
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

        helpers = list(zip(self._helpers, self._buffers[1 : -(-size // BLOCK)], strict=False))
        try:
            started = [helper.submit(partial(work, buffer)) for helper, buffer in helpers]
            work(self._buffers[0])
        finally:
            stop.set()
            for helper, _ in helpers:
                helper.wait()
        for one in started:
            one.result()


class SharedFile:
    """A file that many threads read or write, each at its own offset."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._lock, self.fileno = file, new_lock(), file.fileno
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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


TABLE_DTYPES = {dtype_name(dtype): dtype for dtype in table.DTYPES}  # by name


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """A key that is equal for tensors that are the same memory read in the same way, as tied weights are."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


def entries_of(tensors: Mapping[str, Tensor]) -> dict[str, TensorEntry]:
    """A file's manifest entries, with blank checksums. The widest dtypes go first, so that every tensor is aligned."""
    return {
        name: {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "checksum": "0" * 16}
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    }


def layout(
    entries: Mapping[str, TensorEntry], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int], int]:
    """A file's header, each tensor's offset, and its size. A reader compares the header, and so need not parse it."""
    fields: dict[str, Any] = {}
    end = 0
    for name, entry in entries.items():
        dtype, shape = getattr(torch, entry["dtype"]), entry["shape"]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        shape = [*shape, 2] if dtype.is_complex else shape
        fields[name] = {"dtype": DTYPES[entry["dtype"]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": metadata, **fields} if metadata else fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + fields[name]["data_offsets"][0] for name in fields}, len(header) + end


def write_tensors(file: FileIO, tensors: Mapping[str, Tensor], workers: BlockThreadPool) -> dict[str, TensorEntry]:
    """Writes a safetensors file. Returns its manifest entries, with their checksums."""
    entries, shared = entries_of(tensors), SharedFile(file)
    header, offsets, size = layout(entries)
    checksums = {name: Checksum(tensor.nbytes) for name, tensor in tensors.items()}

    def write(name: str, memory: Any, span: slice, buffer: BlockBuffer) -> None:
        # From a copy, so that the checksum holds even if another thread changes the tensor.
        data = buffer.take(memory, span)
        checksums[name].add(span, data)
        shared.write(data, offsets[name] + span.start)

    def jobs() -> Iterator[BlockJob]:
        for name in entries:
            memory = bytes_of(tensors[name].detach().resolve_conj().resolve_neg().contiguous())
            yield from (partial(write, name, memory, span) for span in block_spans(len(memory)))

    for device in {tensor.device for tensor in tensors.values() if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)  # before another thread, on another stream, reads them
    shared.write(header, 0)
    workers.run(jobs(), size)
    for name, entry in entries.items():
        entry["checksum"] = str(checksums[name])
    return entries


@dataclass(eq=False)
class FileTensor:
    """A tensor in an open file. Tables and their optimizers take it in place of a tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    checksum: str
    offset: int
    file: "TensorFile"
    verified: bool = False
    copies: list[Any] = field(default_factory=list)  # the identities of the tensors that it has filled

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        """A verified copy on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.file.read_verified({self: bytes_of(tensor)})
        return tensor

    def copy_into(self, tensor: Tensor) -> None:
        if identity(tensor) not in self.copies:
            self.file.fill([(self, tensor)])

    def jobs(self, memory: Any, checksum: Checksum | None) -> Iterator[BlockJob]:
        """Reads each block into `memory` and adds it to `checksum`, where they are given."""

        def read(span: slice, buffer: BlockBuffer) -> None:
            on_device = isinstance(memory, Tensor)
            data = buffer.room(span) if on_device or memory is None else memory[span]
            self.file.shared.read_into(data, self.offset + span.start)
            if checksum:
                checksum.add(span, data)
            if on_device:
                buffer.give(memory, span)

        return (partial(read, span) for span in block_spans(self.nbytes))


class TensorFile:
    """An open safetensors file. Opening it checks its size and header against the manifest's `entries`."""

    def __init__(self, file: FileIO, entries: Mapping[str, TensorEntry], workers: BlockThreadPool) -> None:
        self.path, self.shared, self.workers = Path(file.name), SharedFile(file), workers
        for name, entry in entries.items():
            if entry["dtype"] not in DTYPES or not _is_shape(entry["shape"]):
                raise DamagedError(self.path, f"the manifest gives {name!r} an impossible dtype or shape")
        header, offsets, self.size = layout(entries)
        if (found := os.fstat(file.fileno()).st_size) != self.size:
            raise DamagedError(self.path, f"it has {found:,} bytes, and was saved with {self.size:,}")
        self.shared.read_into(start := bytearray(len(header)), 0)
        if start != header:
            raise DamagedError(self.path, "its header differs from the manifest")
        self.tensors = {
            name: FileTensor(name, getattr(torch, e["dtype"]), tuple(e["shape"]), e["checksum"], offsets[name], self)
            for name, e in entries.items()
        }

    def verify(self, only: Sequence[FileTensor] = ()) -> None:
        """Raises if a checksum is wrong. It reads the tensors that `read` has not, and keeps none."""
        self.read_verified({stored: None for stored in only or self.tensors.values() if not stored.verified})

    def read_verified(self, targets: Mapping[FileTensor, Any]) -> None:
        """Checks each tensor's checksum as it reads it into the memory given, if any."""
        checksums = {stored: Checksum(stored.nbytes) for stored in targets}
        jobs = (job for stored, memory in targets.items() for job in stored.jobs(memory, checksums[stored]))
        self.workers.run(jobs, sum(stored.nbytes for stored in targets))
        for stored, checksum in checksums.items():
            if str(checksum) != stored.checksum:
                raise DamagedError(self.path, f"the checksum of {stored.name!r} is wrong")
            stored.verified = True

    def fill(self, pairs: Sequence[tuple[FileTensor, Tensor]]) -> None:
        """Streams into tensors in place, after `verify`. Many at once keep all threads busy."""
        jobs: list[Iterator[BlockJob]] = []
        for stored, tensor in pairs:
            plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
            if plain and (tensor.dtype, tensor.shape) == (stored.dtype, stored.shape):
                jobs.append(stored.jobs(bytes_of(tensor), None))
            else:
                tensor.detach().copy_(stored.read())
            stored.copies.append(identity(tensor))
        self.workers.run(chain.from_iterable(jobs), sum(stored.nbytes for stored, _ in pairs))


def _is_shape(shape: list[int]) -> bool:
    return len(shape) <= _MAX_DIMS and min(shape, default=0) >= 0 and math.prod(size or 1 for size in shape) < 2**58
