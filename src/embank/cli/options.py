"""Options that several commands can take: folders and URLs, storage, and the metrics server."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from embank import Cache
from embank._util.files import local_path
from embank.cli.terminal import stderr
from embank.errors import ConfigError
from embank.metrics import Collector
from embank.stores import Disk, Host, Redis

_URL = re.compile(r"(rediss?|unix)://")
_MISTYPED_URL = re.compile(r"(?![a-z]:\\)[^/]*:|.*://|(rediss?|unix)//", re.IGNORECASE)
_LOOPBACK = "127.0.0.1"

MetricsPort = Annotated[
    int | None, typer.Option(help="Serve Prometheus metrics on this port; 0 picks a free one.", min=0, max=65535)
]
MetricsHost = Annotated[str | None, typer.Option(help="The address to serve them on.", show_default=_LOOPBACK)]


def location(text: str, option: str) -> Path | Redis:
    """Parses a folder or a Redis URL. No message repeats the URL, which may hold a password."""
    if _URL.match(text):
        return Redis(text)
    if not text or _MISTYPED_URL.match(text):
        raise ConfigError(
            f"{option} must be a folder, or a URL that starts with redis://, rediss:// or unix://. "
            "Put ./ before a folder whose name has a colon"
        )
    return folder(Path(text), option)


def folder(path: Path, option: str) -> Path:
    """Checks a local folder, which need not exist yet."""
    if (path := local_path(path, option)).is_file():
        raise ConfigError(f"{option} must be a folder, but {path} is a file")
    return path


@dataclass(frozen=True)
class StorageOptions:
    """Where tables live: `--storage` and `--cache`. They change no result, so a run can resume with others."""

    store: Host | Disk | Redis | None = None
    cache: Cache | None = None

    @classmethod
    def parse(cls, text: str | None, size: str | None, policy: Any) -> Self:
        if policy is not None and size is None:
            raise ConfigError("--cache-policy needs --cache")
        cache = None if size is None else Cache(size) if policy is None else Cache(size, policy)
        if text is None:
            if cache:
                raise ConfigError("--cache needs --storage: without it, the tables lie in the device's own memory")
            return cls()
        if text == "host":
            return cls(Host(), cache)
        place = location(text, "--storage")
        return cls(place if isinstance(place, Redis) else Disk(place), cache)

    @property
    def is_cached(self) -> bool:
        return self.cache is not None or isinstance(self.store, Disk | Redis)


@contextmanager
def metrics_server(port: int | None, host: str | None) -> Iterator[Collector | None]:
    """Serves Prometheus metrics if there is a `port`, and gives an empty collector for the command to add to."""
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
