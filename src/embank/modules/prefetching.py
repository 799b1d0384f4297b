"""`embank.prefetching`."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from embank._util.torch_internals import base_of, version_of
from embank.batch import Batch
from embank.cache.lease import MAX_DEPTH
from embank.errors import BatchError, ConfigError, UsageError
from embank.modules.base import LookupModule, as_batch

Item = TypeVar("Item")
_MAX_NESTING = 8
_SAMPLES = 256  # about so many elements of an array are compared
_IN_NUMPY = {torch.int32, torch.int64, torch.uint8, torch.bool, torch.float16, torch.float32, torch.float64}


class prefetching(Generic[Item]):
    """A wrapper for a data loader. It yields the loader's items, having prefetched their batches `depth` items earlier.

    Batches and `KeyedJaggedTensor`s are found inside lists, tuples, dicts and the attributes of objects. Each goes to
    every module in `bags` that has features of it.
    Like a `DataLoader`, the result has a length and can be iterated again.

    Raises:
        UsageError: The loader changes an item that is still waiting, as one that refills a buffer does.

    Example:
        >>> table = embank.Table("item", 10**9, 4, storage=embank.stores.Host())
        >>> bags = embank.EmbeddingBags([table], cache=embank.Cache("1MiB"))
        >>> loader = [embank.Batch.from_dict({"item": [step]}) for step in range(3)]
        >>> outputs = [bags(batch) for batch in embank.prefetching(loader, bags)]
    """

    def __init__(self, loader: Iterable[Item], bags: nn.Module, depth: int = 2) -> None:
        if not isinstance(depth, int) or not 0 <= depth < MAX_DEPTH:
            raise ConfigError(f"depth must be an integer from 0 to {MAX_DEPTH - 1}, not {depth!r}")
        modules = bags.modules() if isinstance(bags, nn.Module) else []
        self._modules = [module for module in modules if isinstance(module, LookupModule)]
        if not self._modules:
            raise ConfigError(f"{type(bags).__name__} holds no embank tables")
        self._loader, self._depth = loader, depth

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Item]:
        ahead: deque[Item] = deque()
        items, first = iter(self._loader), True
        while True:
            waiting = _fingerprint(list(ahead), _MAX_NESTING + 1)
            try:
                item = next(items)
            except Exception as error:  # raised only after the items that came before it
                while ahead:
                    yield ahead.popleft()
                if isinstance(error, StopIteration):
                    return
                raise
            if waiting != _fingerprint(list(ahead), _MAX_NESTING + 1):
                raise UsageError(
                    "the loader has changed an item that is still waiting for its turn. To be read ahead, it must "
                    "yield new tensors each time: clone those that it refills"
                )
            self._prefetch(item, first)
            ahead.append(item)
            first = False
            if len(ahead) > self._depth:
                yield ahead.popleft()

    def _prefetch(self, item: Item, must_have_one: bool) -> None:
        batches = list({id(batch): batch for batch in _batches(item, _MAX_NESTING)}.values())
        if must_have_one and not batches:
            raise ConfigError(f"the loader's first item, a {type(item).__name__}, holds no embank.Batch to prefetch")
        for batch in batches if self._depth else ():
            for module in self._modules:
                try:
                    _prefetch_present(module, as_batch(batch))
                except BatchError:
                    continue  # it is for another module, or else its own lookup will say what is wrong


def _prefetch_present(module: LookupModule, batch: Batch) -> None:
    """A batch that names only some of the module's features is for a lookup of those."""
    named = set(batch.features or ())
    present = [name for name in module.features if name in named]
    if 0 < len(present) < len(module.features):
        module.prefetch(batch, features=present)
    else:
        module.prefetch(batch)


def _batches(item: Any, levels: int) -> Iterator[Any]:
    if isinstance(item, Batch) or hasattr(item, "stride_per_key_per_rank"):
        yield item
    elif levels:
        for part in _parts(item):
            yield from _batches(part, levels - 1)


def _fingerprint(item: Any, levels: int) -> Any:
    """A value that changes when an array in `item` is replaced or refilled, at a cost that does not grow with it."""
    if isinstance(item, Batch):
        return [_fingerprint(array, 0) for array in (item.ids, item.offsets, item.weights, item.inverse)]
    if isinstance(item, Tensor):
        # NumPy can write to a CPU tensor without raising its version. Reading a GPU's would wait for it.
        is_plain = type(item) is Tensor and item.is_cpu and item.layout == torch.strided and not item.is_nested
        values = _fingerprint(np.from_dlpack(item.detach()), 0) if is_plain and item.dtype in _IN_NUMPY else id(item)
        has_own_version = not item.is_inference() and base_of(item) is None  # all views of a tensor share one
        return values, version_of(item) if has_own_version else None
    if isinstance(item, np.ndarray):
        return item.flat[:: item.size // _SAMPLES | 1].tobytes()
    return [_fingerprint(part, levels - 1) for part in _parts(item)] if levels else None


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple):
        return item if not set(map(type, item)) <= {int, float, str, bytes, bool} else ()
    if is_dataclass(item):
        return (getattr(item, field.name, None) for field in fields(item))
    return () if isinstance(item, nn.Module | type) else getattr(item, "__dict__", {}).values()
