"""Id maps in a state dict. A key names the kind of map and its version, as in `item.dynamic_v1.owners`."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from embank.engine.columns import alias
from embank.ids import Finder

_KEY = re.compile(r"([a-z]+_v\d+)\.\w+")


def state_of(finder: Finder | None, prefix: str) -> dict[str, Tensor]:
    """A map's part of a state dict. `prefix` ends in the table's name and a dot."""
    return (
        {f"{prefix}{_label(finder)}.{name}": alias(array) for name, array in finder.state().items()} if finder else {}
    )


def found_in(state_dict: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The maps that a table has in `state_dict`, by label."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in state_dict.items():
        if key.startswith(prefix) and (match := _KEY.fullmatch(key, len(prefix))):
            found.setdefault(match[1], {})[key.rpartition(".")[2]] = value
    return found


def misfit(finder: Finder | None, found: Mapping[str, Mapping[str, Any]], has_weights: bool) -> str | None:
    """Why a table cannot load the maps that were `found` for it, or None if it can."""
    if not (found or has_weights):
        return None
    if list(found) != ([_label(finder)] if finder else []):
        own = _label(finder) if finder else "none"
        return f"its id map is {own}, and that of the state dict is {' and '.join(found) or 'none'}"
    if not finder:
        return None
    if not has_weights:
        return "its id map cannot be loaded without its weights"
    state = found[_label(finder)]
    wanted, given = ({name: _form(array) for name, array in one.items()} for one in (finder.state(), state))
    if wanted != given:
        return f"its id map needs {wanted}, and got {given}"
    flaw = None if any(array.is_meta for array in state.values()) else finder.flaw_in(state)
    return flaw and f"the id map in the state dict is damaged: {flaw}"


def _label(finder: Finder) -> str:
    return "{kind}_v{version}".format(**finder.description)


def _form(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}" if isinstance(array, Tensor) else type(array).__name__
