"""`embank export`: writes a checkpoint's tables for other programs."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from embank._util.files import local_path
from embank.checkpoint.export import FORMATS, export_checkpoint
from embank.cli.options import folder
from embank.cli.terminal import listing

_OUT = "A folder, which gets a file for each table, or one .parquet or .safetensors file."
_CHANGED = "Of tables that start from a pretrained file, only the rows that have changed."
_FORMAT = f"One of {', '.join(FORMATS)}. By default that of OUT, or parquet."


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that embank.save wrote.", show_default=False)],
    out: Annotated[Path, typer.Argument(help=_OUT, show_default=False)],
    kind: Annotated[str | None, typer.Option("--format", help=_FORMAT)] = None,
    table: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this table. Repeatable.")] = None,
    changed: Annotated[bool, typer.Option("--changed", help=_CHANGED)] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Write a checkpoint's tables to Parquet or safetensors, as ids and their vectors."""
    tables = export_checkpoint(folder(checkpoint, "CHECKPOINT"), local_path(out, "OUT"), table or (), kind, changed)
    if as_json:
        print(json.dumps({"tables": [one._asdict() for one in tables]}, indent=2, default=str))
    else:
        Console().print(listing([{"Table": t.name, "Ids": t.ids, "Dim": t.dim, "File": str(t.path)} for t in tables]))
