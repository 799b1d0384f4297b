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

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from embank.cli.clicklog.errors import DataError
from embank.cli.clicklog.layout import LONGEST_LINE, layout_of

_UNNAMED = "unnamed: "  # as pandas names the columns that a header leaves blank
_PANDAS_INDEX = "__index_level_"  # and those of an index without a name, in Parquet

_HEAD_LINES = 50
_PARQUET_BLOCK_ROWS = 16_384

# If one of Arrow's threads frees a Python callback while the interpreter exits, the process aborts.
_kept_until_exit: list[pa.csv.ParseOptions] = []


@dataclass(frozen=True)
class Block:
    """Some rows of one file. `places` has the number of each one's line or row."""

    file: "LogFile"
    cells: pa.RecordBatch
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.file, self.cells[rows], self.places[rows])

    def error(self, column: str, row: int, problem: str) -> DataError:
        return DataError(f"{self.file.path}, {self.file.unit} {self.places[row]}, column {column!r}", problem)


class LogFile(ABC):
    path: Path
    names: list[str]  # normalized
    unit: str  # what a place in the file is called
    spelling = 2  # of ids. In 1, a float of 10¹⁰ or more had an exponent, and so differed from the same integer

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]:
        """All rows in order, except those where all of `columns` are empty."""
        with _reading(self.path):
            for cells, places in self._read(columns):
                if all(column.null_count for column in cells.columns):
                    filled = reduce(pc.or_, map(pc.is_valid, cells.columns))
                    cells, places = cells.filter(filled), places[np.asarray(filled)]
                if len(cells):
                    yield Block(self, cells, places)

    @abstractmethod
    def _read(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]: ...


class TextFile(LogFile):
    """Delimited text, compressed or not. Every cell is read as a string, so no id is rounded or overflows."""

    unit = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as text:
            head = list(islice(text, _HEAD_LINES))
        self._separator, header, self._first_line = layout_of(path, head)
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
