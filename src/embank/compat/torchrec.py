"""embank under TorchRec, which this module needs. docs/migrating.md describes it.

TorchRec has no registry of kernels: its sharded modules name FBGEMM's classes. While one of these sharders builds a
module, those names give embank's adapters. All else is TorchRec's own: plans, collectives, optimizers, checkpoints.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as theirs
from torch import Tensor, UntypedStorage, nn
from torchrec.distributed import batched_embedding_kernel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingEnv, ShardingStrategy
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table

from embank._util.threads import new_lock
from embank.batch import Batch
from embank.compat import fbgemm
from embank.errors import ConfigError, UsageError
from embank.init import Uniform
from embank.modules.bags import EmbeddingBags
from embank.table import Table
from embank.tables.watched import WatchedTensor

__all__ = ["adapt", "sharders", "to_embedding_bags"]

_building = new_lock()
_views = WeakKeyDictionary[nn.Module, WeakSet[UntypedStorage]]()  # by kernel, the memory of its live views


# TorchRec tests a kernel's class before it passes on a variable batch, syncs replicas or tracks changes, and is silent
# if the test fails. So these are FBGEMM's classes too, though none of its code runs.
class FusedKernel(fbgemm.SplitTableBatchedEmbeddingBagsCodegen, theirs.SplitTableBatchedEmbeddingBagsCodegen):
    """The kernel of model-parallel tables.

    TorchRec saves and loads through the views that it took at the start. One that has since been moved to shared memory
    is only a copy, so the calls that come before a save and a load look for such views.
    """

    def flush(self) -> None:
        self._check_views()
        super().flush()

    def reset_cache_states(self) -> None:
        self._check_views()
        super().reset_cache_states()

    def _hand_out(self, column: Tensor) -> Tensor:
        if type(view := super()._hand_out(column)) in (Tensor, WatchedTensor) and view.is_cpu:
            _views.setdefault(self, WeakSet()).add(view.untyped_storage())
        return view

    def _check_views(self) -> None:
        if any(storage.is_shared() for storage in _views.get(self, ())):
            raise UsageError(
                f"a view of the tables {self.table_names} was moved to shared memory, so it no longer follows them. "
                "Give other processes a clone of the state dict"
            )


class DenseKernel(fbgemm.DenseTableBatchedEmbeddingBagsCodegen, theirs.DenseTableBatchedEmbeddingBagsCodegen):
    """The kernel of data-parallel tables."""


def sharders(fused_params: dict[str, Any] | None = None, qcomm_codecs_registry: Any = None) -> list[ModuleSharder]:
    """TorchRec's default sharders with embank's kernels, for its planner and `DistributedModelParallel`.

    Args:
        fused_params: As for TorchRec's sharders: arguments of `SplitTableBatchedEmbeddingBagsCodegen`.
        qcomm_codecs_registry: Likewise.
    """
    options = dict(fused_params=fused_params, qcomm_codecs_registry=qcomm_codecs_registry)
    pooled, unpooled = EmbeddingBagCollectionSharder(**options), EmbeddingCollectionSharder(**options)
    codecs = dict(qcomm_codecs_registry=qcomm_codecs_registry)
    configured = [
        pooled,
        unpooled,
        FeatureProcessedEmbeddingBagCollectionSharder(pooled, **codecs),
        ManagedCollisionEmbeddingBagCollectionSharder(pooled, **codecs),
        ManagedCollisionEmbeddingCollectionSharder(unpooled, **codecs),
    ]
    return adapt({sharder.module_type: sharder for sharder in [*get_default_sharders(), *configured]}.values())


def adapt(sharders: Iterable[ModuleSharder]) -> list[ModuleSharder]:
    """Copies of any of TorchRec's sharders, or of your own, that build embank's kernels in place of FBGEMM's."""
    copies = []
    for sharder in sharders:
        copies.append(adapted := copy.copy(sharder))
        for name in ("shard", "reshard"):
            if hasattr(sharder, name):
                setattr(adapted, name, partial(_with_embank, getattr(sharder, name)))
    return copies


def _with_embank(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    for env in (one for one in (*args, *options.values()) if isinstance(one, ShardingEnv)):
        if getattr(env, "sharding_strategy", None) == ShardingStrategy.FULLY_SHARDED:
            raise ConfigError("embank cannot honour ShardingStrategy.FULLY_SHARDED, which frees a kernel's weights")
    with _building, _in_place_of_fbgemm(FusedKernel), _in_place_of_fbgemm(DenseKernel):
        return build(*args, **options)


@contextlib.contextmanager
def _in_place_of_fbgemm(kernel: type) -> Iterator[None]:
    """Other threads, which may be training or sharding without embank, see no change."""
    name, thread = kernel.__bases__[-1].__name__, threading.get_ident()
    original = getattr(batched_embedding_kernel, name)

    class StandIn(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            return (kernel if threading.get_ident() == thread else original)(*args, **options)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    setattr(batched_embedding_kernel, name, StandIn(name, (), {}))
    try:
        yield
    finally:
        setattr(batched_embedding_kernel, name, original)


def to_embedding_bags(collection: EmbeddingBagCollection, **options: Any) -> EmbeddingBags:
    """A copy of an unsharded collection, which takes the same `KeyedJaggedTensor` and gives its output's `values()`.

    A collection on the meta device has no weights, so the copy's start from its tables' uniform ranges, or their
    `init_fn`. A feature that several tables read becomes one for each, "feature@table" as in TorchRec's output.

    Args:
        options: Those of `EmbeddingBags`. The device is by default the collection's.
    """
    if not isinstance(collection, EmbeddingBagCollection):
        raise ConfigError(f"expected an unsharded EmbeddingBagCollection, not {type(collection).__name__}")
    configs = collection.embedding_bag_configs()
    weights = [collection.embedding_bags[config.name].weight for config in configs]
    tables = [
        Table(
            config.name,
            config.num_embeddings,
            config.embedding_dim,
            features=features,
            pooling="mean" if config.pooling == PoolingType.MEAN else "sum",
            dtype=weight.dtype,
            init=Uniform(config.get_weight_init_min(), config.get_weight_init_max()),
        )
        for config, features, weight in zip(configs, get_embedding_names_by_table(configs), weights, strict=True)
    ]
    bags = EmbeddingBags(tables, **{"device": weights[0].device if weights else None, **options})
    if not collection.is_weighted():
        bags.register_forward_pre_hook(_without_weights)
    for config, key, weight in zip(configs, bags.state_keys(), weights, strict=True):
        if not weight.requires_grad:
            bags.freeze(config.name)
        if weight.is_meta and _starts_uniform(config):
            continue
        if bags.device.type == "meta":
            raise ConfigError(f"the meta device cannot keep the weights or init_fn of {config.name!r}: pass device=")
        if weight.is_meta:
            config.init_fn(weight := torch.empty_like(weight, device="cpu"))
        bags.load_state_dict({key: weight}, strict=False)
    return bags


def _without_weights(_: nn.Module, given: tuple[Any, ...]) -> Batch | None:
    """An unweighted collection passes over a `KeyedJaggedTensor`'s weights, which are for other collections."""
    if not given or isinstance(given[0], Batch):
        return None
    (batch := Batch.from_keyed_jagged(given[0])).weights = None
    return batch


def _starts_uniform(config: Any) -> bool:
    """Whether its `init_fn` is the one that TorchRec gives a table that has none."""
    init, bounds = config.init_fn, dict(a=config.get_weight_init_min(), b=config.get_weight_init_max())
    return isinstance(init, partial) and (init.func, init.keywords) == (torch.nn.init.uniform_, bounds)
