"""What only a GPU has: synchronisation, graphs and streams. And, without one, that the kernels compile."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch

from embank import Batch, EmbeddingBags, Embeddings, Table, generate_vbe_metadata, optim
from embank.errors import IdError, UsageError
from embank.init import Normal
from embank.kernels.precisions import FP8, INT2, INT4, INT8
from tests.support.reference import (
    Model,
    assert_near,
    assert_same_bits,
    random_batch,
    run_python,
    tensors_of,
    train,
    weights_of,
)
from tests.support.serving import served
from tests.support.tables import mixed_tables, pooled_tables, sequence_tables


@pytest.mark.parametrize(
    "target",
    [
        "cuda 90 32",
        pytest.param("cuda 80 32", marks=pytest.mark.long),
        pytest.param("hip gfx942 64", marks=pytest.mark.long),
    ],
)
def test_kernels_compile(target):
    pytest.importorskip("triton")
    printed = run_python("from tests.kernels.compile_only import main; main()", *target.split(), TRITON_INTERPRET="0")
    kernels = [json.loads(line) for line in printed.splitlines()]
    names = {"prepare", "fill", "inspect_batch", "lookup", "weight_gradient", "find_runs", "adjust", "update"}
    names |= {"count_uses", "insert_positions", "find_leaders", "reserve_rows", "assign_rows", "end_step", "put_rows"}
    names |= {"reinitialize", "mark_initialized"}
    names |= {"sum_per_table", "probe", "admit", "resolve", "select", "move"}
    assert {kernel["name"] for kernel in kernels} == names
    assert not any(kernel.get("narrow_offsets") for kernel in kernels)
    for kernel in kernels if "cuda" in target else ():
        # For an A100, the assembler may spill one value to fit more warps.
        assert kernel["spilled"] <= (8 if "80" in target else 0) and not kernel["float_atomics"], kernel
        if kernel["precision"] == INT8:  # its rows lie on 4 bytes
            assert kernel["byte_loads"] == 0, kernel
        elif kernel["precision"] not in (INT4, INT2):
            assert kernel["wide_loads"] or kernel["name"] not in ("lookup", "update", "move"), kernel
        if kernel["name"] in ("probe", "resolve", "move"):  # a fetch must leave the model room on the GPU
            assert kernel["registers"] <= 64, kernel
    assert "hip" in target or {kernel["precision"] for kernel in kernels} >= {FP8, INT8, INT4, INT2}


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@pytest.mark.cuda
@pytest.mark.parametrize("tables", [pooled_tables, sequence_tables, mixed_tables])
def test_steps_never_wait_even_for_new_sizes(tables):
    kind = Embeddings if tables is sequence_tables else EmbeddingBags
    bags, twin = kind(tables(), device="cuda"), kind(tables())
    optimizer, features = optim.Adam(bags), len(bags.features)
    batches = [random_batch(twin, sizes, weighted=True, names=bags.features) for sizes in (5, 300, range(features))]
    if tables is pooled_tables:
        batches.append(random_batch(twin, [2, 3, 4], inverse=torch.randint(2, (3, 9))))
    batches = [batch.to("cuda") for batch in batches]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with no_waiting():
        for batch in batches:
            train(bags, optimizer, batch)
            scheduler.step()
        generate_vbe_metadata([[2, 1], [1, 3]], [4, 8], device="cuda")
    assert [int(state["step"]) for state in optimizer.state.values()] == [len(batches)] * len(bags.tables)


@pytest.mark.cuda
def test_accumulation_scaling_and_clipping_never_wait():
    model, scaler = Model("cuda"), torch.amp.GradScaler()
    optimizer = optim.Combined(torch.optim.Adam(model.parameters(), fused=True), optim.Adam(model))
    inputs, before = model.inputs(), weights_of(model.bags)

    def step():
        for _ in range(2):
            scaler.scale(model(inputs)).backward()
        scaler.unscale_(optimizer)
        optim.clip_grad_norm_(model, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step()
    with no_waiting():
        step()
    assert not torch.equal(weights_of(model.bags)["a"], before["a"])


@pytest.mark.cuda
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_graph_follows_batch_learning_rate_and_step_count(tensor_lr):
    bags = EmbeddingBags([Table("t", 50, 16, dtype=torch.bfloat16, init=Normal())], device="cuda", seed=0)
    eager = copy.deepcopy(bags)
    ours, theirs = (
        optim.Adam(bags, lr=torch.tensor(0.125, device="cuda") if tensor_lr else 0.125),
        optim.Adam(eager, lr=0.125),
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, theirs)]
    batch = Batch.from_dict({"t": torch.randint(50, (200, 3), device="cuda")})
    graph = capture(lambda: train(bags, ours, batch))
    train(eager, theirs, batch)
    for _ in range(4):
        batch.ids.random_(3)
        graph.replay()
        train(eager, theirs, batch)
        for scheduler in schedulers:
            scheduler.step()
    assert_same_bits(weights_of(bags), weights_of(eager))

    batch.ids[7] = 50
    graph.replay()
    with pytest.raises(IdError, match="id 50 at position 7"):
        bags.check()
    assert_same_bits(weights_of(bags), weights_of(eager))


@pytest.mark.cuda
def test_capture_needs_a_warm_up():
    bags = EmbeddingBags(pooled_tables(), device="cuda", seed=0)
    batch = random_batch(bags)
    with pytest.raises(UsageError, match="before capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        bags(batch)


@pytest.mark.cuda
def test_a_bad_id_surfaces_in_a_later_call():
    bags = EmbeddingBags(pooled_tables(), device="cuda", seed=0)
    optimizer, good = optim.SGD(bags, lr=1), random_batch(bags)
    bad = Batch(torch.full_like(good.ids, -5), good.offsets)
    train(bags, optimizer, good)
    before = weights_of(bags)
    torch.cuda._sleep(10**9)  # so that the host runs ahead
    with pytest.raises(IdError, match="earlier batch"):
        train(bags, optimizer, bad)
        train(bags, optimizer, good)
        torch.cuda.synchronize()
        bags(good)
    assert_same_bits(weights_of(bags), before)


@pytest.mark.cuda
def test_work_follows_the_current_stream():
    bags = EmbeddingBags(pooled_tables(), device="cuda", seed=0)
    plain, batch = copy.deepcopy(bags), random_batch(bags, 1000)
    optimizers, ids = [optim.Adam(module) for module in (bags, plain)], batch.ids.clone()
    for _ in range(2):
        train(plain, optimizers[1], batch)
    train(bags, optimizers[0], batch)
    batch.ids.fill_(-1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        batch.ids.copy_(ids)
        train(bags, optimizers[0], batch)
        batch.ids.fill_(-1)
    assert_same_bits(weights_of(bags), weights_of(plain))


@pytest.mark.cuda
def test_moving_between_devices_keeps_rows_and_state():
    moved, stays = EmbeddingBags(mixed_tables(), seed=0), EmbeddingBags(mixed_tables(), seed=0)
    optimizers, batch = [optim.Adam(bags, lr=0.1) for bags in (moved, stays)], random_batch(stays)
    for device in ("cpu", "cuda", "cpu"):
        train(moved.to(device), optimizers[0], batch.pin_memory().to(device, non_blocking=True))
        train(stays, optimizers[1], batch)
    for name, rows in weights_of(moved).items():
        assert_near(rows, weights_of(stays)[name])


@pytest.mark.cuda
def test_quantized_lookups_never_wait_and_follow_moves():
    bags = served(pruned=True)
    batch = random_batch(bags, 300, weighted=True, names=bags.features)
    expected, there = tensors_of(bags(batch)), batch.to("cuda")
    bags.cuda()
    with no_waiting():
        outputs = tensors_of(bags(there))
    for out, wanted in zip(outputs, expected, strict=True):
        assert_near(out, wanted)
    assert_same_bits(tensors_of(bags.cpu()(batch)), expected)
