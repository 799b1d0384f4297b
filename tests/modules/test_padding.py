"""`Table(padding_id=)` against torch, and against the same batches with their padding taken out."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import embank
from embank import Batch, Cache, EmbeddingBags, QuantizedBags, Table, optim
from embank.errors import CheckpointError, ConfigError, IdError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host
from tests.support.reference import assert_near, assert_same_bits, tensors_of, train

FEATURES = {"sum": "sum", "mean": "mean", "each": None}
IDS = torch.tensor([[3, 0, 5], [0, 0, 0], [1, 2, 1], [0, 7, 0]])


def padded(padding_id=0, device="cpu", cache=None, out_of_range="raise", **options):
    """The second table has no padding, and the same ids."""
    tables = [
        Table("t", 9, 16, features=FEATURES, init=Normal(), padding_id=padding_id, **options),
        Table("other", 9, 16, pooling="mean", init=Normal()),
    ]
    return EmbeddingBags(tables, device=device, cache=cache, out_of_range=out_of_range, seed=0)


def batch_of(padding_id=0):
    return Batch.from_dict(dict.fromkeys(FEATURES, IDS.where(IDS != 0, padding_id)) | {"other": IDS})


def without_padding():
    return Batch.from_dict({key: [bag[bag != 0].tolist() for bag in IDS] for key in FEATURES} | {"other": IDS})


def assert_same_output(actual, unpadded):
    (pooled, each), (wanted, real) = tensors_of(actual), tensors_of(unpadded)
    assert_same_bits([pooled, each[IDS.flatten() != 0]], [wanted, real])
    assert not each[IDS.flatten() == 0].any()


@pytest.mark.parametrize("storage", [None, Host()], ids=["plain", "cached"])
def test_from_torch_trains_as_torch_does(device, storage):
    modules = {mode: nn.EmbeddingBag(9, 16, mode=mode, padding_idx=0) for mode in ("sum", "mean")}
    modules |= {name: nn.Embedding(9, 16, padding_idx=-9) for name in ("zero", "overwritten")}
    for name in ("sum", "mean", "overwritten"):
        nn.init.normal_(modules[name].weight)
    bags = EmbeddingBags.from_torch(modules, device=device)
    assert [table.padding_id for table in bags.tables] == [0, 0, 0, None]
    if storage:
        state, tables = bags.state_dict(), [replace(table, storage=storage) for table in bags.tables]
        bags = EmbeddingBags(tables, device=device, cache=Cache("1MiB"))
        bags.load_state_dict(state)
    weights, own_weights = (torch.linspace(1, 2, 12).view(4, 3).requires_grad_() for _ in range(2))
    batch = Batch.from_dict(dict.fromkeys(modules, IDS), {"sum": own_weights}).to(device)
    found = bags.split(bags(batch), batch)
    for name, module in modules.items():
        wanted = module(IDS, per_sample_weights=weights) if name == "sum" else module(IDS)
        assert_near(found[name], wanted.view(-1, 16))
        (wanted - 1).square().sum().backward()
    sum((out - 1).square().sum() for out in found.values()).backward()
    assert_near(own_weights.grad, weights.grad)
    assert all(0 not in gradient.indices() for gradient in bags.gradients().values())
    optim.SGD(bags, lr=0.1).step()
    for name, module in modules.items():
        assert_near(bags.state_dict()[f"{name}.weight"][:], module.weight - 0.1 * module.weight.grad)


@pytest.mark.long_in_interpreter
@pytest.mark.parametrize(
    ("padding_id", "options"),
    [
        (-1, {}),
        (9, {"out_of_range": "skip"}),
        (0, {"storage": Disk, "cache": Cache("1MiB")}),
        (-(2**63), {"ids": Hashed()}),
        (0, {"ids": Dynamic(), "storage": Host(), "cache": Cache("1MiB")}),
        (-1, {"ids": Dynamic(evict="lfu")}),
        (8, {"ids": Pruned(20)}),
        (-2, {"ids": Pruned(20)}),
    ],
)
def test_it_is_as_if_the_padding_were_not_there(device, tmp_path, padding_id, options):
    bags, twin = (
        padded(one, device, **options | ({"storage": Disk(tmp_path / str(one))} if Disk in options.values() else {}))
        for one in (padding_id, None)
    )
    optimizers = [optim.Adam(one, lr=0.1, weight_decay=0.1) for one in (bags, twin)]
    batch, short = batch_of(padding_id).to(device), without_padding().to(device)
    for _ in range(2):
        bags.prefetch(batch)
        train(bags, optimizers[0], batch)
        train(twin, optimizers[1], short)
    with torch.no_grad():
        assert_same_output(bags(batch), twin(short))
    assert_same_bits(*(one.state_dict()["t.weight"][:] for one in (bags, twin)))
    assert bags.id_stats() == twin.id_stats() and not any(bags.skipped_ids().values())
    assert bags.rows_of("t", [padding_id, 3]).tolist() == [-1, int(twin.rows_of("t", [3]))]
    assert bags.read("t", [3, padding_id]).any(1).tolist() == [True, False]
    assert not bags.id_stats() or padding_id not in bags.ids_of("t")
    with pytest.raises(IdError, match="position 1 is the padding id"):
        bags.write("t", [3, padding_id], torch.zeros(2, 16))


def test_other_ids_outside_the_table_are_still_bad(device):
    bags = padded(-1, device)
    for feature, bad in ("mean", -3), ("other", -1):
        ids = {**{key: [[-1, 2]] for key in FEATURES}, "other": [[1]], feature: [[1, bad]]}
        with pytest.raises(IdError, match=f"'{feature}': id {bad} at"):
            bags(Batch.from_dict(ids).to(device))
            bags.check()
    with pytest.raises(IdError, match="id -3 at position 1"):
        bags.read("t", [-1, -3])


def test_what_is_refused():
    for bad in (1.0, True, "0", 2**63):
        with pytest.raises(ConfigError, match="padding_id"):
            Table("t", 9, 16, padding_id=bad)
    modules = [nn.EmbeddingBag(9, 16, padding_idx=0), nn.EmbeddingBag(9, 16)]
    modules[1].weight = modules[0].weight
    with pytest.raises(ConfigError, match="not its padding"):
        EmbeddingBags.from_torch(modules)
    with pytest.raises(ConfigError, match="padding id"):
        embank.quantize(padded(), "fp32").fbgemm_weights()


@pytest.mark.parametrize("ids", [None, Hashed(), Pruned(20)], ids=["plain", "hashed", "pruned"])
def test_every_saved_and_served_form_keeps_it(tmp_path, ids):
    bags, wanted = padded(ids=ids).eval(), padded(None, ids=ids).eval()(without_padding())
    embank.save(tmp_path / "checkpoint", bags)
    embank.load(tmp_path / "checkpoint", padded(ids=ids))
    with pytest.raises(CheckpointError, match="padding_id=0 in the checkpoint"):
        embank.load(tmp_path / "checkpoint", padded(None, ids=ids))
    embank.quantize(bags, "fp32").save(tmp_path / "quantized")
    embank.serving.quantizing.quantize_checkpoint(tmp_path / "checkpoint", tmp_path / "converted", "fp32", {}, None)
    with embank.Publisher(bags, tmp_path / "log", precision="fp32") as publisher:
        publisher.flush()
    with embank.Replica(tmp_path / "log") as replica:
        for served in (replica, *(QuantizedBags.open(tmp_path / name) for name in ("quantized", "converted"))):
            assert_same_output(served(batch_of()), wanted)
            assert not served.read("t", [0]).any()
    # Earlier releases would pass the padding over, so they must refuse these.
    versions = [json.loads((tmp_path / n / "embank.json").read_text())["version"] for n in ("checkpoint", "quantized")]
    assert versions[0] > 3 and versions[1] > 1


class Tower(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, ids, other):
        return self.bags(Batch.from_dict(dict.fromkeys(FEATURES, ids) | {"other": other}))


@pytest.mark.long
def test_compiled_and_exported_programs_keep_it():
    bags, twin, ids = padded(-1), padded(None), IDS.where(IDS != 0, -1)
    compiled = torch.compile(Tower(bags), fullgraph=True, backend="aot_eager")
    sum((out - 1).square().sum() for out in tensors_of(compiled(ids, IDS))).backward()
    optim.SGD(bags, lr=0.1).step()
    train(twin, optim.SGD(twin, lr=0.1), without_padding())
    for module in (bags, embank.quantize(bags, "fp32")):
        assert_same_output(torch.export.export(Tower(module), (ids, IDS)).module()(ids, IDS), twin(without_padding()))
