"""The `Redis` store, and its server's address. docs/redis.md has the guarantees, and docs/formats.md the keys.

The password goes no further than this file. Errors of redis-py and urllib can quote it, so ours are raised outside
`except`, where nothing is chained to them.
"""

import contextlib
import importlib.util
import re
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from embank.errors import ConfigError
from embank.protocols import Records

_LONGEST_NAMESPACE, _LONGEST_TIMEOUT = 1000, 86_400
_FORM = (
    "a Redis URL is redis://[[user]:password@]host[:port][/db], the same with rediss://, or unix:///path. Its query "
    "may set db, username, password, client_name and, for rediss://, redis-py's ssl_ options. Percent-encode any of "
    "@ / ? # & + % in a password"
)


@dataclass(frozen=True)
class Redis:
    """A store that keeps a table on the server at `url`: `redis://`, `rediss://` or `unix://`.

    Without a `namespace`, the rows are private to one module and are removed when it is closed. With one, they stay
    for later jobs. A request fails after `timeout` seconds of silence, and is then sent up to `retries` more times.
    """

    url: str
    _: KW_ONLY
    namespace: str | None = None
    timeout: float = 5.0
    retries: int = 2

    def __post_init__(self) -> None:
        Address(self.url)
        name = self.namespace
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAMESPACE):
            raise ConfigError(f"namespace must be None, or text of 1 to {_LONGEST_NAMESPACE} characters")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout <= _LONGEST_TIMEOUT):
            raise ConfigError(f"timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {self.timeout!r}")
        if not (isinstance(self.retries, int) and self.retries >= 0):
            raise ConfigError(f"retries must be a whole number from 0, not {self.retries!r}")

    def __repr__(self) -> str:
        try:
            where = str(Address(self.url))
        except ConfigError:  # a debugger may ask about a store that is being refused
            where = "..."
        return f"Redis({where!r}, namespace={self.namespace!r}, timeout={self.timeout}, retries={self.retries})"

    def part(self, name: str) -> "Redis":
        return replace(self, namespace=f"{self.namespace or ''}\0{name}")

    def open(self) -> Records:
        from embank.stores.redis.connection import RedisConnection  # these import Numba
        from embank.stores.redis.records import RedisRecords

        return RedisRecords(RedisConnection(Address(self.url), self.timeout, self.retries), self.namespace)


class Refusal(Exception):
    """The server answered with an error."""

    def __init__(self, reply: str) -> None:
        super().__init__(reply.partition(", with args")[0])  # a server that lacks AUTH repeats its arguments


class Address:
    """A server's validated URL. As text, it leaves out the user, password and options."""

    def __init__(self, url: str) -> None:
        if not importlib.util.find_spec("redis"):
            raise ConfigError("a Redis store needs the redis package: pip install 'embank[redis]'")
        from redis import RedisError

        with contextlib.suppress(ValueError, TypeError, RedisError):
            self._text, self._options = _parse(url)
            self._connection(1.0)  # it checks the options, and does not connect yet
            return
        raise ConfigError(_FORM)

    def __str__(self) -> str:
        return self._text

    def connect(self, timeout: float) -> Any:
        """A redis-py connection that has logged in. Raises `Refusal`, or OSError if another try may help."""
        import redis

        connection = self._connection(timeout)
        failure: Exception
        try:
            connection.connect()
            return connection
        except (redis.AuthenticationError, redis.ResponseError) as error:
            failure = Refusal(str(error))
        except redis.InvalidResponse:
            failure = Refusal("its answer is not Redis's")
        except (redis.RedisError, UnicodeError) as error:
            failure = OSError(str(error))
        raise failure

    def _connection(self, timeout: float) -> Any:
        from redis import Connection

        options = dict(self._options)
        options.update(protocol=2, socket_timeout=timeout, socket_connect_timeout=timeout)
        return options.pop("connection_class", Connection)(**options)


def _parse(url: object) -> tuple[str, dict[str, Any]]:
    """Stricter than redis-py, which takes the pieces of a badly quoted password for a host, port or path."""
    from redis.connection import parse_url

    if not isinstance(url, str):
        raise TypeError
    parts, options = urlsplit(url), parse_url(url)
    host = parts.netloc.rpartition("@")[2]
    if parts.scheme == "unix":
        placed = bool(parts.path) and not host and "@" not in parts.path
    else:
        placed = bool(parts.hostname and re.fullmatch("/?[0-9]*", parts.path))
    names = (name for name, _ in parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
    known = all(re.fullmatch(r"db|username|password|client_name|ssl_\w+", name) for name in names)
    if not placed or not known or "#" in url:
        raise ValueError
    database = f"?db={options['db']}" if "db" in options and parts.path != f"/{options['db']}" else ""
    return f"{parts.scheme}://{host}{parts.path}{database}", options
