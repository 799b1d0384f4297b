"""`embank.prefetching`."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from embank.batch import Batch
from embank.cache.lease import MAX_DEPTH
from embank.errors import BatchError, ConfigError
from embank.modules.base import LookupModule

Item = TypeVar("Item")
_MAX_NESTING = 8


class prefetching(Generic[Item]):
    """A wrapper for a data loader. It yields the loader's items, having prefetched their batches `depth` items earlier.

    Batches and `KeyedJaggedTensor`s are found inside lists, tuples, dicts and the attributes of objects. Each goes to
    every module in `bags` that it fits. Like a `DataLoader`, the result has a length and can be iterated again.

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
            try:
                item = next(items)
            except Exception as error:  # raised only after the items that came before it
                while ahead:
                    yield ahead.popleft()
                if isinstance(error, StopIteration):
                    return
                raise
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
                    module.prefetch(batch)
                except BatchError:
                    continue  # it is for another module, or else its own lookup will say what is wrong


def _batches(item: Any, levels: int) -> Iterator[Any]:
    if isinstance(item, Batch) or hasattr(item, "stride_per_key_per_rank"):
        yield item
    elif levels:
        for part in _parts(item):
            yield from _batches(part, levels - 1)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple):
        return item if not set(map(type, item)) <= {int, float, str, bytes, bool} else ()
    if is_dataclass(item):
        return (getattr(item, field.name, None) for field in fields(item))
    return () if isinstance(item, nn.Module | type) else getattr(item, "__dict__", {}).values()
