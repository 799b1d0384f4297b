"""The `embank demo` command: it starts both sides, prints what they measure, and leaves nothing behind."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.filesize import decimal

from embank._util.files import total_size
from embank._util.threads import signals_deferred, start_thread
from embank.cli.demo.serving import OffloadReport, RankingService, ReplicaReport
from embank.cli.demo.traffic import DIM, ITEMS_SHOWN, DemoConfig
from embank.cli.demo.training import PUBLISH_EVERY, REQUESTS, TrainerReport, train
from embank.cli.terminal import stderr
from embank.errors import ConfigError, EmbankError, StreamError

_STAGES = 8
_HEADER = """
        ------------- trainer -------------   --------------- replica ---------------
  step     AUC  hit rate  coverage samples/s      AUC  hit rate      lag    latency"""
_LEGEND = """
AUC is on held-out requests. Coverage is the share of items shown that had a row. Lag runs from the end of a step until
a request is answered with it. Lag and latency are medians."""


def demo(
    steps: Annotated[int, typer.Option(help="Training steps.", min=2 * _STAGES)] = 2400,
    rows: Annotated[int, typer.Option(help="Rows in each of the two tables.", min=1000, max=10_000_000)] = 1_000_000,
) -> None:
    """Train pruned tables from disk, stream them to an int8 replica, and move that to disk while it serves."""
    started = time.monotonic()
    stops = [1, *(steps * stage // _STAGES for stage in range(1, _STAGES + 1))]
    if os.name != "posix":
        raise ConfigError("the demo keeps its tables on disk, which needs a POSIX system such as Linux or macOS")
    torch.set_num_threads(1)  # the other core is the replica's
    with _both_sides(rows) as (config, replica), closing(train(config, stops)) as stages:
        _introduce(config, replica)
        with stderr.status("Starting. The first run also compiles kernels"):
            first = next(stages)
            replica.ask(RankingService.score, first.version)
            served = replica.answer()
        print(_HEADER)
        print(f"{first.step:6}  {first.auc:6.4f}{'':33}{served.auc:6.4f}", flush=True)
        moving = False
        for trained in stages:
            if moving:
                print(_about(replica.answer()))
            replica.ask(RankingService.score, trained.version)
            print(_line(trained, replica.answer()), flush=True)
            moving = trained.step == stops[_STAGES // 2]
            if moving:
                replica.ask(RankingService.move_to_disk)  # training goes on meanwhile
            sizes = {
                name: decimal(total_size((config.folder / name).rglob("*"))) for name in ("trainer", "log", "replica")
            }
    print(_LEGEND)
    print(f"\nPruning gave {trained.items.moved:,} rows to more popular items.")
    print(
        "On disk at the end: {trainer} of the trainer's, {replica} of the replica's and {log} of log.".format(**sizes)
    )
    print(f"It took {time.monotonic() - started:.0f} s, and all of that is removed again.")


class ReplicaProcess:
    """Runs methods of a `RankingService` in a child process, one after another. Whoever starts it must `kill` it."""

    def __init__(self, config: DemoConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(config, theirs))
        # A terminal sends Ctrl-C to both processes. The child inherits ignoring it, and leaves the matter to us.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with theirs:
                self._process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        self.pid = self._process.pid

    def ask(self, method: Callable[..., Any], *arguments: Any) -> None:
        with suppress(ConnectionError):  # `answer` will say so
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise StreamError(f"the replica's process has ended, with status {self._process.exitcode}") from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _main(config: DemoConfig, pipe: Connection) -> None:
    start_thread("embank-demo-watchdog", _end_with_parent)
    torch.set_num_threads(1)
    try:
        with closing(RankingService(config)) as service:
            while True:
                method, arguments = pipe.recv()
                pipe.send(method(service, *arguments))
    except (EOFError, ConnectionError):  # the parent was killed
        pass
    except (EmbankError, OSError, MemoryError) as error:
        pipe.send(error)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _both_sides(rows: int) -> Iterator[tuple[DemoConfig, ReplicaProcess]]:
    """Makes the demo's folder and the replica's process, and removes both. No signal can leave either behind."""
    undo = ExitStack()
    try:
        with signals_deferred():
            config = DemoConfig(Path(tempfile.mkdtemp(prefix="embank-demo-")), rows)
            undo.callback(shutil.rmtree, config.folder)
            child = ReplicaProcess(config)
            undo.callback(child.kill)
        yield config, child
    finally:
        with signals_deferred():
            undo.close()


def _introduce(config: DemoConfig, replica: ReplicaProcess) -> None:
    tables, cache = decimal(config.table_bytes), decimal(config.cache_bytes)
    print(f"Tables   Two of {config.rows:,} x {DIM}: {tables} on disk behind {cache} of cache, in {config.folder}")
    print(f"Pruning  {config.items:,} items compete for one table's rows")
    print(f"Batches  Variable: {REQUESTS:,} users, and {ITEMS_SHOWN} items for each")
    print(
        f"Replica  In process {replica.pid}. It gets the changed rows as int8, every {PUBLISH_EVERY} steps", flush=True
    )


def _line(trained: TrainerReport, served: ReplicaReport) -> str:
    left = (
        f"{trained.auc:6.4f}  {trained.hit_rate:8.1%}  {trained.items.coverage:8.1%} {trained.samples_per_second:9,.0f}"
    )
    hit_rate = "-" if served.hit_rate is None else f"{served.hit_rate:.1%}"
    cache = hit_rate if served.on_disk else "in RAM"
    right = f"{served.auc:6.4f}  {cache:>8}  {_ms(served.lag):>7}  {_ms(served.latency):>9}"
    return f"{trained.step:6}  {left}   {right}"


def _about(moved: OffloadReport) -> str:
    answered = f"It answered {moved.requests:,} requests meanwhile, the slowest in {_ms(moved.slowest)}"
    return f"        The replica moved to disk in {moved.seconds:.1f} s. {answered}"


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.{2 if seconds < 0.01 else 0}f} ms"
