"""Gives each rank its own part of a store, and notices when the parts are missing, or divided otherwise.

The store's own note names the set of parts that is current, and says how each table was divided in it.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from embank._util.communicator import Communicator
from embank.errors import ConfigError, LostRowsError, StoreError
from embank.stores import Host, Redis, Store, metadata
from embank.stores.metadata import part, ranks_with_parts
from embank.stores.record_store import empty, opened
from embank.tables.sharding import ShardSpec

Note = dict[str, Any]


class Parts:
    """Making it is collective.

    Attributes:
        unclaimed: As in `Sharding`.
    """

    def __init__(self, ranks: Communicator, splits: Sequence[ShardSpec], placed: Sequence[tuple[int, ...]]) -> None:
        self._ranks, self._stores, divisions = ranks, list[Any](), list[dict[str, Any]]()
        for split, own in zip(splits, placed, strict=True):
            if _is_shared(store := split.table.storage):
                if store not in self._stores:
                    self._stores.append(store)
                    divisions.append({})
                divisions[self._stores.index(store)][split.table.name] = [[*own], split.table.rows * (split.count > 1)]
        found: list[Note] = []
        with ranks.together():
            found = [_note_of(store) for store in self._stores] if ranks.rank == 0 else []
        found = ranks.first(found)
        with ranks.together():
            lacks = [_lacks_part(*pair, ranks.rank) for pair in zip(self._stores, found, strict=True)]
        lacking = [
            [rank for rank, flag in enumerate(flags) if flag] for flags in zip(*ranks.gather(lacks), strict=True)
        ]
        problems = [*map(_problem, self._stores, found, divisions, lacking)]
        self._wanted = [*map(_wanted, found, divisions, problems)]
        with ranks.together():
            for store, note, wanted in zip(self._stores, found, self._wanted, strict=True):
                if wanted != note.get(metadata.PARTS) and ranks.rank in ranks_with_parts(wanted):
                    _has_note(self.of(store), make_one=True)
        with ranks.together():
            for store, note, wanted, problem in zip(self._stores, found, self._wanted, problems, strict=True):
                if wanted != note.get(metadata.PARTS) and ranks.rank == 0 and not problem:
                    _note_parts(store, wanted)
        problem = next(filter(None, problems), None)
        self.unclaimed: tuple[str, Callable[[], None]] | None = (problem, self._claim) if problem else None

    def of(self, store: Any) -> Store | None:
        """This rank's part."""
        if not _is_shared(store):
            return store
        return part(store, self._wanted[self._stores.index(store)], self._ranks.rank)

    def _claim(self) -> None:
        """Makes these parts current, and empties those that were."""
        replaced: list[Any] = []
        with self._ranks.together():
            if self._ranks.rank == 0:
                replaced = [_note_parts(*pair) for pair in zip(self._stores, self._wanted, strict=True)]
        replaced = self._ranks.first(replaced)
        with self._ranks.together():
            for store, old, new in zip(self._stores, replaced, self._wanted, strict=True):
                if old and old["name"] != new["name"]:
                    for rank in ranks_with_parts(old):
                        if rank % self._ranks.size == self._ranks.rank:
                            empty(part(store, old, rank))


def _is_shared(store: Any) -> bool:
    """Whether all ranks would open the same rows."""
    if isinstance(store, Host | None) or (isinstance(store, Redis) and store.namespace is None):
        return False
    if not hasattr(store, "part"):
        raise ConfigError(f"a {type(store).__name__} cannot be sharded without a method part(name) that gives a store")
    return True


def _lacks_part(store: Any, note: Note, rank: int) -> bool:
    """Whether the rank's part is gone, as it is when a rank with a local disk has come to another machine."""
    parts = note.get(metadata.PARTS)
    return parts is not None and rank in ranks_with_parts(parts) and not _has_note(part(store, parts, rank))


def _problem(store: Any, note: Note, division: Note, lacking: list[int]) -> str | None:
    """What keeps the rows from being used as they are."""
    parts = note.get(metadata.PARTS)
    held: Note = parts["tables"] if parts else dict.fromkeys(note["tables"])
    if moved := [name for name in division if held.get(name, division[name]) != division[name]]:
        was = f"ranks {held[moved[0]][0]}" if parts else "one process"
        problem = f"holds table {moved[0]!r} as it was divided for {was}, which does not fit the plan or its rows now"
    elif lacking:
        problem = f"has lost the part of rank {lacking[0]}, or that rank is on another machine now"
    else:
        return None
    if parts and (undeclared := held.keys() - division.keys()):
        raise ConfigError(
            f"{store} {problem}. Dividing it anew would lose table {min(undeclared)!r}, which the module does not "
            "declare: use another store"
        )
    return (
        f"{store} {problem}. "
        "Use embank.load to bring its rows back from a checkpoint, or reset_parameters() to start afresh"
    )


def _wanted(note: Note, division: Note, problem: str | None) -> Note:
    """The current parts if they will do. They stay as they are until others have been claimed."""
    if (parts := note.get(metadata.PARTS)) and not problem:
        return {"name": parts["name"], "tables": parts["tables"] | division}
    text = json.dumps([parts and parts["name"], division], sort_keys=True)
    return {"name": xxhash.xxh3_64_hexdigest(text.encode()), "tables": division}


def _has_note(own: Any, make_one: bool = False) -> bool:
    """A part gets one before the store's own note names it."""
    with opened(own) as records:
        try:
            found = records.note()
        except StoreError:  # a load can mend that, and anything else will report it
            return True
        if make_one and not found:
            records.commit(metadata.encode({}))
    return bool(found)


def _note_of(store: Any) -> Note:
    with opened(store) as records:
        return _read(records, store)


def _read(records: Any, store: Any) -> Note:
    metadata.decode(note := records.note(), store)  # which refuses a stranger's, and a newer one
    return json.loads(note or metadata.encode({}))


def _note_parts(store: Any, parts: Note) -> Note | None:
    """Returns the parts that the note named before."""
    with opened(store) as records:
        note = _read(records, store)
        try:
            records.commit(json.dumps({**note, metadata.PARTS: parts}).encode())
        except LostRowsError:  # a job of one process has left it in mid-training
            records.clear()
            records.commit(json.dumps({**note, "tables": {}, metadata.PARTS: parts}).encode())
    return note.get(metadata.PARTS)
