"""The gradients of a module's tables between `backward` and `step`.

They are kept as they arrived: a saved batch and the output's gradient. Clearing, scaling and measuring them work
through PyTorch's usual calls on the `.grad` of each table's `Handle`.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embank._util.torch_internals import shares_memory, version_of
from embank.engine.engine import Engine
from embank.engine.handles import VALUE, Handle
from embank.errors import UsageError
from embank.kernels.arrays import MAX_IDS, Gradient
from embank.tables.storage import Location
from embank.tables.table_set import NO_TABLES

Sums = dict[int, tuple[Tensor, Tensor]]  # by table: some rows' numbers, and their gradients

_FOLD_FROM = 32  # backward passes that are kept as they came
_requires_grad = attrgetter("requires_grad")


class PendingGradients:
    """The gradients that await a step. Change them under the engine's `lock`.

    Attributes:
        tables: Those that have a gradient.
        hidden: Those whose handle's `.grad` was set to None. Unless it is put back, `refresh` drops their gradient.
        assigned: Other tensors that were assigned to a `.grad`, which mean nothing to the tables.
        has_hooks: Whether a handle has an autograd hook, and so must be in the graph itself.
        passed_over: Those that a dense optimizer has passed over since their gradient came.
        lost: Those that were then cleared, with no step of their own.
        listed: Those whose handles are in the `inputs` of a running backward pass.
        replicated: Those of which every rank has a copy. Their gradients must be shared before a step.
        is_adapters: Whether the handles stand for FBGEMM's placeholder, which anyone may write to.
        version: The first handle's, when it was last known not to have been written to.
        anchor: A leaf tensor that stands for all handles in the autograd graph. See `Handle`.
    """

    def __init__(self, engine: Engine, handles: Sequence[nn.Parameter], is_adapters: bool) -> None:
        self._engine, self.has_hooks, self.is_adapters = engine, False, is_adapters
        self.names = [table.name for table in engine.tables.declared]
        self.all = frozenset(range(len(handles)))
        self.tables = self.passed_over = self.lost = self.listed = NO_TABLES
        self.hidden: set[int] = set()
        self.assigned: dict[int, Tensor] = {}
        self._gradients: list[Gradient] = []
        self._dense: Callable[[], Tensor | None] = lambda: None  # the values of the latest dense gradient
        self._squares: Tensor | None = None
        self._unscaled: Tensor | None = None
        sharding = engine.tables.sharding
        self._ranks = sharding.communicator if sharding else None
        self.replicated = sharding.replicated if sharding else NO_TABLES
        self._scale = sharding.gradient_scale if sharding else 1
        self.follow(handles)

    def follow(self, parameters: Sequence[nn.Parameter]) -> None:
        """Makes `parameters` the handles. Call it again when they are on another device."""
        self.handles = [Handle.of(parameter, self, table) for table, parameter in enumerate(parameters)]
        self.anchor = new_parameter(parameters[0].device)
        self.note_version()

    def note_version(self) -> None:
        self.version = version_of(self.handles[0])

    def trainable(self) -> frozenset[int]:
        """The tables that are not frozen."""
        if all(map(_requires_grad, self.handles)):
            return self.all
        return frozenset(table for table, handle in enumerate(self.handles) if handle.requires_grad)

    def has_optimizer(self, table: int) -> bool:
        return self._engine.tables.storages[table].update is not None

    def add(self, gradient: Gradient) -> None:
        if (trainable := self.trainable()) is not gradient.tables:
            gradient.tables &= trainable
        if not gradient.tables:
            return
        if self.tables and self.refresh():
            if sum(kept.id_count for kept in self._gradients) + gradient.id_count > MAX_IDS:
                raise UsageError(f"one step can hold at most {MAX_IDS:,} ids: step more often")
            self.tables |= gradient.tables
        else:
            self.tables = gradient.tables
        if self.assigned:
            self.assigned = {}
        if self._scale != 1:
            gradient.scales = self._ones().mul_(self._scale)
        self._gradients.append(gradient)
        self._squares = None

    def add_tensor(self, table: int, gradient: Tensor) -> None:
        """Takes what autograd has collected for a plain table's rows as one tensor, dense or sparse."""
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            gradient = gradient.coalesce()
            rows, values = gradient.indices()[0], gradient.values().flatten()
        else:
            rows, values = None, gradient.to_dense().flatten()
            earlier = [kept for kept in self.of(self.refresh()) if kept.values is self._dense() and kept.scales is None]
            if earlier:  # so that accumulation needs no further table's worth of memory
                earlier[0].version, self._squares = version_of(earlier[0].values.add_(values)), None
                return
            self._dense = weakref.ref(values)
        saved = self._engine.save_sums(
            {table: torch.arange(len(gradient), device=values.device) if rows is None else rows}
        )
        self.add(Gradient(saved.batch, values, frozenset([table]), None, version_of(values), saved.id_count, saved))

    def refresh(self) -> frozenset[int]:
        """Drops the gradients that were cleared through their handles, and returns `tables`."""
        if self.hidden:
            self.clear(frozenset(self.hidden))
        return self.tables

    def check_lost(self, tables: frozenset[int]) -> None:
        self.refresh()
        if lost := self.lost & tables:
            self.lost -= tables
            raise UsageError(
                f"the gradient of table {self.names[min(lost)]!r} was cleared by a dense optimizer's "
                "zero_grad() before this step. Step both optimizers first, join them with "
                "embank.optim.Combined, or give the dense one embank.optim.dense_parameters(model)"
            )

    def end_backward(self) -> None:
        """Copies each new gradient that shares its memory, as autograd may have made it a dense parameter's too."""
        gradients = self._gradients
        for gradient in reversed(gradients):
            if gradient.private:
                break
            values, gradient.private = gradient.values, True
            if shares_memory(values):
                unchanged = version_of(values) == gradient.version
                gradient.values = values.clone(memory_format=torch.contiguous_format)
                gradient.version = version_of(gradient.values) if unchanged else -1
        for kind in self._kinds() if len(gradients) >= _FOLD_FROM else ():
            # Folding only once the newer gradients outweigh the first keeps the total work linear.
            if len(kind) >= _FOLD_FROM and sum(one.values.numel() for one in kind) >= 2 * kind[0].values.numel():
                self._fold(kind, self._sums(kind, self.all))

    def leave_out(self, table: int, rows: Tensor) -> None:
        """Drops the gradient of some rows of one table."""
        for kind in self._kinds():
            if table in (sums := self._sums(kind, self.all)):
                own, values = sums[table]
                if not (kept := ~torch.isin(own, rows)).all():
                    self._fold(kind, sums | {table: (own[kept], values[kept])})
                self._squares = None

    def _kinds(self) -> list[list[Gradient]]:
        """The gradients that the ranks have shared, and the others. The two are never summed before a step."""
        gradients = self.of(self.refresh())
        kinds = ([one for one in gradients if one.saved.is_shared == is_shared] for is_shared in (True, False))
        return list(filter(None, kinds))

    def _fold(self, gradients: list[Gradient], sums: Sums) -> None:
        """Replaces gradients by their sums, so that they never take much more memory than the tables."""
        folded = set(gradients)
        others = [one for one in self._gradients if one not in folded]
        self._gradients = [self._of_rows(sums, gradients[0].saved.is_shared), *others]

    def _of_rows(self, sums: Sums, is_shared: bool) -> Gradient:
        saved = self._engine.save_sums({table: rows for table, (rows, _) in sums.items()})
        saved.is_shared, parts = is_shared, [sums[table][1].flatten() for table in sorted(sums)]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        return Gradient(saved.batch, values, frozenset(sums), None, version_of(values), saved.id_count, saved)

    def unshared(self) -> list[Gradient]:
        """The gradients of replicated tables that only this rank has."""
        if not (self.replicated and dist.is_initialized()):
            return []
        return [one for one in self.of(self.replicated & self.refresh()) if not one.saved.is_shared]

    def take_unshared(self) -> Sums:
        """Removes those, and returns their sums. `add_sums` must follow."""
        sums = self._sums(gradients := self.unshared(), self.replicated)
        for gradient in gradients:
            gradient.tables -= self.replicated
        self._gradients = [gradient for gradient in self._gradients if gradient.tables]
        return sums

    def add_sums(self, sums: Sums, scale: float, is_shared: bool) -> None:
        """Adds `scale` times the gradients of all ranks, in which a row may repeat."""
        if sums:
            self._gradients.append(gradient := self._of_rows(sums, is_shared))
            gradient.scales = self._ones().mul_(scale)
            self.tables, self.assigned, self._squares = self.tables | gradient.tables, {}, None

    def clear(self, tables: frozenset[int]) -> None:
        """Drops gradients for someone other than their optimizer, and notes those that missed their step."""
        self.lost |= tables & self.passed_over
        self.drop(tables)

    def drop_all(self) -> None:
        self.drop(self.all)

    def drop(self, tables: frozenset[int]) -> None:
        if self.hidden:
            self.hidden -= tables
        if tables is self.tables or tables >= self.tables:
            self.tables = self.passed_over = NO_TABLES
            self._gradients, self._squares, self._unscaled = [], None, None
            return
        self.tables, self.passed_over = self.tables - tables, self.passed_over - tables
        for gradient in self._gradients:
            gradient.tables -= tables
        self._gradients, self._squares = [gradient for gradient in self._gradients if gradient.tables], None
        if self._unscaled is not None:
            for span in _spans(tables):
                self._unscaled[span].fill_(1)

    def of(self, tables: frozenset[int]) -> list[Gradient]:
        """The gradients that count for any of `tables`."""
        gradients = [gradient for gradient in self._gradients if not gradient.tables.isdisjoint(tables)]
        for gradient in gradients:
            if version_of(gradient.values) != gradient.version:
                raise UsageError(
                    "a tensor that was given to backward() was changed in place before optimizer.step(), which "
                    "reads it. Call optimizer.zero_grad(), and give backward() a clone"
                )
        return gradients

    def sums(self, tables: frozenset[int]) -> Sums:
        """For each of `tables` that has a gradient: its distinct rows in order, and their gradients."""
        return self._sums(self.of(tables & self.refresh()), tables)

    def _sums(self, gradients: list[Gradient], tables: frozenset[int]) -> Sums:
        tables &= NO_TABLES.union(*(gradient.tables for gradient in gradients))
        if not tables:
            return {}
        with self._engine.resolved(gradients) as kernels:
            sums, own = kernels.sums(gradients, tables), self._engine.tables
            for table, (slots, values) in sums.items():
                if own.caches and own.storages[table].location is Location.STORE:
                    rows, order = own.caches.store_cache().rows_in(table, slots).sort()
                    sums[table] = rows, values[order]
        return sums

    def norms(self, tables: Iterable[int], order: float = 2.0) -> Tensor:
        """The norm of each table's gradient, in float32. For sharded tables it is collective, and of the whole."""
        ranks = self._ranks
        if order != 2:
            sums = self.sums(frozenset(tables := list(tables)))
            flat = [sums[table][1] if len(sums[table][1]) else sums[table][1].new_zeros(1) for table in tables]
            norms = torch.stack([torch.linalg.vector_norm(values, order) for values in flat])
            if not ranks:
                return norms
            wholes = torch.linalg.vector_norm(ranks.stack(norms), order or 1, 0)
            return _replaced(wholes, norms, [at for at, table in enumerate(tables) if table in self.replicated])
        if self._squares is None:
            with self._engine.resolved(gradients := self.of(self.tables)) as kernels:
                squares = kernels.squares(gradients)
            self._squares = _replaced(ranks.stack(squares).sum(0), squares, self.replicated) if ranks else squares
        return torch.cat([self._squares[span] for span in _spans(tables, keep_order=True)]).sqrt().float()

    def scale(self, tables: Iterable[int], factor: Tensor | float) -> None:
        """Multiplies the gradient so far by a number, or by one number per table."""
        for span in _spans(tables):
            part = factor[span] if isinstance(factor, Tensor) and factor.numel() > 1 else factor
            for gradient in self._gradients:
                if gradient.scales is None:
                    gradient.scales = self._ones()
                gradient.scales[span].mul_(part)
            if self._squares is not None:
                self._squares[span].mul_(part).mul_(part)

    def unscale(self, tables: Iterable[int], inverse_scale: Tensor) -> None:
        """Undoes loss scaling once, however many optimizers hold the handles. A scale of 1 is only a probe."""
        if self._unscaled is None:
            self._unscaled = self._ones()
        wanted = torch.where(inverse_scale == 1, self._unscaled, inverse_scale)
        self.scale(tables := list(tables), wanted / self._unscaled)
        for span in _spans(tables):
            self._unscaled[span] = wanted[span]

    def _ones(self) -> Tensor:
        return torch.ones(len(self.handles), dtype=torch.float32, device=self.anchor.device)


def new_parameter(device: torch.device, requires_grad: bool = True) -> nn.Parameter:
    with torch.inference_mode(False):
        # It has two axes, since loops that initialize or penalize weights often pass over the parameters with one.
        return nn.Parameter(torch.full((1, 1), VALUE, dtype=torch.float32, device=device), requires_grad)


def _replaced(target: Tensor, source: Tensor, places: Iterable[int]) -> Tensor:
    for span in _spans(places):
        target[span] = source[span]
    return target


def _spans(tables: Iterable[int], keep_order: bool = False) -> list[slice]:
    """Runs of consecutive tables. Indexing by a list would copy it to the device, and wait for that."""
    numbered = enumerate(tables if keep_order else sorted(set(tables)))
    runs = [[table for _, table in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    return [slice(run[0], run[-1] + 1) for run in runs]
