"""`embank inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.table import Column, Table

from embank.cli.locations import folder
from embank.cli.summaries import summarize
from embank.cli.terminal import listing, plain


def inspect(
    path: Annotated[Path, typer.Argument(help="A folder that embank wrote.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every byte and check its checksum.")] = False,
) -> None:
    """Describe a folder that embank wrote: a checkpoint, quantized tables, a disk store or a log."""
    summary = {**summarize(folder(path, "PATH"), verify), "verified": verify}
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    console = Console()
    console.print(_facts(summary))
    if summary.get("tables"):
        cells_of = {"checkpoint": _trained, "quantized": _quantized, "store": _committed, "log": _published}
        console.print(listing([cells_of[summary["kind"]](table) for table in summary["tables"]]))
    if stored := [_stored(table) for table in summary.get("tables", []) if "stored" in table]:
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


def _trained(table: dict[str, Any]) -> dict[str, Any]:
    return {
        "Table": _with_map(_name(table), table),
        "Rows": table["rows"],
        "Dim": table["dim"],
        "Dtype": table["dtype"],
        "Features": _features(table),
        "Optimizer": (table["optimizer"] or "-").removeprefix("embank.optim."),
        "Steps": table["steps"],
    }


def _stored(table: dict[str, Any]) -> dict[str, Any]:
    stored = table["stored"]
    return {
        "Table": _name(table),
        "Saved from": stored["type"],
        "Rows written": stored["rows"],
        "Size": filesize.decimal(stored["bytes"]),
    }


def _quantized(table: dict[str, Any]) -> dict[str, Any]:
    return {
        "Table": _with_map(table["name"], table) if table.get("ids") else table["name"],
        "Rows": table["rows"],
        "Kept": table["stored_rows"],
        "Dim": table["dim"],
        "Precision": table["precision"],
        "Size": filesize.decimal(table["bytes"]),
        "Features": _features(table),
    }


def _committed(table: dict[str, Any]) -> dict[str, Any]:
    return {**_shape(table), "Rows written": table["stored_rows"], "Size": filesize.decimal(table["bytes"])}


def _published(table: dict[str, Any]) -> dict[str, Any]:
    return {**_shape(table), "Features": _features(table)}


def _shape(table: dict[str, Any]) -> dict[str, Any]:
    name = _with_map(table["name"], table)
    return {"Table": name, "Rows": table["rows"], "Dim": table["dim"], "Precision": table["precision"]}


def _with_map(name: str, table: dict[str, Any]) -> str:
    return f"{name} ({table['map']})" if table.get("map") else name


def _name(table: dict[str, Any]) -> str:
    return ".".join(filter(None, [table["module"], table["name"]]))


def _features(table: dict[str, Any]) -> str:
    return ", ".join(f"{name} ({pooling or 'unpooled'})" for name, pooling in table["features"].items())
