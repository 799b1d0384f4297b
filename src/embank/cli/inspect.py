"""`embank inspect`: describes any folder of embank's. It takes no lock and writes nothing, so a trainer may run."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.table import Column, Table

from embank import checkpoint
from embank._util.files import total_size
from embank.checkpoint.stores import SavedStore
from embank.cli import options
from embank.cli.terminal import listing, plain
from embank.formats import manifest
from embank.formats.folder import SEGMENTS
from embank.formats.manifest import StoreEntry
from embank.formats.tensor_file import dtype_name
from embank.stores import metadata
from embank.stores.disk import MANIFEST, VERSION, Commit, Disk, damaged, read_commit
from embank.stores.metadata import map_name, part, ranks_with_parts, width_of
from embank.stream.log_reader import LogReader, RunReader, newest_consistent
from embank.stream.logs.folder import HEAD, PREFIX, FolderLog
from embank.stream.message import FORMAT
from embank.table import DTYPES


def inspect(
    path: Annotated[Path, typer.Argument(help="A folder that embank wrote.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every byte and check its checksum.")] = False,
) -> None:
    """Describe a folder that embank wrote: a checkpoint, quantized tables, a disk store or a log."""
    summary = {**summarize(options.folder(path, "PATH"), verify), "verified": verify}
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    console = Console()
    console.print(_facts(summary))
    if summary.get("tables"):
        console.print(listing([_cells(summary["kind"], table) for table in summary["tables"]]))
    if stored := [_stored_cells(table) for table in summary.get("tables", []) if "stored" in table]:
        console.print(listing(stored))


def _facts(summary: dict[str, Any]) -> Table:
    facts = {
        "Path": summary["path"],
        "Kind": f"{summary['kind']}, format version {summary['version']}",
        "Size": filesize.decimal(summary["bytes"]),
        "Checksums": "all correct" if summary["verified"] else "not checked (use --verify)",
    }
    if summary["kind"] == "checkpoint":
        dense, extra = summary["dense"], summary["extra"]
        facts["Dense"] = f"{dense['elements']:,} values, {filesize.decimal(dense['bytes'])}"
        facts["Optimizer"] = " + ".join(map(_optimizer, summary["optimizers"])) or "none"
        facts["Extra"] = "none" if extra is None else ", ".join(extra) or "a value without keys"
    if parts := summary.get("parts"):
        facts["Parts"] = f"those of {parts['here']} of {parts['ranks']} ranks are in this folder"
    if summary["kind"] == "store" and not summary["tables"]:
        facts["Tables"] = "none committed"
    if summary["kind"] == "log":
        newest = summary["servable"]
        facts["Newest"] = f"version {newest['last']:,} of run {newest['run'][:8]}" if newest else "no snapshot yet"
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, fact in facts.items():
        grid.add_row(label, plain(fact))
    return grid


def _optimizer(optimizer: dict[str, Any]) -> str:
    return optimizer["type"] if optimizer["steps"] is None else f"{optimizer['type']} at step {optimizer['steps']:,}"


def _cells(kind: str, table: dict[str, Any]) -> dict[str, Any]:
    """A table's line in the listing, by column title."""
    name = _name(table)
    if table.get("map") and (kind != "quantized" or table.get("ids")):  # "Kept" shows that a table is pruned
        name += f" ({table['map']})"
    cells = {"Table": name, "Rows": table["rows"]}
    if kind == "quantized":
        cells["Kept"] = table["stored_rows"]
    cells["Dim"] = table["dim"]
    cells |= {"Dtype": table["dtype"]} if kind == "checkpoint" else {"Precision": table["precision"]}
    if kind == "store":
        cells["Rows written"] = table["stored_rows"]
    if kind in ("quantized", "store"):
        cells["Size"] = filesize.decimal(table["bytes"])
    if kind != "store":
        features = (f"{feature} ({pooling or 'unpooled'})" for feature, pooling in table["features"].items())
        cells["Features"] = ", ".join(features)
    if kind == "checkpoint":
        cells |= {"Optimizer": (table["optimizer"] or "-").removeprefix("embank.optim."), "Steps": table["steps"]}
    return cells


def _stored_cells(table: dict[str, Any]) -> dict[str, Any]:
    stored = table["stored"]
    return {
        "Table": _name(table),
        "Saved from": stored["type"],
        "Rows written": stored["rows"],
        "Size": filesize.decimal(stored["bytes"]),
    }


def _name(table: dict[str, Any]) -> str:
    return ".".join(filter(None, [table.get("module"), table["name"]]))


def summarize(path: Path, verify: bool) -> dict[str, Any]:
    """Describes a folder as JSON data. One of several kinds counts as a checkpoint if it can, or else as a log."""
    if not (path / manifest.NAME).exists():
        if (path / HEAD).exists():
            return _describe_log(path, verify)
        if (path / MANIFEST).exists():
            return _describe_store(path, verify)
    if verify:
        checkpoint.verify(path)
    return checkpoint.describe(path)


def _describe_store(path: Path, verify: bool) -> dict[str, Any]:
    """A disk store, as of its last commit. A sharded one is the sum of its ranks' parts that are on this machine."""
    summary: dict[str, Any] = {"path": str(path), "kind": "store", "version": VERSION}
    commits, division = {path: _last_commit(path)}, {}
    if parts := json.loads(commits[path]["note"]).get(metadata.PARTS):
        division, ranks = parts["tables"], ranks_with_parts(parts)
        folders = [part(Disk(path), parts, rank).path for rank in ranks]
        commits = {folder: _last_commit(folder) for folder in folders if (folder / MANIFEST).exists()}
        summary["parts"] = {"ranks": len(ranks), "here": len(commits)}
    tables: dict[str, dict[str, Any]] = {}
    for shard in (shard for folder, commit in commits.items() for shard in _committed_tables(folder, commit, verify)):
        _, whole_rows = division.get(shard["name"], (None, 0))  # 0 for a table that is not divided
        blank = shard | {"rows": whole_rows or shard["rows"], "stored_rows": 0, "bytes": 0}
        table = tables.setdefault(shard["name"], blank)
        table["stored_rows"] += shard["stored_rows"]
        table["bytes"] += shard["bytes"]
    size = sum(segment["size"] for commit in commits.values() for segment in commit["segments"])
    return {**summary, "bytes": size, "tables": list(tables.values())}


def _last_commit(folder: Path) -> StoreEntry:
    if not isinstance(commit := read_commit(folder / MANIFEST), Commit):
        raise damaged(folder / MANIFEST, commit or "it is missing")
    note = commit.note or metadata.encode({})
    metadata.decode(note, folder)  # which refuses a stranger's
    return {"type": "Disk", "note": note.decode(), "segments": commit.segments}


def _committed_tables(folder: Path, commit: StoreEntry, verify: bool) -> list[dict[str, Any]]:
    store = SavedStore(folder / SEGMENTS, commit)
    with closing(store.records):
        if verify:
            store.verify()
        counts = store.counts()
    return [
        {
            "name": name,
            "rows": entry.rows,
            "dim": entry.init.dim,
            "precision": entry.quantized.precision if entry.quantized else dtype_name(DTYPES[entry.init.dtype]),
            "map": entry.ids and entry.ids["kind"],
            "stored_rows": counts[entry.number],
            "bytes": counts[entry.number] * width_of(entry.fields),
        }
        for name, entry in store.tables.items()
        if not name.endswith(map_name(""))  # that entry holds a table's id map
    ]


def _describe_log(path: Path, verify: bool) -> dict[str, Any]:
    """A log's newest version that every trainer rank has published."""
    log = FolderLog(path)
    ranges = newest_consistent(lambda rank: LogReader(log.of_rank(rank)).refresh())
    logs = [log.of_rank(rank) for rank in range(len(ranges) or 1)]
    partitions = [Path(str(one), PREFIX + partition) for one in logs for partition in one.partitions()]
    size = total_size(file for partition in partitions for file in partition.glob("*"))
    servable, tables = None, []
    if ranges:
        newest = ranges[0]
        servable = {"run": newest.run, "base": newest.base, "first": newest.first, "last": newest.last}
        tables = _published_tables(RunReader([LogReader(one) for one in logs], ranges), verify)
    return {"path": str(path), "kind": "log", "version": FORMAT, "bytes": size, "servable": servable, "tables": tables}


def _published_tables(reader: RunReader, verify: bool) -> list[dict[str, Any]]:
    if verify:  # a reader checks all that it reads
        for _ in reader.snapshot():
            pass
        for cursor in reader.cursors:
            while cursor.has_more:
                cursor.advance(reader.description)
                cursor.blocks = []
    return [
        {
            "name": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "precision": table.precision,
            "map": table.ids and table.ids["kind"],
            "features": table.features,
        }
        for table in reader.description.tables
    ]
