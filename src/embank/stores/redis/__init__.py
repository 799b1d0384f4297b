"""Rows on a Redis server. docs/redis.md has the guarantees, and docs/formats.md the layout."""

from dataclasses import KW_ONLY, dataclass, replace

from embank.errors import ConfigError
from embank.protocols import Records
from embank.stores.redis.address import Address

_LONGEST_NAMESPACE, _LONGEST_TIMEOUT = 1000, 86_400


@dataclass(frozen=True)
class Redis:
    """Keeps a table on the server at `url`: `redis://`, `rediss://` or `unix://`.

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
        from embank.stores.redis.link import Link  # these import Numba
        from embank.stores.redis.records import RedisRecords

        return RedisRecords(Link(Address(self.url), self.timeout, self.retries), self.namespace)
