"""The list of commands, and the one place where an error or a signal becomes an exit status."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import typer

from embank._util.threads import start_thread
from embank.cli.checkpoints import TERMINATING_SIGNALS
from embank.cli.demo.command import demo
from embank.cli.export import export
from embank.cli.follow import follow
from embank.cli.inspect import inspect
from embank.cli.quantize import quantize
from embank.cli.train import train
from embank.errors import EmbankError

_RESEND_AFTER = 0.1  # seconds

app = typer.Typer(
    help="Embedding tables for PyTorch.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(train)
app.command()(follow)
app.command()(quantize)
app.command()(export)
app.command()(inspect)
app.command()(demo)


def main() -> None:
    sys.unraisablehook = _unraisable
    run(sys.argv[1:])


def run(arguments: Sequence[str]) -> None:
    """Runs one command line. It always ends in `SystemExit`."""
    try:
        with _raising_on_termination():
            app(arguments, prog_name="embank")
    except (EmbankError, OSError, MemoryError) as error:
        print("embank:", *str(error).splitlines() or [type(error).__name__], file=sys.stderr)
        sys.exit(1)


class _Terminated(SystemExit):
    """An exit by signal `number`, with the status that a shell would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


@contextmanager
def _raising_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise, as Ctrl-C does, so that a command can clean up."""

    def terminate(number: int, _: object) -> None:
        raise _Terminated(number)

    with ExitStack() as restore:
        for number in TERMINATING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, terminate)
        yield


def _unraisable(event: Any) -> None:
    """Handles an exception that Python drops, as in a finalizer or a ctypes callback. A signal is sent again."""
    if isinstance(event.exc_value, KeyboardInterrupt):
        _resend(signal.SIGINT)
    elif isinstance(event.exc_value, _Terminated):
        _resend(event.exc_value.number)
    # PyArrow prints a traceback when it cannot decode a ragged line for its callback. The line is refused anyway.
    elif event.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(event)


def _resend(number: int) -> None:
    def send() -> None:
        time.sleep(_RESEND_AFTER)  # until the main thread has left the callback
        os.kill(os.getpid(), number)

    start_thread("embank-signal", send)
