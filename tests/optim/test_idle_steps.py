"""`row.idle`, and how Adam makes up for the steps in which a row had no gradient."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch

import embank
from embank import Batch, Cache, Embeddings, Table, optim
from embank.init import Constant
from embank.stores import Disk, Host
from tests.support.reference import assert_near, assert_same_bits, train, weights_of

RELEASED = Path(__file__).parent / "released_adam"
DIM = 10


def update(bags, optimizer, ids, gradient=None):
    train(bags, optimizer, Batch(ids, [0, len(ids)]).to(bags.device), gradient)


def state_of(optimizer):
    (state,) = optimizer.state.values()
    return state


class Idle(optim.TableOptimizer):
    def rule(self, row, lr):
        row.weight = row.idle


@pytest.mark.parametrize("start", [0, 2**24 - 3, 2**40 - 3])
def test_idle_counts_the_steps_since_a_rows_update(device, start):
    bags = Embeddings([Table("t", 3, DIM, init=Constant(0))], device=device)
    optimizer, last = Idle(bags, {"lr": 1}), {}
    state_of(optimizer)["step"].fill_(start)
    for step, ids in enumerate([[0], [0], [1], [2, 2], [0, 1], [1, 2]], start + 1):
        update(bags, optimizer, ids)
        assert_same_bits(bags.read("t", ids)[:, 0].cpu(), torch.tensor([step - 1.0 - last.get(i, 0) for i in ids]))
        last |= dict.fromkeys(ids, step)
    state_of(optimizer)["step"].zero_()
    update(bags, optimizer, [0])
    assert not bags.read("t", [0]).any()


def errors_against_torch(kind, lazy, **options):
    """The relative errors of the rows' moves, as they lie and once all are up to date, and then of the moment v."""
    torch.manual_seed(0)
    dense = torch.nn.Embedding(60, DIM)
    bags, first = Embeddings.from_torch([dense]), dense.weight.detach().clone()
    ours = getattr(optim, kind)(bags, lazy=lazy, **options)
    theirs = getattr(torch.optim, kind)(dense.double().parameters(), **options)
    chances, errors = torch.logspace(0, -2.3, 60), []
    for phase in [chances] * 400, [1, 1]:
        for chance in phase:
            ids = (torch.rand(60) < chance).nonzero()[:, 0]
            update(bags, ours, ids, gradient := torch.randn(len(ids), DIM))
            dense(ids).backward(gradient.double())
            theirs.step()
            theirs.zero_grad()
        errors.append(float((weights_of(bags)["0"] - dense.weight.data).norm() / (dense.weight.data - first).norm()))
    found, expected = state_of(ours)["exp_avg_sq"], theirs.state[dense.weight]["exp_avg_sq"]
    return *errors, float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("kind", "options", "lying", "settled"),
    [
        ("Adam", dict(), 0.12, 0.015),
        ("Adam", dict(betas=(0.8, 0.9), eps=1e-6), 0.12, 0.015),
        ("Adam", dict(amsgrad=True), 0.12, 0.015),
        ("AdamW", dict(weight_decay=0.2), 0.25, 0.015),
        ("Adam", dict(weight_decay=0.01), 0.3, 0.15),
    ],
)
def test_rare_rows_follow_dense_adam(kind, options, lying, settled):
    found = errors_against_torch(kind, False, **options)
    assert found[0] < lying and found[1] < settled and found[2] < 1e-4


def test_lazy_rows_do_not():
    assert min(errors_against_torch("Adam", True)[:2]) > 0.35


@pytest.mark.parametrize("options", [dict(), dict(weight_decay=0.1)])
def test_rows_that_are_never_idle_get_the_plain_formula_under_any_schedule(options):
    found = []
    for lazy in False, True:
        bags = Embeddings([Table("t", 3, DIM)], seed=0)
        optimizer = optim.Adam(bags, lazy=lazy, **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # which changes betas too
        for _ in range(8):
            update(bags, optimizer, [0, 1, 2])
            schedule.step()
        found.append(weights_of(bags))
    assert_same_bits(*found)


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.0, 0.999), (0.9, 1 - 1e-9)])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_extreme_options_and_long_gaps_give_numbers(betas, decay):
    bags = Embeddings([Table("t", 3, DIM, init=Constant(0))])
    optimizer = optim.Adam(bags, betas=betas, eps=0, weight_decay=decay)
    for gap in 0, 0, 1, 900, 10**7:
        state_of(optimizer)["step"].add_(gap)
        update(bags, optimizer, [0, 1], torch.tensor([[0.0], [1.0]]).expand(2, DIM))
    assert not (rows := weights_of(bags)["t"])[0].any() and rows.isfinite().all()


@pytest.mark.parametrize("storage", [None, Host()])
def test_a_written_row_decays_only_from_the_write_on(storage):
    bags = Embeddings([Table("t", 3, DIM, storage=storage)], cache=storage and Cache("4KiB"))
    optimizer = optim.AdamW(bags, lr=0.1, weight_decay=1)
    for step in range(6):
        if step == 4:
            bags.write("t", [1], torch.ones(1, DIM))
        update(bags, optimizer, [0])
    update(bags, optimizer, [1], torch.zeros(1, DIM))
    assert_near(bags.read("t", [1]), torch.full((1, DIM), 0.9**3))


def adamw(store=None, **options):
    bags = Embeddings([Table("t", 4, DIM, storage=store, init=Constant(2))], cache=store and Cache("4KiB"), seed=0)
    return bags, optim.AdamW(bags, lr=0.125, weight_decay=0.5, **options)


def trained(bags, optimizer, batches=([0, 1], [0, 2], [0], [0])):
    for ids in batches:
        update(bags, optimizer, ids)
    return bags, optimizer


def write_released():
    """What made `RELEASED`, in the last release without `lazy`."""
    embank.save(RELEASED / "in_memory", *trained(*adamw()))
    bags, optimizer = trained(*adamw(Disk(RELEASED / "store")))
    embank.save(RELEASED / "stored", bags, optimizer)
    bags.close()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", ["in_memory", "stored"])
def test_a_released_checkpoint_goes_on_lazily(tmp_path, name, on_disk):
    bags, optimizer = adamw(Disk(tmp_path / "store") if on_disk else None)
    with contextlib.closing(bags):
        embank.load(shutil.copytree(RELEASED / name, tmp_path / name), bags, optimizer)
        embank.save(tmp_path / "again", bags, optimizer)
        assert optimizer.param_groups[0]["lazy"]
        assert_same_bits(weights_of(trained(bags, optimizer)[0]), weights_of(trained(*trained(*adamw(lazy=True)))[0]))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_released_store_keeps_its_moments_and_no_trained_row_decays_twice(tmp_path, lazy):
    bags, optimizer = adamw(Disk(shutil.copytree(RELEASED / "store", tmp_path / "store")), lazy=lazy)
    with contextlib.closing(bags):
        expected = trained(*trained(*adamw(lazy=True)), [[0, 1, 2]])[0]
        assert_same_bits(weights_of(trained(bags, optimizer, [[0, 1, 2]])[0]), weights_of(expected))
        assert ("last_step" in state_of(optimizer)) != lazy


@pytest.mark.parametrize("storage", [None, Host()])
def test_steps_that_were_lazy_are_not_made_up_for_later(storage):
    bags, optimizer = trained(*adamw(storage))
    optimizer.param_groups[0]["lazy"] = True
    trained(bags, optimizer)
    twin, twins_optimizer = adamw(lazy=True)
    twin.write("t", range(4), bags.read("t", range(4)))
    twins_optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lazy"] = False
    found = [weights_of(trained(*one, [[0, 1, 2]])[0]) for one in ((bags, optimizer), (twin, twins_optimizer))]
    assert_same_bits(*found)
