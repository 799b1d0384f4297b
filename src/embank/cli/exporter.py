"""`--metrics-port`: a server that Prometheus can scrape while a command runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from embank.cli.terminal import stderr
from embank.errors import ConfigError
from embank.metrics import Collector

_LOOPBACK = "127.0.0.1"

Port = Annotated[
    int | None, typer.Option(help="Serve Prometheus metrics on this port; 0 picks a free one.", min=0, max=65535)
]
Host = Annotated[str | None, typer.Option(help="The address to serve them on.", show_default=_LOOPBACK)]


@contextmanager
def serving(port: int | None, host: str | None) -> Iterator[Collector | None]:
    """An empty collector, for the command to add to."""
    if port is None:
        if host is not None:
            raise ConfigError("--metrics-host needs --metrics-port")
        yield None
        return
    if host == "":
        raise ConfigError("--metrics-host must not be empty")
    collector, host = Collector(), host or _LOOPBACK
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot serve metrics on {host!r}, port {port}: {error}") from None
    with server:
        try:
            stderr.print(f"Metrics at http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
            yield collector
        finally:
            server.shutdown()
