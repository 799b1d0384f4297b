"""Saves a training run now and then, and resumes it."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

import embank
from embank.checkpoint import read_extra
from embank.cli.clicklog.log import ClickLog
from embank.cli.interrupts import Postponement
from embank.cli.model import Hyperparameters
from embank.cli.terminal import stderr
from embank.cli.trainer import ClickTrainer, TrainingPosition
from embank.errors import CheckpointError
from embank.formats import manifest

_BEFORE_ID_MAPS = {"id_map": "hashed", "id_space": None}  # what a checkpoint that lacks these options was trained with


class Checkpointer:
    """The `--checkpoint` folder. The constructor changes nothing, and refuses another run's checkpoint.

    Attributes:
        run: A name for the data and the options.
    """

    def __init__(self, folder: Path, interval: float, log: ClickLog, settings: Hyperparameters, epochs: int) -> None:
        self.folder, self._interval, self._log = folder, interval, log
        self._goal = epochs * log.train_rows
        self._digests = [_digest(path) for path in log.paths]
        # All that decides the result, except --epochs: a finished run can be continued.
        self._options = {"holdout": log.holdout, **asdict(log.columns), **asdict(settings)}
        self.run = xxhash.xxh3_128_hexdigest(json.dumps([self._digests, self._options], sort_keys=True).encode())
        self.can_resume = (folder / manifest.NAME).exists()
        if self.can_resume:
            self._check_same_run(extra := read_extra(folder))
            self._has_maps = "id_map" in extra["options"]
            log.spelling = extra.get("spelling", 1)
        self._saved_at: float | None = None
        self._signals = Postponement()

    def resume(self, trainer: ClickTrainer) -> None:
        with nullcontext() if self._has_maps else _hashes_hidden(trainer.model):
            trainer.position = TrainingPosition(
                **embank.load(self.folder, trainer.model, trainer.optimizer)["position"]
            )

    def after_step(self, trainer: ClickTrainer) -> None:
        """Saves when it is due, after the last step, and before Ctrl-C or SIGTERM stops the run.

        It also saves after the first step, so that a folder that cannot be written is found at once.
        """
        self._signals.begin()  # only between two steps is there a state to save
        due = self._saved_at is None or time.monotonic() - self._saved_at >= self._interval
        any_due, stopping = trainer.world.totals(due, self._signals.has_signal)
        last = trainer.position.samples == self._goal
        if any_due or stopping or last:
            extra = {"digests": self._digests, "options": self._options, "position": asdict(trainer.position)}
            embank.save(self.folder, trainer.model, trainer.optimizer, extra | {"spelling": self._log.spelling})
            self._saved_at = time.monotonic()
        if stopping:
            stderr.print(f"Saved {self.folder} after {trainer.position.samples:,} samples")
        if stopping or last:
            self._signals.end()

    def close(self) -> None:
        self._signals.cancel()

    def _check_same_run(self, extra: Any) -> None:
        log = self._log
        if not isinstance(extra, dict) or not extra.keys() >= {"digests", "options", "position"}:
            raise self._refusal("was not written by `embank train`")
        if len(extra["digests"]) != len(self._digests):
            raise self._refusal(f"was trained on {len(extra['digests'])} file(s), not {len(self._digests)}")
        for path, saved, found in zip(log.paths, extra["digests"], self._digests, strict=True):
            if saved != found:
                raise self._refusal(f"was trained on other data than {path}")
        for name, found in self._options.items():
            if (saved := (_BEFORE_ID_MAPS | extra["options"]).get(name)) != found:
                option = "ids" if name == "id_map" else name.replace("_", "-")
                raise self._refusal(f"was trained {_difference(f'--{option}', saved, found)}")
        if (samples := extra["position"]["samples"]) > self._goal:
            raise self._refusal(f"has trained for {samples / log.train_rows:.3g} epochs, more than --epochs")

    def _refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: this checkpoint {problem}. To start afresh, name another folder")


def _difference(option: str, saved: Any, found: Any) -> str:
    if isinstance(saved, list):  # of columns
        column = min({*saved} ^ {*found})
        return f"{'with' if column in saved else 'without'} column {column!r} in {option}"
    if saved is None:
        return f"without {option}"
    return f"with {option} {saved}" + ("" if found is None else f", not {found}")


@contextmanager
def _hashes_hidden(model: nn.Module) -> Iterator[None]:
    """For checkpoints from before id maps: lets `Hashed` tables load from their plain ones.

    That is right here, since the reader's ids hash to the rows that they had then.
    """
    hashes = {key: value for key, value in model.state_dict().items() if key.endswith(".hashed_v1.rows")}

    def hide(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        for key in hashes:
            del state[key]

    def restore(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        state.update(hashes)

    with model.register_state_dict_post_hook(hide), model.register_load_state_dict_pre_hook(restore):
        yield


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
