"""Text and Parquet files, read as blocks of Arrow columns. A text file's layout is sniffed from its first lines."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from embank.errors import EmbankError

CRITEO_DENSE = [f"i{number}" for number in range(1, 14)]
CRITEO_IDS = [f"c{number}" for number in range(1, 27)]
LONGEST_LINE = 2 << 20  # bytes. It is the size of Arrow's blocks, of which it reads up to 32 ahead

_UNNAMED = "unnamed: "  # as pandas names the columns that a header leaves blank
_PANDAS_INDEX = "__index_level_"  # and those of an index without a name, in Parquet

_HEAD_LINES = 50
_PARQUET_BLOCK_ROWS = 16_384
_SEPARATORS = "\t,;|"
_CRITEO = ["label", *CRITEO_DENSE, *CRITEO_IDS]

# If one of Arrow's threads frees a Python callback while the interpreter exits, the process aborts.
_kept_until_exit: list[pa.csv.ParseOptions] = []


class DataError(EmbankError, ValueError):
    """A click log cannot be trained on. The message starts with the file and the place."""

    def __init__(self, place: object, problem: str) -> None:
        super().__init__(f"{place}: {problem}")


def brief(names: Iterable[object], limit: int = 6) -> str:
    """The first few of `names`, for a one-line message."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


@dataclass(frozen=True)
class CellBlock:
    """Consecutive rows of one file, unparsed. `numbers` has each one's line or row number, for messages."""

    file: "LogFile"
    cells: pa.RecordBatch
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "CellBlock":
        return CellBlock(self.file, self.cells[rows], self.numbers[rows])

    def error(self, column: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.file.path}, {self.file.unit} {self.numbers[row]}, column {column!r}", problem)


class LogFile(ABC):
    """One input file of a click log."""

    path: Path
    names: list[str]  # normalized
    unit: str  # "line" or "row", for messages
    spelling = 2  # of ids. In 1, a float of 10¹⁰ or more had an exponent, and so differed from the same integer

    def blocks(self, columns: Sequence[str]) -> Iterator[CellBlock]:
        """All rows in order, except those where all of `columns` are empty."""
        with _reading(self.path):
            for cells, numbers in self._read(columns):
                if all(column.null_count for column in cells.columns):
                    filled = reduce(pc.or_, map(pc.is_valid, cells.columns))
                    cells, numbers = cells.filter(filled), numbers[np.asarray(filled)]
                if len(cells):
                    yield CellBlock(self, cells, numbers)

    @abstractmethod
    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]: ...


class TextFile(LogFile):
    """Delimited text, compressed or not. Every cell is read as a string, so no id is rounded or overflows."""

    unit = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as text:
            head = list(islice(text, _HEAD_LINES))
        self._separator, header, self._first_line = _layout_of(path, head)
        self.names = _column_names(path, header)

    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        blanks: list[int] = []  # for each line of spaces and separators, its number without the earlier ones

        def skip_if_blank(row: pa.csv.InvalidRow) -> str:
            if row.text.replace(self._separator, "").strip():
                return "error"
            blanks.append(row.number - len(blanks))
            return "skip"

        # Arrow numbers the rows in its errors only without threads. Empty lines are kept, so those are line numbers.
        read = pa.csv.ReadOptions(
            column_names=self.names, skip_rows=self._first_line - 1, block_size=LONGEST_LINE, use_threads=False
        )
        parse = pa.csv.ParseOptions(
            delimiter=self._separator,
            ignore_empty_lines=False,
            newlines_in_values=True,
            invalid_row_handler=skip_if_blank,
        )
        _kept_until_exit.append(parse)
        strings = dict.fromkeys(self.names, pa.string())
        convert = pa.csv.ConvertOptions(column_types=strings, null_values=["", " "], strings_can_be_null=True)
        line = self._first_line
        with pa.csv.open_csv(self.path, read, parse, convert) as reader:
            for cells in reader:
                lines = line + np.arange(len(cells))
                lines += np.searchsorted(blanks, lines, "right")
                self._check_quotes(CellBlock(self, cells, lines))
                yield cells.select(columns), lines
                line += len(cells)

    def _check_quotes(self, block: CellBlock) -> None:
        """Refuses a stray quote, which would silently make one cell of the rows below it."""
        for name, column in zip(self.names, block.cells.columns, strict=True):
            if b"\n" in column.buffers()[-1].to_pybytes():
                wide = pc.greater_equal(pc.count_substring(column, self._separator), len(self.names) - 1)
                if (row := pc.index(pc.and_(wide, pc.match_substring(column, "\n")), True).as_py()) >= 0:
                    raise block.error(name, row, "a quote opens this cell, and is not closed before the next row")


class ParquetFile(LogFile):
    unit = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = pa.parquet.read_schema(path).names
        self.names = _column_names(path, stored)
        self._stored_names = dict(zip(self.names, stored, strict=True))

    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        stored = [self._stored_names[name] for name in columns]
        row = 1
        # With these options a row group is streamed, however large it is.
        with pa.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
            for cells in file.iter_batches(_PARQUET_BLOCK_ROWS, columns=stored, use_threads=False):
                yield cells.select(stored).rename_columns(columns), row + np.arange(len(cells))
                row += len(cells)


def open_file(path: Path) -> LogFile:
    with _reading(path):
        if path.exists() and not path.is_file():
            raise DataError(path, "not a regular file. Name the files in a folder, and save a pipe to a file first")
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return ParquetFile(path) if is_parquet else TextFile(path)


def normalize(name: str) -> str:
    return name.strip().casefold()


def is_unnamed(name: str) -> bool:
    return name.startswith((_UNNAMED, _PANDAS_INDEX))


def _column_names(path: Path, header: Sequence[str]) -> list[str]:
    names = [normalize(name) or f"{_UNNAMED}{index}" for index, name in enumerate(header)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(path, f"{count} columns are named {name!r}. The file needs a header of distinct names")
    return names


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns the errors of the OS, Arrow and csv into a `DataError`."""
    try:
        yield
    except UnicodeDecodeError:
        raise DataError(path, "not Parquet, UTF-8 text, or compressed text with a suffix such as .gz") from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        if ragged := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", str(error)):
            line, expected, found = ragged.groups()
            raise DataError(f"{path}, line {line}", f"expected {expected} cells, found {found}") from None
        if undecodable := re.search(r"Row #(\d+): .*invalid UTF8", str(error)):
            raise DataError(f"{path}, line {undecodable[1]}", "not UTF-8 text") from None
        if re.search("straddling object|field larger than", str(error)):
            raise DataError(path, f"a line is longer than {LONGEST_LINE >> 20} MiB, or a quote is not closed") from None
        raise DataError(path, getattr(error, "strerror", None) or str(error)) from None


def _layout_of(path: Path, lines: Sequence[str]) -> tuple[str, list[str], int]:
    """What the first lines of a text file tell: its separator, its header, and the line (from 1) of its first row."""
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
        return separator, [*_CRITEO, ""][:width], top + 1
    if top == len(rows) - 1:
        raise DataError(path, "there are no rows below the header")
    return separator, rows[top], top + 2


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    csv.field_size_limit(LONGEST_LINE)
    return [next(csv.reader([line], delimiter=separator)) for line in lines]


def _usual_width(rows: Sequence[list[str]]) -> int:
    return median_high([len(row) for row in rows if row])


def _fit(rows: Sequence[list[str]]) -> tuple[int, int]:
    """Scores a separator: how many rows agree on a width, and that width.

    A separator within cells may be commoner, but is less regular.
    """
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
