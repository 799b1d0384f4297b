"""`embank.load`: first everything that can refuse a checkpoint, then everything that changes the model."""

import warnings
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from embank.checkpoint.folder import StrPath, opened
from embank.checkpoint.manifest import Checkpoint, ModuleEntry, OptimizerEntry
from embank.checkpoint.names import Names, parts_of, type_of
from embank.checkpoint.reading import Contents, contents_of
from embank.checkpoint.rollback import Mismatch, Rollback
from embank.checkpoint.stores import SavedColumn
from embank.checkpoint.tensors import Stored, TensorFile, identity
from embank.checkpoint.values import decode
from embank.engine.stored_column import StoredColumn
from embank.errors import CheckpointError
from embank.kernels import noise
from embank.optim import TableOptimizer
from embank.optim.combined import check_state_dict
from embank.stores.entries import WEIGHT

_Sources = dict[object, dict[int, dict[str, Any]]]  # by storage, table and column: what stores are refilled from


class _Restore(NamedTuple):
    """Live tensors are filled straight from the file. `load_state_dict` does the rest, and runs the owner's hooks."""

    owner: nn.Module | Optimizer
    state_dict: dict[str, Any]
    file: TensorFile
    in_place: list[tuple[Stored, Tensor]]


def load(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Restores `model` and `optimizer` in place from the folder `path`, and returns the `extra` saved with them.

    Each store is rolled back to the checkpoint. Without `optimizer`, the optimizer state in a store starts afresh.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or of another model. This is found before anything changes.
    """
    names, parts = Names(model), parts_of(optimizer)
    roles = ["model", "extra", "optimizer"] if parts else ["model", "extra"]
    sources: _Sources = {engine.rows.storage: {} for engine in names.engines.values() if engine.rows.stored}
    with contents_of(path, "checkpoint", roles) as contents:
        saved = contents.checkpoint
        try:
            restores = [_model_restore(model, names, contents, sources)]
            _check_modules(names, saved["modules"])
            if parts:
                restores += _optimizer_restores(parts, names, contents, sources)
            rollbacks = [
                Rollback(engine.rows, sources[engine.rows.storage], saved["modules"][name]["seed"])
                for name, engine in names.engines.items()
                if engine.rows.stored
            ]
        except Mismatch as mismatch:
            raise CheckpointError(f"cannot load {path}: {mismatch}") from None
        extra = decode(saved["extra"], contents.files["extra"])
        contents.verify()
        try:
            _apply(rollbacks, restores, names, saved["modules"])
        except Exception as error:  # such as from the model's own hooks
            raise CheckpointError(f"{path} was only partly loaded, so do not use the model: {error!r}") from error
    return extra


def read_extra(path: StrPath) -> Any:
    """The `extra` of the checkpoint at `path`. It needs no model, so it can say how to build one."""
    with opened(path, "checkpoint", ["extra"]) as (manifest, files):
        return decode(cast(Checkpoint, manifest)["extra"], files["extra"])


def _apply(rollbacks: list[Rollback], restores: list[_Restore], names: Names, modules: dict[str, ModuleEntry]) -> None:
    for name, engine in names.engines.items():
        with engine.lock:
            engine.pending.drop(engine.pending.all)
            engine.rows.reseed(modules[name]["seed"])
    for rollback in rollbacks:
        rollback.apply()
    for restore in restores:
        restore.file.fill(restore.in_place)
        restore.owner.load_state_dict(restore.state_dict)
    for engine in names.engines.values():
        if engine.rows.lasting_maps():  # a store that was refilled has only the rows so far
            engine.rows.commit()


def _model_restore(model: nn.Module, names: Names, contents: Contents, sources: _Sources) -> _Restore:
    state, saved, file = model.state_dict(), contents.checkpoint["model"], contents.files["model"]
    keys = {names.bare(key): key for key in state}
    _check_same("state", saved, keys)
    tables = {key for keys_of_module in names.table_keys.values() for key in keys_of_module}
    in_place: dict[Any, tuple[Stored, Tensor]] = {}
    for name, key in keys.items():
        own = state[key]
        has_values = isinstance(own, StoredColumn) or (isinstance(own, Tensor) and not is_lazy(own))
        if not has_values or name.rpartition(".")[2] == "_extra_state":
            state[key] = decode(saved[name], file)
            continue
        stored = contents.lazy(saved[name], "model")
        _check_fits(name, stored, own, name in tables)
        if isinstance(own, StoredColumn):  # the rollback fills it, and it is not copied onto itself
            sources[own.storage][own.table] = {WEIGHT: stored}
            continue
        if isinstance(stored, SavedColumn):
            state[key] = stored
            continue
        tied, _ = in_place.setdefault(identity(own), (stored, own))
        if tied.checksum != stored.checksum:
            raise Mismatch(f"{name!r} is tied to {tied.name!r}, but they were saved with different values")
        if name in tables:
            state[key] = stored  # torch skips copying a parameter onto itself, and this does so for a table
    return _Restore(model, state, file, list(in_place.values()))


def _check_fits(name: str, stored: Any, own: Tensor | StoredColumn, is_table: bool) -> None:
    if own.device.type == "meta":
        raise Mismatch(f"{name!r} is on the meta device. Call model.to_empty(device=...) first")
    plain = isinstance(own, StoredColumn) or (type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided)
    if not plain or not isinstance(stored, (Stored, SavedColumn) if is_table else Stored):
        raise Mismatch(f"{name!r} must be a plain tensor, both in the checkpoint and in the model")
    if stored.shape != own.shape:
        raise Mismatch(
            f"{name!r} has shape {tuple(stored.shape)} in the checkpoint, and {tuple(own.shape)} in the model"
        )
    if stored.dtype != own.dtype:
        raise Mismatch(f"{name!r} is {stored.dtype} in the checkpoint, and {own.dtype} in the model")


def _check_same(what: str, saved: Iterable[str], own: Iterable[str]) -> None:
    lacking = {"checkpoint": sorted({*own} - {*saved}), "model": sorted({*saved} - {*own})}
    problems = [
        f"the {side} lacks the {what} {', '.join(map(repr, keys[:5]))}"
        + (f" and {len(keys) - 5} more" * (len(keys) > 5))
        for side, keys in lacking.items()
        if keys
    ]
    if problems:
        raise Mismatch("; ".join(problems))


def _check_modules(names: Names, saved: dict[str, ModuleEntry]) -> None:
    _check_same("embank module", saved, names.engines)
    if others := {module["noise"] for module in saved.values()} - {noise.VERSION}:
        warnings.warn(
            f"the checkpoint used version {min(others)} of embank's random numbers, and this is {noise.VERSION}: "
            "its values load exactly, but fp16 and bf16 updates will round differently from here on",
            stacklevel=3,
        )


def _optimizer_restores(
    optimizers: list[Optimizer], names: Names, contents: Contents, sources: _Sources
) -> list[_Restore]:
    if not (saved := contents.checkpoint["optimizers"]):
        raise Mismatch("it was saved without an optimizer, so load it without one")
    if (found := [entry["type"] for entry in saved]) != (own := [type_of(optimizer) for optimizer in optimizers]):
        raise Mismatch(f"its optimizer is {' + '.join(found)}, and this one is {' + '.join(own)}")
    pairs = zip(optimizers, saved, strict=True)
    return [_optimizer_restore(part, names, entry, contents, sources) for part, entry in pairs]


def _optimizer_restore(
    optimizer: Optimizer, names: Names, saved: OptimizerEntry, contents: Contents, sources: _Sources
) -> _Restore:
    for found, own in zip_longest(saved["parameters"], names.parameters(optimizer), fillvalue="nothing"):
        if found != own:
            raise Mismatch(f"its {saved['type']} trains {found} where this one trains {own}")
    streams = isinstance(optimizer, TableOptimizer)  # torch's make their state only at their first step
    file = contents.files["optimizer"]
    state = contents.lazy(saved["state"], "optimizer") if streams else decode(saved["state"], file)
    options = decode(saved["options"], file)
    live = optimizer.state_dict()["state"] if streams else {}
    try:
        state_dict = {"state": state, **options}
        check_state_dict(optimizer, state_dict)
        _keep_devices(state_dict["param_groups"], optimizer.param_groups)
        if streams:
            _take_stored(optimizer, names, state, sources)
        pairs = [(state[key][name], live[key][name]) for key in live for name in live[key] if name in state[key]]
        in_place = [(stored, own) for stored, own in pairs if isinstance(stored, Stored)]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise Mismatch(f"the state of its {saved['type']} does not fit: {error}") from error
    return _Restore(optimizer, state_dict, file, in_place)


def _take_stored(optimizer: Optimizer, names: Names, state: dict[int, dict[str, Any]], sources: _Sources) -> None:
    """Moves the saved state of stored tables to `sources`. The columns that the rollback fills take its place."""
    places = {
        id(engine.handles[table]): (engine.rows.storage, table)
        for engine in names.engines.values()
        for table in engine.rows.stored
    }
    for number, handle in enumerate(handle for group in optimizer.param_groups for handle in group["params"]):
        storage, table = places.get(id(handle), (None, 0))
        if storage:
            sources[storage][table].update(state[number])
            for name in state[number].keys() - {"step"}:
                saved = state[number][name]
                state[number][name] = StoredColumn(storage, table, name, saved.shape, saved.dtype)


def _keep_devices(saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """An option that is a tensor, as a capturable optimizer's learning rate is, must stay on its device."""
    for saved, group in zip(saved_groups, groups, strict=True):
        for name, value in saved.items():
            if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                saved[name] = value.to(group[name].device)
