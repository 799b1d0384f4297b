"""The parts of a store that ranks have shared. `parts` is the value of `notes.PARTS` in the store's own note."""

import contextlib
from collections.abc import Mapping
from typing import Any

from embank.stores import notes


def holders(parts: Mapping[str, Any]) -> list[int]:
    """The ranks that have a part."""
    return sorted({rank for ranks, _ in parts["tables"].values() for rank in ranks})


def part(store: Any, parts: Mapping[str, Any], rank: int) -> Any:
    return store.part(f"{parts['name']}-{rank}")


def opened(store: Any) -> contextlib.closing[Any]:
    from embank.stores.shelf import open_records  # which imports Numba

    return contextlib.closing(open_records(store))


def empty(store: Any) -> None:
    with opened(store) as records:
        records.clear()
        records.commit(notes.render({}))
