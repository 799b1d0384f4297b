"""What is worked out once and reused from call to call: bound kernels, and layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

from embank.engine.rows import Rows
from embank.engine.schema import Form, Schema
from embank.kernels import Tables, Updater
from embank.kernels.arrays import Layout, Problem
from embank.kernels.rules import GRADIENT
from embank.table import DTYPES

_CACHE_SIZE = 256


class Expansion(NamedTuple):
    """The second lookup that applies `inverse`. Its update sums the gradients of the copies of each bag."""

    kernels: Tables
    layout: Layout
    offsets: Tensor
    sum_copies: Updater


class Plans:
    """Valid while the rows stay on one device. It follows every other change to them."""

    def __init__(self, schema: Schema, rows: Rows, output_dtype: torch.dtype, strict: bool) -> None:
        self.rows, self._schema, self._output_dtype = rows, schema, output_dtype
        self._on_bad_id = Problem.ID if strict else None
        self._version = rows.version
        self._kernels: dict[torch.dtype, Tables] = {}
        self._updaters: dict[frozenset[int], Updater] = {}
        self._routes: dict[Form, tuple[Layout, Expansion | None]] = {}

    def kernels(self, output_dtype: torch.dtype | None = None) -> Tables:
        rows, dtype = self.rows, output_dtype or self._output_dtype
        if self._version != rows.version:
            self._kernels, self._updaters, self._version = {}, {}, rows.version
        if (kernels := self._kernels.get(dtype)) is None:
            memory = [rows.weight(table) for table in range(len(rows.tables))]
            kernels = self._kernels[dtype] = rows.backend.bind(rows.records(), dtype, self._on_bad_id, memory)
        return kernels

    def updater(self, tables: frozenset[int]) -> Updater:
        kernels = self.kernels()
        if (updater := self._updaters.get(tables)) is None:
            updates = [
                self.rows.update_of(index) if index in tables else None for index in range(len(self.rows.tables))
            ]
            dtypes = [DTYPES.index(table.dtype) for table in self.rows.tables]
            updater = kernels.updater(
                [u.rule.program(dtype) if u else None for u, dtype in zip(updates, dtypes, strict=True)]
            )
            if len(self._updaters) >= _CACHE_SIZE:
                self._updaters.clear()
            self._updaters[tables] = updater
        return updater

    def route(self, form: Form) -> tuple[Layout, Expansion | None]:
        if (route := self._routes.get(form)) is None:
            layout, expansion = self._schema.layout(form), None
            if form.expanded:
                tables, second, offsets = self._schema.expansion(form, layout)
                bounds = self.rows.backend.upload(offsets)
                kernels = self.rows.backend.bind(tables, self._output_dtype, Problem.INVERSE)
                expansion = Expansion(kernels, second, bounds, kernels.updater([GRADIENT] * len(tables)))
            if len(self._routes) >= _CACHE_SIZE:
                self._routes.clear()
            route = self._routes[form] = layout, expansion
        return route
