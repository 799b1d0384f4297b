"""What `embank train` stores: a checkpoint's `extra`, and the file that ties a disk store to its run."""

import hashlib
import json
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

import embank
from embank._util.threads import signals_deferred
from embank.checkpoint import read_extra
from embank.cli.clicklog.log import ClickLog
from embank.cli.model import Hyperparameters
from embank.cli.terminal import stderr
from embank.cli.trainer import ClickTrainer, TrainingPosition
from embank.errors import CheckpointError, StoreError
from embank.formats import manifest
from embank.stores import Disk, metadata
from embank.stores.disk import MANIFEST, PART

# Besides Ctrl-C, these stop a command. Windows has no SIGHUP.
TERMINATING_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

_OWNER = "embank-train.owner"  # in a store's folder. It names the run that commits there
_BEFORE_ID_MAPS = {"id_map": "hashed", "id_space": None}  # what a checkpoint that lacks these options was trained with


class Checkpointer:
    """Saves a run to the `--checkpoint` folder, and resumes it from there.

    The constructor writes nothing, and refuses another run's checkpoint.

    Attributes:
        owner: What the file `_OWNER` holds for this run: the format's version, and a digest of the data and options.
    """

    def __init__(self, folder: Path, interval: float, log: ClickLog, hparams: Hyperparameters, epochs: int) -> None:
        self.folder = folder
        self._interval = interval
        self._log = log
        self._goal = epochs * log.train_rows
        self._digests = [_digest(path) for path in log.paths]
        # All that decides the result, except `--epochs`, so that a finished run can be continued.
        self._options = {"holdout": log.holdout, **log.columns.encode(), **hparams.encode()}
        run = xxhash.xxh3_128_hexdigest(json.dumps([self._digests, self._options], sort_keys=True).encode())
        self.owner = f"1 {run}\n".encode()
        self.can_resume = (folder / manifest.NAME).exists()
        if self.can_resume:
            self._decode(extra := read_extra(folder))
            self._has_maps = "id_map" in extra["options"]
            for file in log.files:
                file.spelling = extra.get("spelling", 1)
        self._saved_at: float | None = None
        self._signals = signals_deferred([signal.SIGINT, *TERMINATING_SIGNALS], only_first=True)
        self._deferral = ExitStack()

    def resume(self, trainer: ClickTrainer) -> None:
        with nullcontext() if self._has_maps else _hashes_hidden(trainer.model):
            trainer.position = self._decode(embank.load(self.folder, trainer.model, trainer.optimizer))

    def after_step(self, trainer: ClickTrainer) -> None:
        """Saves when it is due, after the last step, and before a signal stops the run. Every rank must call it.

        It also saves after the first step, so that a folder that cannot be written is found at once.
        """
        if self._saved_at is None:
            self._deferral.enter_context(self._signals)  # only between two steps is there a state to save
        due = self._saved_at is None or time.monotonic() - self._saved_at >= self._interval
        any_due, stopping = trainer.world.totals(due, bool(self._signals.pending))
        last = trainer.position.samples == self._goal
        if any_due or stopping or last:
            embank.save(self.folder, trainer.model, trainer.optimizer, self._encode(trainer.position))
            self._saved_at = time.monotonic()
        if stopping:
            stderr.print(f"Saved {self.folder} after {trainer.position.samples:,} samples")
        if last or (stopping and self._signals.pending):
            self._deferral.close()  # which raises for a deferred signal

    def close(self) -> None:
        self._signals.pending.clear()  # raising for it would hide an error that is on its way out
        self._deferral.close()

    def _encode(self, position: TrainingPosition) -> dict[str, Any]:
        """The checkpoint's `extra`."""
        at = {"samples": position.samples, "timed_samples": position.timed_samples, "seconds": position.seconds}
        spelling = self._log.files[0].spelling
        return {"digests": self._digests, "options": self._options, "position": at, "spelling": spelling}

    def _decode(self, extra: Any) -> TrainingPosition:
        """Refuses a checkpoint's `extra` unless it is this run's."""
        if not isinstance(extra, dict) or not extra.keys() >= {"digests", "options", "position"}:
            raise self._refusal("was not written by `embank train`")
        digests, at = extra["digests"], extra["position"]
        if len(digests) != len(self._digests):
            raise self._refusal(f"was trained on {len(digests)} file(s), not {len(self._digests)}")
        for path, then, now in zip(self._log.paths, digests, self._digests, strict=True):
            if then != now:
                raise self._refusal(f"was trained on other data than {path}")
        options = _BEFORE_ID_MAPS | extra["options"]
        for name, value in self._options.items():
            if options.get(name) != value:
                option = "ids" if name == "id_map" else name.replace("_", "-")
                raise self._refusal(f"was trained {_difference(f'--{option}', options.get(name), value)}")
        if at["samples"] > self._goal:
            epochs = at["samples"] / self._log.train_rows
            raise self._refusal(f"has trained for {epochs:.3g} epochs, more than --epochs")
        return TrainingPosition(at["samples"], at["timed_samples"], at["seconds"])

    def _refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: this checkpoint {problem}. To start afresh, name another folder")


def reserve_store(store: Disk, checkpointer: Checkpointer | None) -> None:
    """Refuses a store that has committed tables, unless they are those of the run that resumes.

    Only a run with a `checkpointer` commits, so only that is recorded as the owner.
    """
    owner = store.path / _OWNER
    resuming = checkpointer is not None and checkpointer.can_resume
    if checkpointer and resuming and owner.exists() and owner.read_bytes() == checkpointer.owner:
        return
    with closing(store.open()) as records:
        note = records.note()
        parts = store.path.glob(f"{PART}*/{MANIFEST}")  # those that a sharded run has committed
        if metadata.decode(note, store) or any(parts):
            advice = "" if resuming else ", or resume their run with its --checkpoint"
            raise StoreError(f"{store.path} holds the tables of another run. Name another --storage{advice}")
        if note:  # it only says how a sharded run would have divided the tables
            records.commit(metadata.encode({}))
        if checkpointer:
            owner.write_bytes(checkpointer.owner)
        else:
            owner.unlink(missing_ok=True)


def _difference(option: str, saved: Any, found: Any) -> str:
    if isinstance(saved, list):  # of columns
        column = min({*saved} ^ {*found})
        return f"{'with' if column in saved else 'without'} column {column!r} in {option}"
    if saved is None:
        return f"without {option}"
    return f"with {option} {saved}" + ("" if found is None else f", not {found}")


@contextmanager
def _hashes_hidden(model: nn.Module) -> Iterator[None]:
    """Lets `Hashed` tables load from the plain ones of a checkpoint from before id maps.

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
