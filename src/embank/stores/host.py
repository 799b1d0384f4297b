"""Rows in this process's memory."""

from dataclasses import dataclass

from embank.protocols import Records


@dataclass(frozen=True)
class Host:
    """Keeps a table in host memory, until its module is closed."""

    def open(self) -> Records:
        from embank.stores.arenas import Arenas  # which imports Numba

        return Arenas()
