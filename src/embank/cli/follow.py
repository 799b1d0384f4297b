"""`embank follow`: keeps a replica of a log, and reports on it."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from embank import Replica
from embank.cli.options import MetricsHost, MetricsPort, location, metrics_server
from embank.cli.terminal import plain, stderr
from embank.errors import ConfigError, StreamError
from embank.stores import Redis

_PAUSE = 0.1  # seconds between looks at whether to start or stop


def follow(
    log: Annotated[str, typer.Argument(help="A folder, or a redis:// URL.", metavar="LOG")],
    interval: Annotated[float, typer.Option(help="Seconds between reports.")] = 1.0,
    until_caught_up: Annotated[bool, typer.Option("--until-caught-up", help="Stop at the newest version.")] = False,
    seconds: Annotated[float, typer.Option(help="Stop after this long.", show_default="never")] = math.inf,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each report as a JSON object on one line.")] = False,
) -> None:
    """Keep a replica of a published log, and show its version, its lag and the rows that it applies per second."""
    if not (interval > 0 and seconds > 0):
        raise ConfigError("--interval and --seconds must be above 0")
    source = location(log, "LOG")
    deadline = time.monotonic() + seconds
    with suppress(KeyboardInterrupt), metrics_server(metrics_port, metrics_host) as collector:
        replica, since = _wait_for_replica(source, deadline)
        if collector:
            collector.add(replica)
        with replica.follow(), _display(as_json) as show:
            rows, due = 0, since
            while True:
                now = time.monotonic()
                lag, error, applied = replica.lag, replica.error, replica.rows_applied
                arrived = until_caught_up and not (lag.versions or error)
                if arrived or now >= min(due, deadline):
                    report = {
                        "version": replica.version,
                        "run": replica.run,
                        "lag_versions": lag.versions,
                        "lag_seconds": lag.seconds,
                        "rows": applied,
                        "rows_per_second": (applied - rows) / (now - since),
                        "error": str(error) if error else None,
                    }
                    show(report)
                    rows, since, due = applied, now, now + interval
                if arrived or now >= deadline:
                    break
                time.sleep(min(_PAUSE, due - now, deadline - now))
        if until_caught_up and not arrived:
            raise StreamError(f"did not catch up in {seconds:g} s: {error or f'{lag.versions:,} versions behind'}")


def _wait_for_replica(log: Path | Redis, deadline: float) -> tuple[Replica, float]:
    """Returns a replica, and when it began to load. Each new reason to wait is printed once."""
    told = None
    while True:
        started = time.monotonic()
        try:
            return Replica(log, timeout=0), started
        except StreamError as error:
            reason = str(error).removeprefix("found no version to serve in 0 s: ")
        if time.monotonic() >= deadline:
            raise StreamError(f"found no version to follow: {reason}")
        if reason != told:
            stderr.print(plain(f"Waiting: {reason}"))
            told = reason
        time.sleep(_PAUSE)


@contextmanager
def _display(as_json: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    console = Console()
    if console.is_interactive and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda report: live.update(_line(report), refresh=True)
    else:
        yield lambda report: print(json.dumps(report) if as_json else _line(report), flush=True)


def _line(report: dict[str, Any]) -> Text:
    line = "Version {version:,}  lag {lag_versions:,} versions, {lag_seconds:.2f} s  {rows_per_second:,.0f} rows/s"
    return plain((line + "  {error}" if report["error"] else line).format_map(report))
