"""Several files as one log, whose last rows are held out."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from embank.cli.clicklog import cells
from embank.cli.clicklog.columns import Choices, choose_columns, named_roles
from embank.cli.clicklog.errors import DataError, brief
from embank.cli.clicklog.files import Block, LogFile, is_unnamed, open_file
from embank.cli.clicklog.samples import dense_values

_SAMPLE_ROWS = 10_000


class ClickLog:
    """Opening it reads it once, to count its rows and to find any fault before training starts.

    Attributes:
        dense_sample: The dense values of the first training rows.
    """

    def __init__(self, paths: Sequence[Path], choices: Choices, holdout: float) -> None:
        self.paths, self.holdout = paths, holdout
        self._files = [open_file(path) for path in paths]
        roles = named_roles(self._files[0], choices)
        used = [name for name in self._files[0].names if roles.get(name) != "ignore"]
        for file in self._files[1:]:
            _check_same_columns(self._files[0], file, used)
        head = self._read(used).take(_SAMPLE_ROWS)
        # However long the log turns out to be, this share of its head is not held out.
        sample = Cursor(head).take(self._train_rows_of(sum(map(len, head))))
        self.columns = choose_columns(roles, sample, choices)
        self.dense_sample = dense_values(sample, self.columns)
        self.rows, first, last = self._survey()
        self.train_rows = self._train_rows_of(self.rows)
        self._check_both_classes("training", 0, self.train_rows, first < self.train_rows)
        self._check_both_classes("held-out", self.train_rows, self.rows, last >= self.train_rows)

    @property
    def spelling(self) -> int:
        """Of ids. A run that resumes must set the one that its rows were trained under."""
        return self._files[0].spelling

    @spelling.setter
    def spelling(self, spelling: int) -> None:
        for file in self._files:
            file.spelling = spelling

    def cursor(self) -> "Cursor":
        return self._read(self.columns.used)

    def _read(self, names: Sequence[str]) -> "Cursor":
        return Cursor(chain.from_iterable(file.blocks(names) for file in self._files))

    def _train_rows_of(self, rows: int) -> int:
        train_rows = rows - round(rows * self.holdout)
        if not 0 < train_rows < rows:
            raise DataError(
                brief(self.paths), f"{rows} rows are too few to hold out {self.holdout:g} of them and train on the rest"
            )
        return train_rows

    def _survey(self) -> tuple[int, np.ndarray, np.ndarray]:
        """The number of rows, and the first and the last row of each class."""
        rows, first, last = 0, np.full(2, np.inf), np.full(2, -np.inf)
        for block in self.cursor():
            dense_values([block], self.columns)
            labels = cells.labels(block, self.columns.label, self.columns.label_threshold)
            for label in (0, 1):
                if len(found := rows + np.flatnonzero(labels == label)):
                    first[label], last[label] = min(first[label], found[0]), found[-1]
            rows += len(block)
        return rows, first, last

    def _check_both_classes(self, part: str, start: int, stop: int, present: np.ndarray) -> None:
        if not present.all():
            raise DataError(
                f"{brief(self.paths)}, rows {start + 1} to {stop}",
                f"every {part} label is {present.argmax()}, but both classes are needed. "
                "Shuffle the rows, or change --holdout or --label-threshold",
            )


class Cursor:
    """Cuts a stream of blocks at exact rows, so that batches do not depend on the format or on where files end."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._rest: Block | None = None

    def __iter__(self) -> Iterator[Block]:
        while block := self._rest or next(self._blocks, None):
            self._rest = None
            yield block

    def take(self, rows: int) -> list[Block]:
        return list(self._advance(rows))

    def skip(self, rows: int) -> None:
        for _ in self._advance(rows):
            pass

    def _advance(self, rows: int) -> Iterator[Block]:
        for block in self:
            if rows < len(block):
                block, self._rest = block[:rows], block[rows:]
            rows -= len(block)
            yield block
            if not rows:
                return


def _check_same_columns(first: LogFile, file: LogFile, used: Sequence[str]) -> None:
    """Columns without a name are left out, unless the user has given them a role."""
    wanted, found = ({n for n in one.names if not is_unnamed(n) or n in used} for one in (first, file))
    lacks, adds = sorted(wanted - found), sorted(found - wanted)
    if differences := [f"{verb} {brief(names)}" for verb, names in (("lacks", lacks), ("adds", adds)) if names]:
        raise DataError(file.path, f"its columns differ from those of {first.path}: it {'; it '.join(differences)}")
