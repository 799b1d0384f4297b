"""Stores for tables that outgrow memory: the values of `Table(storage=...)`, and the protocol for your own."""

from embank.protocols import Records, Store
from embank.stores.disk import Disk
from embank.stores.host import Host
from embank.stores.redis import Redis

__all__ = ["Disk", "Host", "Records", "Redis", "Store"]
