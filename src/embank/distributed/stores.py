"""Gives each rank its own part of a store, and notices when the parts hold tables that were divided otherwise.

The store's own note names the set of parts that is current, and says how each table was divided in it.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from embank.engine.ranks import Ranks
from embank.engine.splits import Split
from embank.errors import ConfigError, LostRowsError
from embank.stores import Host, Redis, Store, notes

Note = dict[str, Any]


class Parts:
    """Making it is collective.

    Attributes:
        unclaimed: As in `Sharding`.
    """

    def __init__(self, ranks: Ranks, splits: Sequence[Split], holders: Sequence[tuple[int, ...]]) -> None:
        self._ranks, self._stores, divisions = ranks, list[Any](), list[dict[str, Any]]()
        for split, own in zip(splits, holders, strict=True):
            if _is_shared(store := split.table.storage):
                if store not in self._stores:
                    self._stores.append(store)
                    divisions.append({})
                divisions[self._stores.index(store)][split.table.name] = [[*own], split.table.rows * (split.count > 1)]
        found = None
        with ranks.together():
            found = [_choose(*pair) for pair in zip(self._stores, divisions, strict=True)] if ranks.rank == 0 else None
        chosen: list[tuple[Note, str | None]] = ranks.gather(found)[0]
        self._wanted, problem = [note for note, _ in chosen], next((text for _, text in chosen if text), None)
        self.unclaimed: tuple[str, Callable[[], None]] | None = (problem, self._claim) if problem else None

    def of(self, store: Any) -> Store | None:
        """This rank's part."""
        if not _is_shared(store):
            return store
        return store.part(f"{self._wanted[self._stores.index(store)]['name']}-{self._ranks.rank}")

    def _claim(self) -> None:
        """Makes these parts current, and empties those that were."""
        replaced: list[Any] = []
        with self._ranks.together():
            if self._ranks.rank == 0:
                replaced = [_note_parts(*pair) for pair in zip(self._stores, self._wanted, strict=True)]
        replaced = self._ranks.gather(replaced)[0]
        with self._ranks.together():
            for store, old, new in zip(self._stores, replaced, self._wanted, strict=True):
                if old and old["name"] != new["name"]:
                    for rank in {r for ranks, _ in old["tables"].values() for r in ranks}:
                        if rank % self._ranks.size == self._ranks.rank:
                            _empty(store.part(f"{old['name']}-{rank}"))


def _is_shared(store: Any) -> bool:
    """Whether all ranks would open the same rows."""
    if isinstance(store, Host | None) or (isinstance(store, Redis) and store.namespace is None):
        return False
    if not hasattr(store, "part"):
        raise ConfigError(f"a {type(store).__name__} cannot be sharded without a method part(name) that gives a store")
    return True


def _choose(store: Any, division: dict[str, Any]) -> tuple[Note, str | None]:
    """The parts to use, and what keeps their rows from being used as they are."""
    with contextlib.closing(store.open()) as records:
        note = _read(records, store)
    parts = note.get(notes.PARTS)
    held = parts["tables"] if parts else dict.fromkeys(note["tables"], "one process")
    if not (moved := [name for name in division if held.get(name, division[name]) != division[name]]):
        wanted = {
            "name": parts["name"] if parts else _name_of(division),
            "tables": {**(held if parts else {}), **division},
        }
        if wanted != parts:
            _note_parts(store, wanted)
        return wanted, None
    was = held[moved[0]] if not parts else f"ranks {held[moved[0]][0]}"
    return {"name": _name_of(division), "tables": division}, (
        f"{store} holds table {moved[0]!r} as it was divided for {was}, which does not fit the plan or its rows now. "
        "Use embank.load to bring its rows back from a checkpoint, or reset_parameters() to start afresh"
    )


def _name_of(division: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(division, sort_keys=True).encode())


def _read(records: Any, store: Any) -> Note:
    notes.parse(note := records.note(), store)  # which refuses a stranger's, and a newer one
    return json.loads(note or notes.render({}))


def _note_parts(store: Any, parts: Note) -> Note | None:
    """Returns the parts that the note named before."""
    with contextlib.closing(store.open()) as records:
        note = _read(records, store)
        try:
            records.commit(json.dumps({**note, notes.PARTS: parts}).encode())
        except LostRowsError:  # a job of one process has left it in mid-training
            records.clear()
            records.commit(json.dumps({**note, "tables": {}, notes.PARTS: parts}).encode())
    return note.get(notes.PARTS)


def _empty(store: Any) -> None:
    with contextlib.closing(store.open()) as records:
        records.clear()
        records.commit(notes.render({}))
