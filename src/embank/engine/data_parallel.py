"""Plain modules in a data-parallel job: under DDP or FSDP they are replicated, and beside one they are refused.

torch's wrappers leave the tables alone. A `Wrapper` follows each of them, and shares the tables' gradients at the end
of every backward pass in which torch shares the dense ones.
"""

import math
import weakref
from collections import Counter
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from embank._util import torch_internals as internals
from embank._util.communicator import Communicator
from embank._util.threads import uninterrupted, weakly
from embank.engine.averaging import copy_from_first, share_gradients
from embank.engine.gradients import new_parameter
from embank.engine.trainer import Trainer, between_steps
from embank.errors import UsageError
from embank.tables.storage import Location
from embank.tables.table_set import NO_TABLES, TableSet

has_ranks = dist.is_initialized if dist.is_available() else bool

stand_ins = weakref.WeakKeyDictionary[Trainer, nn.Parameter]()  # for a DDP that would have no parameter left

_roots = weakref.WeakSet[nn.Module]()  # every DistributedDataParallel and FullyShardedDataParallel
_wrappers = weakref.WeakKeyDictionary[nn.Module, "Wrapper | None"]()  # None for a root inside another
_replicating = weakref.WeakKeyDictionary[Trainer, "Wrapper"]()
_local = weakref.WeakSet[Trainer]()
_outside = weakref.WeakSet[Trainer]()  # those in no wrapper that have had a gradient since a wrapper's forward pass
_compared = Counter[str]()  # modules so far, by ranks and tables. Each rank counts the same ones


class Wrapper:
    """A DistributedDataParallel or an outermost FSDP module, with the plain embank modules in it.

    Attributes:
        ranks: Those of each group that shares its gradients. Hybrid sharding has two.
        is_shared: Whether there is any other rank.
    """

    def __init__(self, root: nn.Module, inner: nn.Module) -> None:
        self._root, self._groups = weakref.ref(root, weakly(self._let_go)), internals.data_parallel_groups(root)
        self.name = "DistributedDataParallel" if isinstance(root, DistributedDataParallel) else "FSDP"
        self.ranks = [dist.get_process_group_ranks(group) for group in self._groups]
        self.is_shared = any(group.size() > 1 for group in self._groups)
        self._trainers = list(map(weakref.ref, _plain_trainers(inner)))
        self._replicated: list[weakref.ref[Trainer]] = []
        self._is_due = self._is_queued = self._was_syncing = False
        _wrappers[root] = self
        if self.is_shared:
            root.register_forward_hook(_after_forward)

    @property
    def trainers(self) -> list[Trainer]:
        return _alive(self._trainers)

    @cached_property
    def _communicators(self) -> list[Communicator]:
        return [Communicator(group) for group in self._groups if group.size() > 1]

    @uninterrupted
    def replicate(self) -> None:
        """Collective. Makes the modules that can be replicated equal on all ranks."""
        trainers = [trainer for trainer in self.trainers if not _obstacle(trainer.tables)]
        for ranks in self._communicators if trainers else ():
            copy_from_first(ranks, trainers)
        self._replicated = list(map(weakref.ref, trainers))
        self._take_over()

    def _take_over(self) -> None:
        for trainer in _alive(self._replicated):
            _replicating[trainer], trainer.pending.replicated = self, trainer.all_tables

    def _let_go(self, *_: Any) -> None:
        for trainer in _alive(self._replicated):
            if _replicating.get(trainer) is self:
                _stop_replicating(trainer)

    def expect_backward(self) -> None:
        """Follows or accompanies a forward pass with gradients."""
        root: Any = self._root()
        self._is_due, self._is_queued, self._was_syncing = True, False, internals.syncs_gradients(root)
        _outside.clear()
        self._take_over()  # a model may have several wrappers, which take turns
        if internals.is_joining(root) and any(trainer.trainable() for trainer in _alive(self._replicated)):
            raise UsageError("Join cannot stand in for tables: give a rank that has run out of data empty batches")

    def on_gradient(self) -> None:
        """For a table's. Without a forward pass of the wrapper, the other ranks may not be in a backward pass."""
        if self._is_due:
            self.on_output_gradient()

    def on_output_gradient(self, *_: Any) -> None:
        if not self._is_queued:
            self._is_queued = True
            internals.after_backward(self._end_backward)

    @uninterrupted
    def _end_backward(self) -> None:
        self._is_due = self._is_queued = False
        trainers = [trainer for trainer in _alive(self._replicated) if trainer.trainable()]
        if trainers and (self._was_syncing or internals.syncs_gradients(self._root())):
            with between_steps(trainers):
                for ranks in self._communicators:
                    share_gradients(ranks, trainers, 1 / ranks.size, is_final=ranks is self._communicators[-1])
            for trainer in trainers:  # this rank may have looked none of its tables up
                trainer.end_backward()
        for trainer in _outside:
            trainer.zero_grad()
            raise UsageError(
                f"table {trainer.tables.declared[0].name!r} trains with a model under {self.name} but lies outside it, "
                "so each rank's copy would drift apart. Put its module inside the wrapper, or use ShardedBags. If each "
                "rank is to have tables of its own, call embank.distributed.keep_local(module)"
            )


@internals.eager
def _after_forward(root: nn.Module, _: Any, output: Any) -> None:
    """A function and not a method, so that the wrapper can still be copied."""
    if torch.is_grad_enabled() and (wrapper := _wrappers.get(root)) and not internals.is_recomputing():
        wrapper.expect_backward()
        for tensor in internals.tensors_in(output):  # a rank that looks nothing up must take part too
            if tensor.grad_fn is not None:
                tensor.register_hook(wrapper.on_output_gradient)


def _on_submodule(root: nn.Module, name: str, inner: nn.Module | None) -> None:
    """Sees a wrapper being built. For a DDP that is before it sets up its buckets and copies the first rank's model."""
    if inner is None or not internals.is_wrapping(root, name):
        return
    _roots.add(root)
    if not isinstance(root, DistributedDataParallel) or not (trainers := _plain_trainers(inner)):
        return
    ignored = {id(parameter) for path, parameter in inner.named_parameters() if path in root.parameters_to_ignore}
    for trainer in trainers:
        stand_ins.pop(trainer, None)
        if ignored.issuperset(map(id, trainer.handles)):
            _local.add(trainer)
    if not internals.hide_from_ddp(root, inner, [handle for trainer in trainers for handle in trainer.handles]):
        stand_ins[trainers[0]] = new_parameter(trainers[0].tables.device)
    if (wrapper := Wrapper(root, inner)).is_shared:
        wrapper.replicate()


register_module_module_registration_hook(_on_submodule)


def keep_local(model: nn.Module) -> nn.Module:
    """Declares that each rank has its own tables in `model`, so that DDP and FSDP neither copy nor refuse them.

    Call it before wrapping the model, which it returns.

    Example:
        >>> bags = embank.distributed.keep_local(embank.EmbeddingBags([embank.Table("item", 500, 4)]))
    """
    for trainer in _plain_trainers(model):
        _local.add(trainer)
        _outside.discard(trainer)
        _stop_replicating(trainer)
    return model


def _stop_replicating(trainer: Trainer) -> None:
    _replicating.pop(trainer, None)
    trainer.pending.replicated = NO_TABLES


def before_lookup(trainer: Trainer) -> None:
    """Precedes a lookup with gradients in a job with ranks. FSDP's tables are replicated here, once they have rows."""
    if not _is_plain(trainer) or trainer in _local or dist.get_world_size() == 1:
        return
    ddp, trains = internals.running_ddp(), bool(trainer.trainable())
    if wrapper := _replicating.get(trainer):
        if ddp is not None and _wrappers.get(ddp) is wrapper and not internals.is_recomputing():
            wrapper.expect_backward()  # its `forward` may be called without hooks
        return
    if trainer.is_compared and not trains:
        return
    for wrapper in _all_wrappers(ddp):
        if wrapper.is_shared and trainer in wrapper.trainers:
            if not trains:
                _compare_draws(trainer.tables, wrapper)
            elif obstacle := _obstacle(trainer.tables):
                raise UsageError(
                    f"{obstacle}, so {wrapper.name} cannot replicate its module, and each rank's copy would drift "
                    "apart. Use embank.distributed.ShardedBags, or freeze all the module's tables"
                )
            else:
                wrapper.replicate()
                wrapper.expect_backward()
            break
    trainer.is_compared = True


def on_gradient(trainer: Trainer) -> None:
    """Precedes the arrival of a table's gradient in a job with ranks."""
    if wrapper := _replicating.get(trainer):
        wrapper.on_gradient()
    elif (sharding := trainer.tables.sharding) and sharding.replicated:  # whose lookups all ranks make together
        internals.after_backward(partial(_share_of_plan, trainer, sharding.communicator))
    elif _is_plain(trainer) and trainer not in _local:
        _outside.add(trainer)


@uninterrupted
def _share_of_plan(trainer: Trainer, ranks: Communicator) -> None:
    with trainer.lock:
        share_gradients(ranks, [trainer], 1)  # a sharded module has scaled them already


def ranks_of_fully_sharded(model: nn.Module) -> Communicator | None:
    """Collective. Those that must save and load a model together, if `fully_shard` has divided any of it."""
    roots = internals.fully_sharded_modules()
    groups = internals.data_parallel_groups(model) if roots and not set(roots).isdisjoint(model.modules()) else []
    if len(groups) == 1:
        return Communicator(groups[0])
    return Communicator() if groups and math.prod(group.size() for group in groups) == dist.get_world_size() else None


def _all_wrappers(ddp: nn.Module | None) -> list[Wrapper]:
    roots = dict.fromkeys([*_roots, *internals.fully_sharded_modules(), *([] if ddp is None else [ddp])])
    if new := [root for root in roots if root not in _wrappers]:
        inner = {module for root in roots for module in root.modules() if module is not root}
        for root in new:
            _wrappers[root] = None if root in inner else Wrapper(root, root)
    return [wrapper for root in roots if (wrapper := _wrappers[root])]


def _plain_trainers(model: nn.Module) -> list[Trainer]:
    """Those that are neither sharded nor an adapter's."""
    found = (vars(module).get("trainer") for module in model.modules())
    return list(dict.fromkeys(one for one in found if isinstance(one, Trainer) and _is_plain(one)))


def _is_plain(trainer: Trainer) -> bool:
    return not (trainer.tables.sharding or trainer.policy)


def _alive(references: list[weakref.ref[Trainer]]) -> list[Trainer]:
    """Those that were neither dropped, closed nor made local since."""
    trainers = (reference() for reference in references)
    return [one for one in trainers if one is not None and one not in _local and one.tables.device.type != "meta"]


def _obstacle(tables: TableSet) -> str | None:
    for storage in tables.storages:
        if storage.has_moving_ids:
            return f"the id map of table {storage.table.name!r} learns from each rank's own batches"
        if storage.location is Location.STORE:
            return f"table {storage.table.name!r} is in a store"
    return None


def _compare_draws(tables: TableSet, wrapper: Wrapper) -> None:
    """Uses the job's store and no collective call, so a rank that never looks these tables up makes none wait."""
    if tables.init_keys[0] is None:
        return
    row, digest = np.zeros(1, np.int64), xxhash.xxh3_64()
    for table, storage in enumerate(tables.storages):
        if (found := tables.read_bytes(table, row).tobytes()) == storage.init.weights(row).tobytes():
            digest.update(found)  # it was never loaded or written
    _compared[key := ascii([wrapper.ranks, *(table.name for table in tables.declared)])] += 1
    own = digest.hexdigest()
    if internals.default_store().compare_set(f"embank/{_compared[key]}/{key}", "", own) != own.encode():
        raise UsageError(
            f"these frozen tables have drawn other first rows than on another rank, and {wrapper.name} does not copy "
            "them. Give the module a seed=, or call torch.manual_seed with one number on all ranks"
        )
