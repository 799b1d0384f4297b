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
from embank.stream.logs.folder import HEAD, PREFIX, FolderLog
from embank.stream.message import FORMAT
from embank.stream.tracks import Track, snapshot_of
from embank.stream.wholes import newest_whole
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
    log = FolderLog(path)
    whole = newest_whole(lambda rank: Feed(log.part(rank)).look())
    parts = [log.part(rank) for rank in range(len(whole) or 1)]
    tracks = [Track(Feed(part), servable) for part, servable in zip(parts, whole, strict=False)]
    size = total_size(file for one in parts for lane in one.lanes() for file in Path(str(one), PREFIX + lane).glob("*"))
    general = {"path": str(path), "kind": "log", "version": FORMAT, "bytes": size}
    servable = {key: getattr(whole[0], key) for key in ("run", "base", "first", "last")} if whole else None
    return {**general, "servable": servable, "tables": _published(tracks, verify) if tracks else []}


def _published(tracks: list[Track], verify: bool) -> list[dict[str, Any]]:
    description, parts = snapshot_of(tracks)
    if verify:  # a feed checks all that it reads
        for _ in parts:
            pass
        for track in tracks:
            while track.has_more:
                track.advance(description)
                track.blocks = []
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
