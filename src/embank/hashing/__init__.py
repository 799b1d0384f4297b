"""Stable ids for strings and integers: `embank.ids.hash`, which `embank train` uses too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank._util.arrow import as_arrow, is_arrow, pyarrow, whole_numbers
from embank.errors import BatchError
from embank.kernels import cpu
from embank.table import checked_size


def hash(values: Any, id_space: int | None = None) -> Tensor:
    """A stable int64 id for each string or integer, the same in every process and release, and in `embank train`.

    An integer has the id of its decimal text. Spaces around a text are no part of it, nor is a final ".0", which pandas
    adds to integers. None, NaN and null have the id of the empty string. The hash is not cryptographic.

    Args:
        values: One value, a list, a tensor, or an array or column of NumPy, pandas or Arrow. The ids have its shape.
        id_space: Gives ids below this, for a `Pruned` or plain table. By default they may be any int64.

    Example:
        >>> embank.ids.hash(["alice", "42"])[1] == embank.ids.hash(42)
        tensor(True)
    """
    if id_space is not None:
        id_space = checked_size("id_space", id_space, 2**63 - 1)
    device = values.device if isinstance(values, Tensor) else "cpu"
    # pandas' own dtypes come by way of Arrow, as NumPy would make floats of integers that have gaps.
    if is_arrow(values) and not isinstance(getattr(values, "dtype", None), np.dtype):
        shape, ids = (-1,), _of_arrow(as_arrow("the values to hash", values))
    else:
        array = _as_array(values)
        shape, ids = array.shape, _of_array(array.ravel())
    if id_space:
        ids %= np.uint64(id_space)
    return torch.from_numpy(ids.view(np.int64).reshape(shape)).to(device)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        if values.is_floating_point():
            raise _refusal(values.dtype)
        return values.numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)
    if hasattr(values, "to_numpy") and not isinstance(getattr(values, "dtype", None), np.dtype):
        return values.to_numpy(object)
    # A list becomes objects, since NumPy would give all its values one type, and all its strings one length.
    return np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)


def _of_array(values: np.ndarray) -> np.ndarray:
    """The ids of a flat array, as uint64."""
    if values.dtype.kind in "iu":
        return _of_integers(values)
    if values.dtype.kind == "f":
        return _of_floats(values)
    if values.dtype.kind not in "OSTU":
        raise _refusal(values.dtype)
    objects = values.tolist()
    if len(kinds := set(map(type, objects))) == 1:
        return _of_objects(objects, kinds.pop())
    ids, found = np.empty(len(objects), np.uint64), np.fromiter(map(id, map(type, objects)), np.uintp, len(objects))
    for kind in kinds:
        chosen = found == id(kind)
        ids[chosen] = _of_objects(values[chosen].tolist(), kind)
    return ids


def _of_objects(values: list[Any], kind: type) -> np.ndarray:
    if issubclass(kind, str):
        try:
            text = "".join(values).encode()
        except UnicodeEncodeError as error:
            raise BatchError(f"a string to hash is not Unicode ({error.reason}): give it as bytes") from None
        return _of_bytes(text, values if text.isascii() else list(map(str.encode, values)))
    if issubclass(kind, bytes):
        return _of_bytes(b"".join(values), values)
    if issubclass(kind, int | np.integer) and kind is not bool:
        try:
            return _of_integers(np.array(values, kind if issubclass(kind, np.integer) else np.int64))
        except OverflowError:
            return _of_objects(list(map(str, values)), str)
    if issubclass(kind, float | np.floating):
        return _of_floats(np.array(values))
    if kind.__name__ in ("NoneType", "NAType"):
        return _of_bytes(b"", [b""]).repeat(len(values))
    raise _refusal(kind.__name__)


def _of_arrow(values: Any) -> np.ndarray:
    pa, kind = pyarrow(), values.type
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and not values.null_count):
        return _of_array(values.to_numpy(zero_copy_only=False))
    if pa.types.is_integer(kind) or pa.types.is_null(kind):
        values = values.cast(pa.large_string())
    if (is_large := values.type not in (pa.string(), pa.binary())) or values.null_count:
        try:
            values = values.cast(pa.large_binary() if is_large else pa.binary()).fill_null(b"")
        except pa.ArrowNotImplementedError:
            raise _refusal(kind) from None
    _, offsets, text = values.buffers()
    bounds = np.frombuffer(offsets or bytes(8), np.int64 if is_large else np.int32)[values.offset :][: len(values) + 1]
    return _of_texts(np.frombuffer(text or b"", np.uint8), np.ascontiguousarray(bounds, np.int64))


def _of_floats(values: np.ndarray) -> np.ndarray:
    numbers = whole_numbers("the values to hash", np.where(is_missing := np.isnan(values), 0, values))
    return np.where(is_missing, _of_bytes(b"", [b""]), _of_integers(numbers))


def _of_bytes(text: bytes, parts: list[Any]) -> np.ndarray:
    bounds = np.zeros(len(parts) + 1, np.int64)
    np.fromiter(map(len, parts), np.int64, len(parts)).cumsum(out=bounds[1:])
    return _of_texts(np.frombuffer(text, np.uint8), bounds)


def _of_texts(text: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    from embank.hashing.kernels import hash_texts  # which imports Numba

    ids = np.empty(len(bounds) - 1, np.uint64)
    cpu.entry(hash_texts)(text.ctypes.data, bounds.ctypes.data, len(ids), ids.ctypes.data)
    return ids


def _of_integers(values: np.ndarray) -> np.ndarray:
    from embank.hashing.kernels import hash_integers

    is_signed = values.dtype.kind == "i"
    values = np.ascontiguousarray(values, np.int64 if is_signed else np.uint64)
    digits, ids = np.empty(20, np.uint8), np.empty(len(values), np.uint64)
    cpu.entry(hash_integers)(values.ctypes.data, int(is_signed), len(values), digits.ctypes.data, ids.ctypes.data)
    return ids


def _refusal(kind: object) -> BatchError:
    return BatchError(
        f"only strings, bytes and integers can be hashed, not {kind}. For bags of different lengths, hash all their "
        "values for Batch.from_lengths, or use Batch.from_arrow(..., hashed=[...])"
    )
