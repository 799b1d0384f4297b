"""`StoreParts` gives each rank its own part of a store, and notices when parts are missing or were divided otherwise.

The store's own metadata names the set of parts that is current, and says how each table was divided in it.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from embank._util.communicator import Communicator
from embank.errors import ConfigError, LostRowsError, StoreError
from embank.kernels.arrays import CONTIGUOUS, ID_BITS
from embank.stores import Store, metadata
from embank.stores.joint import SharedStamps, outlasts_module, reconcile
from embank.stores.metadata import Joint, map_name, new_revision, part, ranks_with_parts
from embank.stores.record_store import empty, open_store, opened
from embank.tables.sharding import ShardSpec

Json = dict[str, Any]


class StoreParts:
    """The parts that a sharded module's stores are to have. Making it is collective.

    Attributes:
        problem: Why the current parts cannot be used. Then `own` gives new ones, which `make_current` switches to.
        stamps: For the commits of the parts.
        specs: Those that it was given, with the sizes that a load or a resize has given to stored shards.
    """

    def __init__(self, communicator: Communicator, specs: Sequence[ShardSpec], plan: Mapping[str, Any]) -> None:
        self._communicator, rank = communicator, communicator.rank
        self._stores: list[Any] = []
        divisions: list[Json] = []  # for each store: its tables' shard ranks and, if they are divided, rows
        for spec in specs:
            if _is_shared(store := spec.table.storage):
                if store not in self._stores:
                    self._stores.append(store)
                    divisions.append({})
                name, rows = spec.table.name, spec.table.rows if spec.count > 1 else 0
                divisions[self._stores.index(store)][name] = [list(plan[name]), rows]

        with communicator.together():
            found = [_metadata_of(store) for store in self._stores] if rank == 0 else []
        found = communicator.first(found)
        current = [contents.get(metadata.PARTS) for contents in found]
        with communicator.together():
            lost = [_lacks_part(store, parts, rank) for store, parts in zip(self._stores, current, strict=True)]
        lost_by_store = list(zip(*communicator.gather(lost), strict=True))
        # Only the parts know a table's size, as a resize lasts from their commit.
        held, stamps = self._open(plan, found, divisions, lost_by_store, {})
        if misfits := {} if self.problem else _misfits(specs, held):
            held, stamps = self._open(plan, found, divisions, lost_by_store, misfits)
        self.specs = tuple(_as_held(spec, held[spec.table.name], grows=not self.problem) for spec in specs)
        first, earlier = sum(map(len, stamps[:rank])), [stamp for theirs in stamps for stamp in theirs]
        self.stamps = SharedStamps(communicator.first(new_revision()), first, len(earlier), earlier)

    def _open(
        self, plan: Mapping[str, Any], found: list[Json], divisions: list[Json], lost: list[Any], misfits: Json
    ) -> tuple[dict[str, list[int | None]], list[list[str]]]:
        """Chooses the parts, and brings them to one commit. Returns the rows of each shard, and each rank's stamps."""
        communicator, rank = self._communicator, self._communicator.rank
        current = [contents.get(metadata.PARTS) for contents in found]
        problems = list(map(partial(_problem, misfits), self._stores, found, divisions, lost))
        self.problem = next(filter(None, problems), None)
        self._wanted = list(map(_wanted, current, divisions, problems))

        # Every part has metadata before the store's own names it, so one that has none is lost.
        changed = [n for n, wanted in enumerate(self._wanted) if wanted != current[n]]
        with communicator.together():
            for n in changed:
                if rank in ranks_with_parts(self._wanted[n]):
                    _has_metadata(self.own(self._stores[n]), create=True)
        with communicator.together():
            for n in changed:
                if rank == 0 and not problems[n]:
                    _set_parts(self._stores[n], self._wanted[n])

        with contextlib.ExitStack() as stack:
            with communicator.together():
                here = [self._stores[n] for n, one in enumerate(divisions) if rank in ranks_with_parts({"tables": one})]
                own = [stack.enter_context(contextlib.closing(open_store(self.own(store)))) for store in here]
            if mismatch := reconcile(own, communicator):
                self.problem = self.problem or f"{mismatch}. Use embank.load to go back to a checkpoint"
        held = communicator.gather({name: table.rows for one in own for name, table in one.tables.items()})
        sizes = {name: [held[rank].get(name) for rank in ranks] for name, ranks in plan.items()}
        return sizes, communicator.gather([one.joint.stamp for one in own])

    def own(self, store: Any) -> Store | None:
        """This rank's part."""
        if not _is_shared(store):
            return store
        return part(store, self._wanted[self._stores.index(store)], self._communicator.rank)

    def make_current(self) -> None:
        """Collective. Names these parts in the stores' metadata, and empties those that they replace."""
        communicator = self._communicator
        with communicator.together():
            replaced = list(map(_set_parts, self._stores, self._wanted)) if communicator.rank == 0 else []
        replaced = communicator.first(replaced)
        with communicator.together():
            for store, old, new in zip(self._stores, replaced, self._wanted, strict=True):
                if old and old["name"] != new["name"]:
                    for rank in ranks_with_parts(old):
                        if rank % communicator.size == communicator.rank:
                            empty(part(store, old, rank))

    def purge_undivided(self) -> None:
        """Collective. Removes what one process had written to the stores, of the tables that are in parts now."""
        with self._communicator.together():
            for store, parts in zip(self._stores, self._wanted, strict=True) if self._communicator.rank == 0 else ():
                with opened(store) as records:
                    held = metadata.decode(note := records.note(), store)
                    names = held.keys() & {*parts["tables"], *map(map_name, parts["tables"])}
                    if numbers := [held[name].number for name in names]:
                        records.commit(note)
                        keys = np.concatenate([np.empty(0, np.int64), *records.keys()])
                        records.purge(keys[np.isin(keys >> ID_BITS, numbers)])


def _misfits(specs: Sequence[ShardSpec], held: Mapping[str, Sequence[int | None]]) -> dict[str, int]:
    """The rows that the parts have of each table which cannot take its declared size as it is opened."""
    found = {}
    for spec in specs:
        table, sizes = spec.table, held[spec.table.name]
        rows = sum(size or len(spec.rows(shard)) for shard, size in enumerate(sizes))
        can_grow = spec.rule != CONTIGUOUS or (spec.count == 1 and not table.ids)
        if _is_shared(table.storage) and (rows > table.rows or (rows < table.rows and not can_grow)):
            found[table.name] = rows
    return found


def _as_held(spec: ShardSpec, sizes: Sequence[int | None], grows: bool) -> ShardSpec:
    if spec.rule == CONTIGUOUS or spec.count == 1 or not _is_shared(spec.table.storage):
        return spec
    held = replace(spec, sizes=tuple(size or len(spec.rows(shard)) for shard, size in enumerate(sizes)))
    return spec.holding(held.sizes) if grows and held.bounds[-1] < spec.table.rows else held


def _is_shared(store: Any) -> bool:
    """Whether all ranks would open the same rows."""
    if not outlasts_module(store):
        return False
    if not hasattr(store, "part"):
        raise ConfigError(f"a {type(store).__name__} cannot be sharded without a method part(name) that gives a store")
    return True


def _lacks_part(store: Any, parts: Json | None, rank: int) -> bool:
    """Whether the rank's part is gone, as it is when a rank with a local disk has come to another machine."""
    return parts is not None and rank in ranks_with_parts(parts) and not _has_metadata(part(store, parts, rank))


def _problem(misfits: Json, store: Any, contents: Json, division: Json, lost: Sequence[bool]) -> str | None:
    """What keeps the rows from being used as they are. `lost` says of each rank whether its part is gone."""
    parts = contents.get(metadata.PARTS)
    held: Json = parts["tables"] if parts else dict.fromkeys(contents["tables"])
    if moved := [name for name in division if name in held and (held[name] or [None])[0] != division[name][0]]:
        was = f"ranks {held[moved[0]][0]}" if parts else "one process"
        problem = f"holds table {moved[0]!r} as it was divided for {was}, which does not fit the plan now"
    elif resized := sorted(misfits.keys() & division.keys()):
        problem = f"holds table {resized[0]!r} with {misfits[resized[0]]:,} rows, which does not fit its rows now"
    elif any(lost):
        problem = f"has lost the part of rank {lost.index(True)}, or that rank is on another machine now"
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


def _wanted(parts: Json | None, division: Json, problem: str | None) -> Json:
    """The current parts if they will do. Otherwise new ones, with a name of their own."""
    if parts and not problem:
        return {"name": parts["name"], "tables": division | parts["tables"]}
    text = json.dumps([parts and parts["name"], division], sort_keys=True)
    return {"name": xxhash.xxh3_64_hexdigest(text.encode()), "tables": division}


def _has_metadata(own: Any, create: bool = False) -> bool:
    with opened(own) as records:
        try:
            found = records.note()
        except StoreError:  # a load can mend that, and anything else will report it
            return True
        if create and not found:
            records.commit(metadata.encode({}, Joint(new_revision(), [])))
    return bool(found)


def _metadata_of(store: Any) -> Json:
    with opened(store) as records:
        return _read(records, store)


def _read(records: Any, store: Any) -> Json:
    metadata.decode(text := records.note(), store)  # which refuses a stranger's, and a newer one
    return json.loads(text or metadata.encode({}))


def _set_parts(store: Any, parts: Json) -> Json | None:
    """Commits `parts` in the store's metadata, and returns those that it named before."""
    with opened(store) as records:
        contents = _read(records, store)
        try:
            records.commit(json.dumps({**contents, metadata.PARTS: parts}).encode())
        except LostRowsError:  # the server has lost rows that one process had in it
            records.clear()
            records.commit(json.dumps({**contents, "tables": {}, metadata.PARTS: parts}).encode())
    return contents.get(metadata.PARTS)
