"""Text and Parquet files, read as blocks of Arrow columns."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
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

from embank.cli.clicklog.errors import DataError

CRITEO_DENSE = [f"i{number}" for number in range(1, 14)]
CRITEO_IDS = [f"c{number}" for number in range(1, 27)]
UNNAMED = "unnamed: "  # as pandas names the columns that a header leaves blank

_SEPARATORS = "\t,;|"
_HEAD_LINES = 50
_TEXT_BLOCK_BYTES = 2 << 20  # also the longest line. Arrow reads up to 32 blocks ahead
_PARQUET_BLOCK_ROWS = 16_384

# If one of Arrow's threads frees a Python callback while the interpreter exits, the process aborts.
_kept_until_exit: list[pa.csv.ParseOptions] = []


@dataclass(frozen=True)
class Block:
    """Some rows of one file, with the number of each one's line or row."""

    file: "LogFile"
    cells: pa.RecordBatch
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.file, self.cells[rows], self.numbers[rows])

    def error(self, column: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.file.path}, {self.file.unit} {self.numbers[row]}, column {column!r}", problem)


class LogFile(ABC):
    path: Path
    names: list[str]  # normalized
    unit: str  # what a place in the file is called

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]:
        """All rows in order, except those where all of `columns` are empty."""
        with _reading(self.path):
            for cells, numbers in self._read(columns):
                if all(column.null_count for column in cells.columns):
                    filled = reduce(pc.or_, map(pc.is_valid, cells.columns))
                    cells, numbers = cells.filter(filled), numbers[np.asarray(filled)]
                if len(cells):
                    yield Block(self, cells, numbers)

    @abstractmethod
    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]: ...


class TextFile(LogFile):
    """Delimited text, compressed or not. Every cell is read as a string, so no id is rounded or overflows."""

    unit = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as text:
            head = list(islice(text, _HEAD_LINES))
        if not "".join(head).strip():
            raise DataError(path, "the file is empty")
        self._separator = max(_SEPARATORS, key=lambda separator: _usual_width(_split(head, separator)))
        rows = _split(head, self._separator)
        width = _usual_width(rows)
        titles = next((index for index, row in enumerate(rows) if not _is_title(row, width)), None)
        if titles is None:
            raise DataError(path, "found no columns separated by tabs, commas, semicolons or bars")
        first = rows[titles]
        headless = _is_raw_criteo(first, width)
        if headless and width == len(CRITEO_DENSE + CRITEO_IDS):
            raise DataError(
                f"{path}, line {titles + 1}", "39 cells and no label, as in Criteo's test set: training needs all 40"
            )
        self.names = _column_names(path, ["label", *CRITEO_DENSE, *CRITEO_IDS, ""][:width] if headless else first)
        self._first_line = titles + (1 if headless else 2)
        if len(rows) < self._first_line:
            raise DataError(path, "there are no rows below the header")

    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        blanks: list[int] = []  # for each line of spaces, the number it has once the earlier ones are left out

        def skip_if_blank(row: pa.csv.InvalidRow) -> str:
            if row.text.strip():
                return "error"
            blanks.append(row.number - len(blanks))
            return "skip"

        # Arrow numbers the rows in its errors only without threads. Empty lines are kept, so those are line numbers.
        read = pa.csv.ReadOptions(
            column_names=self.names, skip_rows=self._first_line - 1, block_size=_TEXT_BLOCK_BYTES, use_threads=False
        )
        parse = pa.csv.ParseOptions(
            delimiter=self._separator,
            ignore_empty_lines=False,
            newlines_in_values=True,
            invalid_row_handler=skip_if_blank,
        )
        _kept_until_exit.append(parse)
        strings = dict.fromkeys(self.names, pa.string())
        convert = pa.csv.ConvertOptions(column_types=strings, null_values=[""], strings_can_be_null=True)
        line = self._first_line
        with pa.csv.open_csv(self.path, read, parse, convert) as reader:
            for cells in reader:
                lines = line + np.arange(len(cells))
                lines += np.searchsorted(blanks, lines, "right")
                self._check_quotes(Block(self, cells, lines))
                yield cells.select(columns), lines
                line += len(cells)

    def _check_quotes(self, block: Block) -> None:
        """A stray quote makes one cell of the rows below it, which would then be lost in silence."""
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


def _column_names(path: Path, header: Sequence[str]) -> list[str]:
    names = [normalize(name) or f"{UNNAMED}{index}" for index, name in enumerate(header)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(path, f"{count} columns are named {name!r}. The file needs a header of distinct names")
    return names


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=separator)) for line in lines]


def _usual_width(rows: Sequence[list[str]]) -> int:
    return median_high([len(row) for row in rows if row])


def _is_title(row: list[str], width: int) -> bool:
    return len(row) <= width // 2 or sum(bool(cell.strip()) for cell in row) < 2


def _is_raw_criteo(row: list[str], width: int) -> bool:
    fits = width in (39, 40) or (width == 41 and not row[-1])  # no label, or a separator at the end
    return fits and any(re.fullmatch(r"-?[\d.]+", cell.strip()) for cell in row[: len(CRITEO_DENSE)])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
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
        raise DataError(path, getattr(error, "strerror", None) or str(error)) from None
