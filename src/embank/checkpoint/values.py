"""Python values as JSON, exactly and without pickle. Tensors, arrays and bytes go to a file, and leave their name."""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embank.checkpoint.shards import ChunkedTensor, ShardedRows
from embank.checkpoint.stores import SavedStore
from embank.errors import CheckpointError
from embank.formats.manifest import role_of
from embank.formats.tensor_file import DTYPES, dtype_name, identity
from embank.tables.sharding import Part, is_spread
from embank.tables.stored_column import StoredColumn
from embank.tables.watched import unwatched

MALFORMED = ValueError, TypeError, LookupError, OverflowError, RecursionError  # what `rebuild` may raise

_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_NUMPY_DTYPE = re.compile(r"[<>|][biufcmMSU]\d+(\[\w+\])?")  # no objects, and no records
_MAX_DEPTH = 64
_EXACT_IN_JSON = 2**53


class Encoder:
    """Collects one file's tensors, without copying them, from the values that it encodes.

    A column on one of `stores` leaves only its place, as its rows are saved with its store. With a `rank`, it also
    takes sharded values, and leaves lists in their place that are completed once all ranks have encoded theirs.

    Attributes:
        shards: For each `Part`, a list that has this rank's, if any.
        chunks: For each DTensor, by name, an empty list.
    """

    def __init__(self, role: str, stores: Sequence[object] = (), rank: int | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.shards, self.chunks = list[list[Any]](), dict[str, list[Any]]()
        self._role, self._stores, self._rank = role, stores, rank
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, *keys: Any) -> Any:
        """`keys` lead to `value`. They name its tensors, and its place in an error."""
        kind = type(value := unwatched(value))  # a subclass would come back as its base, so it is refused
        if len(keys) > _MAX_DEPTH:
            raise self._refusal(keys[:4], f"it contains itself, or is nested over {_MAX_DEPTH} deep")
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list or kind in _COLLECTIONS.values():
            items = [self.encode(item, *keys, index) for index, item in enumerate(value)]
            return items if kind is list else {kind.__name__: items}
        if kind in _MAPPINGS.values():
            pairs = [[self.encode(key, *keys, key), self.encode(item, *keys, key)] for key, item in value.items()]
            return {kind.__name__: pairs}
        if kind in (Tensor, nn.Parameter):
            return {"tensor": self._add(value, keys)}
        if kind is Part and self._role != "extra":
            is_held = value.local is not None and not value.is_copy
            self.shards.append([self.encode(value.local, *keys, f"@{self._rank}")] if is_held else [])
            return {"shards": self.shards[-1]}
        if is_spread(value) and self._rank is not None and self._role != "extra" and value.numel():
            return {"chunks": [list(value.shape), self.chunks.setdefault(self._add(value, keys), [])]}
        if kind is StoredColumn:
            if value.store not in self._stores:
                raise self._refusal(keys, "a table in a store can only be saved as part of the model")
            return {"column": [self._stores.index(value.store), value.table, value.name, list(value.shape)]}
        if kind is bytes:
            return {"bytes": self._add_bytes(np.frombuffer(value, np.uint8), keys)}
        if kind is np.ndarray or isinstance(value, np.generic):
            array = np.asarray(value)
            if not _NUMPY_DTYPE.fullmatch(array.dtype.str):
                raise self._refusal(keys, f"NumPy's dtype {array.dtype} is not supported")
            name = self._add_bytes(array.ravel().view(np.uint8), keys)
            return {"ndarray" if kind is np.ndarray else "scalar": [name, array.dtype.str, list(array.shape)]}
        raise self._refusal(keys, f"its type is {kind.__qualname__}. Use plain containers, numbers, text and tensors")

    def _add_bytes(self, data: np.ndarray, keys: tuple[Any, ...]) -> str:
        return self._add(torch.from_numpy(data if data.flags.writeable else data.copy()), keys)

    def _add(self, tensor: Tensor, keys: tuple[Any, ...]) -> str:
        if tensor.is_meta:
            raise self._refusal(keys, "it is on the meta device, so it has no values. Call to_empty(device=...) first")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self._refusal(keys, "sparse and nested tensors are not supported")
        if dtype_name(tensor.dtype) not in DTYPES:
            raise self._refusal(keys, f"{tensor.dtype} is not supported")
        if (same := keys if is_spread(tensor) else identity(tensor)) not in self._names:
            name = ".".join(map(str, keys or [self._role])).encode(errors="backslashreplace").decode()
            name = role_of(name, self._rank or 0) if self._role == "extra" else name  # each rank has its own
            while name in self.tensors or name == "__metadata__":
                name += f"~{len(self.tensors)}"
            self._names[same], self.tensors[name] = name, tensor
        return self._names[same]

    def _refusal(self, keys: tuple[Any, ...], problem: str) -> CheckpointError:
        return CheckpointError(f"cannot save {self._role}{''.join(f'[{key!r}]' for key in keys)}: {problem}")


def rebuild(
    tree: Any, tensor: Callable[[str, bool], Any], lazy: bool = False, stores: Sequence[SavedStore] = ()
) -> Any:
    """The inverse of `Encoder.encode`. `tensor` takes a name, and whether it may be left unread, as `lazy` asks."""

    def value_of(node: Any) -> Any:
        if isinstance(node, list):
            return [value_of(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(tag, body)] = node.items()
        match tag, body:
            case "int", str():
                return int(body, 16)
            case "float", str():
                return float(body)
            case "tensor", str():
                return tensor(body, lazy)
            case "column", [int(store), str(table), str(name), list(shape)]:
                return stores[store].column(table, name, shape)
            case "shards", [whole]:
                return value_of(whole)
            case "shards", list() if lazy:
                return ShardedRows(value_of(body))
            case "chunks", [list(shape), list(chunks)]:
                chunked = ChunkedTensor(tuple(shape), {tuple(offsets): tensor(name, True) for offsets, name in chunks})
                return chunked if lazy else chunked.read()
            case "bytes", str():
                return tensor(body, False).numpy().tobytes()
            case "ndarray" | "scalar", [name, dtype, list(shape)] if _NUMPY_DTYPE.fullmatch(dtype):
                array = np.frombuffer(tensor(name, False).numpy(), dtype).reshape(shape)
                return array if tag == "ndarray" else array[()]
            case _, list() if tag in _MAPPINGS:
                return _MAPPINGS[tag]({value_of(key): value_of(item) for key, item in body})
            case _, list() if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](value_of(body))
        raise ValueError(f"bad {tag!r}")

    return value_of(tree)
