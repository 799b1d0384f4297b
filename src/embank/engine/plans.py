"""What is worked out once and reused from call to call: bound kernels, and layouts."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.engine.memory import Memory
from embank.engine.schema import Form, Schema
from embank.kernels import Backend, Kernels, Updater
from embank.kernels.arrays import Layout, Problem
from embank.kernels.rules import GRADIENT, Program

_CACHE_SIZE = 256


class Expansion(NamedTuple):
    """The second lookup, which applies `inverse` to the output of the first.

    Attributes:
        sum_copies: Its update, which sums the gradients of each bag's copies.
        checker: Gives kernels whose `rows_of` finds the faults in `inverse` without looking anything up.
    """

    kernels: Kernels
    layout: Layout
    offsets: Tensor
    sum_copies: Updater
    checker: Callable[[], Kernels]


class _Bound(NamedTuple):
    version: int
    kernels: dict[torch.dtype, Kernels]
    updaters: dict[frozenset[int], Updater]


class Plans:
    """Valid while the rows stay on one device. After any other change to them, it binds the kernels again."""

    def __init__(self, schema: Schema, rows: Memory, output_dtype: torch.dtype, strict: bool) -> None:
        self.rows, self._schema, self.output_dtype = rows, schema, output_dtype
        self._on_bad_id = Problem.ID if strict else None
        self._bound = _Bound(rows.version, {}, {})
        self._routes: dict[Form, tuple[Layout, Expansion | None]] = {}

    def kernels(self, output_dtype: torch.dtype | None = None) -> Kernels:
        rows, dtype = self.rows, output_dtype or self.output_dtype
        if (bound := self._bound).version != (version := rows.version):
            bound = self._bound = _Bound(version, {}, {})
        if (kernels := bound.kernels.get(dtype)) is None:
            caches = rows.caches
            with caches.still if caches else contextlib.nullcontext():
                kernels = bound.kernels[dtype] = rows.backend.bind(rows.records(), dtype, self._on_bad_id, rows.held())
        return kernels

    def updater(self, tables: frozenset[int], program_of: Callable[[int], Program | None]) -> Updater:
        kernels, updaters = self.kernels(), self._bound.updaters
        if (updater := updaters.get(tables)) is None:
            updater = kernels.updater([program_of(n) if n in tables else None for n in range(len(self.rows.tables))])
            if len(updaters) >= _CACHE_SIZE:
                updaters.clear()
            updaters[tables] = updater
        return updater

    def route(self, form: Form) -> tuple[Layout, Expansion | None]:
        """The layout of a batch of this form and, if it has an `inverse`, its second lookup."""
        if (route := self._routes.get(form)) is None:
            layout, expansion = self._schema.layout(form), None
            if form.expanded:
                tables, second, offsets = self._schema.expansion(form, layout)
                bounds = self.rows.backend.upload(offsets)
                kernels = self.rows.backend.bind(tables, self.output_dtype, Problem.INVERSE)
                checker = cache(partial(_checker, self.rows.backend, tables))
                expansion = Expansion(kernels, second, bounds, kernels.updater([GRADIENT] * len(tables)), checker)
            if len(self._routes) >= _CACHE_SIZE:
                self._routes.clear()
            route = self._routes[form] = layout, expansion
        return route


def _checker(backend: Backend, tables: np.ndarray) -> Kernels:
    tables = tables.copy()
    tables["id_space"] = tables["rows"]
    return backend.bind(tables, torch.float32, Problem.INVERSE)
