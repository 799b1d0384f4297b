"""Gives a row that has a new owner that id's first weights and a fresh optimizer state, wherever it lives."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from embank.engine.rows import Rows
from embank.ids.learner import Learner
from embank.kernels.arrays import MAX_COLUMNS
from embank.kernels.rules import initializer
from embank.stores.metadata import InitSpec, chunks, fresh_state, width_of
from embank.table import DTYPES


class Restarts:
    """Set `needed` before a map gives rows out, and `finish` after. If an error comes between, the next use does."""

    def __init__(self, rows: Rows, learners: Mapping[int, Learner]) -> None:
        self._rows, self._learners, self.needed = rows, learners, False
        self._in_memory = [table for table in learners if table not in rows.stored]
        self._bound: tuple[int, Callable[[], object], Tensor] | None = None
        self._recipes: dict[tuple[int, int], Callable[[np.ndarray], np.ndarray]] = {}

    def finish(self) -> None:
        if not self.needed:
            return
        if self._in_memory:
            caches = self._rows.caches
            with caches.using(changing=False) if caches else contextlib.nullcontext():
                self._kernel()()
        for table in self._rows.stored.intersection(self._learners):
            self._in_store(table)
        self.needed = False

    def clear_idle_state(self, table: int, moved: Tensor) -> None:
        """Resets the state that kernels do not see, because its option, such as momentum, is off for now."""
        columns = self._rows.columns[table]
        for name in columns.state.keys() - columns.used().keys():
            if isinstance(column := columns.state[name], Tensor):
                column.index_fill_(0, moved.to(column.device), columns.initials[name])

    def _kernel(self) -> Callable[[], object]:
        rows = self._rows
        if not self._bound or self._bound[0] != rows.version:
            programs, options = [], np.zeros((len(self._in_memory), 1 + MAX_COLUMNS))
            for table, own in zip(self._in_memory, options, strict=True):
                (rule, values), columns = initializer(rows.tables[table].init), rows.columns[table]
                values += [columns.initials[name] for name in list(columns.used())[1:]]
                programs.append(rule.program(DTYPES.index(rows.tables[table].dtype)))
                own[: len(values)] = values
            there, records = rows.backend.upload(options.ravel()), rows.records()[self._in_memory]
            records["options"] = there.data_ptr() + options.strides[0] * np.arange(len(options))
            self._bound = rows.version, rows.backend.reinitializer(records, programs), there
        return self._bound[1]

    def _in_store(self, table: int) -> None:
        storage, learner = self._rows.storage, self._learners[table]
        assert storage
        if len(listed := learner.listed_since("initialized")):
            rows, ids = listed.cpu().numpy(), learner.owners(listed, latest=True)[0].cpu().numpy()
            weights_of, fields = self._weights_by_id(table), storage.entry(table).fields
            for span in chunks(len(rows), width_of(fields)):
                values = np.empty((len(rows[span]), width_of(fields)), np.uint8)
                values[:, : fields[0].size], values[:, fields[0].size :] = weights_of(ids[span]), fresh_state(fields)
                storage.write(table, rows[span], slice(None), values)
            learner.mark_started()

    def _weights_by_id(self, table: int) -> Callable[[np.ndarray], np.ndarray]:
        if (key := (table, self._rows.seed)) not in self._recipes:  # a load may bring another seed
            self._recipes[key] = InitSpec.of(self._rows.tables[table], self._rows.seed).weights
        return self._recipes[key]
