"""Which tables a parameter group names, and whether it may have them."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from embank.engine.engine import Engine
from embank.errors import ConfigError
from embank.optim.groups import Group


def find_tables(engines: Mapping[str, Engine], group: Mapping[str, Any]) -> list[tuple[Engine, int]]:
    """A group's tables. A name may be qualified by its module's path, and a handle stands for its table."""
    known: dict[Any, list[tuple[Engine, int]]] = {None: []}
    for path, engine in engines.items():
        for index, table in enumerate(engine.rows.tables):
            for key in {
                None,
                table.name,
                f"{path}.{table.name}".replace("_orig_mod.", ""),
                id(engine.handles[index]),
            }:
                known.setdefault(key, []).append((engine, index))
    if "tables" not in group and "params" not in group:
        raise ConfigError(f'a group needs "tables": a list of names. It has {list(group)}')
    wanted = group["params"] if "params" in group else group["tables"]
    if wanted is None:
        return known[None]
    keys = [
        id(key) if isinstance(key, Tensor) else key
        for key in ([wanted] if isinstance(wanted, str | Tensor) else wanted)
    ]
    names = [table.name for engine in engines.values() for table in engine.rows.tables]
    for key in keys or [[]]:
        if not isinstance(key, str | int) or key not in known:
            shown = "a dense parameter" if isinstance(key, int) else repr(key)
            raise ConfigError(f"{shown} does not name a table; the tables are {names}")
    return list(dict.fromkeys(entry for key in keys for entry in known[key]))


def check_free(engine: Engine, tables: frozenset[int], siblings: Iterable[Group]) -> None:
    """Refuses tables that another optimizer has and has never stepped: two set up together are a mistake."""
    taken = {table for group in siblings for table in group.members.get(engine, ())}
    for table in sorted(tables):
        if _is_claimed(engine, table):
            gc.collect()  # the other one may be garbage in a cycle
        if table in taken or _is_claimed(engine, table):
            raise ConfigError(
                f"table {engine.rows.tables[table].name!r} already has an optimizer. Give each optimizer and "
                "group its own tables=[...], or close() the other optimizer"
            )


def _is_claimed(engine: Engine, table: int) -> bool:
    update = engine.rows.update_of(table)
    owner = update.owner() if update else None
    return owner is not None and not owner.has_stepped
