"""`embank.load`: first everything that can refuse a checkpoint, then everything that changes the model."""

import warnings
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from embank.checkpoint.folder import StrPath, opened
from embank.checkpoint.manifest import Checkpoint, ModuleEntry, OptimizerEntry
from embank.checkpoint.names import Names, parts_of, type_of
from embank.checkpoint.tensors import Stored, TensorFile
from embank.checkpoint.values import decode, identity
from embank.errors import CheckpointError
from embank.kernels import noise
from embank.optim import TableOptimizer
from embank.optim.combined import check_state_dict


class _Mismatch(Exception):
    """`load` adds the path."""


def load(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Restores `model` and `optimizer` in place from the folder `path`, and returns the `extra` saved with them.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or of another model. Nothing has been changed.
    """
    names, parts = Names(model), parts_of(optimizer)
    roles = ["model", "extra", "optimizer"] if parts else ["model", "extra"]
    with torch.inference_mode(False), torch.no_grad(), opened(path, "checkpoint", roles) as (manifest, files):
        saved = cast(Checkpoint, manifest)
        try:
            state, streamed = _model_state(model, names, saved["model"], files["model"])
            _check_modules(names, saved["modules"])
            optimizer_states = _optimizer_states(parts, names, saved["optimizers"], files["optimizer"]) if parts else []
        except _Mismatch as mismatch:
            raise CheckpointError(f"cannot load {path}: {mismatch}") from None
        extra = decode(saved["extra"], files["extra"])
        for file in files.values():
            file.verify()

        for name, engine in names.engines.items():
            with engine.lock:
                engine.pending.drop(engine.pending.all)
                engine.rows.reseed(saved["modules"][name]["seed"])
        for stored, tensor in streamed:
            stored.copy_into(tensor)
        model.load_state_dict(state)
        for part, part_state in zip(parts, optimizer_states, strict=True):
            part.load_state_dict(part_state)
    return extra


def read_extra(path: StrPath) -> Any:
    """The `extra` of the checkpoint at `path`. It needs no model, so it can say how to build one."""
    with opened(path, "checkpoint", ["extra"]) as (manifest, files):
        return decode(cast(Checkpoint, manifest)["extra"], files["extra"])


def _model_state(
    model: nn.Module, names: Names, saved: dict[str, Any], file: TensorFile
) -> tuple[dict[str, Any], list[tuple[Stored, Tensor]]]:
    """What to give `load_state_dict`, and the dense tensors in it that must first be filled in place."""
    state = model.state_dict()
    keys = {names.bare(key): key for key in state}
    _check_same("state", saved.keys(), keys.keys())
    tables = {key for keys_of_module in names.table_keys.values() for key in keys_of_module}
    dense: dict[Any, tuple[Stored, Tensor]] = {}
    for name, key in keys.items():
        own = state[key]
        if not isinstance(own, Tensor) or is_lazy(own) or name.rpartition(".")[2] == "_extra_state":
            state[key] = decode(saved[name], file)
            continue
        stored = decode(saved[name], file, lambda stored: stored)
        _check_fits(name, stored, own)
        if name in tables:
            state[key] = stored
        elif dense.setdefault(identity(own), (stored, own))[0].checksum != stored.checksum:
            raise _Mismatch(f"{name!r} is tied to {dense[identity(own)][0].name!r}, but was saved with other values")
    return state, list(dense.values())


def _check_fits(name: str, stored: Any, own: Tensor) -> None:
    if own.is_meta:
        raise _Mismatch(f"{name!r} is on the meta device. Call model.to_empty(device=...) first")
    if type(own) not in (Tensor, nn.Parameter) or own.layout != torch.strided or not isinstance(stored, Stored):
        raise _Mismatch(f"{name!r} must be a plain tensor, both in the checkpoint and in the model")
    if stored.shape != own.shape:
        raise _Mismatch(f"{name!r} has shape {stored.shape} in the checkpoint, and {tuple(own.shape)} in the model")
    if stored.dtype != own.dtype:
        raise _Mismatch(f"{name!r} is {stored.dtype} in the checkpoint, and {own.dtype} in the model")


def _check_same(what: str, saved: Iterable[str], own: Iterable[str]) -> None:
    lacking = {"checkpoint": sorted({*own} - {*saved}), "model": sorted({*saved} - {*own})}
    problems = [
        f"the {side} lacks the {what} {', '.join(map(repr, keys[:5]))}"
        + (f" and {len(keys) - 5} more" * (len(keys) > 5))
        for side, keys in lacking.items()
        if keys
    ]
    if problems:
        raise _Mismatch("; ".join(problems))


def _check_modules(names: Names, saved: dict[str, ModuleEntry]) -> None:
    _check_same("embank module", saved, names.engines)
    if others := {module["noise"] for module in saved.values()} - {noise.VERSION}:
        warnings.warn(
            f"the checkpoint used version {min(others)} of embank's random numbers, and this is {noise.VERSION}: "
            "its values load exactly, but fp16 and bf16 updates will round differently from here on",
            stacklevel=3,
        )


def _optimizer_states(
    optimizers: list[Optimizer], names: Names, saved: list[OptimizerEntry], file: TensorFile
) -> list[dict[str, Any]]:
    if not saved:
        raise _Mismatch("it was saved without an optimizer, so load it without one")
    if (found := [entry["type"] for entry in saved]) != (own := [type_of(optimizer) for optimizer in optimizers]):
        raise _Mismatch(f"its optimizer is {' + '.join(found)}, and this one is {' + '.join(own)}")
    return [_optimizer_state(optimizer, names, entry, file) for optimizer, entry in zip(optimizers, saved, strict=True)]


def _optimizer_state(optimizer: Optimizer, names: Names, saved: OptimizerEntry, file: TensorFile) -> dict[str, Any]:
    for found, own in zip_longest(saved["parameters"], names.parameters(optimizer), fillvalue="nothing"):
        if found != own:
            raise _Mismatch(f"its {saved['type']} trains {found} where this one trains {own}")
    streams = isinstance(optimizer, TableOptimizer)
    state = decode(saved["state"], file, (lambda stored: stored) if streams else Stored.read)
    options = decode(saved["options"], file)
    try:
        state_dict = {**options} if state is None else {"state": state, **options}
        check_state_dict(optimizer, state_dict)
        for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            for name, value in saved_group.items():
                # A tensor as learning rate stays on its device.
                if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                    saved_group[name] = value.to(group[name].device)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _Mismatch(f"the state of its {saved['type']} does not fit: {error}") from error
    return state_dict
