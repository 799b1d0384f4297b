"""`Adapter`, the base of all four classes, and FBGEMM's layout of the output, that of variable batches too."""

import logging
import os
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embank.batch import Batch, BatchSizes, as_batch_sizes
from embank.compat.fbgemm.arguments import Arguments, Spec, table_map
from embank.compat.fbgemm.enums import BoundsCheckMode, PoolingMode, SparseType, UVMCacheStatsIndex, member
from embank.engine import vbe
from embank.errors import BatchError, CheckpointError, UsageError
from embank.kernels import Backend
from embank.modules.base import LookupModule

_GPU_CHECKS_EVERY = 1024  # calls, since asking a GPU for its count of bad ids waits for it
# Only the constructor reads these, so assigning to one would change nothing.
_FIXED = ("pooling_mode", "bounds_check_mode_int", "optimizer", "weight_decay_mode", "stochastic_rounding")
_COUNTERS = ("calls", "requested", "unique", "unique_misses", "conflict_unique_misses", "conflict_misses")


class Adapter(nn.Module):
    """A module with FBGEMM's interface over `bags`, an embank module, which is a child only in the SSD class."""

    bags: LookupModule

    def __init__(self, arguments: Arguments, tables: Sequence[Spec]) -> None:
        nn.Module.__init__(self)  # not `super()`: under TorchRec, FBGEMM's class comes next
        self.uuid = str(uuid.uuid4())
        self.embedding_specs, self.feature_table_map = arguments.embedding_specs, table_map(arguments)
        self.pooling_mode = arguments.member(PoolingMode, "pooling_mode")
        self.gather_uvm_cache_stats = getattr(arguments, "gather_uvm_cache_stats", False)
        self.dims, self._rows = tuple(table.dim for table in tables), [table.rows for table in tables]
        self._feature_dims = [self.dims[table] for table in self.feature_table_map]
        self.total_D, self.max_D = sum(self._feature_dims), max(self.dims)
        self.is_nobag = not self.pooling_mode.do_pooling()

        mode = _bounds_check_mode(arguments)
        self.bounds_check_mode_int, self._strict = mode.value, mode is BoundsCheckMode.FATAL

        # embank's features come table by table. Where FBGEMM's do not, batches name theirs and outputs are reordered.
        features = range(len(self.feature_table_map))
        self._order = sorted(features, key=self.feature_table_map.__getitem__)
        self._names = None if self._order == list(features) else tuple(map(str, features))
        self._bad_ids = _BadIds(self._order) if mode is BoundsCheckMode.WARNING else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self) and value != vars(self)[name]:
            raise UsageError(f"{name} cannot be changed: build a new module, and load this one's state_dict()")
        super().__setattr__(name, value)

    def _hold(self, bags: LookupModule) -> None:
        """Sets `bags` without making it a child, whose parameters and state dict would show beside FBGEMM's."""
        vars(self)["bags"] = bags

    @property
    def current_device(self) -> torch.device:
        return self.bags.device

    @property
    def use_cpu(self) -> bool:
        return self.current_device.type == "cpu"

    @property
    def output_dtype(self) -> int:
        return SparseType.from_dtype(self.bags.engine.tables.settings.output_dtype).as_int()

    @property
    def feature_dims(self) -> Tensor:
        return torch.tensor(self._feature_dims, device="cpu")

    @property
    def D_offsets(self) -> Tensor:
        return self._dim_offsets().to(self.current_device)

    @property
    def bounds_check_warning(self) -> Tensor:
        """The bad ids in the latest batch. On a GPU, those since they were last counted."""
        if self._bad_ids and self.current_device.type == "cuda":
            self._bad_ids.count(self.bags.engine.tables.backend)
        return torch.tensor([self._bad_ids.latest if self._bad_ids else 0], device=self.current_device)

    def _dim_offsets(self) -> Tensor:
        return torch.tensor([0, *accumulate(self._feature_dims)], dtype=torch.int32, device="cpu")

    def _spec_buffers(self) -> dict[str, Tensor]:
        """FBGEMM's buffers that only repeat the specs, on the CPU."""
        starts = torch.tensor([0, *accumulate(self._rows)], device="cpu")
        return {
            "D_offsets": self._dim_offsets(),
            "hash_size_cumsum": starts[[*self.feature_table_map, -1]],
            "rows_per_table": starts.diff()[self.feature_table_map],
            "feature_dims": self.feature_dims,
        }

    def _check_spec_buffers(self, given: Mapping[str, Any], prefix: str = "") -> None:
        for key, buffer in self._spec_buffers().items():
            if prefix + key in given and (theirs := given[prefix + key].tolist()) != (ours := buffer.tolist()):
                raise CheckpointError(f"the state dict is from other tables: {key} is {theirs}, not {ours}.")

    def _batch(self, indices: Tensor, offsets: Tensor, weights: Tensor | None = None, sizes: Any = None) -> Batch:
        if weights is not None and self.is_nobag:
            raise BatchError("per_sample_weights need a pooling_mode of SUM or MEAN")
        return Batch(indices, offsets, weights, features=self._names, batch_sizes=sizes)

    def _finish(self, out: Tensor, batch: Batch) -> Tensor:
        """Counts a lookup's bad ids, and puts its output's features in FBGEMM's order."""
        if self._bad_ids and not torch.compiler.is_compiling():
            self._bad_ids.after_lookup(self.bags.engine.tables.backend, out.is_cpu)
        if self._names is None or self.is_nobag:
            return out
        dims, features = [self._feature_dims[feature] for feature in self._order], len(self._order)
        positions = sorted(range(features), key=self._order.__getitem__)
        if batch.batch_sizes is not None:
            dims = block_sizes(tuple(batch.batch_sizes[feature] for feature in self._order), dims)
        blocks = out.split(dims, -1)
        return torch.cat([blocks[first + at] for first in range(0, len(blocks), features) for at in positions], -1)

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """The counters of `UVMCacheStatsIndex`, since their reset or else for the latest prefetch. It is a copy."""
        if not self.gather_uvm_cache_stats:
            raise UsageError("the cache's counters need gather_uvm_cache_stats=True")
        last, total = self.bags.cache_stats()
        counters, dtype = (last, torch.int32) if use_local_cache else (total, torch.int64)
        return torch.tensor([getattr(counters, name) for name in _COUNTERS], dtype=dtype, device=self.current_device)

    def reset_uvm_cache_stats(self) -> None:
        self.bags.reset_cache_stats()

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        values = self.get_uvm_cache_stats(use_local_cache).tolist()
        self.log(f"uvm_cache_stats={ {counter.name: values[counter] for counter in UVMCacheStatsIndex} }")

    def log(self, msg: str) -> None:
        logging.getLogger(__name__).info("[TBE=%s] %s", self.uuid, msg)

    def extra_repr(self) -> str:
        return self.bags.extra_repr()


def _bounds_check_mode(arguments: Arguments) -> BoundsCheckMode:
    """The mode from the environment, or else the argument. FBGEMM's V2 modes make the same checks as the others."""
    if chosen := os.environ.get(variable := "FBGEMM_TBE_BOUNDS_CHECK_MODE"):
        mode = member(BoundsCheckMode, variable, int(chosen) if chosen.isdigit() else chosen)
    elif hasattr(arguments, "bounds_check_mode"):
        mode = arguments.member(BoundsCheckMode, "bounds_check_mode")
    else:  # the Dense class
        mode = BoundsCheckMode.FATAL
    return BoundsCheckMode[mode.name.removeprefix("V2_")]


class _BadIds:
    """A counter of the ids that a back end has skipped, which warns once for each feature."""

    _backend: weakref.ref[Backend] | None = None  # whose counts `_seen` has

    def __init__(self, features: list[int]) -> None:
        self.latest, self._calls, self._features = 0, 0, features
        self._seen, self._warned = [0] * len(features), set[int]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _BadIds, (self._features,)

    def after_lookup(self, backend: Backend, on_cpu: bool) -> None:
        if on_cpu or (self._calls % _GPU_CHECKS_EVERY == 0 and not torch.cuda.is_current_stream_capturing()):
            self.count(backend)
        self._calls += 1

    def count(self, backend: Backend) -> None:
        if self._backend is None or self._backend() is not backend:  # a move or a remapping brings a new one
            self._backend, self._seen = weakref.ref(backend), [0] * len(self._features)
        if (skipped := backend.skipped()) == self._seen:
            self.latest = 0
            return
        self.latest, self._seen = sum(skipped) - sum(self._seen), skipped
        if new := {feature for feature, count in zip(self._features, skipped, strict=True) if count} - self._warned:
            self._warned |= new
            warnings.warn(
                f"the features {sorted(new)} had ids outside their tables. They were skipped, where FBGEMM would use "
                "row 0. bags.skipped_ids() counts them, and BoundsCheckMode.FATAL would name them",
                stacklevel=2,
            )


class FbgemmVBEMetadata(NamedTuple):
    """FBGEMM's description of a variable batch, exported as `VBEMetadata`. `embank.VBEMetadata` has other fields."""

    B_offsets: Tensor | None
    output_offsets_feature_rank: Tensor | None
    B_offsets_rank_per_feature: Tensor | None
    max_B_feature_rank: int = -1
    max_B: int = -1
    output_size: int = -1
    vbe_output: Tensor | None = None
    vbe_output_offsets: Tensor | None = None


def generate_vbe_metadata(
    offsets: Tensor,
    batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None,
    pooling_mode: PoolingMode,
    feature_dims_cpu: Tensor,
    device: torch.device,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> FbgemmVBEMetadata:
    if batch_size_per_feature_per_rank is None:
        return FbgemmVBEMetadata(None, None, None)
    if not member(PoolingMode, "pooling_mode", pooling_mode).do_pooling():
        raise BatchError("PoolingMode.NONE gives a row per id, so a variable batch has no blocks to describe")
    sizes = as_batch_sizes(batch_size_per_feature_per_rank)
    if (bags := sum(map(sum, sizes))) + 1 != offsets.numel():
        raise BatchError(f"offsets has {offsets.numel()} entries, but the batch sizes need {bags} + 1")
    found = vbe.generate_vbe_metadata(sizes, feature_dims_cpu.flatten().tolist(), device=device)
    fields = {name: getattr(found, name) for name in FbgemmVBEMetadata._fields[:-2]}
    return FbgemmVBEMetadata(**fields, vbe_output=vbe_output, vbe_output_offsets=vbe_output_offsets)


def block_sizes(sizes: BatchSizes, dims: Sequence[int]) -> list[int]:
    """The sizes of the blocks in a variable batch's flat output: by rank, and then by feature."""
    return [size * dim for rank in zip(*sizes, strict=True) for size, dim in zip(rank, dims, strict=True)]


def copy_blocks(out: Tensor, sizes: BatchSizes | None, dims: Sequence[int], target: Any, starts: Any) -> Tensor:
    """Copies each block of `out` to `starts[rank][feature]` in `target`, which several modules may share."""
    if sizes is None or target is None or starts is None or out.ndim != 1:
        raise BatchError("vbe_output needs vbe_output_offsets, batch_size_per_feature_per_rank and a pooling_mode")
    if (target.ndim, target.dtype, target.device) != (1, out.dtype, out.device):
        raise BatchError(f"vbe_output must be a 1-D {out.dtype} tensor on {out.device}")
    if starts.shape != (shape := (len(sizes[0]), len(sizes))):
        raise BatchError(f"vbe_output_offsets must be ranks x features, {shape}, not {tuple(starts.shape)}")
    runs: list[slice] = []
    for start, size in zip(starts.flatten().tolist(), block_sizes(sizes, dims), strict=True):
        if size:
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, start + size))
    bounds = [0, *(bound for run in sorted(runs, key=lambda run: run.start) for bound in (run.start, run.stop))]
    if bounds != sorted(bounds) or bounds[-1] > len(target):
        raise BatchError(
            f"vbe_output_offsets has blocks that overlap, or lie outside vbe_output's {len(target)} values"
        )
    return _CopyBlocks.apply(target, out, runs)


class _CopyBlocks(torch.autograd.Function):
    """One autograd node for all blocks. Assigning slice by slice would make a whole gradient for each."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, out: Tensor, runs: list[slice]) -> Tensor:
        for run, part in zip(runs, out.split([run.stop - run.start for run in runs]), strict=True):
            target[run] = part
        ctx.runs = runs
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        others = None
        if ctx.needs_input_grad[0]:
            others = gradient.clone()
            for run in ctx.runs:
                others[run] = 0
        return others, torch.cat([gradient[:0], *(gradient[run] for run in ctx.runs)]), None
