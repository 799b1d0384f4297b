"""Sharded tables on a real GPU: two ranks that share it through gloo, and NCCL, which takes one rank a device."""

import pytest
import torch
import torch.distributed as dist

import embank
from embank import Cache, Publisher, Replica, optim
from embank.stores import Host
from tests.support.ranks import run
from tests.support.reference import assert_same_bits, random_batch, weights_of
from tests.support.sharding import assert_same_rows, compare_steps, of_every_pooling, plans, tables, train_both, twins


def whole_job(group, backend, device, path):
    if backend == "nccl":
        group = dist.new_group([dist.get_rank()], backend="nccl", use_local_synchronization=True)
    everyone = range(group.size())
    compare_steps(group, of_every_pooling(), {"b": everyone, "d": 0, "e": everyone}, steps=4, device=device)
    compare_steps(group, tables(), plans(group)[2], 1, torch.bfloat16, wire_dtype=torch.bfloat16, device=device)

    sharded, single = twins(group, tables(storage=Host()), plans(group)[1], Cache("64KiB"), device=device)
    optimizers = [optim.Adagrad(bags, lr=0.1, initial_accumulator_value=1) for bags in (sharded, single)]
    steps = [[random_batch(single).to("cpu") for _ in everyone] for _ in range(4)]
    with Publisher(sharded, path / "log"):
        for _, batches in embank.prefetching([(step[group.rank()], lambda s=step: s) for step in steps], sharded):
            train_both(group, sharded, single, [], batches())
            for bags, optimizer in zip((sharded, single), optimizers, strict=True):
                optim.clip_grad_norm_(bags, 0.5)
                optimizer.step()
    assert_same_rows(sharded, single)

    embank.save(path / "run", sharded, optimizers[0])
    embank.load(path / "run", single, optimizers[1])
    with Replica(path / "log", device=device) as replica:
        for one in (single, replica):
            assert_same_bits(weights_of(one), weights_of(sharded))


@pytest.mark.parametrize(
    ("size", "backend", "place"),
    [
        (2, "gloo", "cpu"),  # which keeps this test right where there is no GPU
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.cuda),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_a_whole_job(tmp_path, size, backend, place):
    run(size, whole_job, backend=backend, device=place, path=tmp_path)
