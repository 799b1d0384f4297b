"""Matches a checkpoint's values with a model's and its optimizers'. It changes nothing, and raises `Mismatch`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from embank.checkpoint import chunks
from embank.checkpoint.chunks import Chunked
from embank.checkpoint.names import Names, type_of
from embank.checkpoint.reading import Contents
from embank.checkpoint.shards import Mismatch, Share
from embank.formats.manifest import OptimizerEntry
from embank.formats.tensor_file import FileTensor, TensorFile, identity
from embank.ids.state import maps_in
from embank.optim import TableOptimizer
from embank.optim.combined import check_state_dict
from embank.stores.metadata import WEIGHT
from embank.tables.row_source import RowSource, StoreRows
from embank.tables.sharding import Part, is_spread
from embank.tables.storage import Location
from embank.tables.stored_column import StoredColumn
from embank.tables.table_set import TableSet


@dataclass
class Restore:
    """Live tensors are filled straight from the files. `load_state_dict` does the rest, and runs the owner's hooks."""

    owner: nn.Module | Optimizer
    file: TensorFile
    state_dict: dict[str, Any] = field(default_factory=dict)
    in_place: dict[Any, tuple[FileTensor, Tensor]] = field(default_factory=dict)  # by the tensor's identity
    in_chunks: list[tuple[FileTensor | Chunked, Tensor]] = field(default_factory=list)

    def apply(self) -> None:
        self.file.fill(list(self.in_place.values()))
        if self.in_chunks:
            chunks.fill(self.in_chunks)
        self.owner.load_state_dict(self.state_dict)


class Restorer:
    """Call `model` first.

    Attributes:
        sources: By module, table and column: what stores are refilled from.
    """

    def __init__(self, names: Names, contents: Contents) -> None:
        self._names, self._contents = names, contents
        self.sources: dict[TableSet, dict[int, dict[str, Any]]] = {
            trainer.tables: {} for trainer in names.trainers.values() if trainer.tables.stores_in_use()
        }
        self._shares: dict[int, Share] = {}  # by the id of each table's handle

    def model(self, model: nn.Module) -> Restore:
        state, saved = model.state_dict(), self._contents.checkpoint["model"]
        restore, keys = Restore(model, self._contents.files["model"], state), {self._names.bare(k): k for k in state}
        check_same("state", saved, keys)
        of_tables, weights = self._share_tables(), {key for own in self._names.table_keys.values() for key in own}
        for name, key in keys.items():
            if (own := _local(whole := state[key])) is None and isinstance(whole, Part):
                continue
            has_values = isinstance(own, StoredColumn) or (isinstance(own, Tensor) and not is_lazy(own))
            if not has_values or name.rpartition(".")[2] == "_extra_state":
                state[key] = self._contents.value(saved[name], "model")
                continue
            stored = of_tables[name] if name in of_tables else self._contents.lazy(saved[name], "model")
            _check_fits(name, stored, own, name in weights, name in of_tables)
            if isinstance(own, StoredColumn):  # the rollback fills it, and it is not copied onto itself
                self.sources[own.tables][own.number] = {WEIGHT: stored}
            elif isinstance(stored, Chunked) or is_spread(own):
                restore.in_chunks.append((stored, own))
            elif not isinstance(stored, FileTensor):
                state[key] = _in_place_of(whole, stored)
            else:
                tied, _ = restore.in_place.setdefault(identity(own), (stored, own))
                if tied.checksum != stored.checksum:
                    raise Mismatch(f"{name!r} is tied to {tied.name!r}, but they were saved with different values")
                if name in weights:  # torch skips copying a parameter onto itself, and this does so for a table
                    state[key] = _in_place_of(whole, stored)
        return restore

    def _share_tables(self) -> dict[str, Any]:
        """This process's share of the weights and id maps, by key."""
        saved, values = self._contents.checkpoint, dict[str, Any]()
        by_table: dict[str, dict[str, Any]] = {}
        for key, tree in saved["model"].items():
            by_table.setdefault(key.rsplit(".", 2)[0], {})[key] = tree
        for module, trainer in self._names.trainers.items():
            seed = saved["modules"][module]["seed"] if module in saved["modules"] else 0
            for table, key in enumerate(self._names.table_keys[module]):
                if key in saved["model"] and (not trainer.tables.sharding or table in trainer.tables.sharding.shards):
                    prefix, weights = key.removesuffix(WEIGHT), self._contents.lazy(saved["model"][key], "model")
                    maps = maps_in(by_table.get(prefix[:-1], {}), prefix)
                    arrays = {
                        name: self._contents.lazy(tree, "model") for one in maps.values() for name, tree in one.items()
                    }
                    share = self._shares[id(trainer.handles[table])] = Share(
                        trainer.tables, table, weights, arrays, seed
                    )
                    values[key] = share.column(WEIGHT, weights)
                    values |= {
                        f"{prefix}{label}.{name}": share.map_array(name) for label in maps for name in maps[label]
                    }
        return values

    def optimizers(self, optimizers: list[Optimizer]) -> list[Restore]:
        if not (saved := self._contents.checkpoint["optimizers"]):
            raise Mismatch("it was saved without an optimizer, so load it without one")
        if (found := [entry["type"] for entry in saved]) != (own := [type_of(optimizer) for optimizer in optimizers]):
            raise Mismatch(f"its optimizer is {' + '.join(found)}, and this one is {' + '.join(own)}")
        return [self._optimizer(*pair) for pair in zip(optimizers, saved, strict=True)]

    def _optimizer(self, optimizer: Optimizer, saved: OptimizerEntry) -> Restore:
        for found, own in zip_longest(saved["parameters"], self._names.parameters(optimizer), fillvalue="nothing"):
            if found != own:
                raise Mismatch(f"its {saved['type']} trains {found} where this one trains {own}")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        restore, streams = Restore(optimizer, self._contents.files["optimizer"]), isinstance(optimizer, TableOptimizer)
        lazy = streams or any(map(is_spread, parameters))  # torch's make their state only at their first step
        state = (self._contents.lazy if lazy else self._contents.value)(saved["state"], "optimizer")
        options = self._contents.value(saved["options"], "optimizer")
        try:
            restore.state_dict = {"state": state, **options}
            check_state_dict(optimizer, restore.state_dict)
            _keep_devices(options["param_groups"], optimizer.param_groups)
            if streams:
                for number, live in optimizer.state_dict()["state"].items():
                    self._take_table_state(restore, parameters[number], state[number], live)
            elif lazy:
                for number, values in state.items():
                    values.update({name: _beside(restore, parameters[number], one) for name, one in values.items()})
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Mismatch(f"the state of its {saved['type']} does not fit: {error}") from error
        return restore

    def _take_table_state(self, restore: Restore, handle: Tensor, state: dict[str, Any], live: dict[str, Any]) -> None:
        """Changes `state` to what the optimizer is to load. For a stored table, that is what the rollback fills."""
        trainer, table = self._names.tables[id(handle)]
        share, storage = self._shares.get(id(handle)), trainer.tables.storage(table)
        for name, saved in state.items():
            if name != "step" and not share:
                continue  # another rank has the table
            saved = share.column(name, saved) if share and name != "step" else saved
            if storage.location is Location.STORE:
                self.sources[trainer.tables][table][name] = saved
                if name != "step":
                    rows = StoreRows(storage.in_store.store, storage.in_store.table, name, saved.shape, saved.dtype)
                    saved = StoredColumn(trainer.tables, table, rows)
            if isinstance(saved, FileTensor) and isinstance(own := _local(live.get(name)), Tensor):
                restore.in_place[id(handle), name] = saved, own
            state[name] = (
                trainer.tables.sharding.part(table, saved) if trainer.tables.sharding and name != "step" else saved
            )


def check_same(what: str, saved: Iterable[str], own: Iterable[str]) -> None:
    lacking = {"checkpoint": sorted({*own} - {*saved}), "model": sorted({*saved} - {*own})}
    problems = [
        f"the {side} lacks the {what} {', '.join(map(repr, keys[:5]))}"
        + (f" and {len(keys) - 5} more" * (len(keys) > 5))
        for side, keys in lacking.items()
        if keys
    ]
    if problems:
        raise Mismatch("; ".join(problems))


def _local(value: Any) -> Any:
    return value.local if isinstance(value, Part) else value


def _in_place_of(own: Any, saved: Any) -> Any:
    return own.holding(saved) if isinstance(own, Part) else saved


def _check_fits(name: str, stored: Any, own: Tensor | StoredColumn, is_weights: bool, of_table: bool) -> None:
    if own.device.type == "meta":
        raise Mismatch(f"{name!r} is on the meta device. Call model.to_empty(device=...) first")
    plain = isinstance(own, StoredColumn) or (type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided)
    kinds = (FileTensor, RowSource) if is_weights else (FileTensor, Tensor) if of_table else (FileTensor, Chunked)
    if not (plain or is_spread(own)) or not isinstance(stored, kinds):
        raise Mismatch(f"{name!r} must be a plain tensor, both in the checkpoint and in the model")
    if stored.shape != own.shape:
        raise Mismatch(
            f"{name!r} has shape {tuple(stored.shape)} in the checkpoint, and {tuple(own.shape)} in the model"
        )
    if stored.dtype != own.dtype:
        raise Mismatch(f"{name!r} is {stored.dtype} in the checkpoint, and {own.dtype} in the model")


def _beside(restore: Restore, parameter: Tensor, saved: Any) -> Any:
    """A dense optimizer's value. One that has the shape of a parameter under FSDP is spread as that is."""
    if not isinstance(saved, FileTensor | Chunked):
        return saved
    if not (is_spread(parameter) and saved.shape == parameter.shape):
        return saved.read()
    restore.in_chunks.append((saved, own := torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)))
    return own


def _keep_devices(saved_groups: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """An option that is a tensor, as a capturable optimizer's learning rate is, must stay on its device."""
    for saved, group in zip(saved_groups, groups, strict=True):
        for name, value in saved.items():
            if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                saved[name] = value.to(group[name].device)
