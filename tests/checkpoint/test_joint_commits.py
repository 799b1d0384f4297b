"""A model's stores open at the same commit, wherever its process or one of its ranks was killed."""

import itertools
import os
import shutil
import signal
import sys
from contextlib import closing

import pytest
import torch
from torch import nn

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.distributed import ShardedBags
from embank.errors import StoreError
from embank.init import Constant
from tests.support.forks import child, forkable  # noqa: F401 (a fixture)
from tests.support.kills import FileStore, die_at, server, stores_of, was_killed  # noqa: F401 (a fixture)
from tests.support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
IDS = [0, 3, 7]


class Model(nn.ModuleList):
    """A module for each list of stores, and a table in each store. Every step adds 1 to the rows `IDS`."""

    def __init__(self, layout, group=None, plans=(None, None)):
        super().__init__()
        for stores, plan in zip(layout, plans, strict=False):
            tables = [Table(f"t{n}", 8, 4, init=Constant(), storage=store) for n, store in enumerate(stores)]
            self.append(ShardedBags(tables, group=group, plan=plan, seed=0) if group else EmbeddingBags(tables, seed=0))
        self.optimizer = optim.SGD(self, lr=1)

    def step(self, count=1):
        for _ in range(count):
            sum(-bags(Batch.from_dict(dict.fromkeys(bags.features, IDS))).sum() for bags in self).backward()
            self.optimizer.step()
        return self

    def steps(self):
        """Those that its rows have had, if all agree."""
        (found,) = torch.cat([bags.read(name, IDS) for bags in self for name in bags.features]).unique().tolist()
        return int(found)

    def close(self, commit=True):
        for bags in self:
            bags.close(commit)


def steps_in(layout, group=None, plans=(None, None)):
    with closing(Model(layout, group, plans)) as model:
        return model.steps()


def outcomes(kinds, folder, server, start, end):  # noqa: F811
    """What is found after a kill at each point of `end`, without repeats. That follows two steps from `start`."""
    found = []
    for fatal in itertools.count():

        def job():
            model = Model(layout).step(2)  # noqa: B023
            die_at(fatal)  # noqa: B023
            end(model)
            os._exit(0)

        layout = stores_of(kinds, folder / str(fatal), server)
        if start:
            Model(layout).step(start).close()
        is_last = not was_killed(job)
        found.append(steps_in(layout))
        if is_last:
            return [outcome for outcome, _ in itertools.groupby(found)]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kinds", "start", "end"),
    [
        ("dd d", 0, "close"),
        ("u d", 1, "close"),
        long("d d", 1, "save"),
        long("dr", 1, "close"),
        long("r r", 0, "close"),
    ],
)
def test_a_kill_at_each_point_of_a_commit(tmp_path, server, kinds, start, end):  # noqa: F811
    ends = {"close": Model.close, "save": lambda model: embank.save(tmp_path / "saved", model)}
    assert outcomes(kinds, tmp_path, server, start, ends[end]) == [start, start + 2]


@pytest.mark.long
@pytest.mark.parametrize(("start", "expected"), [(0, [0, 10, 11]), (1, [1, 11])])
def test_a_kill_at_each_point_of_a_load_and_the_next_commit(tmp_path, start, expected):
    def end(model):
        embank.load(tmp_path / "saved", model)
        model.step().close()

    with closing(Model(stores_of("d d", tmp_path / "other")).step(10)) as model:
        embank.save(tmp_path / "saved", model)
    assert outcomes("d d", tmp_path, None, start, end) == expected


def killed_between_commits(layout):
    def job():
        model = Model(layout).step(2)
        die_at(1)
        model.close()

    assert was_killed(job)


@pytest.mark.long
def test_a_kill_at_each_point_of_going_back(tmp_path, server):  # noqa: F811
    def train():
        model, replace = Model(layout).step(2), os.replace
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(lambda _, event, function: event == "c_call" and function is replace and os.replace())
        model.close()

    def recover():
        die_at(fatal)
        Model(layout)
        os._exit(0)

    for fatal in itertools.count():
        layout = stores_of("dr", tmp_path / str(fatal), server)
        Model(layout).step().close()
        assert was_killed(train)
        is_last = not was_killed(recover)
        Model(layout).step(4).close()
        assert steps_in(layout) == 5
        if is_last:
            break
    assert fatal > 3


@pytest.mark.parametrize(("kinds", "order"), [("d u", 1), ("d d", -1)])
def test_a_store_that_cannot_go_back_is_refused_until_a_load(tmp_path, kinds, order):
    layout = stores_of(kinds, tmp_path / "stores")
    with closing(Model(layout).step()) as model:
        embank.save(tmp_path / "saved", model)
    killed_between_commits(layout)
    for repair in (False, True):
        with closing(Model(layout[::order])) as model:
            with pytest.raises(StoreError, match=r"middle of a commit.*embank\.load"):
                model.steps()
            if repair:
                embank.load(tmp_path / "saved", model)
                model.step(4)
    assert steps_in(layout) == 5


def test_stores_that_were_committed_together_can_go_on_apart(tmp_path):
    layout = stores_of("d d", tmp_path / "stores")
    Model(layout).step().close()
    shutil.rmtree(layout[0][0].path)
    Model(layout[1:]).step().close()
    with closing(Model(layout)) as model:
        assert [int(bags.read("t0", [0])[0, 0]) for bags in model] == [0, 2]


def test_modules_that_share_only_a_loss_commit_as_one(tmp_path):
    layout = stores_of("d d", tmp_path / "stores")

    def job():
        towers = [Model([stores]) for stores in layout]
        sum(-tower[0](Batch.from_dict({"t0": IDS})).sum() for tower in towers).backward()
        for tower in towers:
            tower.optimizer.step()
        towers[0].close()
        os.kill(os.getpid(), signal.SIGKILL)

    assert was_killed(job) and steps_in(layout) == 1


def test_modules_that_train_apart_commit_apart(tmp_path):
    layout = stores_of("d d", tmp_path / "stores")
    first, second = (Model([stores]).step() for stores in layout)
    first.close(), second.close(commit=False)
    assert [steps_in([stores]) for stores in layout] == [1, 0]


def test_closing_without_a_commit_commits_no_other_module(tmp_path):
    Model(layout := stores_of("d d", tmp_path / "stores")).step().close(commit=False)
    assert steps_in(layout) == 0


def on_each_rank(group, layout, plans, count, victim=None):
    """Returns the steps that it finds, and then trains and commits."""
    model = Model(layout, group, plans)
    found = model.steps()
    model.step(count)
    model.close(commit=group.rank() != victim)
    return found


@pytest.mark.parametrize(
    ("kinds", "plans"),
    [("dd", [{"t0": 0, "t1": 1}]), long("r d", [None, None]), long("d d", [{"t0": 1}, {"t0": 0}])],
)
def test_ranks_go_back_from_a_commit_that_one_has_not_made(tmp_path, server, kinds, plans):  # noqa: F811
    job = dict(layout=stores_of(kinds, tmp_path / "stores", server), plans=plans)
    found = [run(2, on_each_rank, **job, count=2, victim=victim) for victim in (1, None, 1, None, None)]
    assert found == [[steps] * 2 for steps in (0, 0, 2, 2, 4)]


def given_a_state_dict(group, layout):
    (bags,) = Model(layout, group)
    bags.load_state_dict({"t0.weight": torch.ones(8, 4)})
    bags.close(commit=group.rank() == 0)
    return steps_in(layout, group)


def test_a_state_dict_lasts_only_if_all_ranks_commit_it(tmp_path):
    assert run(2, given_a_state_dict, layout=stores_of("d", tmp_path / "stores")) == [0, 0]


def test_a_job_that_leaves_out_a_store_does_not_look_like_a_failed_commit(tmp_path):
    ((first, second),) = stores_of("dd", tmp_path / "stores")
    both, one = dict(layout=[[first, second]], plans=[{"t0": 0}]), dict(layout=[[first]], plans=[{"t0": 0}])
    for job in both, one:
        run(2, on_each_rank, **job, count=1)
    run(2, reopen, **both)
    assert run(2, on_each_rank, **one, count=0) == [2, 2]


def reopen(group, layout, plans):
    Model(layout, group, plans).close()


def killed_in(group, layout, saved, fatal):
    """Returns the steps that it finds, trains, and loses its second rank while it commits."""
    with closing(Model(layout, group)) as model:
        found = model.steps()
        model.step(2)
        if group.rank() == 1:
            die_at(fatal, requests=False)
        try:
            embank.save(saved, model) if saved else model.close()
        except RuntimeError:  # the other rank is gone
            model.close(commit=False)
        sys.setprofile(None)
    return found


@pytest.mark.long
def test_a_rank_is_killed_at_each_point_of_a_commit(tmp_path):
    """Each of its two parts commits, and in a save each then drops its previous commit."""
    layout, saved = stores_of("d d", tmp_path / "stores"), tmp_path / "saved"
    kills = [(None, 1), (saved, 1), (saved, 2), (saved, 3)]
    found = [run(2, killed_in, layout=layout, saved=path, fatal=fatal) for path, fatal in kills]
    assert all(isinstance(second, EOFError) for _, second in found)
    assert [first for first, _ in found] == [0, 0, 0, 2]
    assert run(2, on_each_rank, layout=layout, plans=[None] * 2, count=0) == [4, 4]
