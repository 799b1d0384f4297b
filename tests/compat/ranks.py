"""One of two ranks that run TorchRec on both libraries' kernels. It leaves a file for each check that passes."""

import copy
import faulthandler
import logging
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.optim.lr_scheduler import StepLR
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel, batched_embedding_kernel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder, ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules import mc_modules
from torchrec.modules.embedding_configs import DataType, PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from embank.compat import torchrec as compat
from embank.compat.fbgemm import OptimType
from embank.errors import ConfigError, UsageError
from tests.support.adapters import CACHING, arrays, split
from tests.support.reference import assert_near, assert_same_bits

CPU, META = torch.device("cpu"), torch.device("meta")
ROWS = {"a": 40, "b": 30, "c": 1, "d": 20}
FUSED = dict(learning_rate=0.1, eps=0.01)


def bags(dim=8, device=META, weighted=False, rows=ROWS, **options):
    """Table "a" is read by two features, and table "c" leaves a rank without rows if it is sharded by row."""
    features = {"a": ["a", "a2"]}
    configs = [
        EmbeddingBagConfig(count, dim, name, feature_names=features.get(name, [name]), **options.get(name, {}))
        for name, count in rows.items()
    ]
    return EmbeddingBagCollection(configs, weighted, device)


def features(seed, weighted=False, variable=False):
    keys, seed = ["a", "a2", "b", "c", "d"], 10 * seed + dist.get_rank()
    sizes = [[1 + (n + seed) % 4] for n in range(len(keys))] if variable else 6
    values, offsets = arrays([ROWS[key[0]] for key in keys], sizes, seed)
    generator, options = torch.Generator().manual_seed(seed), {}
    if variable:
        inverse = torch.stack([torch.randint(size, (6,), generator=generator) for (size,) in sizes])
        options = dict(stride_per_key_per_rank=sizes, inverse_indices=(keys, inverse))
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return KeyedJaggedTensor(keys, values, weights, offsets.diff(), **options)


class Head(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.shift = sparse, torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        out = self.sparse(batch)
        out = out[0] if isinstance(out, tuple) else out
        unpooled = isinstance(self.sparse, EmbeddingCollection | ShardedEmbeddingCollection)
        values = torch.cat([out[key].values() for key in batch.keys()]) if unpooled else out.values()  # noqa: SIM118
        return (values.flatten() * torch.arange(values.numel()).cos() - self.shift).square().mean()


def shard(make, sharders, plan=None):
    """`plan` has a function from `sharding_plan` for each table."""
    torch.manual_seed(0)
    model = make()
    if plan:
        sharder = next(one for one in sharders if one.module_type is type(model.sparse))
        plan = plans.construct_module_sharding_plan(model.sparse, plan, sharder, 2, 2, "cpu")
        for table in plan.values():  # without an optimizer on its parameter, a table would be dense
            table.compute_kernel = "dense" if table.sharding_type == "data_parallel" else "fused"
        plan = ShardingPlan({"sparse": plan})
    return with_optimizer(DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders))


def with_optimizer(model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def train(model, optimizer, loss_of, steps=range(3)):
    torch.manual_seed(1)
    losses = []
    for step in steps:
        losses.append(loss := loss_of(model, step))
        optimizer.zero_grad()  # which gives the kernels the new rate
        loss.backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (step + 2)
    return torch.stack(losses).detach()


def local(state):
    """This rank's tensors in a nested state dict."""
    if isinstance(state, dict):
        return {key: local(value) for key, value in state.items()}
    return (
        [shard.tensor.clone() for shard in state.local_shards()] if isinstance(state, ShardedTensor) else state.clone()
    )


def kernels(model):
    lookups = [lookup for module in model.modules() for lookup in getattr(module, "_lookups", ())]
    return {type(one.emb_module) for lookup in lookups for one in getattr(lookup, "module", lookup)._emb_modules}


def same_training(theirs, ours, loss_of, steps=range(3)):
    assert {compat.FusedKernel} <= kernels(ours[0]) <= {compat.FusedKernel, compat.DenseKernel}
    assert not kernels(theirs[0]) & {compat.FusedKernel, compat.DenseKernel}
    losses = [train(*pair, loss_of, steps) for pair in (ours, theirs)]
    assert_near(*losses)
    states = [local({**model.state_dict(), **optimizer.state_dict()}) for model, optimizer in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    return losses[0]


def both(make, plan, stock=EmbeddingBagCollectionSharder, **fused):
    fused = {"optimizer": their_enum("EXACT_ROWWISE_ADAGRAD"), **FUSED, **fused}
    return shard(make, [stock(fused)], plan), shard(make, compat.sharders(fused), plan)


def their_enum(name):
    return compat.theirs.OptimType[name]


def mixed_plan():
    columns = plans.column_wise(ranks=[0, 1])
    return {"a": columns, "b": plans.row_wise(), "c": plans.table_wise(rank=1), "d": plans.data_parallel()}


def check_dlrm(folder):
    def make():
        model = DLRM(bags(rows=ROWS | {"a": 200_000, "b": 100_000}), 3, [8], [8, 1], dense_device=CPU)
        apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), {"lr": 0.1, "eps": 0.01})
        return model

    def loss_of(model, step):
        dense = torch.randn(6, 3, generator=torch.Generator().manual_seed(step % 2 + dist.get_rank()))
        logits = model(dense, features(step % 2))
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], (dense[:, 0] > 0).float())

    losses = same_training(shard(make, None), shard(make, compat.sharders()), loss_of, range(12))
    assert losses[-2:].sum() < losses[:2].sum()


def check_the_training_pipeline(folder):
    def make():
        model = DLRMTrain(DLRM(bags(rows={"b": 200_000, "d": 100_000}), 3, [8], [8, 1], dense_device=CPU))
        apply_optimizer_in_backward(torch.optim.Adagrad, model.model.sparse_arch.parameters(), {"lr": 0.1, "eps": 0.01})
        return model

    losses = []
    for model, optimizer in (shard(make, compat.sharders()), shard(make, None)):
        pipeline, schedule = TrainPipelineSparseDist(model, optimizer, CPU), StepLR(optimizer, 1, 0.5)
        batches = iter(RandomRecDataset(["b", "d"], 6, 20, ids_per_feature=3, num_dense=3, manual_seed=dist.get_rank()))
        losses.append([(pipeline.progress(batches)[0], schedule.step())[0] for _ in range(4)])
    assert_near(*map(torch.stack, losses))


def check_planned_sharding_types(folder):
    types = EmbeddingBagCollectionSharder().sharding_types("cpu")
    constraints = {name: ParameterConstraints([kind], min_partition=4) for name, kind in zip(ROWS, types, strict=True)}
    pairs = []
    for sharders in ([EmbeddingBagCollectionSharder(FUSED)], compat.sharders(FUSED)):
        torch.manual_seed(0)
        model = Head(bags(weighted=True))
        planner = EmbeddingShardingPlanner(Topology(2, "cpu", local_world_size=2), constraints=constraints)
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        assert [one.sharding_type for one in plan.plan["sparse"].values()] == types
        pairs.append(with_optimizer(DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)))
    same_training(*pairs, lambda model, step: model(features(step, weighted=True)))


def check_rows_means_and_several_shards_on_a_rank(folder):
    plan = {
        "a": plans.column_wise(ranks=[0, 0]),
        "b": plans.row_wise(),
        "c": plans.table_wise(0),
        "d": plans.table_wise(1),
    }
    mean = dict(pooling=PoolingType.MEAN)
    same_training(*both(lambda: Head(bags(b=mean, d=mean)), plan), lambda model, step: model(features(step)))


def check_variable_batches(folder):
    """Not by row: gloo lacks the uneven all-gather that TorchRec needs for that."""
    plan = mixed_plan() | {"b": plans.table_wise(0), "d": plans.table_wise(0)}
    same_training(*both(lambda: Head(bags()), plan), lambda model, step: model(features(step, variable=True)))


def same_as_unsharded(make, plan, batch):
    """Where FBGEMM's CPU build is no oracle: the loss, and the weights after a step of SGD."""
    model, optimizer = shard(make, compat.sharders(dict(learning_rate=0.1)), plan)
    plain = make().to_empty(device=CPU)
    plain.load_state_dict(gathered(model))
    assert_near(train(model, optimizer, lambda model, _: model(batch), [0])[0], loss := plain(batch))
    loss.backward()
    after = gathered(model)
    for name, parameter in plain.named_parameters():
        dist.all_reduce(parameter.grad)
        assert_near(after[name], parameter - 0.1 * parameter.grad / 2)


def gathered(model):
    state = {}
    for key, value in model.state_dict().items():
        state[key] = torch.zeros(value.size()) if isinstance(value, ShardedTensor) else value.clone()
        if isinstance(value, ShardedTensor):
            for one in value.local_shards():
                (row, column), (rows, columns) = one.metadata.shard_offsets, one.metadata.shard_sizes
                state[key][row : row + rows, column : column + columns] = one.tensor
            dist.all_reduce(state[key])
    return state


def check_variable_batches_over_several_kernels_and_data_parallel_tables(folder):
    plan = {"a": plans.table_wise(0), "b": plans.table_wise(0), "c": plans.table_wise(1), "d": plans.data_parallel()}
    same_as_unsharded(lambda: Head(bags(b=dict(pooling=PoolingType.MEAN))), plan, features(0, variable=True))


def check_a_rank_without_rows(folder):
    same_as_unsharded(
        lambda: Head(bags()), mixed_plan() | {"b": plans.table_wise(0), "c": plans.row_wise()}, features(0)
    )


def check_adam_in_half_precision(folder):
    half = {name: dict(data_type=DataType.FP16) for name in "ab"}
    fused = {**FUSED, "optimizer": OptimType.ADAM}
    model, optimizer = shard(lambda: Head(bags(**half)), compat.sharders(fused), mixed_plan())
    losses = train(model, optimizer, lambda model, _: model(features(0)))
    assert losses[2] < losses[0]
    state = local(optimizer.state_dict()["state"]["sparse.embedding_bags.a.weight"])
    assert list(state) == ["a.momentum1", "a.exp_avg_sq"] and all(shards[0].any() for shards in state.values())


def check_sequences(folder):
    def make():
        configs = [
            EmbeddingConfig(n, 8, name, feature_names=[name, "a2"][: 1 + (name == "a")]) for name, n in ROWS.items()
        ]
        return Head(EmbeddingCollection(configs, META))

    def loss_of(model, step):
        return model(features(step))

    plan = mixed_plan() | {"d": plans.row_wise()}
    same_training(*both(make, plan, EmbeddingCollectionSharder), loss_of)
    same_as_unsharded(make, mixed_plan(), features(0))  # FBGEMM's dense kernel would pool


def check_learned_position_weights(folder):
    def make():
        processors = PositionWeightedModuleCollection(dict.fromkeys(["a", "a2", "b", "c", "d"], 4))
        return Head(FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors))

    plan = {name: plans.table_wise(n % 2) for n, name in enumerate(ROWS)}
    pairs = shard(make, plans.get_default_sharders(), plan), shard(make, compat.sharders(), plan)
    same_training(*pairs, lambda model, step: model(features(step)))


def check_managed_collisions(folder):
    """TorchRec resets the rows of evicted ids through the kernel's weights."""

    def make():
        configs = [EmbeddingBagConfig(16, 8, "a", feature_names=["a"])]
        policy = mc_modules.DistanceLFU_EvictionPolicy()
        remappers = {"a": mc_modules.MCHManagedCollisionModule(16, META, policy, 2, input_hash_size=40)}
        collisions = mc_modules.ManagedCollisionCollection(remappers, configs)
        return Head(ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs, device=META), collisions))

    pairs = [shard(make, one, {"a": plans.row_wise()}) for one in (plans.get_default_sharders(), compat.sharders())]
    same_training(*pairs, lambda model, step: model(features(step).split([1, 4])[0]), range(5))


def check_checkpoints(folder):
    """Each library goes on from the other's checkpoint."""

    def loss_of(model, step):
        return model(features(step))

    for direction in (1, -1):
        pairs = both(lambda: Head(bags()), mixed_plan())
        source, target = pairs[::direction]
        train(*source, loss_of)
        dcp.save({"model": source[0].state_dict(), **source[1].state_dict()}, checkpoint_id=folder / str(direction))
        state = {"model": target[0].state_dict(), **target[1].state_dict()}
        dcp.load(state, checkpoint_id=folder / str(direction))
        target[0].load_state_dict(state.pop("model"))
        target[1].load_state_dict(state)
        for _, optimizer in pairs:
            for group in optimizer.param_groups:
                group["lr"] = 0.05
            optimizer.zero_grad()
        same_training(*pairs, loss_of, range(3, 5))


def check_views_that_were_moved_to_shared_memory(folder):
    """TorchRec keeps them, so its next checkpoint would have the rows as they were at the move."""
    model, _ = shard(lambda: Head(bags()), compat.sharders(), dict.fromkeys(ROWS, plans.row_wise()))
    state = model.state_dict()
    state["sparse.embedding_bags.a.weight"].local_shards()[0].tensor.share_memory_()
    for call in (model.state_dict, lambda: model.load_state_dict(state)):
        with pytest.raises(UsageError, match="shared memory"):
            call()


def check_conversion(folder):
    torch.manual_seed(0)
    for weighted in (False, True):
        pooling = PoolingType.SUM if weighted else PoolingType.MEAN
        collection = bags(device=CPU, weighted=weighted, b=dict(pooling=pooling))
        collection.embedding_bags["d"].requires_grad_(False)
        ours = compat.to_embedding_bags(collection)
        assert_same_bits(list(ours.state_dict().values()), list(collection.state_dict().values()))
        assert [handle.requires_grad for handle in ours.parameters()] == [True, True, True, False]
        for batch in (features(0, weighted), features(0, True), features(0, weighted, variable=True)):
            assert_near(ours(batch), collection(batch).values())
    fresh = compat.to_embedding_bags(bags(a=dict(weight_init_min=1.0, weight_init_max=2.0)), device="cpu")
    assert fresh.read("a", range(40)).min() >= 1
    custom = bags(b=dict(init_fn=torch.nn.init.ones_))
    assert compat.to_embedding_bags(custom, device="cpu").read("b", range(30)).eq(1).all()
    with pytest.raises(ConfigError, match="init_fn of 'b'"):
        compat.to_embedding_bags(custom)


def check_a_collective_on_a_view_of_a_store(folder):
    view = split(locations=[CACHING] * 2).split_embedding_weights()[1]
    with pytest.raises(UsageError, match="collective"):
        dist.broadcast(view, 0)
    dist.all_gather(copies := [torch.empty(7, 8) for _ in range(2)], view)
    assert_same_bits(copies, [view.clone()] * 2)


def check_torchrec_is_left_as_it_was(folder):
    copy.deepcopy(compat.sharders())
    for name in ("SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"):
        assert getattr(batched_embedding_kernel, name) is getattr(compat.theirs, name)


def main(rank, folder, checks):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    faulthandler.enable()
    dist.init_process_group("gloo", f"file://{folder}/meet", timedelta(seconds=60), world_size=2, rank=rank)
    for name in checks:
        globals()[name](folder)
        (folder / f"{name}-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
