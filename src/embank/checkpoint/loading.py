"""`embank.load`: first everything that can refuse a checkpoint, then everything that changes the model."""

import contextlib
import warnings
from pathlib import Path
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from embank._util.communicator import together
from embank.checkpoint.names import Names, parts_of
from embank.checkpoint.reading import contents_of
from embank.checkpoint.restores import Restore, Restorer, check_same
from embank.checkpoint.rollback import Rollback
from embank.checkpoint.shards import Mismatch
from embank.checkpoint.values import decode
from embank.errors import CheckpointError
from embank.formats.folder import StrPath, opened
from embank.formats.manifest import Checkpoint, ModuleEntry
from embank.kernels import rng
from embank.tables.commits import commit_id_maps


def load(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Restores `model` and `optimizer` in place from the folder `path`, and returns the `extra` saved with them.

    Each store is rolled back to the checkpoint. Without `optimizer`, the optimizer state in a store starts afresh.
    If the model has a `ShardedBags`, all ranks call this. It may have been saved by any number of them.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or of another model. This is found before anything changes.
    """
    names, parts = Names(model), parts_of(optimizer)
    roles, ranks = ["model", "extra", "optimizer"] if parts else ["model", "extra"], names.ranks
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    with contextlib.ExitStack() as stack:
        with together(ranks):
            contents = stack.enter_context(contents_of(path, "checkpoint", roles, later=bool(ranks)))
            saved, restorer = contents.checkpoint, Restorer(names, contents)
            try:
                restores = [restorer.model(model)]
                _check_modules(names, saved["modules"])
                restores += restorer.optimizers(parts) if parts else []
                rollbacks = [
                    Rollback(trainer.tables, restorer.sources[trainer.tables], saved["modules"][name]["seed"])
                    for name, trainer in names.trainers.items()
                    if trainer.tables.stores_in_use()
                ]
            except Mismatch as mismatch:
                raise CheckpointError(f"cannot load {path}: {mismatch}") from None
            extras = [saved["extra"], *saved.get("extras", [])]
            extra = contents.value(extras[rank if len(extras) == size else 0], "extra")
            contents.verify(rank, size)
        if ranks and len(set(ranks.gather(saved["files"]["model"]["name"]))) > 1:
            raise CheckpointError(f"cannot load {path}: the ranks have found different checkpoints there")
        with together(ranks):
            try:
                _apply(rollbacks, restores, names, saved["modules"])
            except Exception as error:  # such as from the model's own hooks
                raise CheckpointError(f"{path} was only partly loaded, so do not use the model: {error!r}") from error
    for sharding in names.shardings:
        sharding.switch_stores()
    return extra


def read_extra(path: StrPath) -> Any:
    """The `extra` of the checkpoint at `path`. It needs no model, so it can say how to build one."""
    with opened(path, "checkpoint", ["extra"]) as (manifest, files):
        return decode(cast(Checkpoint, manifest)["extra"], files["extra"].tensors, Path(path))


def _apply(rollbacks: list[Rollback], restores: list[Restore], names: Names, modules: dict[str, ModuleEntry]) -> None:
    for name, trainer in names.trainers.items():
        with trainer.lock:
            trainer.zero_grad()
            trainer.tables.reseed(modules[name]["seed"])
    for rollback in rollbacks:
        rollback.apply()
    for restore in restores:
        restore.apply()
    for trainer in names.trainers.values():
        commit_id_maps(trainer.tables)


def _check_modules(names: Names, saved: dict[str, ModuleEntry]) -> None:
    check_same("embank module", saved, names.trainers)
    if others := {module["noise"] for module in saved.values()} - {rng.VERSION}:
        warnings.warn(
            f"the checkpoint used version {min(others)} of embank's random numbers, and this is {rng.VERSION}: "
            "its values load exactly, but fp16 and bf16 updates will round differently from here on",
            stacklevel=3,
        )
