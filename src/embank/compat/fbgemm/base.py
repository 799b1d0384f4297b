"""What all the adapters share: FBGEMM's arrays become a `Batch`, and the output takes FBGEMM's order."""

import logging
import os
import uuid
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from embank.batch import Batch
from embank.compat.fbgemm.arguments import Arguments
from embank.compat.fbgemm.buffers import dim_offsets
from embank.compat.fbgemm.enums import BoundsCheckMode, PoolingMode, SparseType, UVMCacheStatsIndex, member
from embank.compat.fbgemm.tables import table_map
from embank.compat.fbgemm.vbe import block_sizes
from embank.errors import BatchError, UsageError
from embank.kernels import Backend
from embank.modules.base import LookupModule

_GPU_CHECKS_EVERY = 1024  # calls, since asking a GPU for its count of bad ids waits for it
# Only the constructor reads these, so assigning to one would change nothing.
_FIXED = ("pooling_mode", "bounds_check_mode_int", "optimizer", "weight_decay_mode", "stochastic_rounding")
_COUNTERS = ("calls", "requested", "unique", "unique_misses", "conflict_unique_misses", "conflict_misses")


class Adapter(nn.Module):
    """FBGEMM's interface over `bags`, an embank module. Unless a subclass says so, that is not a child module."""

    bags: LookupModule

    def __init__(self, arguments: Arguments, dims: Sequence[int]) -> None:
        nn.Module.__init__(self)  # not `super()`: under TorchRec, FBGEMM's class comes next
        self.uuid = str(uuid.uuid4())
        self.embedding_specs, self.feature_table_map = arguments.embedding_specs, table_map(arguments)
        self.pooling_mode = arguments.member(PoolingMode, "pooling_mode")
        self.gather_uvm_cache_stats = getattr(arguments, "gather_uvm_cache_stats", False)
        self.dims, self._feature_dims = tuple(dims), [int(dims[table]) for table in self.feature_table_map]
        self.total_D, self.max_D = sum(self._feature_dims), max(dims)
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
        return dim_offsets(self._feature_dims).to(self.current_device)

    @property
    def bounds_check_warning(self) -> Tensor:
        """The bad ids in the latest batch. On a GPU, those since they were last counted."""
        if self._bad_ids and self.current_device.type == "cuda":
            self._bad_ids.count(self.bags.engine.tables.backend)
        return torch.tensor([self._bad_ids.latest if self._bad_ids else 0], device=self.current_device)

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
        places = sorted(range(features), key=self._order.__getitem__)
        if batch.batch_sizes is not None:
            dims = block_sizes(tuple(batch.batch_sizes[feature] for feature in self._order), dims)
        blocks = out.split(dims, -1)
        return torch.cat([blocks[first + place] for first in range(0, len(blocks), features) for place in places], -1)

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
    """The environment overrides the argument. A V2 mode is only another kernel of FBGEMM's for the same checks."""
    if chosen := os.environ.get(variable := "FBGEMM_TBE_BOUNDS_CHECK_MODE"):
        mode = member(BoundsCheckMode, variable, int(chosen) if chosen.isdigit() else chosen)
    elif hasattr(arguments, "bounds_check_mode"):
        mode = arguments.member(BoundsCheckMode, "bounds_check_mode")
    else:  # the Dense class
        mode = BoundsCheckMode.FATAL
    return BoundsCheckMode[mode.name.removeprefix("V2_")]


class _BadIds:
    """Follows a back end's count of the ids that it has skipped, and warns once for each feature."""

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
