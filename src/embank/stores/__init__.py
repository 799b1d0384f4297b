"""Rows at rest: the values of `Table(storage=...)`, and the protocol that your own store can follow."""

from embank.protocols import Records, Store
from embank.stores.disk import Disk
from embank.stores.host import Host
from embank.stores.redis import Redis

__all__ = ["Disk", "Host", "Records", "Redis", "Store"]
