"""A whole DLRM training step, fed by a `DataLoader` with a worker, and the share of it that the tables take.

python -m benchmarks.dlrm [--check]   # --check compares the losses at a small size, and times nothing

All contenders have TorchRec's dense layers. The tables' share is what a step saves if their output is a constant.
"""

import argparse
import logging
import tempfile
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.utils.data import DataLoader
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM

from benchmarks.timing import Timing, print_header, print_row
from benchmarks.workloads import Shape
from embank import Batch, optim
from embank.compat.torchrec import sharders

SHAPES = [
    Shape("26 tables, one id", 26, 200_000, (64,), 2048, 1),
    Shape("8 tables, bags of 20", 8, 500_000, (128,), 2048, 20),
]
FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01, "eps": 1e-4}


def new_dlrm(shape):
    torch.manual_seed(0)
    names, dim = [f"t{n}" for n in range(shape.tables)], shape.dims[0]
    configs = [EmbeddingBagConfig(shape.rows, dim, name, feature_names=[name]) for name in names]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    return DLRM(tables, 13, [256, 128, dim], [256, 128, 1], torch.device("cpu")), names


def trainer(model, look_up, table_optimizer=None):
    """A step that returns its loss. `look_up` gives the pooled vectors as (samples, tables, dim)."""
    dense = torch.optim.SGD([*model.dense_arch.parameters(), *model.over_arch.parameters()], lr=0.01)

    def step(features, ids, offsets, labels):
        logits = model.over_arch(model.inter_arch(model.dense_arch(features), look_up(ids, offsets)))
        (loss := torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)).backward()
        for optimizer in filter(None, (dense, table_optimizer)):
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def under_torchrec(shape, kernels, weights):
    model, names = new_dlrm(shape)
    constraints = {name: ParameterConstraints(["table_wise"]) for name in names}
    plan = EmbeddingShardingPlanner(Topology(1, "cpu"), constraints=constraints).plan(model, kernels)
    DistributedModelParallel(model, plan=plan, sharders=kernels, init_data_parallel=False)
    for sharded, rows in zip(model.sparse_arch.embedding_bag_collection.state_dict().values(), weights, strict=True):
        sharded.local_tensor().copy_(rows)
    return trainer(model, lambda ids, offsets: model.sparse_arch(KeyedJaggedTensor(names, ids, lengths=offsets.diff())))


def contenders(shape):
    bags, size = shape.module(), (shape.batch, shape.tables, shape.dims[0])
    weights, constant = list(bags.state_dict().values()), torch.zeros(size)
    optimizer = optim.RowwiseAdagrad(bags, lr=FUSED["learning_rate"], eps=FUSED["eps"])
    return {
        "embank": trainer(new_dlrm(shape)[0], lambda *arrays: bags(Batch(*arrays)).view(size), optimizer),
        "TorchRec on embank": under_torchrec(shape, sharders(FUSED), weights),
        "TorchRec on FBGEMM": under_torchrec(shape, [EmbeddingBagCollectionSharder(FUSED)], weights),
        "no tables": trainer(new_dlrm(shape)[0], lambda *_: constant.detach().requires_grad_()),
    }


def measure(shape, epochs, steps):
    """Each epoch forks a new worker, so the times include what a fork does to the tables' pages."""
    features, labels = torch.randn(shape.batch, 13), torch.randint(2, (shape.batch, 1)).float()
    items = [(features, batch.ids, batch.offsets, labels) for batch in shape.batches(steps)]
    trainers, loader = contenders(shape), DataLoader(items, batch_size=None, num_workers=1)
    losses = [[step(*item) for item in items[:3]] for step in trainers.values()]
    for other in losses[1:-1]:
        np.testing.assert_allclose(other, losses[0], rtol=1e-3)
    times = {name: [] for name in trainers}
    for _ in range(epochs):
        for name, step in trainers.items():
            start = time.perf_counter()
            for item in loader:
                step(*item)
                times[name].append(-start + (start := time.perf_counter()))
    return {name: Timing.of(taken) for name, taken in times.items() if taken}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=0, world_size=1)
        if parser.parse_args().check:
            measure(replace(SHAPES[0], tables=3, rows=100, batch=8), epochs=0, steps=3)
            print("the results agree")
        else:
            print_header("shape", "model", "step ms", "the tables' share")
            for shape in SHAPES:
                taken = measure(shape, epochs=2, steps=40)
                for name, timing in taken.items():
                    print_row(shape.name, name, timing, f"{1 - taken['no tables'].median / timing.median:.0%}")
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
