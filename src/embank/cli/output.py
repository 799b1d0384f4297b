"""What `embank train` prints: notes and progress on stderr, the result on stdout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column

from embank.cli.clicklog.errors import brief
from embank.cli.clicklog.log import ClickLog
from embank.cli.scores import Scores
from embank.cli.team import Team
from embank.cli.terminal import stderr
from embank.cli.trainer import Trainer, Usage


class Result(NamedTuple):
    scores: Scores
    usage: Usage
    published_version: int | None


@contextmanager
def by_first(team: Team) -> Iterator[None]:
    """A context in which the other ranks say nothing, short of an error."""
    stderr.quiet = team.rank > 0
    try:
        yield
    finally:
        stderr.quiet = False


def describe(log: ClickLog) -> None:
    columns = log.columns
    stderr.print(f"{log.rows:,} rows; the last {log.rows - log.train_rows:,} are held out. Label: {columns.label}")
    for role, names in (("Dense", columns.dense), ("Ids", columns.ids), ("Multi-valued", columns.multi)):
        if names:
            stderr.print(f"{role}: {brief(names, 30)}")


def progress_bars() -> Progress:
    columns = (
        BarColumn(),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TimeRemainingColumn(table_column=Column(no_wrap=True)),
    )
    return Progress("{task.description:8}", *columns, "{task.fields[usage]}", console=stderr)


def in_brief(usage: Usage) -> str:
    cache = [] if usage.hit_rate is None else [f"hit rate {usage.hit_rate:.1%}"]
    maps = [] if usage.rows_in_use is None else [f"{usage.rows_in_use:,} rows cover {usage.coverage:.1%}"]
    return ", ".join(cache + maps)


def print_result(trainer: Trainer, result: Result, epochs: int, as_json: bool) -> None:
    (scores, usage, version), log, speed = result, trainer.log, trainer.position.samples_per_second
    if as_json:
        quality = {"auc": scores.auc, "log_loss": scores.log_loss, "samples_per_second": speed}
        tables = {**usage._asdict(), "published_version": version}
        sizes = {"train_rows": log.train_rows, "held_out_rows": log.rows - log.train_rows, "epochs": epochs}
        print(json.dumps({**quality, **tables, **sizes, **asdict(trainer.settings), "columns": asdict(log.columns)}))
        return
    print(f"Held-out AUC       {scores.auc:.4f}")
    print(f"Held-out log loss  {scores.log_loss:.4f}")
    print(f"Samples/second     {speed:,.0f}")
    if usage.hit_rate is not None:
        print(f"Cache hit rate     {usage.hit_rate:.1%}")
    if usage.rows_in_use is not None:
        print(f"Rows in use        {usage.rows_in_use:,} of {usage.capacity:,}")
        print(f"Traffic with a row {usage.coverage:.1%}")
    if version is not None:
        print(f"Published version  {version:,}")
