"""`embank train`: its options, what it opens, and what it prints. Progress goes to stderr, the result to stdout."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column
from torch import Tensor

from embank import Publisher
from embank._util.communicator import together
from embank._util.files import local_path
from embank.cli import report
from embank.cli.checkpoints import Checkpointer, reserve_store
from embank.cli.clicklog.columns import ColumnOptions, Role
from embank.cli.clicklog.files import DataError, brief, open_file
from embank.cli.clicklog.log import ClickLog, Samples, write_synthetic_log
from embank.cli.model import OPTIMIZERS, Hyperparameters, default_batch_size, default_table_rows
from embank.cli.options import MetricsHost, MetricsPort, StorageOptions, folder, location, metrics_server
from embank.cli.report import TrainingHistory
from embank.cli.terminal import stderr
from embank.cli.trainer import ClickTrainer, TableUsage, join_world, local_rank
from embank.errors import ConfigError
from embank.ids import Dynamic, Hashed, Pruned
from embank.kernels.precisions import PRECISIONS
from embank.metrics import Collector
from embank.stores import Disk

_ID_MAPS = (Hashed.kind, Dynamic.kind, Pruned.kind)
_USAGE_EVERY = 0.5  # seconds. Reading the counters waits for the prefetches, and for a GPU


def _panel(title: str) -> Callable[..., Any]:
    return lambda help, **more: typer.Option(help=help, rich_help_panel=title, **more)


_data, _training, _tables, _publishing = map(_panel, ("Data", "Training", "Tables", "Publishing"))


def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Criteo's raw TSV, CSV or TSV with a header (also .gz), or Parquet.", metavar="FILE"),
    ] = None,
    label: Annotated[str | None, _data("The label column.", metavar="NAME", show_default="label, click, ...")] = None,
    label_threshold: Annotated[float | None, _data("Labels of at least this count as 1, the others as 0.")] = None,
    dense: Annotated[list[str] | None, _data("Columns of numbers, as in a,b or 'I*'.", metavar="NAMES")] = None,
    ids: Annotated[
        list[str] | None,
        _data("Columns with one id per row. Or the id map: hashed (the default), dynamic or pruned.", metavar="NAMES"),
    ] = None,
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
    id_space: Annotated[
        int | None, _tables("For --ids pruned.", min=1, max=Pruned.max_rows, show_default="8 per row")
    ] = None,
    storage: Annotated[str | None, _tables("host, a folder, or a redis:// URL.", metavar="WHERE")] = None,
    cache: Annotated[str | None, _tables("Over --storage, as in 2GiB.", metavar="SIZE")] = None,
    cache_policy: Annotated[str | None, _tables("lrfu, lru or lfu.", show_default="lrfu")] = None,
    publish: Annotated[str | None, _publishing("A folder, or a redis:// URL.", metavar="LOG")] = None,
    publish_every: Annotated[int | None, _publishing("Steps between versions.", min=1, show_default="10")] = None,
    publish_precision: Annotated[str | None, _publishing(f"{', '.join(PRECISIONS)}.", show_default="fp32")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Save here, and resume from here.", metavar="DIR")] = None,
    checkpoint_every: Annotated[float, typer.Option(help="Seconds between saves.", min=0)] = 300,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", help="Plot loss, hit rate, throughput and rows in use.", metavar="FILE.png"),
    ] = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a click model, and report its held-out AUC, log loss and speed. With no FILE, generate a log.

    Under torchrun, the tables are sharded and the ranks share each batch.
    """
    _require(optimizer in OPTIMIZERS, f"--optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    _require(0 < holdout < 1, f"--holdout must lie between 0 and 1, not {holdout}")
    _require(multi_separator != "", "--multi-separator must not be empty")
    _require(math.isfinite(label_threshold or 0), "--label-threshold must be finite")
    lr = OPTIMIZERS[optimizer][1] if lr is None else lr
    _require(0 <= lr < math.inf and 0 <= dense_lr < math.inf, "--lr and --dense-lr must be finite and not negative")
    id_map, id_columns = _split_ids(ids or [])
    _require(id_map == Pruned.kind or id_space is None, "--id-space needs --ids pruned")
    torch_device = _device(device)
    storage_options = StorageOptions.parse(storage, cache, cache_policy)
    new_publisher = _publisher_to(publish, publish_every, publish_precision)
    checkpoint = checkpoint and folder(checkpoint, "--checkpoint")
    files = files and [local_path(file, "FILE") for file in files]
    if report_path := report_path and local_path(report_path, "--report"):
        report.check_path(report_path)
    # The default leaves a core to the reader: torch's threads all wait for any one that has to share its core.
    torch.set_num_threads(threads or min(max(torch.get_num_threads() - 1, 1), 8))

    patterns: dict[Role, list[str]] = {"dense": dense or [], "ids": id_columns, "multi": multi or []}
    choices = ColumnOptions(label, label_threshold, patterns | {"ignore": ignore or []}, multi_separator)
    port = metrics_port and metrics_port + local_rank()
    with (
        join_world(torch_device) as world,
        metrics_server(port, metrics_host) as collector,
        _given_or_generated(files) as paths,
    ):
        if id_map:
            _check_unambiguous(id_map, paths[0], choices)
        with stderr.status("Checking the log"):
            log = ClickLog(paths, choices, holdout)
        batch_size = batch_size or default_batch_size(log.train_rows)
        rows = rows or default_table_rows(log.train_rows)
        if id_map == Pruned.kind:
            id_space = id_space or min(8 * rows, Pruned.max_rows)  # a map half as large as a table of dim 16
        hparams = Hyperparameters(batch_size, dim, rows, optimizer, lr, dense_lr, seed, id_map or Hashed.kind, id_space)
        checkpointer = Checkpointer(checkpoint, checkpoint_every, log, hparams, epochs) if checkpoint else None
        with together(world.ranks):
            # Only a folder outlasts a run: the rows in Redis are private to it.
            if world.rank == 0 and isinstance(storage_options.store, Disk):
                reserve_store(storage_options.store, checkpointer)
        trainer = ClickTrainer(log, hparams, storage_options, torch_device, world)
        history = TrainingHistory(trainer, epochs * log.train_rows) if report_path else None
        result = None
        try:
            result = _run(trainer, epochs, checkpointer, new_publisher, history, collector)
            if world.rank == 0 and as_json:
                print(json.dumps(result))
            elif world.rank == 0:
                _print_as_text(result)
        finally:
            # A run that diverged or was stopped has a report too.
            if report_path and history and (result or history.points) and world.rank == 0:
                report.draw(report_path, report.title_of(files, hparams), history, result)


def _device(name: str) -> torch.device:
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = f"cuda:{local_rank()}" if name == "cuda" else name
    _require(name in devices, f"--device {name} is not available: this machine has {', '.join(devices)}")
    return torch.device(name)


def _publisher_to(log: str | None, every: int | None, precision: str | None) -> Callable[..., Publisher] | None:
    if log is None:
        _require(every is None and precision is None, "--publish-every and --publish-precision need --publish")
        return None
    _require(precision in (None, *PRECISIONS), f"--publish-precision must be one of {', '.join(PRECISIONS)}")
    return partial(Publisher, log=location(log, "--publish"), every=every or 10, precision=precision or "fp32")


@contextmanager
def _given_or_generated(files: list[Path] | None) -> Iterator[list[Path]]:
    if files:
        yield files
        return
    stderr.print("No file given: training on a generated log, with skewed ids and a planted signal.")
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "generated.parquet")
        write_synthetic_log(path)
        yield [path]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ConfigError(problem)


def _split_ids(values: Sequence[str]) -> tuple[str | None, list[str]]:
    """Splits the values of `--ids` into the id map that they choose, if any, and the columns that they name."""
    if len(kinds := sorted({*values} & {*_ID_MAPS})) > 1:
        raise ConfigError(f"--ids can choose one map, not {' and '.join(kinds)}")
    return next(iter(kinds), None), [value for value in values if value not in _ID_MAPS]


def _check_unambiguous(kind: str, path: Path, choices: ColumnOptions) -> None:
    """Refuses `--ids KIND` if the log has a column of that name, unless another option names the column."""
    if kind in open_file(path).names and not choices.mentions(kind):
        raise DataError(
            path,
            f"--ids {kind} could mean the id map or the column. For the column, write --ids {kind.upper()}. "
            "For the map, also give the column its role, in that way or with --dense, --multi or --ignore",
        )


def _run(
    trainer: ClickTrainer,
    epochs: int,
    checkpointer: Checkpointer | None,
    new_publisher: Callable[..., Publisher] | None,
    history: TrainingHistory | None,
    collector: Collector | None,
) -> dict[str, Any]:
    """Trains and scores, and returns the JSON result. However that ends, it closes the log and the trainer."""
    model, log = trainer.model, trainer.log
    goal, held_out = epochs * log.train_rows, log.rows - log.train_rows
    with closing(trainer), ExitStack() as stack:
        if checkpointer and checkpointer.can_resume:
            checkpointer.resume(trainer)
        if collector:
            collector.add(model)
        publisher = stack.enter_context(new_publisher(model.bags, extra=model.dense_state)) if new_publisher else None
        if collector and publisher:
            collector.add(publisher)
        if checkpointer:
            stack.callback(checkpointer.close)
        position, shown_at = trainer.position, -_USAGE_EVERY
        _describe(log)
        if checkpointer and checkpointer.can_resume:
            stderr.print(f"Resuming from {checkpointer.folder} after {position.samples:,} samples")

        def after_step(samples: Samples, loss: Tensor) -> None:
            nonlocal shown_at
            if history:
                history.add(samples, loss)
            bars.update(training, completed=position.samples)
            # `usage` is collective, and the ranks' clocks do not agree.
            if position.samples == goal or (not trainer.world.ranks and time.monotonic() - shown_at >= _USAGE_EVERY):
                bars.update(training, usage=_in_brief(trainer.usage()))
                shown_at = time.monotonic()
            if checkpointer:
                checkpointer.after_step(trainer)
            if publisher and position.samples == goal:  # replicas need not wait for the scoring
                publisher.flush()

        with _progress_bars() as bars:
            training = bars.add_task("Training", total=goal, completed=position.samples, usage="")
            scoring = bars.add_task("Scoring", total=held_out, usage="")
            scores = trainer.run(epochs, after_step, partial(bars.advance, scoring))
        usage = trainer.usage()
        if publisher:
            publisher.flush()
        return {
            "auc": scores.auc,
            "log_loss": scores.log_loss,
            "samples_per_second": position.samples_per_second,
            "hit_rate": usage.hit_rate,
            "rows_in_use": usage.rows_in_use,
            "capacity": usage.capacity,
            "coverage": usage.coverage,
            "published_version": publisher.version if publisher else None,
            "train_rows": log.train_rows,
            "held_out_rows": held_out,
            "epochs": epochs,
            **trainer.hparams.encode(),
            "columns": log.columns.encode(),
        }


def _describe(log: ClickLog) -> None:
    columns = log.columns
    stderr.print(f"{log.rows:,} rows; the last {log.rows - log.train_rows:,} are held out. Label: {columns.label}")
    for role, names in (("Dense", columns.dense), ("Ids", columns.ids), ("Multi-valued", columns.multi)):
        if names:
            stderr.print(f"{role}: {brief(names, 30)}")


def _progress_bars() -> Progress:
    columns = (
        BarColumn(),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TimeRemainingColumn(table_column=Column(no_wrap=True)),
    )
    return Progress("{task.description:8}", *columns, "{task.fields[usage]}", console=stderr)


def _in_brief(usage: TableUsage) -> str:
    cache = [] if usage.hit_rate is None else [f"hit rate {usage.hit_rate:.1%}"]
    maps = [] if usage.rows_in_use is None else [f"{usage.rows_in_use:,} rows cover {usage.coverage:.1%}"]
    return ", ".join(cache + maps)


def _print_as_text(result: dict[str, Any]) -> None:
    print(f"Held-out AUC       {result['auc']:.4f}")
    print(f"Held-out log loss  {result['log_loss']:.4f}")
    print(f"Samples/second     {result['samples_per_second']:,.0f}")
    if result["hit_rate"] is not None:
        print(f"Cache hit rate     {result['hit_rate']:.1%}")
    if result["rows_in_use"] is not None:
        print(f"Rows in use        {result['rows_in_use']:,} of {result['capacity']:,}")
        print(f"Traffic with a row {result['coverage']:.1%}")
    if result["published_version"] is not None:
        print(f"Published version  {result['published_version']:,}")
