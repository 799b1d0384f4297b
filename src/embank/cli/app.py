"""The commands, and the one place where an error becomes a message."""

import sys
from collections.abc import Sequence

import typer

from embank.cli.inspect import inspect
from embank.cli.train import train
from embank.errors import EmbankError

app = typer.Typer(
    help="Embedding tables for PyTorch.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(train)
app.command()(inspect)


def run(arguments: Sequence[str]) -> None:
    """Always ends in `SystemExit`."""
    try:
        app(arguments, prog_name="embank")
    except (EmbankError, OSError, MemoryError) as error:
        print("embank:", *str(error).splitlines() or [type(error).__name__], file=sys.stderr)
        sys.exit(1)
