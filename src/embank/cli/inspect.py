"""`embank inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from embank import checkpoint


def inspect(
    path: Annotated[Path, typer.Argument(help="A folder that embank wrote.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every byte and check its checksum.")] = False,
) -> None:
    """Describe a folder that embank wrote, such as a checkpoint."""
    if verify:
        checkpoint.verify(path)
    summary = {**checkpoint.describe(path), "verified": verify}
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    console = Console()
    console.print(_facts(summary))
    if summary.get("tables"):
        console.print(_tables(summary["tables"]))
    if stored := [table for table in summary.get("tables", []) if "stored" in table]:
        console.print(_stored(stored))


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
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, fact in facts.items():
        grid.add_row(label, _plain(fact))
    return grid


def _optimizer(optimizer: dict[str, Any]) -> str:
    return optimizer["type"] if optimizer["steps"] is None else f"{optimizer['type']} at step {optimizer['steps']:,}"


def _tables(tables: list[dict[str, Any]]) -> Table:
    listing = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Table", "Rows", "Dim", "Dtype", "Features", "Optimizer", "Steps"):
        listing.add_column(title, justify="right" if title in ("Rows", "Dim", "Steps") else "left", overflow="fold")
    for table in tables:
        cells = [
            _name(table),
            f"{table['rows']:,}",
            f"{table['dim']:,}",
            table["dtype"],
            ", ".join(f"{name} ({pooling or 'unpooled'})" for name, pooling in table["features"].items()),
            (table["optimizer"] or "-").removeprefix("embank.optim."),
            "-" if table["steps"] is None else f"{table['steps']:,}",
        ]
        listing.add_row(*map(_plain, cells))
    return listing


def _stored(tables: list[dict[str, Any]]) -> Table:
    listing = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Table", "Saved from", "Rows written", "Size"):
        listing.add_column(title, justify="right" if title in ("Rows written", "Size") else "left", overflow="fold")
    for table in tables:
        stored = table["stored"]
        cells = [_name(table), stored["type"], f"{stored['rows']:,}", filesize.decimal(stored["bytes"])]
        listing.add_row(*map(_plain, cells))
    return listing


def _name(table: dict[str, Any]) -> str:
    return ".".join(filter(None, [table["module"], table["name"]]))


def _plain(text: str) -> Text:
    """Text from a file is neither Rich markup nor a command to the terminal."""
    return Text("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text))
