"""A change in place to a tensor of a state dict reaches everything that depends on it, or is refused."""

import copy
import io
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import embank
from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import UsageError
from embank.ids import Dynamic, Pruned
from embank.stores import Disk, Host
from tests.support.reference import ROOT, assert_same_bits

IDS = list(range(40))
MAPS = {"dynamic": Dynamic(), "pruned": Pruned(40, interval=1)}


def trained(ids, device="cpu", kind=None, storage=None):
    """Each step subtracts 1 from the rows of its ids."""
    cache = Cache("1MiB") if storage else None
    bags = EmbeddingBags([Table("t", 8, 4, ids=MAPS.get(kind), storage=storage)], device=device, cache=cache, seed=0)
    optimizer = optim.SGD(bags, lr=1)
    step(bags, optimizer, ids)
    return bags, optimizer


def step(bags, optimizer, ids):
    bags(Batch.from_dict({"t": ids}).to(bags.device)).sum().backward()
    optimizer.step()


def looked_up(bags, ids=IDS):
    with torch.no_grad():
        return bags(Batch.from_dict({"t": ids}).to(bags.device)).cpu()


def check_load_in_place(tmp_path, device, kind):
    (saved, saved_optimizer), (bags, optimizer) = (trained(ids, device, kind) for ids in ([30, 9, 17], [9, 21]))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    bags(Batch.from_dict({"t": [21]}).to(device)).sum().backward()  # a gradient for a row that gets another id
    dcp.load(bags.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert bags.ids_of("t").tolist() == saved.ids_of("t").tolist()
    step(bags, optimizer, [5, 30]), step(saved, saved_optimizer, [5, 30])
    assert_same_bits(looked_up(bags), looked_up(saved))
    assert_same_bits(dict(bags.state_dict()), dict(saved.state_dict()))


@pytest.mark.long_in_interpreter
def test_torchs_checkpoint_loads_a_dynamic_table_in_place(tmp_path, device):
    check_load_in_place(tmp_path, device, "dynamic")


def test_torchs_checkpoint_loads_a_pruned_table_in_place(tmp_path):
    check_load_in_place(tmp_path, "cpu", "pruned")


@pytest.mark.parametrize("kind", MAPS)
def test_torchs_checkpoint_loads_a_served_id_map_in_place(tmp_path, kind):
    saved, served = (embank.quantize(trained(ids, "cpu", kind)[0], "int8") for ids in ([30, 9, 17], [9, 21]))
    looked_up(served)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(state := served.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_same_bits(looked_up(served), looked_up(saved))
    with pytest.raises(UsageError, match="load_state_dict"):
        [*state.values()][-1].zero_()


def collective(name, tensor, values):
    """As torch.distributed's function of that name writes to a tensor."""

    def write(tensor):
        tensor.copy_(values)

    write.__name__ = name
    torch.overrides.handle_torch_function(write, (tensor,), tensor)


def test_a_broadcast_into_a_state_dict_brings_the_id_map_along_and_a_sum_is_refused():
    (source, _), (bags, _) = (trained(ids, "cpu", "dynamic") for ids in ([30, 9, 17], [9, 21]))
    for tensor, values in zip(bags.state_dict().values(), copy.deepcopy(source.state_dict()).values(), strict=True):
        collective("broadcast", tensor, values)
    assert_same_bits(looked_up(bags), looked_up(source))
    with pytest.raises(UsageError, match="load_state_dict"):
        collective("all_reduce", bags.state_dict()["t.weight"], torch.zeros(8, 4))


def test_a_parameter_over_a_state_dicts_tensor_is_copied_as_a_parameter():
    embedding = torch.nn.Embedding.from_pretrained(trained([3], "cpu", "dynamic")[0].state_dict()["t.weight"])
    assert type(copy.deepcopy(embedding).weight) is torch.nn.Parameter


AVERAGES = [
    lambda mean, new: mean.lerp_(new, 0.5),
    lambda mean, new: mean.mul_(0.5).add_(new, alpha=0.5),
    lambda mean, new: mean.data.copy_((mean + new) / 2),
    lambda mean, new: torch.lerp(mean, new, 0.5, out=mean),
    lambda mean, new: torch._foreach_lerp_([mean], [new], 0.5),
    lambda mean, new: mean.__setitem__(slice(None), (mean + new) / 2),
]


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("storage", [None, Host()])
def test_rows_of_different_ids_are_not_averaged(kind, storage):
    mean, new = (trained(ids, "cpu", kind, storage)[0] for ids in ([30, 9, 17], [9, 21]))
    before = looked_up(mean)
    for average in AVERAGES:
        with pytest.raises(UsageError, match="in place"):
            average(mean.state_dict()["t.weight"][:], new.state_dict()["t.weight"][:])
    with pytest.raises(UsageError, match="in place"):
        copy.deepcopy(mean.state_dict())["t.weight"].lerp_(new.state_dict()["t.weight"][:], 0.5)
    for key, value in list(mean.state_dict().items())[1:]:
        with pytest.raises(UsageError, match="load_state_dict"):
            value.copy_(new.state_dict()[key])
    assert_same_bits(looked_up(mean), before)
    torch.save(new.state_dict(), file := io.BytesIO())
    mean.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(looked_up(mean), looked_up(new))


@pytest.mark.parametrize("storage", [None, Host()])
def test_whole_tables_of_different_ids_are_not_averaged_out_of_place_but_can_be_read(storage):
    one, other = (trained(ids, "cpu", "dynamic", storage)[0].state_dict()["t.weight"][:] for ids in ([30, 9], [9, 21]))
    for mean in one, one.clone():
        for average in (
            lambda a, b: (a + b) / 2,
            lambda a, b: 0.9 * a + 0.1 * b,
            lambda a, b: a + 0.1 * (b - a),
            lambda a, b: sum([a, b]),
            lambda a, b: a.lerp(b, 0.5),
            lambda a, b: torch.stack([a, b]).mean(0),
        ):
            with pytest.raises(UsageError, match="cannot be averaged"):
                average(mean, other)
    total = torch.ones(2, 4)
    total += one[:2]
    assert_same_bits(total, one[:2].clone() + 1)
    assert_same_bits((one * 2).add_(1).clone(), one.clone() * 2 + 1)


@pytest.mark.parametrize("kind", MAPS)
def test_the_manuals_average_goes_by_id(kind):
    mean, new = (trained(ids, "cpu", kind)[0] for ids in ([30, 9, 9, 17], [21, 9]))
    old, latest = looked_up(mean), looked_up(new)
    is_shared = ((mean.rows_of("t", IDS) >= 0) & (new.rows_of("t", IDS) >= 0))[:, None]
    exec(re.search(r"import copy.*?(?=```)", (ROOT / "docs/training.md").read_text(), re.DOTALL)[0], manual := {})
    manual["average"](mean, new, "t", 0.75)
    torch.testing.assert_close(looked_up(mean), torch.where(is_shared, 0.75 * old + 0.25 * latest, latest))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_slice_of_a_stored_column_acts_as_a_tensors_does(tmp_path, mode):
    (stored, _), (plain, _) = trained([1, 2], storage=Disk(tmp_path)), trained([1, 2])
    for bags in (stored, plain):
        with mode():
            column = bags.state_dict()["t.weight"]
            column[:].add_(1)
            column[2:5][1].mul_(2).data.neg_()
            column[3:] += 4
            column[7][1:3] = 9
            column[[0, 1]].zero_(), column[:].clone().zero_()  # copies
    assert_same_bits(looked_up(stored, IDS[:8]), looked_up(plain, IDS[:8]))
    earlier = stored.state_dict()["t.weight"][:]
    stored.write("t", [0], torch.ones(1, 4))
    with pytest.raises(UsageError, match="index it again"):
        earlier.add_(1)
    with pytest.raises(ValueError, match="read-only"):
        earlier.numpy()[0] = 1
    with pytest.raises(dcp.CheckpointException, match="in a store"):
        dcp.save(stored.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    stored.close()


@pytest.mark.long_in_interpreter
def test_a_state_dict_stays_live_behind_a_cache(device):
    """On a GPU its tensors are the host's memory, of which the cache has newer rows."""
    results = []
    for storage, cache in ((Host(), Cache("1MiB")), (None, None)):
        bags = EmbeddingBags([Table("t", 8, 4, storage=storage)], device=device, cache=cache, seed=0)
        optimizer = optim.Adagrad(bags, lr=1)
        weight, (_, sums) = bags.state_dict()["t.weight"], optimizer.state_dict()["state"][0].values()
        for _ in range(2):
            step(bags, optimizer, [1, 2])
            weight[:].mul_(2)
            step(bags, optimizer, [2, 3])
            sums[:].add_(3)
        step(bags, optimizer, [1, 3])
        results.append([weight[:].cpu().clone(), sums[:].cpu().clone(), looked_up(bags, IDS[:8])])
    assert_same_bits(*results)


@pytest.mark.parametrize("stored", [False, True])
def test_replicas_get_every_change(tmp_path, stored):
    bags, optimizer = trained([1, 2], storage=Disk(tmp_path / "store") if stored else None)
    early = bags.state_dict()["t.weight"]
    with Publisher(bags, tmp_path / "log") as publisher, Replica(tmp_path / "log") as replica:
        for number, average in enumerate(AVERAGES):
            expected = (looked_up(bags, IDS[:8]) + number) / 2
            average((early if number % 2 else bags.state_dict()["t.weight"])[:], torch.full((8, 4), float(number)))
            publisher.flush()
            assert replica.poll() == 1
            torch.testing.assert_close(looked_up(replica, IDS[:8]), expected)
        run = replica.run
        embank.save(tmp_path / "checkpoint", bags, optimizer)
        early[:].sum(), copy.deepcopy(bags.state_dict())
        step(bags, optimizer, [1])
        publisher.flush()
        assert replica.poll() == 1 and replica.run == run  # reading sends nothing
    bags.close()


def test_replicas_get_changes_through_earlier_views_and_collectives(tmp_path):
    bags, _ = trained([1, 2])
    view, detached = bags.state_dict()["t.weight"][2:], bags.state_dict()["t.weight"].detach()
    writes = [lambda: view.add_(1), lambda: detached.data.mul_(3)]
    writes += [lambda name=name: collective(name, view, torch.rand(6, 4)) for name in ("broadcast", "all_reduce")]
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path) as replica:
        for write in writes:
            write()
            publisher.flush()
            assert replica.poll() == 1
            assert_same_bits(looked_up(replica, IDS[:8]), looked_up(bags, IDS[:8]))
        with pytest.raises(UsageError, match="DLPack"):
            torch.from_dlpack(view)


def test_a_state_dict_is_all_on_the_modules_device(device):
    bags = EmbeddingBags([Table("t", 8, 4, ids=Dynamic())], device=device)
    assert {tensor.device for tensor in bags.state_dict().values()} == {bags.device}
