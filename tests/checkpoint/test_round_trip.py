import copy
import cProfile
import json
import os
import pstats
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.checkpoint import open_tables, read_extra
from embank.ids import Dynamic, Hashed, Pruned
from embank.stores import Disk
from tests.support.checkpoints import (
    Model,
    assert_same,
    file_of,
    rewrite_manifest,
    snapshot,
    train,
    trained,
)
from tests.support.reference import random_batch, run_python
from tests.support.reference import train as step

LARGE = 200_003  # rows that fill several blocks, and part of one more


@pytest.mark.long
def test_a_new_process_with_another_seed_continues_bit_for_bit(tmp_path):
    model, optimizer = trained(steps=0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 13], 0.5)
    train(model, optimizer, 10, scheduler)
    embank.save(tmp_path / "10", model, optimizer, {"scheduler": scheduler.state_dict(), "rng": torch.get_rng_state()})
    train(model, optimizer, 10, scheduler)
    code = """
        import sys, torch, embank
        assert "torch._dynamo" not in sys.modules
        from tests.support.checkpoints import train, trained
        model, optimizer = trained(seed=7, steps=0)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
        extra = embank.load(sys.argv[1], model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        torch.set_rng_state(extra["rng"])
        train(model, optimizer, 10, scheduler)
        import atexit
        atexit.register(embank.save, sys.argv[2], model, optimizer, torch.arange(1e6))
    """
    run_python(code, tmp_path / "10", tmp_path / "20")
    resumed = trained(seed=9)
    assert_same(embank.load(tmp_path / "20", *resumed), torch.arange(1e6))
    assert_same(snapshot(*resumed), snapshot(model, optimizer))


@pytest.mark.native
def test_a_used_model_rolls_back_and_repeats_itself(tmp_path, device):
    model, optimizer = trained(device=device, rows=LARGE)
    embank.save(tmp_path, model, optimizer, torch.get_rng_state())
    train(model, optimizer, 3)
    expected = snapshot(model.bags)
    model().backward()
    torch.set_rng_state(embank.load(tmp_path, model, optimizer))
    assert model.bags.gradients() == {}
    optimizer.zero_grad()
    train(model, optimizer, 3)
    assert_same(snapshot(model.bags), expected)


@pytest.mark.native
def test_checkpoints_cross_devices(tmp_path, device):
    for source, target in (device, "cpu"), ("cpu", device):
        saved, loaded = trained(0, device=source, rows=LARGE), trained(1, device=target, rows=LARGE)
        with torch.inference_mode():
            embank.save(tmp_path, *saved, extra=torch.ones(2, device=source))
        assert embank.load(tmp_path, *loaded).is_cpu
        assert_same(snapshot(*loaded), snapshot(*saved))
        train(*loaded, 1)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW", "RowwiseAdam", "Lamb", "Lars", "Ftrl"])
def test_table_optimizers(tmp_path, name):
    saved, loaded = (EmbeddingBags([Table("a", 9, 5, dtype=torch.bfloat16)], seed=seed) for seed in (2**70, 1))
    optimizers = [getattr(optim, name)(bags, lr=lr) for bags, lr in [(saved, 0.1), (loaded, 0.5)]]
    batch = random_batch(saved)
    step(saved, optimizers[0], batch)
    embank.save(tmp_path, saved, optimizers[0])
    assert embank.load(tmp_path, loaded, optimizers[1]) is None
    for bags, optimizer in zip((saved, loaded), optimizers, strict=True):
        step(bags, optimizer, batch)
    assert_same(snapshot(loaded, optimizers[1]), snapshot(saved, optimizers[0]))


def test_saved_options_may_add_state(tmp_path):
    saved, loaded = (EmbeddingBags([Table("a", 9, 5)]) for _ in range(2))
    with_maximum, without = optim.Adam(saved, lr=0.1, amsgrad=True), optim.Adam(loaded, lr=0.1)
    step(saved, with_maximum, random_batch(saved))
    embank.save(tmp_path, saved, with_maximum)
    embank.load(tmp_path, loaded, without)
    torch.testing.assert_close(without.state_dict()["state"], with_maximum.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.NAdam, torch.optim.LBFGS])
def test_a_model_without_tables(tmp_path, kind):
    saved, loaded = nn.Linear(3, 1), nn.Linear(3, 1)
    optimizers = [kind(model.parameters(), lr=torch.tensor(lr)) for model, lr in [(saved, 0.1), (loaded, 0.5)]]
    optimizers[0].step(lambda: ((loss := saved(torch.ones(3)).square()).backward(), loss.detach())[1])
    embank.save(tmp_path, saved, optimizers[0])
    embank.load(tmp_path, loaded, optimizers[1])
    assert_same(snapshot(loaded, optimizers[1]), snapshot(saved, optimizers[0]))


def test_odd_dense_tensors(tmp_path):
    def build(lazy):
        model = nn.Sequential(nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), lazy)
        model.register_buffer("phase", torch.randn(2, dtype=torch.complex128))
        model.register_buffer("mask", torch.rand(3) > 0.5)
        model.register_buffer("none", torch.ones(0, 2))
        return model

    saved, loaded = build(nn.Linear(5, 2)), build(nn.LazyLinear(2))
    embank.save(tmp_path, saved)
    embank.load(tmp_path, loaded)
    assert_same(snapshot(loaded), snapshot(saved))
    assert all(model.mask.untyped_storage().resizable() for model in (saved, loaded))


@pytest.mark.long
def test_wrappers_interchange_with_the_bare_model(tmp_path):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        (model, optimizer), (other, other_optimizer) = trained(0), trained(1)
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(other))
        other.first, other.more = torch.compile(other.first), torch.compile(other.more)
        embank.save(tmp_path / "bare", model, optimizer)
        embank.load(tmp_path / "bare", wrapped, other_optimizer)
        embank.save(tmp_path / "wrapped", wrapped, other_optimizer)
    finally:
        torch.distributed.destroy_process_group()
    embank.load(tmp_path / "wrapped", *(last := trained(2)))
    assert_same(snapshot(*last), snapshot(model, optimizer))


def test_serving_needs_only_the_models_files(tmp_path):
    model, optimizer = trained()
    embank.save(tmp_path, model, optimizer, "note")
    file_of(tmp_path, "optimizer").unlink()
    with torch.inference_mode():
        served = Model(seed=1)
        assert embank.load(tmp_path, served) == "note"
    assert_same(snapshot(served), snapshot(model))
    file_of(tmp_path, "model").unlink()
    assert read_extra(str(tmp_path)) == "note"


def test_the_files_are_safetensors_with_the_documented_checksums(tmp_path):
    model, optimizer = trained(rows=LARGE)
    embank.save(tmp_path, model, optimizer, {"__metadata__": torch.ones(1), "\ud800é": b"x", "z": torch.ones(1) * 1j})
    first_line, _, rest = (tmp_path / "embank.json").read_bytes().partition(b"\n")
    manifest = json.loads(first_line + rest)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(rest)
    for file in manifest["files"].values():
        for name, tensor in load_file(tmp_path / file["name"]).items():
            data = tensor.flatten().view(torch.uint8).numpy()
            digests = [xxhash.xxh3_64_digest(data[at : at + 2**20]) for at in range(0, len(data), 2**20)]
            assert file["tensors"][name]["checksum"] == xxhash.xxh3_64_hexdigest(b"".join(digests))
    expected = model.state_dict()
    del expected["_extra_state"], expected["second.weight"]  # a tied weight is stored once
    torch.testing.assert_close(load_file(file_of(tmp_path, "model")), dict(expected), rtol=0, atol=0)


def test_without_posix_calls(tmp_path, monkeypatch):
    for name in ("preadv", "posix_fadvise", "O_DIRECTORY"):
        monkeypatch.delattr(os, name, raising=False)
    saved, loaded = trained(0, rows=LARGE), trained(1, rows=LARGE)
    embank.save(tmp_path, *saved)
    embank.load(tmp_path, *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))


def test_other_random_numbers_are_warned_of(tmp_path):
    embank.save(tmp_path, model := Model())
    rewrite_manifest(tmp_path, lambda fields: fields["modules"]["bags"].update(noise=0))
    with pytest.warns(UserWarning, match="version 0 of embank's random numbers"):
        embank.load(tmp_path, copy.deepcopy(model))


def test_version_1_still_opens():
    """The folder was written by embank 0.1.0. Never write it again: every release must open it as it is."""
    model = nn.Sequential(EmbeddingBags([Table("a", 3, 2, dtype=torch.float16)]), nn.Linear(2, 1))
    optimizer = optim.Combined(optim.Adagrad(model, lr=1), torch.optim.SGD(optim.dense_parameters(model)))
    extra = embank.load(Path(__file__).parent / "version_1", model, optimizer)
    assert_same(extra, {"step": 1, 2: (float("inf"), b"x", 2**64, torch.arange(2))})
    assert model[0].read("a", [0, 1, 2]).tolist() == [[0, 1], [1.5, 2.5], [4, 5]]
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
    tables, dense = (part["state"][0] for part in optimizer.state_dict()["optimizers"])
    assert (tables["step"], tables["sum"].tolist()) == (1, [[0, 0], [1, 1], [0, 0]])
    assert dense["momentum_buffer"].tolist() == [[2, 3]]
    assert model(Batch.from_dict({"a": [[2]]})).item() == 3


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak RSS")
def test_memory_stays_bounded(tmp_path):
    def status(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10

    model = nn.Sequential(EmbeddingBags([Table("a", 2**19, 64)]), nn.Embedding(2**19, 64))  # 128 MiB each
    optimizer = optim.Adagrad(model, lr=0.1, initial_accumulator_value=0.1)
    for call in (embank.save, embank.load):
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS:")
        call(tmp_path, model, optimizer)
        assert status("VmHWM:") - before < 48 << 20
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize("stored", [False, True])
def test_a_save_beside_a_training_thread_is_of_one_step(tmp_path, stored):
    def build(folder):
        storage = Disk(tmp_path / folder) if stored else None
        tables = [Table(name, 20_000, 16, init=embank.init.Constant(), storage=storage) for name in "ab"]
        model = nn.ModuleDict({"bags": EmbeddingBags(tables), "head": nn.Linear(1, 1, bias=False)})
        nn.init.zeros_(model.head.weight)
        return model

    model, batch, done = build("trained"), Batch.from_dict({"a": [0, 19_999], "b": [0, 19_999]}), threading.Event()
    optimizer = optim.Combined(optim.SGD(model, lr=1), torch.optim.SGD(optim.dense_parameters(model), lr=1))

    def keep_training():
        while not done.is_set():
            (model.bags(batch).sum() + model.head.weight.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()

    steps, loaded = set(), build("loaded")
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            while len(steps) < 4 and not training.done():
                embank.save(tmp_path / "saved", model)
                embank.load(tmp_path / "saved", loaded)
                (value,) = torch.cat([loaded.bags(batch).flatten(), loaded.head.weight[0]]).unique().tolist()
                steps.add(value)
        finally:
            done.set()
    training.result()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("ids", [Hashed(), Pruned(1000), Dynamic()])
def test_open_tables_finds_the_rows_of_ids(tmp_path, ids, stored):
    bags = EmbeddingBags([Table("t", 20, 4, ids=ids, storage=Disk(tmp_path / "store") if stored else None)])
    step(bags, optim.SGD(bags, lr=1), Batch.from_dict({"t": [900, 7, 3]}))
    embank.save(tmp_path / "saved", bags)
    wanted = torch.tensor([[3, 900], [555, 7], [3, 0]])
    with open_tables(tmp_path / "saved") as saved:
        assert torch.equal(saved.weights("t.weight")[wanted], bags.read("t", wanted.flatten()).view(3, 2, 4))
        assert saved.weights("t.weight")[[]].shape == (0, 4)
        for rows in saved.weights("t.weight")[:], saved.rows("t.weight")[torch.arange(20)]:
            assert torch.equal(rows, bags.state_dict()["t.weight"][:])


def test_the_work_of_a_save_grows_no_faster_than_the_id_maps_in_a_store(tmp_path):
    def calls(count):
        store = Disk(tmp_path / str(count))
        bags = EmbeddingBags([Table(f"t{n}", 10, 4, ids=Dynamic(), storage=store) for n in range(count)])
        with cProfile.Profile() as profile:
            embank.save(tmp_path / f"saved {count}", bags)
        return pstats.Stats(profile).total_calls

    calls(1)  # which imports and compiles
    assert calls(80) < 2.2 * calls(40)
