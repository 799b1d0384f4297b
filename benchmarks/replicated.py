"""A training step under DistributedDataParallel on two ranks: a replicated table against torch's own."""

import argparse
import copy
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import embank
from benchmarks.timing import Timing, print_header, print_row

RANKS, DIM, SAMPLES, LENGTH, LR = 2, 64, 2048, 10, 0.1


def contenders(rows):
    """A step and a weight for each, from the same first values."""
    torch.manual_seed(0)
    dense = nn.Sequential(nn.EmbeddingBag(rows, DIM, mode="sum"), nn.Linear(DIM, 1))
    sparse, converted = copy.deepcopy(dense), embank.convert(copy.deepcopy(dense), min_size=0)
    sparse[0].sparse = True
    for name, model in {"embank": converted, "torch, sparse": sparse, "torch, dense": dense}.items():
        wrapped = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(embank.optim.dense_parameters(model), lr=LR)
        if model is converted:
            optimizer = embank.optim.Combined(optimizer, embank.optim.SGD(model, lr=LR))

        def step(ids, wrapped=wrapped, optimizer=optimizer):
            wrapped(ids).square().mean().mul(0.01).backward()
            optimizer.step()
            optimizer.zero_grad()

        yield name, step, model[0].weight


def measure(rows, rounds):
    """The ranks must take equally many steps, so turns go by count and not by time."""
    names, steps, weights = zip(*contenders(rows), strict=True)
    torch.manual_seed(dist.get_rank())
    batches, seconds = torch.randint(rows, (4, SAMPLES, LENGTH)), {name: [] for name in names}
    for step in steps:
        step(batches[0])
    for weight in weights[:-1]:
        torch.testing.assert_close(weight.detach(), weights[-1].detach(), rtol=1e-6, atol=1e-6)
    for _ in range(rounds):
        for name, step in zip(names, steps, strict=True):
            for ids in batches:
                dist.barrier()
                start = time.perf_counter()
                step(ids)
                seconds[name].append(time.perf_counter() - start)
    return {name: Timing.of(taken) for name, taken in seconds.items()}


def run(rank, folder, quick):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    results = {rows: measure(rows, 1 if quick else 5) for rows in ([1000, 50_000] if quick else [1000, 1_000_000])}
    if rank == 0:
        print(f"Milliseconds a step. Each of {RANKS} ranks has {SAMPLES:,} bags of {LENGTH} ids, of dim {DIM}.")
        print_header("Rows", *results[1000])
        for rows, timings in results.items():
            print_row(f"{rows:,}", *timings.values())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it works")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, parser.parse_args().quick), RANKS)
