"""The `embank train` command."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer

from embank.cli import exporter, id_maps, job, output, plot
from embank.cli.checkpoints import Checkpoints
from embank.cli.clicklog.columns import Choices, Role
from embank.cli.clicklog.log import ClickLog
from embank.cli.clicklog.synthetic import write_synthetic_log
from embank.cli.history import History
from embank.cli.locations import folder, location
from embank.cli.settings import (
    OPTIMIZERS,
    Settings,
    default_batch_size,
    default_id_space,
    default_table_rows,
    default_threads,
)
from embank.cli.storage import Storage
from embank.cli.team import joined, local_rank
from embank.cli.terminal import stderr
from embank.cli.trainer import Trainer
from embank.errors import ConfigError
from embank.ids import Pruned
from embank.kernels.precisions import PRECISIONS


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
    cache_policy: Annotated[str | None, _tables("lru or lfu.", show_default="lru")] = None,
    publish: Annotated[str | None, _publishing("A folder, or a redis:// URL.", metavar="LOG")] = None,
    publish_every: Annotated[int | None, _publishing("Steps between versions.", min=1, show_default="10")] = None,
    publish_precision: Annotated[str | None, _publishing(f"{', '.join(PRECISIONS)}.", show_default="fp32")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Save here, and resume from here.", metavar="DIR")] = None,
    checkpoint_every: Annotated[float, typer.Option(help="Seconds between saves.", min=0)] = 300,
    picture: Annotated[
        Path | None,
        typer.Option("--report", help="Plot loss, hit rate, throughput and rows in use.", metavar="FILE.png"),
    ] = None,
    metrics_port: exporter.Port = None,
    metrics_host: exporter.Host = None,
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
    id_map, id_columns = id_maps.split_ids(ids or [])
    _require(id_map == Pruned.kind or id_space is None, "--id-space needs --ids pruned")
    place, kept = _device(device), Storage.parse(storage, cache, cache_policy)
    publishing = _publishing_to(publish, publish_every, publish_precision)
    checkpoint = checkpoint and folder(checkpoint, "--checkpoint")
    if picture:
        plot.check(picture)
    torch.set_num_threads(threads or default_threads())

    patterns: dict[Role, list[str]] = {"dense": dense or [], "ids": id_columns, "multi": multi or []}
    choices = Choices(label, label_threshold, patterns | {"ignore": ignore or []}, multi_separator)
    port = metrics_port and metrics_port + local_rank()
    with (
        joined(place) as team,
        output.by_first(team),
        exporter.serving(port, metrics_host) as collector,
        _given_or_generated(files) as paths,
    ):
        if id_map:
            id_maps.check_unambiguous(id_map, paths[0], choices)
        with stderr.status("Checking the log"):
            log = ClickLog(paths, choices, holdout)
        batch_size, rows = batch_size or default_batch_size(log.train_rows), rows or default_table_rows(log.train_rows)
        if id_map == Pruned.kind:
            id_space = id_space or default_id_space(rows)
        settings = Settings(batch_size, dim, rows, optimizer, lr, dense_lr, seed, id_map or id_maps.DEFAULT, id_space)
        checkpoints = Checkpoints(checkpoint, checkpoint_every, log, settings, epochs) if checkpoint else None
        with team.together():
            if team.rank == 0:
                kept.claim(checkpoints.run if checkpoints else None, bool(checkpoints and checkpoints.can_resume))
        trainer = Trainer(log, settings, kept, place, team)
        history = History(trainer, epochs * log.train_rows) if picture else None
        result, title = None, plot.title_of(files, settings)
        try:
            result = job.run(trainer, epochs, checkpoints, publishing, history, collector)
            if team.rank == 0:
                output.print_result(trainer, result, epochs, as_json)
        finally:
            # A run that diverged or was stopped has a picture too.
            if picture and history and (result or history.points) and team.rank == 0:
                plot.draw(picture, title, history, result.scores if result else None)


def _device(name: str) -> torch.device:
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = f"cuda:{local_rank()}" if name == "cuda" else name
    _require(name in devices, f"--device {name} is not available: this machine has {', '.join(devices)}")
    return torch.device(name)


def _publishing_to(log: str | None, every: int | None, precision: str | None) -> job.Publishing | None:
    if log is None:
        _require(every is None and precision is None, "--publish-every and --publish-precision need --publish")
        return None
    _require(precision in (None, *PRECISIONS), f"--publish-precision must be one of {', '.join(PRECISIONS)}")
    return job.Publishing(location(log, "--publish"), every or 10, precision or "fp32")


@contextmanager
def _given_or_generated(files: list[Path] | None) -> Iterator[list[Path]]:
    if files:
        yield files
        return
    stderr.print("No file given: training on a generated log, with skewed ids and a planted signal.")
    with TemporaryDirectory() as scratch:
        write_synthetic_log(path := Path(scratch, "generated.parquet"))
        yield [path]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ConfigError(problem)
