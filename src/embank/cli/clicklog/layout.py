"""What the first lines of a text file tell: its separator, its header and where its rows start."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from embank.cli.clicklog.errors import DataError

CRITEO_DENSE = [f"i{number}" for number in range(1, 14)]
CRITEO_IDS = [f"c{number}" for number in range(1, 27)]
LONGEST_LINE = 2 << 20  # bytes. It is the size of Arrow's blocks, of which it reads up to 32 ahead

_SEPARATORS = "\t,;|"
_CRITEO = ["label", *CRITEO_DENSE, *CRITEO_IDS]


class Layout(NamedTuple):
    separator: str
    header: list[str]
    first_line: int  # of the rows, from 1


def layout_of(path: Path, lines: Sequence[str]) -> Layout:
    if not "".join(lines).strip():
        raise DataError(path, "the file is empty")
    separator = max(_SEPARATORS, key=lambda separator: _fit(_split(lines, separator)))
    rows = _split(lines, separator)
    width = _usual_width(rows)
    if (top := _below_titles(rows, width)) is None:
        raise DataError(path, "found no columns separated by tabs, commas, semicolons or bars")
    if _is_raw_criteo(rows[top], width):
        if width < len(_CRITEO):
            problem = "39 cells and no label, as in Criteo's test set: training needs all 40"
            raise DataError(f"{path}, line {top + 1}", problem)
        return Layout(separator, [*_CRITEO, ""][:width], top + 1)
    if top == len(rows) - 1:
        raise DataError(path, "there are no rows below the header")
    return Layout(separator, rows[top], top + 2)


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    csv.field_size_limit(LONGEST_LINE)
    return [next(csv.reader([line], delimiter=separator)) for line in lines]


def _usual_width(rows: Sequence[list[str]]) -> int:
    return median_high([len(row) for row in rows if row])


def _fit(rows: Sequence[list[str]]) -> tuple[int, int]:
    """How many rows agree on a width, and that width. A separator within cells may be commoner, but is less regular."""
    width = _usual_width(rows)
    return sum(len(row) == width > 1 for row in rows), width


def _below_titles(rows: Sequence[list[str]], width: int) -> int | None:
    """The index of the table's first row.

    A title can have separators too. But if the first full row has a number, what is above it is a ragged header.
    """
    wide = [at for at, row in enumerate(rows) if len(row) > width // 2 and sum(bool(c.strip()) for c in row) > 1]
    full = [at for at in wide if len(rows[at]) == width]
    return full[0] if full and not _has_number(rows[full[0]]) else next(iter(wide), None)


def _is_raw_criteo(row: list[str], width: int) -> bool:
    fits = width in (39, 40) or (width == 41 and not row[-1])  # no label, or a separator at the end
    return fits and _has_number(row[: len(CRITEO_DENSE)])


def _has_number(cells: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-?[\d.]+", cell.strip()) for cell in cells)
