"""The commands, and the one place where an error becomes a message."""

import sys
from collections.abc import Sequence
from typing import Any

import typer

from embank.cli.demo.command import demo
from embank.cli.follow import follow
from embank.cli.inspect import inspect
from embank.cli.interrupts import Terminated, send_again, unwinding_on_termination
from embank.cli.quantize import quantize
from embank.cli.train import train
from embank.errors import EmbankError

app = typer.Typer(
    help="Embedding tables for PyTorch.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(train)
app.command()(follow)
app.command()(quantize)
app.command()(inspect)
app.command()(demo)


def main() -> None:
    sys.unraisablehook = _unraisable
    run(sys.argv[1:])


def _unraisable(event: Any) -> None:
    if isinstance(event.exc_value, KeyboardInterrupt | Terminated):
        send_again(event.exc_value)
    # PyArrow prints a traceback when it cannot decode a ragged line for its callback. The line is refused anyway.
    elif event.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(event)


def run(arguments: Sequence[str]) -> None:
    """Always ends in `SystemExit`."""
    try:
        with unwinding_on_termination():
            app(arguments, prog_name="embank")
    except (EmbankError, OSError, MemoryError) as error:
        print("embank:", *str(error).splitlines() or [type(error).__name__], file=sys.stderr)
        sys.exit(1)
