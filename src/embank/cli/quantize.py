"""`embank quantize`: converts a checkpoint's tables for serving."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize
from rich.console import Console

from embank.cli.options import folder
from embank.cli.terminal import listing
from embank.kernels.precisions import PRECISIONS
from embank.serving.quantizing import Report, quantize_checkpoint


def quantize(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that embank.save wrote.", show_default=False)],
    out: Annotated[Path, typer.Argument(help="The folder to write, for QuantizedBags.open.", show_default=False)],
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")] = "int8",
    table: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PRECISION", help="Another precision for one table. Repeatable.")
    ] = None,
    module: Annotated[str | None, typer.Option(help="The module's path in the model, if there are several.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Quantize a checkpoint's tables for serving, and print the size and error of each."""
    if malformed := [choice for choice in table or () if "=" not in choice]:
        raise typer.BadParameter(f"{malformed[0]!r} is not NAME=PRECISION", param_hint="--table")
    others = {name: chosen for name, _, chosen in (choice.rpartition("=") for choice in table or ())}
    reports = quantize_checkpoint(folder(checkpoint, "CHECKPOINT"), folder(out, "OUT"), precision, others, module)
    if as_json:
        print(json.dumps({"path": str(out), "tables": [_encode(report) for report in reports]}, indent=2))
        return
    before, after = sum(report.bytes_before for report in reports), sum(report.bytes for report in reports)
    console = Console()
    console.print(listing([_cells(report) for report in reports]))
    console.print(f"In all {filesize.decimal(after)}, {after / max(before, 1):.1%} of {filesize.decimal(before)}")


def _encode(report: Report) -> dict[str, object]:
    return {
        "name": report.name,
        "rows": report.rows,
        "dim": report.dim,
        "precision": report.precision,
        "bytes_before": report.bytes_before,
        "bytes": report.bytes,
        "max_error": report.max_error,
        "relative_error": report.relative_error,
    }


def _cells(report: Report) -> dict[str, str | int]:
    return {
        "Table": report.name,
        "Rows": report.rows,
        "Dim": report.dim,
        "Precision": report.precision,
        "Before": filesize.decimal(report.bytes_before),
        "After": filesize.decimal(report.bytes),
        "Max error": f"{report.max_error:.2g}",
        "Rel. error": f"{report.relative_error:.2%}",
    }
