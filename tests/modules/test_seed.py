"""The seed that a module draws when it is given none."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import embank
from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.distributed import ShardedBags
from embank.ids import Dynamic
from embank.stores import Disk
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits, weights_of

PLAIN = [Table("t", 9, 16)]
MIXED = [Table("t", 40, 16, dtype=torch.bfloat16), Table("raw", 40, 16, ids=Dynamic())]


def from_meta(tables, device):
    with torch.device("meta"):
        bags = EmbeddingBags(tables)
    return bags.to_empty(device=device)


@pytest.mark.parametrize("build", [EmbeddingBags, Embeddings, from_meta])
def test_towers_differ_and_follow_torchs_generator(device, build):
    def towers(seed):
        torch.manual_seed(seed)
        return [weights_of(build(PLAIN, device=device))["t"] for _ in range(2)]

    assert_same_bits(towers(1), towers(1))
    assert len({float(rows.sum()) for rows in towers(1) + towers(2)}) == 4


def test_a_given_seed_draws_nothing():
    before = torch.get_rng_state()
    assert list(EmbeddingBags(MIXED, seed=3).state_dict()).count("raw.init_key") == 0
    assert torch.equal(torch.get_rng_state(), before)


def trained(bags, steps):
    """Each step has new ids. The result is all rows so far, and some that were never trained."""
    optimizer = optim.SGD(bags, lr=0.01)
    for step in steps:
        bags(Batch.from_dict(dict.fromkeys(["t", "raw"], range(3 * step, 3 * step + 5)))).sin().sum().backward()
        optimizer.step()
    optimizer.close()
    return [bags.read(name, range(30)) for name in ("t", "raw")]


def on_disk(folder, kind=EmbeddingBags, **options):
    return kind([replace(table, storage=Disk(folder)) for table in MIXED], **options)


@pytest.mark.parametrize("way", ["copy", "state dict", "checkpoint"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_module_with_another_draw_resumes_to_the_same_bits(tmp_path, way, stored):
    first, second = EmbeddingBags(MIXED), on_disk(tmp_path / "rows") if stored else EmbeddingBags(MIXED)
    trained(first, range(2))
    if way == "copy":
        second = copy.deepcopy(first)
    elif way == "state dict":
        second.load_state_dict({key: value.clone() for key, value in first.state_dict().items()})
    else:
        embank.save(tmp_path / "saved", first)
        embank.load(tmp_path / "saved", second)
    assert_same_bits(trained(second, range(2, 4)), trained(first, range(2, 4)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_brings_the_draw_back_in_place(tmp_path):
    first, second = EmbeddingBags(MIXED), EmbeddingBags(MIXED)
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(second.state_dict(), checkpoint_id=tmp_path)
    assert_same_bits(trained(second, range(2)), trained(first, range(2)))


@pytest.mark.parametrize("given", [None, 0])
def test_a_reopened_store_goes_on_with_the_seed_that_made_it(tmp_path, given):
    torch.manual_seed(1)
    bags = on_disk(tmp_path, seed=given)
    torch.manual_seed(1)
    unbroken = EmbeddingBags(MIXED, seed=given)
    trained(bags, range(2))
    bags.close()
    reopened = on_disk(tmp_path, device="meta").to_empty(device="cpu")
    assert_same_bits(trained(reopened, range(2, 4)), trained(unbroken, range(4)))


@on_ranks(2)
def test_ranks_take_the_first_ones_draw(group):
    torch.manual_seed(group.rank())
    sharded = ShardedBags(PLAIN, group=group, plan={"t": (0, 1)})
    torch.manual_seed(0)
    assert_same_bits(sharded.read("t", range(9)), EmbeddingBags(PLAIN).read("t", range(9)))


@on_ranks(2)
def test_a_checkpoint_has_the_draw_of_a_store_that_another_rank_reopened(group, tmp_path):
    def build():
        return on_disk(tmp_path / "rows", ShardedBags, group=group, plan={"t": 0, "raw": 1})

    build().close()
    reopened, loaded = build(), ShardedBags(MIXED, group=group, plan={"t": 0, "raw": 1})
    embank.save(tmp_path / "saved", reopened)
    embank.load(tmp_path / "saved", loaded)
    assert_same_bits(trained(loaded, range(2)), trained(reopened, range(2)))
    reopened.close()
