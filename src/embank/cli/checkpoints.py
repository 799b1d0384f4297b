"""Saves a training run now and then, and resumes it."""

import hashlib
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

import embank
from embank.checkpoint import manifest, read_extra
from embank.cli.trainer import Position, Trainer
from embank.errors import CheckpointError


class Checkpoints:
    """Resumes `trainer` from `folder` if that holds a checkpoint."""

    def __init__(self, folder: Path, trainer: Trainer, epochs: int, interval: float) -> None:
        self._folder, self._trainer, self._interval = folder, trainer, interval
        self._goal = epochs * trainer.log.train_rows
        self._digests = [_digest(path) for path in trainer.log.paths]
        # All that decides the result, except --epochs: a finished run can be continued.
        self._options = {"holdout": trainer.log.holdout, **asdict(trainer.log.columns), **asdict(trainer.settings)}
        if (folder / manifest.NAME).exists():
            self._check_same_run(read_extra(folder))
            trainer.position = Position(**embank.load(folder, trainer.model, trainer.optimizer)["position"])
        self._saved_at: float | None = None

    def save_if_due(self) -> None:
        """Saves after the first step, so that a folder that cannot be written is found at once, and after the last."""
        trainer = self._trainer
        due = self._saved_at is None or time.monotonic() - self._saved_at >= self._interval
        if due or trainer.position.samples == self._goal:
            extra = {"digests": self._digests, "options": self._options, "position": asdict(trainer.position)}
            embank.save(self._folder, trainer.model, trainer.optimizer, extra)
            self._saved_at = time.monotonic()

    def _check_same_run(self, extra: Any) -> None:
        log = self._trainer.log
        if not isinstance(extra, dict) or extra.keys() != {"digests", "options", "position"}:
            raise self._refusal("was not written by `embank train`")
        if len(extra["digests"]) != len(self._digests):
            raise self._refusal(f"was trained on {len(extra['digests'])} file(s), not {len(self._digests)}")
        for path, saved, found in zip(log.paths, extra["digests"], self._digests, strict=True):
            if saved != found:
                raise self._refusal(f"was trained on other data than {path}")
        for name, found in self._options.items():
            if (saved := extra["options"].get(name)) != found:
                raise self._refusal(f"was trained with --{name.replace('_', '-')} {saved}, not {found}")
        if (samples := extra["position"]["samples"]) > self._goal:
            raise self._refusal(f"has trained for {samples / log.train_rows:.3g} epochs, more than --epochs")

    def _refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._folder}: this checkpoint {problem}. To start afresh, name another folder")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
