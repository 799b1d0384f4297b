"""Gives every row of a table its first value."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from embank.kernels.arrays import TABLE
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.raw import address, copy, invoke, item, least
from embank.kernels.cpu.rules import id_of, name_of, run_rule, settle
from embank.kernels.cpu.simd import ITEM_SIZE, LANES, new_row
from embank.kernels.cpu.threads import parallel_for, thread_count
from embank.kernels.rules import Program

_TASK_ELEMENTS = 1 << 19


def fill(tables: np.ndarray, programs: Sequence[Program]) -> None:
    """Runs each `TABLE` record's program on all of its rows."""
    tables = tables.copy()
    distinct = {id(program): program for program in programs}  # hashing one takes microseconds
    kernels = {key: _fill_kernel(name_of(program), program.dtype) for key, program in distinct.items()}
    tables["backend"] = [kernels[id(program)] for program in programs]
    entry(_fill_tables)(tables.ctypes.data, len(tables), thread_count())


@cache
def _fill_kernel(name: str, dtype: int) -> int:
    """Fills rows `first` to `last`. It works a vector at a time, so that one kernel serves every dim."""
    size = ITEM_SIZE[dtype]

    def fill(table_at: int, first: int, last: int) -> int:
        table, piece = item(table_at, TABLE, 0), new_row(LANES)
        rows, stride, dim = table.columns[0], table.strides[0], table.dim
        settled = settle(name, table_at, address(piece) - rows)  # so that the rule writes to `piece`
        while first < last:
            column, row = 0, id_of(table, first)
            while column < dim:
                run_rule(name, piece, settled, 0, row, column)
                copy(rows + first * stride + column * size, address(piece), least(LANES, dim - column) * size)
                column += LANES
            first += 1
        return 0

    return address_of(fill, name)


def _fill_tables(tables: int, count: int, threads: int) -> int:
    for index in range(count):
        table = item(tables, TABLE, index)
        tasks = table.rows * table.dim // _TASK_ELEMENTS + 1
        parallel_for(least(threads, tasks), tasks, _fill_rows, (table.rows // tasks + 1, address(table), table.backend))
    return 0


@helper
def _fill_rows(task: int, share: int, table_at: int, kernel: int) -> int:
    return invoke(kernel, (table_at, task * share, least((task + 1) * share, item(table_at, TABLE, 0).rows)))
