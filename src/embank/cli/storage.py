"""Where a run keeps its tables, and whether it may use that place."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from embank import Cache
from embank.cli.locations import location
from embank.errors import ConfigError, StoreError
from embank.stores import Disk, Host, Redis, metadata
from embank.stores.disk import PART
from embank.stores.disk.folder import MANIFEST

_OWNER = "embank-train.owner"  # in a store's folder: a line with this file's version, and the run that commits there


@dataclass(frozen=True)
class Storage:
    """`--storage` and `--cache`. They change no result, so a run can resume with others."""

    store: Host | Disk | Redis | None = None
    cache: Cache | None = None

    @classmethod
    def parse(cls, text: str | None, size: str | None, policy: Any) -> Self:
        if policy is not None and size is None:
            raise ConfigError("--cache-policy needs --cache")
        cache = None if size is None else Cache(size, "lru" if policy is None else policy)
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

    def claim(self, run: str | None, resuming: bool) -> None:
        """Refuses a store that has committed tables, unless they are those of the run that resumes.

        `run` names a run that will commit. Only a folder outlasts a run: the rows in Redis are private to it.
        """
        if not isinstance(self.store, Disk):
            return
        owner, line = self.store.path / _OWNER, f"1 {run}\n".encode()
        if resuming and owner.exists() and owner.read_bytes() == line:
            return
        with closing(self.store.open()) as records:
            parts = self.store.path.glob(f"{PART}*/{MANIFEST}")  # those that the ranks of a team have committed
            if metadata.decode(note := records.note(), self.store) or any(parts):
                advice = "" if resuming else ", or resume their run with its --checkpoint"
                raise StoreError(f"{self.store.path} holds the tables of another run. Name another --storage{advice}")
            if note:  # it only says how a team would have divided the tables
                records.commit(metadata.encode({}))
            if run:
                owner.write_bytes(line)
            else:
                owner.unlink(missing_ok=True)
