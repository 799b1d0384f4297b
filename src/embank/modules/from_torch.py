"""Describes torch's own embedding modules as tables."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from embank.errors import ConfigError
from embank.init import Constant
from embank.table import Table

TorchModules = Mapping[str, nn.Module] | nn.ModuleDict | Iterable[nn.Module]


def by_name(modules: TorchModules) -> Any:
    """A mapping. The modules of a list are named "0", "1" and so on."""
    return modules if hasattr(modules, "items") else {str(i): module for i, module in enumerate(modules)}


def tables_like(modules: TorchModules) -> tuple[list[Table], list[Tensor]]:
    """The tables, and the weight of each."""
    named = by_name(modules)
    tables: dict[int, Table] = {}  # modules that share their weight share a table
    for name, module in named.items():
        table = _table_like(name, module)
        if (shared := tables.get(id(module.weight))) is not None:
            table = replace(shared, features={**shared.poolings, **table.poolings})
        tables[id(module.weight)] = table
    if [feature for table in tables.values() for feature in table.poolings] != [name for name, _ in named.items()]:
        raise ConfigError("modules that share a weight must be next to each other, as their outputs will be")
    return list(tables.values()), [named[table.name].weight for table in tables.values()]


def _table_like(name: str, module: nn.Module) -> Table:
    if not isinstance(module, nn.EmbeddingBag | nn.Embedding):
        raise ConfigError(f"{name!r} must be an nn.EmbeddingBag or nn.Embedding, not {type(module).__name__}")
    for option in ("padding_idx", "max_norm", "scale_grad_by_freq"):
        if (value := getattr(module, option)) is not None and value is not False:
            raise ConfigError(f"{name!r} has {option}={value}, which a Table cannot honour")
    pooling: Any = getattr(module, "mode", None)
    rows, dim = module.weight.shape
    return Table(name, rows, dim, pooling=pooling, dtype=module.weight.dtype, init=Constant())
