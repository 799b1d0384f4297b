"""`embank.convert` and `embank.to_torch`: from torch's embedding modules to embank's, and back."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from embank._util.torch_internals import has_hooks
from embank.cache.settings import Cache
from embank.engine.weight import Weight
from embank.errors import ConfigError, UsageError
from embank.modules.base import LookupModule
from embank.nn.modules import Embedding, EmbeddingBag, TableModule, unsupported
from embank.protocols import Store
from embank.table import DTYPES, MAX_DIM
from embank.tables.stored_column import load_column

Model = TypeVar("Model", bound=nn.Module)

MIN_SIZE = 2**19  # numbers in a table. Below it, torch's dense step costs less than a step of the engine does
_STAND_INS: dict[type, type[TableModule]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
_LISTED = 8  # names in a message

_logger = logging.getLogger("embank.convert")


def convert(
    model: Model,
    names: Iterable[str] | None = None,
    *,
    min_size: int | None = None,
    storage: Mapping[str, Store] | None = None,
    cache: Cache | None = None,
) -> Model:
    """Turns a model's `nn.Embedding` and `nn.EmbeddingBag` modules into embank's, in place, and returns the model.

    Modules and weights stay the same objects, so values, ties, freezing, hooks and state-dict keys are kept. The
    logger "embank.convert" warns of those that it leaves, with the reason. Then train the tables with an optimizer
    from `embank.optim`.

    Args:
        names: The modules to convert, by their paths in `named_modules()` or by patterns such as "towers.*".
        min_size: Tables of fewer numbers stay torch's, which is faster for them. By default 524,288, or 0 with `names`.
        storage: A store for some modules, by path. Each is converted whatever its size, and gets a `cache` of its own.

    Raises:
        ConfigError: A name matches no module, or one that cannot be converted. Nothing has changed then.

    Example:
        >>> model = embank.convert(torch.nn.Sequential(torch.nn.Embedding(200_000, 4), torch.nn.Linear(4, 1)))
        >>> dense = torch.optim.Adam(embank.optim.dense_parameters(model))
        >>> optimizer = embank.optim.Combined(dense, embank.optim.Adam(model))
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected the model itself, an nn.Module, not {type(model).__name__}")
    if isinstance(names, str) or not isinstance(storage, Mapping | None):
        raise ConfigError("names must be a list of module paths, and storage a dict that has a store for some of them")
    if cache and not storage:
        raise ConfigError("a cache is for tables with a storage=")
    everywhere = list(model.named_modules(remove_duplicate=False))
    found = {path: module for path, module in everywhere if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    stores = {_matching(found, path, exact=True)[0]: store for path, store in (storage or {}).items()}
    named = {module for name in names or () for module in _matching(found, name)} | stores.keys()
    least = min_size if min_size is not None else MIN_SIZE if names is None else 0

    paths = {module: path for path, module in reversed(everywhere)}
    holders = defaultdict(list)  # of each Parameter
    for module in paths:
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(module)
    chosen, left = defaultdict(list), defaultdict(list)
    for module in dict.fromkeys(found.values()):
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        sharing, path = holders.get(weight, [module]), paths[module] or "the model"
        if isinstance(module, TableModule):
            if module in stores:
                raise ConfigError(f"cannot give {path} a store: it is converted already")
        elif names is None or not named.isdisjoint(sharing):
            reason = _obstacle(module, weight)
            if module in stores and len(sharing) > 1:
                reason = "its weight is shared, so it must stay whole"
            if reason and module in named:
                raise ConfigError(f"cannot convert {path}: {reason}")
            if not reason and module not in stores and module.weight.numel() < least:
                reason = f"torch is faster below min_size={least:,} numbers"
            if reason:
                left[reason].append(path)
            else:
                chosen[weight].append(module)

    for modules in chosen.values():
        modules.sort(key=lambda module: type(module) is nn.Embedding)  # the first one's lookups go through the engine
        for module in modules:
            _convert_module(module, stores.get(module), cache)
    for reason, some in left.items():
        more = f" and {len(some) - _LISTED} more" * (len(some) > _LISTED)
        _logger.warning("embank.convert left %s%s: %s", ", ".join(some[:_LISTED]), more, reason)
    if not found:
        _logger.warning("embank.convert found no nn.Embedding or nn.EmbeddingBag in %s", type(model).__name__)
    return model


def _matching(found: Mapping[str, nn.Module], name: str, exact: bool = False) -> list[nn.Module]:
    matches = (
        [found[name]] if name in found else [found[path] for path in found if not exact and fnmatchcase(path, name)]
    )
    if not matches:
        raise ConfigError(f"{name!r} names no embedding module; the model has {list(found)}")
    return matches


def _obstacle(module: nn.Module, weight: nn.Parameter | None) -> str | None:
    """Why a module cannot be converted."""
    if type(module) not in _STAND_INS:
        return f"its class, {type(module).__name__}, is not torch's own"
    if weight is None or len([*module.children(), *module.buffers(), *module.parameters()]) > 1:
        return "it has other state than a weight"
    if option := unsupported(vars(module)):
        return f"{option}={getattr(module, option)!r} is not supported"
    if type(weight) is Weight:
        return None
    if type(weight) is not nn.Parameter or has_hooks(weight):
        return "its weight is sharded, has hooks or is otherwise no plain Parameter"
    if weight.dtype not in DTYPES or weight.device.type not in ("cpu", "cuda", "meta"):
        return f"a table cannot be {weight.dtype} on {weight.device}"
    if not weight.numel() or weight.shape[1] > MAX_DIM:
        return f"a table cannot have the shape {tuple(weight.shape)}"
    return None


def _convert_module(module: Any, store: Store | None, cache: Cache | None) -> None:
    weight, stock = module.weight, type(module)
    module.__class__ = _STAND_INS[stock]
    try:
        if type(weight) is Weight:
            module.share_table(weight)
        else:
            module.build_table(weight.device, store, cache=cache if store else None)
    finally:
        if "trainer" not in vars(module):
            module.__class__ = stock


def to_torch(model: Model) -> Model:
    """A copy of a model in which torch's modules replace those of `embank.nn`. It runs and loads without embank.

    A table in a store is read into memory whole.

    Raises:
        UsageError: The model has a table with `ids=`, or a module that takes a `Batch`.

    Example:
        >>> embank.to_torch(torch.nn.Sequential(embank.nn.Embedding(500, 4)))
        Sequential(
          (0): Embedding(500, 4)
        )
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected the model itself, an nn.Module, not {type(model).__name__}")
    found = {path or "the model": module for path, module in model.named_modules() if isinstance(module, LookupModule)}
    for path, module in found.items():
        if type(module) not in _STAND_INS.values():
            raise UsageError(f"torch has no module like {path}, a {type(module).__name__}: use torch.export.export")
        if module.tables[0].ids:
            raise UsageError(f"{path} has ids=, which torch's modules cannot follow: serve it with embank.quantize")
    modules: list[Any] = list(found.values())
    memo: dict[int, Any] = {id(module): module.stock.__new__(module.stock) for module in modules}
    for module in modules:
        if (table := module.tables[0]).storage:
            rows = torch.empty(table.rows, table.dim, dtype=table.dtype, device=module.device)
            load_column(rows, module.engine.tables.column(0))
            handle = module.trainer.handles[0]
            memo[id(handle)] = nn.Parameter(rows, handle.requires_grad)
    states = [{k: v for k, v in module.__getstate__().items() if k not in module.own_attributes} for module in modules]
    for module, state in zip(modules, states, strict=True):
        memo[id(module)].__setstate__(copy.deepcopy(state, memo))
    return copy.deepcopy(model, memo)
