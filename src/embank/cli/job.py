"""One run of `embank train`: what it opens, what follows each step, and what it lets go of."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from embank import Publisher
from embank.cli import output
from embank.cli.checkpoints import Checkpoints
from embank.cli.clicklog.samples import Samples
from embank.cli.history import History
from embank.cli.scores import Scores
from embank.cli.terminal import stderr
from embank.cli.trainer import Trainer
from embank.metrics import Collector
from embank.stores import Redis

_USAGE_EVERY = 0.5  # seconds. Reading the counters waits for the prefetches, and for a GPU


class Publishing(NamedTuple):
    log: Path | Redis
    every: int
    precision: str


def run(
    trainer: Trainer,
    epochs: int,
    checkpoints: Checkpoints | None,
    publishing: Publishing | None,
    history: History | None,
    collector: Collector | None,
) -> output.Result:
    """Trains and scores. However that ends, it closes the log and the trainer."""
    with closing(trainer), ExitStack() as stack:
        if checkpoints and checkpoints.can_resume:
            checkpoints.resume(trainer)
        if collector:
            collector.add(trainer.model)
        publisher = None
        if publishing:
            model, (log, every, precision) = trainer.model, publishing
            publisher = Publisher(model.bags, log, precision=precision, every=every, extra=model.dense_state)
            stack.enter_context(publisher)
            if collector:
                collector.add(publisher)
        if checkpoints:
            stack.callback(checkpoints.close)
        output.describe(trainer.log)
        if checkpoints and checkpoints.can_resume:
            stderr.print(f"Resuming from {checkpoints.folder} after {trainer.position.samples:,} samples")
        scores = _train_and_score(trainer, epochs, checkpoints, publisher, history)
        usage = trainer.usage()
        if publisher:
            publisher.flush()
        return output.Result(scores, usage, publisher.version if publisher else None)


def _train_and_score(
    trainer: Trainer, epochs: int, checkpoints: Checkpoints | None, publisher: Publisher | None, history: History | None
) -> Scores:
    log, position, shown_at = trainer.log, trainer.position, -_USAGE_EVERY
    goal = epochs * log.train_rows
    with output.progress_bars() as bars:
        training = bars.add_task("Training", total=goal, completed=position.samples, usage="")
        scoring = bars.add_task("Scoring", total=log.rows - log.train_rows, usage="")

        def after_step(samples: Samples, loss: Tensor) -> None:
            nonlocal shown_at
            if history:
                history.add(samples, loss)
            bars.update(training, completed=position.samples)
            # A team's usage is collective, and its clocks do not agree.
            if position.samples == goal or (not trainer.team.ranks and time.monotonic() - shown_at >= _USAGE_EVERY):
                bars.update(training, usage=output.in_brief(trainer.usage()))
                shown_at = time.monotonic()
            if checkpoints:
                checkpoints.after_step(trainer)
            if publisher and position.samples == goal:  # replicas need not wait for the scoring
                publisher.flush()

        return trainer.run(epochs, after_step, lambda samples: bars.advance(scoring, samples))
