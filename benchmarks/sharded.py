"""A step of sharded tables on two CPU ranks, beside TorchRec's DistributedModelParallel under the same plan.

It also checks the formula for the bytes that a step exchanges against Linux's count for the loopback interface.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import embank
from benchmarks.timing import Timing, geometric_mean, print_header, print_row, stepper, views
from benchmarks.workloads import Shape, per_table
from embank import Table
from embank.distributed import ShardedBags

RANKS, LR, EPS, TARGET = 2, 0.01, 1e-4, 2
SHAPES = [
    Shape("small batch", 26, 10_000, (16,), 128, 1),
    Shape("Criteo", 26, 200_000, (64,), 2048, 1),
    Shape("Criteo, uniform ids", 26, 200_000, (64,), 2048, 1, zipf=0),
    Shape("200 tables", 200, 20_000, (32,), 256, 5),
    Shape("bags of 20", 8, 1_000_000, (64,), 2048, 20),
    Shape("dim 128, uniform ids", 8, 500_000, (128,), 2048, 20, zipf=0),
    Shape("long bags", 4, 1_000_000, (32,), 512, 100),
    Shape("mixed dims", 24, 100_000, (4, 16, 32, 48, 128, 256), 1024, 5),
    Shape("weighted", 8, 500_000, (64,), 2048, 10, weighted=True),
]


def holders(shape, by_rows):
    """Whole tables go to the ranks in pairs, so that mixed dims are fairly spread."""
    return {f"t{n}": range(RANKS) if by_rows else (n + n // 6) % RANKS for n in range(shape.tables)}


def ours(shape, by_rows, **options):
    tables = [Table(f"t{n}", shape.rows, dim) for n, dim in enumerate(shape.table_dims)]
    bags = ShardedBags(tables, plan=holders(shape, by_rows), **options)
    return bags, embank.optim.RowwiseAdagrad(bags, lr=LR, eps=EPS)


class Holder(torch.nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, features):
        return self.bags(features)


def theirs(shape, by_rows, like):
    configs = [EmbeddingBagConfig(t.rows, t.dim, t.name, feature_names=[t.name]) for t in like.tables]
    bags = EmbeddingBagCollection(configs, is_weighted=shape.weighted, device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(
        {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR, "eps": EPS}
    )
    placed = {
        name: row_wise(compute_kernel="fused") if by_rows else table_wise(rank, compute_kernel="fused")
        for name, rank in holders(shape, by_rows).items()
    }
    plan = construct_module_sharding_plan(bags, placed, sharder, RANKS, RANKS, "cpu")
    model = DistributedModelParallel(Holder(bags), plan=ShardingPlan({"bags": plan}), sharders=[sharder])
    state = model.state_dict()
    for key, own in like.state_dict(prefix="bags.embedding_bags.").items():
        for shard in state[key].local_shards():
            shard.tensor.copy_(own.local)
    return model


def race(contenders, rounds=7, turn=0.15):
    """As `timing.race`, but all ranks must take the same number of steps. It gives the first rank's times."""
    times, counts = {name: [] for name in contenders}, {}
    for name, call in contenders.items():
        for _ in range(3):
            start = time.perf_counter()
            call()
        dist.broadcast(count := torch.tensor(2 + int(turn / (time.perf_counter() - start))), 0)
        counts[name] = int(count)
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            for _ in range(counts[name]):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: Timing.of(taken) for name, taken in times.items()}


def steps(shape, by_rows):
    """Each contender's step, once they have been seen to train alike."""
    batches = shape.batches(16 * RANKS)[dist.get_rank() :: RANKS]
    size = torch.Size([shape.batch, sum(shape.table_dims)])
    gradients = views(torch.randn(size.numel()), [size] * len(batches))
    (bags, optimizer), narrow = ours(shape, by_rows), ours(shape, by_rows, wire_dtype=torch.bfloat16)
    model, names = theirs(shape, by_rows, bags), list(bags.features)
    jagged = [(b.ids, b.offsets.diff().int(), b.weights) for b in batches]

    def peer(arrays):  # a KeyedJaggedTensor remembers what it has worked out, and a loader gives new ones
        return model(KeyedJaggedTensor(names, arrays[0], arrays[2], arrays[1], stride=shape.batch))

    # TorchRec leaves the features in the order of their ranks, and is not made to sort them.
    columns = dict(zip(names, torch.arange(size[1]).split(shape.table_dims), strict=True))
    order = torch.cat([columns[name] for name in peer(jagged[0]).keys()])  # noqa: SIM118 (it is no dict)
    calls = {
        "embank": stepper(bags, optimizer, batches, gradients),
        "bf16": stepper(*narrow, batches, gradients),
        "TorchRec": stepper(lambda arrays: peer(arrays).values(), None, jagged, [gradients[0][:, order]] * len(jagged)),
    }
    for call in [*calls.values()] * 2:
        call()
    with torch.no_grad():
        torch.testing.assert_close(bags(batches[0])[:, order], peer(jagged[0]).values(), rtol=1e-3, atol=1e-4)
    ahead = iter(embank.prefetching(cycle(batches), bags))
    return calls, stepper(lambda _: bags(next(ahead)), optimizer, batches, gradients), batches


def bytes_by_formula(shape, by_rows, batch):
    """What this rank's batch puts on the wire, there and back, as docs/many-machines.md gives it."""
    total = (RANKS - 1) * 8 * (5 + shape.tables)
    for where, dim, (ids, offsets, _) in zip(
        holders(shape, by_rows).values(), shape.table_dims, per_table(batch, shape.tables), strict=True
    ):
        ids, lengths = ids.numpy(), offsets.diff().numpy()
        bags = np.arange(len(lengths)).repeat(lengths)
        away = (ids * RANKS // shape.rows if by_rows else np.full(len(ids), where)) != dist.get_rank()
        alone = (lengths[bags] == 1) & (not shape.weighted)
        distinct = len(np.unique(ids[away & alone]))
        parcels, sent = distinct + len(np.unique(bags[away & ~alone])), distinct + (away & ~alone).sum()
        total += parcels * (4 + 2 * 4 * dim) + sent * (4 + 4 * shape.weighted)
    return total


def loopback_bytes(call, count):
    def received():
        dist.barrier()
        return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())

    before = received()
    for _ in range(count):
        call()
    return (received() - before) / count


def run(rank, folder, check):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    show, speed_ups = print_row if rank == 0 else lambda *_: None, []
    if rank == 0:
        times = "embank ms", "prefetching", "bf16 wire", "TorchRec ms", "speed-up"
        print_header("shape", "plan", *times, "MB by formula", "MB measured", "TorchRec MB")
    for shape in [replace(SHAPES[-1], rows=100, batch=8)] if check else SHAPES:
        for by_rows in (False, True):
            calls, prefetched, batches = steps(shape, by_rows)
            expected = torch.tensor(np.mean([bytes_by_formula(shape, by_rows, batch) for batch in batches]))
            dist.all_reduce(expected)
            moved = [float(expected), *(loopback_bytes(calls[name], len(batches)) for name in ("embank", "TorchRec"))]
            own, narrow, peer = race(calls, 1 if check else 7).values()
            (ahead,) = race({"prefetching": prefetched}, 1 if check else 5).values()
            speed_ups.append(peer.median / own.median)
            cells = own, ahead, narrow, peer, f"{speed_ups[-1]:.1f}x", *(f"{size / 1e6:.2f}" for size in moved)
            show(shape.name, "rows" if by_rows else "tables", *cells)
    if rank == 0:
        print(
            f"\nGeometric mean {geometric_mean(speed_ups):.1f}x, least {min(speed_ups):.1f}x; the target is {TARGET}x"
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only see that the results agree, on a tiny shape")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, parser.parse_args().check), RANKS)
