"""Gives every row of a table its first value."""

from functools import cache

from embank.kernels.arrays import TABLE
from embank.kernels.cpu.jit import address_of, helper
from embank.kernels.cpu.raw import address, copy, invoke, item, least
from embank.kernels.cpu.rules import name_of, run_rule, settle
from embank.kernels.cpu.simd import ITEM_SIZE, LANES, new_row
from embank.kernels.cpu.threads import parallel_for
from embank.kernels.rules import Program

_TASK_ELEMENTS = 1 << 19


@cache
def fill_kernel(program: Program) -> int:
    """Fills rows `first` to `last`. It works a vector at a time, so that one kernel serves every dim."""
    name, size = name_of(program), ITEM_SIZE[program.dtype]

    def fill(table_at: int, first: int, last: int) -> int:
        table, piece = item(table_at, TABLE, 0), new_row(LANES)
        rows, stride, dim = table.columns[0], table.strides[0], table.dim
        settled = settle(name, table_at, address(piece) - rows)  # so that the rule writes to `piece`
        while first < last:
            column = 0
            while column < dim:
                run_rule(name, piece, settled, 0, first, column)
                copy(rows + first * stride + column * size, address(piece), least(LANES, dim - column) * size)
                column += LANES
            first += 1
        return 0

    return address_of(fill, name)


def fill_table(table_at: int, kernel: int, threads: int) -> int:
    table = item(table_at, TABLE, 0)
    tasks = table.rows * table.dim // _TASK_ELEMENTS + 1
    return parallel_for(least(threads, tasks), tasks, _fill_rows, (table.rows // tasks + 1, table_at, kernel))


@helper
def _fill_rows(task: int, share: int, table_at: int, kernel: int) -> int:
    return invoke(kernel, (table_at, task * share, least((task + 1) * share, item(table_at, TABLE, 0).rows)))
