"""What any folder of embank's holds. It takes no lock and writes nothing, so a trainer may have the folder open."""

from contextlib import closing
from pathlib import Path
from typing import Any

from embank import checkpoint
from embank.checkpoint import manifest
from embank.checkpoint.stores import SavedStore
from embank.checkpoint.tensors import dtype_name
from embank.files import total_size
from embank.stores.disk import SEGMENTS
from embank.stores.entries import width_of
from embank.stores.notes import render
from embank.stream.feed import Feed
from embank.stream.head import Servable
from embank.stream.logs.folder import HEAD, PREFIX, FolderLog
from embank.stream.message import FORMAT
from embank.table import DTYPES


def summarize(path: Path, verify: bool) -> dict[str, Any]:
    """A description that is ready for JSON. A folder of several kinds counts as saved, or else as a log."""
    if not (path / manifest.NAME).exists():
        from embank.stores.disk.folder import MANIFEST  # which imports Numba

        if (path / HEAD).exists():
            return _log(path, verify)
        if (path / MANIFEST).exists():
            return _store(path, verify)
    if verify:
        checkpoint.verify(path)
    return checkpoint.describe(path)


def _store(path: Path, verify: bool) -> dict[str, Any]:
    """A disk store, as of its last commit."""
    from embank.stores.disk.folder import MANIFEST, Commit, read_commit
    from embank.stores.disk.segment import VERSION, damaged

    if not isinstance(commit := read_commit(path / MANIFEST), Commit):
        raise damaged(path / MANIFEST, commit or "it is missing")
    segments = commit.segments
    note = (commit.note or render({})).decode(errors="replace")
    store = SavedStore(path / SEGMENTS, {"type": "Disk", "note": note, "segments": segments})
    with closing(store.shelf.records):
        if verify:
            store.verify()
        counts = store.counts()
    tables = [
        {
            "name": name,
            "rows": entry.rows,
            "dim": entry.recipe.dim,
            "precision": entry.served.precision if entry.served else dtype_name(DTYPES[entry.recipe.dtype]),
            "map": entry.ids and entry.ids["kind"],
            "stored_rows": counts[entry.number],
            "bytes": counts[entry.number] * width_of(entry.fields),
        }
        for name, entry in store.shelf.entries.items()
    ]
    size = sum(segment["size"] for segment in segments)
    return {"path": str(path), "kind": "store", "version": VERSION, "bytes": size, "tables": tables}


def _log(path: Path, verify: bool) -> dict[str, Any]:
    feed = Feed(log := FolderLog(path))
    servable = head.servable if (head := feed.look()) else None
    size = total_size(file for lane in log.lanes() for file in (path / (PREFIX + lane)).glob("*"))
    general = {"path": str(path), "kind": "log", "version": FORMAT, "bytes": size}
    tables = _published(feed, servable, verify) if servable else []
    return {**general, "servable": servable and servable._asdict(), "tables": tables}


def _published(feed: Feed, servable: Servable, verify: bool) -> list[dict[str, Any]]:
    description, parts = feed.snapshot(servable.snapshot)
    if verify:  # a feed checks all that it reads
        for _ in parts:
            pass
        for version in range(servable.base, servable.last + 1):
            feed.delta(servable.delta(version), description)
    return [
        {
            "name": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "precision": table.precision,
            "map": table.ids and table.ids["kind"],
            "features": table.features,
        }
        for table in description.tables
    ]
