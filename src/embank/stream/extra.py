"""The dense state that travels with a version: the values that a checkpoint's `extra` takes, as one run of bytes."""

import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.checkpoint.values import MALFORMED, Encoder, rebuild
from embank.errors import CheckpointError, ConfigError
from embank.formats.tensor_file import DTYPES, dtype_name
from embank.stream.message import DamagedError, is_count, padded


class Extra:
    """A copy of `value` as it is now. Tensors are copied on their own device, so nothing waits for a GPU."""

    def __init__(self, value: Any) -> None:
        encoder = Encoder("extra")
        try:
            self._tree = encoder.encode(value)
        except CheckpointError as error:
            raise ConfigError(str(error).replace("cannot save", "cannot publish", 1)) from None
        self._tensors = {name: _copy(tensor) for name, tensor in encoder.tensors.items()}
        devices = {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}
        self._copied = [torch.cuda.current_stream(device).record_event() for device in devices]

    def pack(self) -> np.ndarray:
        """The bytes for a delta's note. On a GPU, this waits for the copies."""
        if self._tree is None:
            return np.empty(0, np.uint8)
        for event in self._copied:
            event.synchronize()
        shapes = {name: [dtype_name(tensor.dtype), list(tensor.shape)] for name, tensor in self._tensors.items()}
        text = json.dumps({"value": self._tree, "tensors": shapes}).encode()
        pieces = [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)]
        pieces += [
            tensor.view(-1).view(torch.uint8).cpu().numpy() for tensor in self._tensors.values() if tensor.numel()
        ]
        return np.concatenate([run for one in pieces for run in (one, np.zeros(padded(len(one)) - len(one), np.uint8))])


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def unpack(data: np.ndarray) -> Any:
    """The inverse of `Extra.pack`. The value's tensors are on the CPU, and are views of `data`."""
    if not len(data):
        return None
    end, tensors = 8 + int.from_bytes(data[:8].tobytes(), "little"), {}
    try:
        contents = json.loads(data[8:end].tobytes())
        for name, (kind, shape) in contents["tensors"].items():
            if kind not in DTYPES or not all(map(is_count, shape)):
                raise ValueError(f"{name!r} has an impossible dtype or shape")
            dtype, start = getattr(torch, kind), padded(end)
            end = start + math.prod(shape) * dtype.itemsize
            flat = (
                torch.from_numpy(data[start:end]).view(dtype)
                if end > start
                else torch.empty(0, dtype=dtype, device="cpu")
            )
            tensors[name] = flat.view(shape)
        return rebuild(contents["value"], lambda name, _: tensors[name])
    except (*MALFORMED, RuntimeError, AttributeError) as error:
        raise DamagedError(f"its extra is malformed ({error!r})") from error
