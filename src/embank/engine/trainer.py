"""`Trainer`: what turns an engine's output gradients into updated rows."""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from embank._util.communicator import together
from embank._util.threads import check_ranks_in_step, holding_all, signals_deferred, uninterrupted, weakly
from embank._util.torch_internals import current_pass, is_backward_intercepted, swap_contents, version_of, will_execute
from embank.engine.engine import Engine, SavedBatch, in_memory
from embank.engine.gradients import PendingGradients, new_parameter
from embank.engine.handles import Handle, install_hooks
from embank.engine.loss_scaling import SCALED, is_loss_scaled, watch_scalers
from embank.errors import UsageError
from embank.ids import Dynamic
from embank.ids.trainable import TrainableIdIndex
from embank.kernels.arrays import Gradient
from embank.stores.joint import outlasts_module
from embank.table import Table
from embank.tables import commits, erasing, placement, resizing
from embank.tables.sharding import ShardSpec
from embank.tables.storage import Location, Update, has_external_store
from embank.tables.table_set import NO_TABLES, TableSet

_WARN_AFTER = 256  # backward passes without a step
UNSHARED = (
    "these tables have a gradient that the other ranks lack, so a step would make their copies drift apart. Call the "
    "model through its DDP or FSDP wrapper, with the last backward pass outside no_sync(). To train each rank's copy "
    "by itself, call embank.distributed.keep_local(model)"
)

_last_reached: tuple[int, Callable[[], "Trainer | None"]] = -1, lambda: None  # see `_link_within_pass`


class StepPolicy(Protocol):
    """Another system's way of applying gradients, for an adapter. Its first handle then stands for all tables."""

    stochastic_rounding: bool

    def on_lookup(self) -> None: ...

    def before_backward(self, values: Tensor) -> Tensor:
        """The output gradient to keep, in place of `values`."""

    def after_backward(self, trainer: "Trainer") -> None:
        """Follows each lookup's backward, and may step."""


class Trainer:
    """Keeps the gradients of a module's lookups until `step`, which updates each row once.

    Attributes:
        handles: The Parameter that stands for each table.
        in_backward: The tables that step after each backward pass.
        linked: The trainers whose stores commit when this one is closed, itself included. See `link`.
    """

    def __init__(
        self, tables: TableSet, policy: StepPolicy | None = None, handles: Sequence[nn.Parameter] = ()
    ) -> None:
        self.engine, self.policy = Engine(tables, by_rank=bool(tables.sharding)), policy
        self.lock = self.engine.lock
        handles = handles or [new_parameter(tables.device) for _ in tables.declared]
        self.pending = PendingGradients(self.engine, handles, is_adapters=policy is not None)
        self.handles = self.pending.handles
        self.all_tables, self.in_backward = self.pending.all, NO_TABLES
        self._passes, self._stepped = 0, NO_TABLES  # backward passes so far, and the tables that were ever stepped
        self._held, self._unannounced = 0, False  # open `one_step` contexts, and whether `_announce` has a step due
        self.was_captured = False  # a CUDA graph has a step, and its replays run no Python
        self.is_compared = False  # whether its frozen rows were compared with those of other ranks
        self._pickled: list[Tensor] = []  # see `__reduce__`
        self._loads: dict[int, int] = {}  # see `note_load`
        self.has_lasting_stores = any(outlasts_module(table.storage) for table in tables.whole_tables)
        self.linked = weakref.WeakSet([self])
        self.on_step: Callable[[], object] | None = None  # see `Weight`
        self.on_resize: Callable[[Trainer], object] | None = None  # likewise
        tables.on_bad_input = weakly(self.pending.drop_all)
        install_hooks()

    @property
    def tables(self) -> TableSet:
        return self.engine.tables

    def leaves(self, with_handles: bool) -> Sequence[Tensor]:
        """The leaves that put a lookup in an autograd graph. See `Handle`."""
        if with_handles or self.pending.has_hooks or not is_backward_intercepted():
            return self.pending.anchor, *self.handles
        return (self.pending.anchor,)

    @property
    def anchor(self) -> Tensor:
        return self.pending.anchor

    def check_handles(self) -> None:
        """Raises once after a write that the first handle could not see, such as by a `_foreach_` operator."""
        if version_of(self.handles[0]) != self.pending.version:
            self.pending.note_version()
            self.handles[0].check_write()

    def trainable(self) -> frozenset[int]:
        """The tables that are not frozen."""
        return self.pending.trainable()

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    def has_learning_maps(self) -> bool:
        """Whether any table is `Pruned` or `Dynamic`."""
        return self.engine.tables.map_trainer is not None

    def tables_reached(self, node: Any) -> frozenset[int]:
        """The tables that the running backward pass is for, going by the leaves behind a node of its graph."""
        tables, pending = set[int](), self.pending
        for edge, _ in node.next_functions:
            leaf = getattr(edge, "variable", None)
            is_own = leaf is pending.anchor or (isinstance(leaf, Handle) and leaf.belongs_to(pending))
            if is_own and _accumulates(edge):
                tables.update([leaf.table] if isinstance(leaf, Handle) else pending.listed)
        return self.all_tables if self.policy and 0 in tables else frozenset(tables)

    def backward(self, saved: SavedBatch, values: Tensor, tables: frozenset[int], for_weights: bool) -> Tensor | None:
        """Keeps the output's gradient for `tables`. Returns that of the per-sample weights, if asked."""
        engine, policy, result = self.engine, self.policy, None
        values = in_memory(policy.before_backward(values) if policy else values)
        # A slice of a wider matrix, as `torch.cat` hands back, is read where it lies.
        if not values.is_contiguous() and (values.ndim != 2 or values.stride(1) != 1 or not values.stride(0)):
            values = values.contiguous()
        if self.has_lasting_stores and tables:
            _link_within_pass(self)
        with self.lock:
            own = engine.tables
            if saved.backend is not own.backend or 0 <= saved.generation < own.first_generation:
                raise UsageError("the tables were moved or resized between the forward pass and its backward pass")
            if for_weights and saved.version != own.version and not policy:
                raise UsageError(
                    "the tables were stepped or written after this lookup, and the gradient of its per-sample weights "
                    "needs the rows that it read. Call backward() first, or detach the weights"
                )
            for cursor in own.changes.cursors if own.changes else ():
                cursor.before_backward()
            if own.map_trainer:
                engine.resolve(saved)
                own.map_trainer.on_backward(tables, saved.training)
            if saved.expansion:
                values = saved.expansion.backward(saved, values)
            gradient = Gradient(saved.batch, values, tables, None, version_of(values), saved.id_count, saved)
            if for_weights:
                with engine.resolved([gradient]) as kernels:
                    result = kernels.weight_gradient(gradient.batch, values)
            if tables:
                self.pending.add(gradient)
        if policy:
            policy.after_backward(self)
        return result

    def end_backward(self) -> None:
        """Runs at the end of each backward pass that reached the tables."""
        pending = self.pending
        with self.lock:
            if self.in_backward and pending.tables and not pending.unshared():
                for update in {self.update_of(table) for table in self.in_backward}:
                    if update and update.in_backward:
                        if is_loss_scaled():
                            pending.drop_all()
                            raise UsageError(SCALED)
                        update.in_backward()
                self.step(self.in_backward)
            pending.end_backward()
            self._passes += 1
            if self._passes == _WARN_AFTER and (idle := pending.tables - self._stepped):
                warnings.warn(
                    f"tables {[pending.names[table] for table in sorted(idle)]} have had no update in "
                    f"{_WARN_AFTER} backward passes. Step an optimizer from embank.optim on them, or freeze them",
                    stacklevel=2,
                )

    def step(self, tables: frozenset[int], skip: Tensor | None = None, loss_scale: Tensor | None = None) -> None:
        """Updates those of `tables` that have a gradient, unless `skip` is non-zero, and consumes it."""
        with self.lock:
            own, pending = self.engine.tables, self.pending
            if pending.hidden or pending.lost:
                pending.check_lost(tables)
            if tables is not pending.tables:
                tables = tables & pending.tables
            if not tables:
                return
            if pending.replicated and pending.unshared():
                raise UsageError(UNSHARED)
            if own.map_trainer:
                own.map_trainer.check_step(tables)
            if loss_scale is not None:
                pending.unscale(tables, loss_scale.double().reciprocal().to(own.device, torch.float32))
            skip = None if skip is None else skip.to(own.device)
            own.check()
            if own.sharding:
                self.before_sharded_edit()
            if self._loads:
                self.follow_loads()
                self._loads = {}
            gradients = pending.of(tables)
            for gradient in gradients if own.map_trainer else ():
                self.engine.resolve(gradient.saved)
                gradient.batch = gradient.saved.batch
            own.before_change()
            if own.steps.is_cuda and torch.cuda.is_current_stream_capturing():
                self.was_captured = True
            own.version += 1
            own.has_edits = True
            if own.caches:
                self._update_cached(gradients, tables, skip)
            else:
                (own.kernels.updaters.get(tables) or own.kernels.updater(tables))(gradients, skip)
            pending.drop(tables)
            self._pickled = []
            if self.on_step:
                self.on_step()
            if self._stepped is not tables:
                self._stepped = tables if self._stepped <= tables else self._stepped | tables
            if own.map_trainer:
                own.end_step(tables)
            if own.changes:
                self._unannounced = True
                self._announce()

    def _update_cached(self, gradients: list[Gradient], tables: frozenset[int], skip: Tensor | None) -> None:
        with self.engine.resolved(gradients, changing=True):
            if skip is None or not skip.is_cpu or not skip.item():
                for gradient in gradients:
                    if gradient.saved.lease:
                        gradient.saved.lease.trained.append(gradient.tables & tables)
            self.engine.tables.kernels.updater(tables)(gradients, skip)

    def zero_grad(self, tables: frozenset[int] | None = None) -> None:
        """Drops the gradients of some tables, or of all."""
        pending = self.pending
        if pending.tables or pending.lost:
            with self.lock:
                pending.drop(tables := pending.all if tables is None else tables)
                pending.lost -= tables

    @contextlib.contextmanager
    def one_step(self) -> Iterator[None]:
        """A context whose steps, those of dense optimizers too, reach the followers of changes as one."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
        self._announce()

    def _announce(self) -> None:
        """Tells the followers of changes that a step is done, once no optimizer has a gradient left to apply."""
        if self._unannounced and not self._held and not any(map(self.update_of, self.pending.tables)):
            self._unannounced = False
            for cursor in self.tables.cursors:
                cursor.after_step()

    def take_sums(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Consumes the gradients, and returns each table's distinct rows in order, with their sums."""
        with self.lock:
            sums = self.pending.sums(self.all_tables)
            self.pending.drop_all()
        return sums

    @uninterrupted
    def gradients(self) -> dict[str, Tensor]:
        """Each table's gradient as a sparse tensor. Its indices are ids, or rows where ids do not own one."""
        tables, result = self.tables, {}
        tables.synchronize()
        with self.lock:
            for number, (ids, values) in sorted(self.pending.sums(self.pending.all).items()):
                if isinstance(index := tables.index(number), TrainableIdIndex):
                    ids, order = index.row_ids(ids, latest=True)[0].sort()
                    values = values[order]
                if tables.sharding:
                    first_id, id_step = tables.declared[number].numbering
                    ids = first_id + id_step * ids
                table = tables.whole_tables[number]
                result[table.name] = torch.sparse_coo_tensor(
                    ids[None], values, _sparse_shape(table), is_coalesced=True, check_invariants=False
                )
        return result

    def delete(self, table: int, ids: Tensor) -> None:
        """Forgets checked ids, with any gradient that they have."""
        with self.lock:
            rows = erasing.rows_with_ids(self.tables, table, ids)
            self.pending.leave_out(table, rows)
            erasing.delete(self.tables, table, ids, rows)

    def purge(self) -> None:
        """Commits, and rids the stores and logs of deleted rows. If a `linked` trainer is sharded, it is collective."""
        shardings = [one.tables.sharding for one in (self, *self.linked) if one.tables.sharding]
        ranks = shardings[0].communicator if shardings else None
        check_ranks_in_step(ranks.size if ranks else 1)
        with between_steps(self.linked):
            with together(ranks):
                erasing.check_purgeable(self.tables)
            with together(ranks):
                erasing.prepare_purge(self.tables)
            if self.tables.stores or ranks:
                self.commit(ranks=ranks, with_load=True)
            with together(ranks):
                erasing.purge_stores(self.tables)
        for cursor in self.tables.cursors:
            cursor.purge()

    # Optimizers

    def update_of(self, table: int) -> Update | None:
        return self.engine.tables.storages[table].update

    def follow_write(self, table: int, batches: Iterable[Tensor]) -> None:
        """Tells the table's optimizer that these batches of rows were written. Few optimizers iterate them."""
        if (update := self.update_of(table)) and (optimizer := update.optimizer()):
            optimizer.follow_write(self, table, batches)

    def note_load(self, tables: Iterable[int], of_state: bool = False) -> None:
        """Notes a load of weights or of optimizer state. A resume has one of each, in either order."""
        for table in tables:
            balance = self._loads.get(table, 0)
            self._loads[table] = max(balance - 1, -1) if of_state else min(balance + 1, 1)

    def follow_loads(self) -> None:
        """Tells optimizers of the tables whose weights were loaded without their state since the last step."""
        with self.lock:
            for table, balance in self._loads.items():
                if balance > 0 and (update := self.update_of(table)) and (optimizer := update.optimizer()):
                    optimizer.follow_load(self, table)

    def attach(self, tables: frozenset[int], update: Update) -> None:
        """Has `update` train `tables` from fresh state. An earlier optimizer keeps a view of the state that it had."""
        with self.lock:
            own = self.tables
            for table in tables:
                if (older := self.update_of(table)) and older.optimizer():
                    state = {} if own.storages[table].location is Location.STORE else own.optimizer_state(table)
                    older.retired[table] = {**state, "step": own.steps[table].clone()}
            if update.in_backward:
                watch_scalers()
            update.stochastic_rounding = self.policy.stochastic_rounding if self.policy else True
            placement.release(own, tables)
            placement.assign(own, tables, update)
            self.in_backward = self.in_backward | tables if update.in_backward else self.in_backward - tables

    def step_in_backward(self) -> None:
        """Has all tables step after each backward pass, until another optimizer takes them."""
        self.in_backward = self.all_tables

    def detach(self, update: Update) -> None:
        """Frees the state of the tables that `update` still trains. A finalizer may call it."""
        tables = frozenset(table for table in self.pending.all if self.update_of(table) is update)
        placement.release(self.tables, tables)
        self.in_backward -= tables

    # The module's life

    def move(self, device: torch.device, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        """Moves the tables to `device`, and converts weights and output by `dtypes`."""
        with self.lock:
            old = self.tables
            old.synchronize()
            if self.pending.refresh():
                raise UsageError("tables cannot move while they have a gradient: call step() or zero_grad() first")
            if device.type == "meta" and commits.are_only_loaded(*(trainer.tables for trainer in self.linked)):
                self.abandon()
            elif device.type == "meta" and len(self.linked) > 1:
                self.commit()
            new = placement.moved(old, device, dtypes)
            new.on_bad_input, self._pickled = old.on_bad_input, []
            for handle in self.handles:  # optimizers hold them, so each must stay the same object
                if handle.device != new.device:
                    swap_contents(handle, new_parameter(new.device, handle.requires_grad))
            self.pending.follow(self.handles)
            self.engine.use(new)

    def commit(self, **options: Any) -> None:
        """Commits the stores of all `linked` trainers, between their steps. `commits.commit` has the options."""
        linked = sorted(self.linked, key=lambda one: one.tables.sharding.stamps.order if one.tables.sharding else -1)
        with between_steps(linked):
            for trainer in linked:
                trainer.tables.synchronize()
            commits.commit(*(trainer.tables for trainer in linked), **options)

    def before_sharded_edit(self) -> None:
        """Collective. Only all ranks together can make new parts current, and so that cannot wait for `close`."""
        sharding = self.tables.sharding
        assert sharding
        if sharding.has_new_parts:
            self.commit(ranks=sharding.communicator, with_load=True)
        sharding.stamps.is_due = True

    def divide(self, table: int, spec: ShardSpec) -> None:
        """Gives this rank's shard of a table the size that `spec` says. A load must follow."""
        with self.lock:
            old = self.tables
            old.synchronize()
            self.zero_grad()
            self.engine.use(placement.divided(old, table, spec))

    def resize(self, table: int, spec: ShardSpec) -> int:
        """Sizes a table as `spec` says, and returns how many ids lose their rows. If sharded, it is collective."""
        with self.lock, self.tables.no_lookups():
            old, sharding = self.tables, self.tables.sharding
            ranks, declared = sharding.communicator if sharding else None, spec.table
            with together(ranks):
                if self.was_captured:
                    raise UsageError("a CUDA graph has these tables' addresses: save, and load into larger tables")
                if self.pending.refresh():
                    raise UsageError("tables cannot be resized while they have a gradient: call step() or zero_grad()")
                old.synchronize()
                old.check_usable()
                for store in old.stores:
                    store.check()
            if sharding:
                self.before_sharded_edit()
                declared = old.declared[table]
                if (shard := sharding.shards.get(table)) is not None:
                    declared = spec.shard(shard, features=declared.features, storage=declared.storage)
            with signals_deferred():
                _, dropped = resizing.with_size(old, table, declared, spec, self._use_resized)
        return sum(ranks.gather(dropped)) if ranks else dropped

    def _use_resized(self, tables: TableSet) -> None:
        tables.has_edits, self._pickled = True, []
        self.engine.use(tables)
        if self.on_resize:
            self.on_resize(self)

    def abandon(self) -> None:
        """Gives up all that the stores have not committed."""
        with self.lock:
            commits.abandon(self.tables)
            self.linked.discard(self)
            self.linked = weakref.WeakSet([self])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights and id maps. As in PyTorch, an optimizer's state goes with the optimizer."""
        tables = self.tables
        tables.synchronize()
        if lasting := [storage.table.name for storage in tables.storages if has_external_store(storage.table)]:
            raise UsageError(f"table {lasting[0]!r} is in a store, so its module cannot be copied: use embank.save")
        columns = [tables.column(table) for table in range(len(self.handles))]
        weights = [column if isinstance(column, Tensor) else copy.deepcopy(column) for column in columns]
        indexes = {table: storage.index for table, storage in enumerate(tables.storages) if storage.index}
        maps = {table: {key: array.clone() for key, array in one.state().items()} for table, one in indexes.items()}
        # torch.multiprocessing moves these to shared memory, which must last until the other process has it.
        self._pickled = [*weights, *(array for state in maps.values() for array in state.values())]
        options = {name: getattr(tables, name) for name in ("settings", "seed", "init_keys", "cache", "allocator")}
        return _restore, (self.handles, self.policy, tables.declared, options, weights, maps)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trainer":
        handles, policy, *rest = self.__reduce__()[1]
        return _restore(copy.deepcopy(handles, memo), copy.deepcopy(policy, memo), *rest)


def between_steps(trainers: Iterable[Trainer]) -> contextlib.AbstractContextManager[None]:
    """A context in which no other thread changes the tables of any of `trainers`."""
    return holding_all(trainer.lock for trainer in trainers)


def link(trainers: Iterable[Trainer]) -> None:
    """Notes that these are of one model. Closing one then commits all, so that no kill can come between them."""
    linked = weakref.WeakSet(other for one in trainers if one.has_lasting_stores for other in one.linked)
    for one in linked:
        one.linked = linked


def _link_within_pass(trainer: Trainer) -> None:
    """Modules that one backward pass reaches are of one model."""
    global _last_reached
    (number, earlier), _last_reached = _last_reached, (current_pass(), weakref.ref(trainer))
    if number == current_pass() >= 0 and (other := earlier()) and other not in trainer.linked:
        link([other, trainer])


def _restore(
    handles: list[nn.Parameter],
    policy: StepPolicy | None,
    declared: Sequence[Table],
    options: dict[str, Any],
    weights: list[Tensor],
    maps: Mapping[int, Mapping[str, Tensor]],
) -> Trainer:
    tables = placement.new_tables(declared, handles[0].device, **options)
    for table, weight in enumerate(weights):
        tables.column(table).copy_(weight)
    for table, state in maps.items():
        tables.load_index(table, state)
    return Trainer(tables, policy, handles)


def _accumulates(leaf_node: Any) -> bool:
    try:
        return will_execute(leaf_node)
    except RuntimeError as error:
        raise UsageError(
            "torch.autograd.grad cannot return the gradient of a table. Call backward() and read bags.gradients(), "
            "or leave tables out with embank.optim.dense_parameters(model)"
        ) from error


def _sparse_shape(table: Table) -> tuple[int, int]:
    """No sparse tensor is large enough for all of int64, which a `Dynamic` table's ids can be."""
    ids = torch.iinfo(torch.int64).max // table.dim if isinstance(table.ids, Dynamic) else table.id_limit or table.rows
    return ids, table.dim
