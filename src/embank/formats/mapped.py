"""Saved tensors used in place, through private memory maps. Each block is verified when it is first needed."""

import contextlib
import copy
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from embank.formats.manifest import DamagedError
from embank.formats.tensor_file import BLOCK, BlockBuffer, FileTensor, TensorFile, block_spans, bytes_of

_DIGEST = np.dtype(">u8")
# Without it Linux refuses a private map larger than memory, in case every page is written.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def digests_of(tensor: Tensor) -> Tensor:
    """The digests of a contiguous tensor's blocks, as bytes."""
    memory, buffer = bytes_of(tensor), BlockBuffer()
    digests = [xxhash.xxh3_64_intdigest(buffer.take(memory, span).data) for span in block_spans(len(memory))]
    return torch.from_numpy(np.array(digests, _DIGEST).view(np.uint8))


def map_file(descriptor: int) -> np.ndarray:
    """Maps a file copy-on-write: processes share its pages until they write to them, and the file never changes."""
    if hasattr(mmap, "MAP_PRIVATE"):
        pages = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    else:
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and not on every file system
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class _Blocks:
    def __init__(self, stored: FileTensor, memory: np.ndarray, digests: np.ndarray) -> None:
        self.path, self.name, self.memory, self.digests = stored.file.path, stored.name, memory, digests
        self.unverified = np.ones(len(digests), bool)


class MappedFiles:
    """Hands out mapped tensors, and verifies them from any number of threads. Once it finds damage it always raises."""

    def __init__(self) -> None:
        self._files: dict[TensorFile, np.ndarray] = {}
        self._tensors: dict[int, _Blocks] = {}  # those not yet verified in full, by address
        self._damage: tuple[Path, str] | None = None

    def add(self, stored: FileTensor, digests: Tensor) -> Tensor:
        """Maps a tensor. `digests` is what `digests_of` gave when the tensor was saved."""
        joined = digests.numpy().tobytes()
        if xxhash.xxh3_64_hexdigest(joined) != stored.checksum or len(joined) != 8 * -(-stored.nbytes // BLOCK):
            raise DamagedError(stored.file.path, f"the digests of {stored.name!r} do not fit its checksum")
        if not stored.nbytes:
            return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        if stored.file not in self._files:
            self._files[stored.file] = map_file(stored.file.shared.fileno())
        memory = self._files[stored.file][stored.offset :][: stored.nbytes]
        self._tensors[memory.ctypes.data] = _Blocks(stored, memory, np.frombuffer(joined, _DIGEST))
        return torch.from_numpy(memory).view(stored.dtype).view(stored.shape)

    def verify_rows(self, tensor: Tensor, rows: np.ndarray) -> None:
        """Verifies the blocks that hold these rows, which are smaller than a block. It skips rows that do not exist."""
        if blocks := self._tensors.get(tensor.data_ptr()):
            width = tensor.stride(0) * tensor.itemsize
            starts = rows[(rows >= 0) & (rows < len(tensor))].astype(np.int64) * width
            touched = np.concatenate([starts, starts + width - 1]) // BLOCK
            self._verify(blocks, np.unique(touched[blocks.unverified[touched]]))
        self._raise_damage()

    def verify_whole(self, tensor: Tensor) -> None:
        if blocks := self._tensors.get(tensor.data_ptr()):
            self._verify(blocks, range(len(blocks.digests)))
        self._raise_damage()

    def only(self, tensors: Iterable[Tensor]) -> "MappedFiles":
        """A copy that verifies only these tensors."""
        part, addresses = copy.copy(self), {tensor.data_ptr() for tensor in tensors}
        part._tensors = {address: blocks for address, blocks in self._tensors.copy().items() if address in addresses}
        return part

    def verify_next(self) -> bool:
        """Verifies one more block. Returns whether any may be left."""
        if pending := list(self._tensors.values()):
            self._verify(pending[0], [int(pending[0].unverified.argmax())])
        self._raise_damage()
        return bool(self._tensors)

    def verify_all(self) -> None:
        for blocks in list(self._tensors.values()):
            self._verify(blocks, range(len(blocks.digests)))
        self._raise_damage()

    def _verify(self, blocks: _Blocks, numbers: Iterable[int]) -> None:
        for number in numbers:
            if blocks.unverified[number] and not self._damage:
                found = xxhash.xxh3_64_intdigest(blocks.memory[number * BLOCK :][:BLOCK].data)
                if found == int(blocks.digests[number]):
                    blocks.unverified[number] = False
                elif blocks.unverified[number]:  # or else another thread has verified it, and may have changed it
                    self._damage = blocks.path, f"the checksum of {blocks.name!r} is wrong, in its MiB {number}"
        if not blocks.unverified.any():
            self._tensors.pop(blocks.memory.ctypes.data, None)

    def _raise_damage(self) -> None:
        if self._damage:
            raise DamagedError(*self._damage)
