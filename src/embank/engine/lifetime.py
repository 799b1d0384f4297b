"""Commits for a module that nobody closes: when the process ends normally, or earlier if it was dropped.

Nothing is committed in the moment that a module is dropped, as an exception may be on its way out, and the garbage
collector may run anywhere. Its trainer is kept until the next module is made, or until the end.
"""

import logging
import weakref
from collections.abc import Iterable
from typing import Any

from embank._util.exits import AtExit
from embank.engine.trainer import Trainer
from embank.errors import LostRowsError
from embank.stores.joint import outlasts_module
from embank.stores.record_store import name_of
from embank.table import Table

_logger = logging.getLogger("embank.stores")


class _Unclosed:
    """One process's modules with stores that outlast them.

    Attributes:
        modules: Each one, by its trainer.
        kept: The trainers of dropped ones, while they have something to commit.
    """

    def __init__(self) -> None:
        self.modules = weakref.WeakKeyDictionary[Trainer, weakref.ref[Any]]()
        self.kept = set[Trainer]()
        self.owner = AtExit(self._end).owner

    def trainers(self) -> list[Trainer]:
        return [trainer for reference in self.modules.keyrefs() if (trainer := reference())]

    def on_drop(self, trainer: Trainer) -> None:
        if trainer not in self.modules or not _is_due(trainer):
            return
        trainers, own = self.trainers(), _lasting(trainer.tables.whole_tables)
        later = [store.store for other in trainers[trainers.index(trainer) + 1 :] for store in other.tables.stores]
        if any(store in own for store in later):  # which has gone on from the last commit, and needs the writer's lock
            del self.modules[trainer]
            _logger.warning("a later module has opened %s, so a dropped one is not committed", _names(trainer))
        else:
            self.kept.add(trainer)

    def _end(self, is_normal: bool) -> None:
        for trainer in filter(_is_due, self.trainers()):
            if is_normal:
                _try_to_commit(trainer)
            else:
                _logger.warning("the process has failed, so %s stays at its last commit", _names(trainer))


_unclosed: _Unclosed | None = None


def commit_unless_closed(module: object, trainer: Trainer) -> None:
    """Call it once for each new module."""
    global _unclosed
    if _lasting(trainer.tables.whole_tables):
        if not _unclosed or _unclosed.owner.is_forked:
            _unclosed = _Unclosed()
        _unclosed.modules[trainer] = weakref.ref(module)
        weakref.finalize(module, _unclosed.on_drop, trainer).atexit = False


def release_dropped(tables: Iterable[Table]) -> None:
    """Commits and lets go of dropped modules, before `tables` get their memory. It closes those with their stores."""
    if (unclosed := _unclosed) is None or unclosed.owner.is_forked:
        return
    wanted = _lasting(tables)
    for trainer in unclosed.trainers():
        if (module := unclosed.modules.get(trainer)) and module() is None:
            is_kept = trainer in unclosed.kept
            unclosed.kept.discard(trainer)
            if any(store in wanted for store in _lasting(trainer.tables.whole_tables)):
                unclosed.modules.pop(trainer, None)
                try:
                    if _is_due(trainer):
                        trainer.commit()
                except LostRowsError as error:  # as when the user has removed the store, to start afresh
                    _log_failure(trainer, error)
                except Exception:
                    for other in unclosed.kept.intersection(trainer.linked):  # which must not commit without it
                        other.abandon()
                    raise
                finally:
                    trainer.abandon()
                    trainer.tables.close()
            elif is_kept:
                _try_to_commit(trainer)


def _is_due(trainer: Trainer) -> bool:
    return bool(trainer.tables.stores) and any(other.tables.has_edits for other in trainer.linked)


def _try_to_commit(trainer: Trainer) -> None:
    """No caller could make sense of an error."""
    try:
        trainer.commit()
    except Exception as error:
        _log_failure(trainer, error)


def _log_failure(trainer: Trainer, error: Exception) -> None:
    _logger.error("could not commit %s, whose module was never closed: %s", _names(trainer), error)


def _lasting(tables: Iterable[Table]) -> list[object]:
    return [table.storage for table in tables if outlasts_module(table.storage)]


def _names(trainer: Trainer) -> str:
    return " and ".join(dict.fromkeys(map(name_of, _lasting(trainer.tables.whole_tables))))
