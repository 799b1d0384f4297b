"""Gives every row of a table its first value, or just those that have new owners."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from embank._util.threads import thread_count
from embank.kernels.arrays import MAX_COLUMNS, TABLE
from embank.kernels.cpu.jit import address_of, entry, helper
from embank.kernels.cpu.raw import address, copy, index_at, invoke, item, least, pointer
from embank.kernels.cpu.rules import id_of, name_of, run_rule, settle
from embank.kernels.cpu.simd import ITEM_SIZE, LANES, new_row
from embank.kernels.cpu.threads import parallel_for
from embank.kernels.maps import DYNAMIC, MAP
from embank.kernels.rules import Program

_TASK_ELEMENTS = 1 << 19
_SCATTERED = 16  # how much more an element costs in a row that is not cached


def fill(tables: np.ndarray, programs: Sequence[Program]) -> None:
    """Runs each `TABLE` record's program on all of its rows."""
    tables = _with_kernels(tables, programs)
    entry(_fill_tables)(tables.ctypes.data, len(tables), thread_count())


def restarter(tables: np.ndarray, programs: Sequence[Program]) -> Callable[[], Any]:
    tables = _with_kernels(tables, programs)
    return lambda: entry(_restart_tables)(tables.ctypes.data, len(tables), thread_count())


def _with_kernels(tables: np.ndarray, programs: Sequence[Program]) -> np.ndarray:
    tables = tables.copy()
    distinct = {id(program): program for program in programs}  # hashing one takes microseconds
    kernels = {key: _fill_kernel(name_of(program), program.dtype) for key, program in distinct.items()}
    tables["backend"] = [kernels[id(program)] for program in programs]
    return tables


@cache
def _fill_kernel(name: str, dtype: int) -> int:
    """Fills rows `first` to `last`. It works a vector at a time, so that one kernel serves every dim.

    Each row gets the values of its id with the bits of `flip` inverted.
    """
    size = ITEM_SIZE[dtype]

    def fill(table_at: int, first: int, last: int, flip: int) -> int:
        table, piece = item(table_at, TABLE, 0), new_row(LANES)
        rows, stride, dim = table.columns[0], table.strides[0], table.dim
        settled = settle(name, table_at, address(piece) - rows)  # so that the rule writes to `piece`
        while first < last:
            column, row = 0, id_of(table, first) ^ flip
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
    return invoke(kernel, (table_at, task * share, least((task + 1) * share, item(table_at, TABLE, 0).rows), 0))


def _restart_tables(tables: int, count: int, threads: int) -> int:
    for index in range(count):
        table = item(tables, TABLE, index)
        record = item(table.map, MAP, 0)
        rows = record.taken - record.started
        tasks = rows * table.dim * _SCATTERED // _TASK_ELEMENTS + (rows > 0)
        if tasks:
            parallel_for(least(threads, tasks), tasks, _restart_rows, (rows // tasks + 1, address(table)))
        record.started = record.taken
    return 0


@helper
def _restart_rows(task: int, share: int, table_at: int) -> int:
    table = item(table_at, TABLE, 0)
    record = item(table.map, MAP, 0)
    first = record.started + task * share
    for at in range(first, least(first + share, record.taken)):
        row = np.int64(pointer(record.listed, np.int32)[at])
        invoke(table.backend, (table_at, row, row + 1, row ^ index_at(record.owners, record.kind == DYNAMIC, row)))
        for column in range(1, MAX_COLUMNS):
            state = pointer(table.columns[column] + row * table.strides[column], np.float32)
            for element in range(table.strides[column] // 4):
                state[element] = pointer(table.options, np.float64)[1 + column]
    return 0
