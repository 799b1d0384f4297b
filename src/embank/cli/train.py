"""The `embank train` command."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer

from embank.cli import report
from embank.cli.checkpoints import Checkpoints
from embank.cli.clicklog.columns import Choices, Role
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.synthetic import write_synthetic_log
from embank.cli.metrics import Metrics
from embank.cli.settings import OPTIMIZERS, Settings, default_batch_size, default_table_rows, default_threads
from embank.cli.trainer import Trainer
from embank.errors import ConfigError


def _data(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Data", **more)


def _training(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Training", **more)


def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Criteo's raw TSV, CSV or TSV with a header (also .gz), or Parquet.", metavar="FILE"),
    ] = None,
    label: Annotated[str | None, _data("The label column.", metavar="NAME", show_default="label, click, ...")] = None,
    label_threshold: Annotated[float | None, _data("Labels of at least this count as 1, the others as 0.")] = None,
    dense: Annotated[list[str] | None, _data("Columns of numbers, as in a,b or 'I*'.", metavar="NAMES")] = None,
    ids: Annotated[list[str] | None, _data("Columns with one id per row.", metavar="NAMES")] = None,
    multi: Annotated[list[str] | None, _data("Columns with several ids per row.", metavar="NAMES")] = None,
    ignore: Annotated[list[str] | None, _data("Columns to leave out.", metavar="NAMES")] = None,
    multi_separator: Annotated[str, _data("What separates the ids in a multi-valued cell.")] = "|",
    holdout: Annotated[float, _data("The share of rows, at the end, that is only scored.")] = 0.2,
    epochs: Annotated[int, _training("Passes over the training rows.", min=1)] = 1,
    batch_size: Annotated[int | None, _training("Samples per step.", min=1, show_default="64 to 4096")] = None,
    dim: Annotated[int, _training("The width of an embedding.", min=1)] = 16,
    rows: Annotated[int | None, _training("Rows per table.", min=1, show_default="up to 131072")] = None,
    optimizer: Annotated[str, _training(f"For the tables: {', '.join(OPTIMIZERS)}.")] = "rowwise-adagrad",
    lr: Annotated[float | None, _training("The tables' learning rate.", show_default="by optimizer")] = None,
    dense_lr: Annotated[float, _training("The learning rate of Adam, for the dense layers.")] = 0.002,
    seed: Annotated[int, _training("Decides the first weights and the shuffling.", min=0, max=2**32 - 1)] = 0,
    device: Annotated[str, _training("cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, _training("For the model.", min=1, show_default="cores - 1, up to 8")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Save here, and resume from here.", metavar="DIR")] = None,
    checkpoint_every: Annotated[float, typer.Option(help="Seconds between saves.", min=0)] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a click model, and report its held-out AUC, log loss and speed. With no FILE, generate a log."""
    _require(optimizer in OPTIMIZERS, f"--optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    _require(0 < holdout < 1, f"--holdout must lie between 0 and 1, not {holdout}")
    _require(multi_separator != "", "--multi-separator must not be empty")
    _require(math.isfinite(label_threshold or 0), "--label-threshold must be finite")
    lr = OPTIMIZERS[optimizer][1] if lr is None else lr
    _require(0 <= lr < math.inf and 0 <= dense_lr < math.inf, "--lr and --dense-lr must be finite and not negative")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    device = "cuda:0" if device == "cuda" else device
    _require(device in devices, f"--device {device} is not available: this machine has {', '.join(devices)}")
    torch.set_num_threads(threads or default_threads())

    patterns: dict[Role, list[str]] = {"dense": dense or [], "ids": ids or [], "multi": multi or []}
    choices = Choices(label, label_threshold, patterns | {"ignore": ignore or []}, multi_separator)
    with _given_or_generated(files) as paths:
        with report.stderr.status("Checking the log"):
            log = ClickLog(paths, choices, holdout)
        batch_size = batch_size or default_batch_size(log.train_rows)
        settings = Settings(batch_size, dim, rows or default_table_rows(log.train_rows), optimizer, lr, dense_lr, seed)
        trainer = Trainer(log, settings, torch.device(device))
        checkpoints = Checkpoints(checkpoint, trainer, epochs, checkpoint_every) if checkpoint else None
        report.describe(log)
        if trainer.position.samples:
            report.stderr.print(f"Resuming from {checkpoint} after {trainer.position.samples:,} samples")
        report.print_result(trainer, _run(trainer, epochs, checkpoints), epochs, as_json)


def _run(trainer: Trainer, epochs: int, checkpoints: Checkpoints | None) -> Metrics:
    log = trainer.log
    with report.progress_bars() as bars:
        training = bars.add_task("Training", total=epochs * log.train_rows, completed=trainer.position.samples)
        scoring = bars.add_task("Scoring", total=log.rows - log.train_rows)

        def after_step() -> None:
            bars.update(training, completed=trainer.position.samples)
            if checkpoints:
                checkpoints.save_if_due()

        return trainer.run(epochs, after_step, lambda samples: bars.advance(scoring, samples))


@contextmanager
def _given_or_generated(files: list[Path] | None) -> Iterator[list[Path]]:
    if files:
        yield files
        return
    report.stderr.print("No file given: training on a generated log, with skewed ids and a planted signal.")
    with TemporaryDirectory() as folder:
        write_synthetic_log(path := Path(folder, "generated.parquet"))
        yield [path]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ConfigError(problem)
