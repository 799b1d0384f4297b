"""What `embank train` prints: notes and progress on stderr, the result on stdout."""

import json
from dataclasses import asdict

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from embank.cli.clicklog.errors import brief
from embank.cli.clicklog.log import ClickLog
from embank.cli.metrics import Metrics
from embank.cli.trainer import Trainer

# Paths and column names are the user's text, never markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def describe(log: ClickLog) -> None:
    columns = log.columns
    stderr.print(f"{log.rows:,} rows; the last {log.rows - log.train_rows:,} are held out. Label: {columns.label}")
    for role, names in (("Dense", columns.dense), ("Ids", columns.ids), ("Multi-valued", columns.multi)):
        if names:
            stderr.print(f"{role}: {brief(names, 30)}")


def progress_bars() -> Progress:
    return Progress("{task.description:8}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=stderr)


def print_result(trainer: Trainer, metrics: Metrics, epochs: int, as_json: bool) -> None:
    log, speed = trainer.log, trainer.position.samples_per_second
    if as_json:
        result = {"auc": metrics.auc, "log_loss": metrics.log_loss, "samples_per_second": speed}
        sizes = {"train_rows": log.train_rows, "held_out_rows": log.rows - log.train_rows, "epochs": epochs}
        print(json.dumps({**result, **sizes, **asdict(trainer.settings), "columns": asdict(log.columns)}))
    else:
        print(f"Held-out AUC       {metrics.auc:.4f}")
        print(f"Held-out log loss  {metrics.log_loss:.4f}")
        print(f"Samples/second     {speed:,.0f}")
