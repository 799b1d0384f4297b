"""A load of an older checkpoint replaces a store's later commit only if the job goes on to train, write or save."""

import shutil
from contextlib import closing

import pytest
import torch
from torch import nn

import embank
from embank import Batch, optim
from embank.stores import Disk, Redis
from tests.support.forks import child, forkable  # noqa: F401 (a fixture)
from tests.support.reference import assert_same_bits
from tests.support.sharded_runs import IDS, built, on, rows, steps
from tests.support.stored_runs import Run
from tests.support.stores import DictStore

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(params=["disk", "redis", "own"])
def store(request, tmp_path):
    if request.param == "redis":
        return Redis(request.getfixturevalue("redis_server").url, namespace="job")
    return Disk(tmp_path / "rows") if request.param == "disk" else DictStore()


def job(group, store, load=None, train=(), save=None, write=False):
    """Returns the rows that it ends with. It always evaluates, on new ids too, and makes a second optimizer."""
    bags, optimizer = built(group, store)
    with closing(bags):
        if load:
            embank.load(load, bags, optimizer)
        steps(group, bags, optimizer, train)
        if save:
            embank.save(save, bags, optimizer)
        if write:
            bags.write("plain", [], torch.ones(0, 16))
        found = rows(bags)
        if load and not (train or save or write):
            bags(Batch.from_dict(dict.fromkeys(bags.features, IDS[:1])))
            optimizer.close()
            optim.SGD(bags, lr=1)
    return found


@pytest.mark.parametrize("from_memory", [False, True])
def test_evaluating_leaves_the_later_commit(store, tmp_path, from_memory):
    older = job(None, None if from_memory else store, train=[0], save=tmp_path / "older")
    job(None, store, train=[0, 1, 2] if from_memory else [1, 2])
    assert_same_bits(job(None, store, load=tmp_path / "older"), older)
    assert_same_bits(job(None, store, train=[3]), job(None, None, train=[0, 1, 2, 3]))


@pytest.mark.parametrize("ids", [[3, 5, 4, 6], [1, 9, 3]])
def test_rows_come_from_the_checkpoint_in_any_order(tmp_path, ids):
    saved = embank.EmbeddingBags([embank.Table("t", 10, 16)])
    embank.save(tmp_path, saved)
    store = DictStore()
    with closing(embank.EmbeddingBags([embank.Table("t", 10, 16, storage=store)])) as bags:
        bags.write("t", [0], torch.ones(1, 16))
    with closing(embank.EmbeddingBags([embank.Table("t", 10, 16, storage=store)])) as bags:
        embank.load(tmp_path, bags)
        assert torch.equal(bags(Batch.from_dict({"t": ids})), saved.read("t", ids))


@pytest.mark.parametrize("then", ["train", "write", "save"])
def test_a_load_lasts_once_the_job_goes_on(store, tmp_path, then):
    job(None, store, train=[0], save=tmp_path / "older")
    job(None, store, train=[1, 2])
    job(None, store, load=tmp_path / "older", **{then: {"train": [5], "write": True, "save": tmp_path / "new"}[then]})
    assert_same_bits(job(None, store, train=[6]), job(None, None, train=[0, 5, 6] if then == "train" else [0, 6]))


def test_a_load_into_an_empty_store_lasts_at_once(store, tmp_path):
    job(None, None, train=[0], save=tmp_path / "saved")
    bags, optimizer = built(None, store)
    embank.load(tmp_path / "saved", bags, optimizer)
    bags.close(commit=False)
    assert_same_bits(job(None, store, train=[1]), job(None, None, train=[0, 1]))


@pytest.mark.long_in_interpreter
def test_checkpoints_are_evaluated_in_turn_and_outlive_their_folders(device, store, tmp_path):
    options = {"device": device, "kind": optim.Adagrad}
    for count in 1, 2:
        embank.save(tmp_path / str(count), *Run(kind=optim.Adagrad).train(0, count).both)
    Run(store, optim.Adagrad).train(0, 1).bags.close()
    run, expected = Run(store, **options), Run(**options)
    for count in 1, 2:
        for each in run, expected:
            embank.load(tmp_path / str(count), *each.both)
        shutil.rmtree(tmp_path / str(count))
        run.check(expected)
    embank.save(tmp_path / "again", *run.both)
    run.bags.close()
    Run(store, **options).check(expected)


def test_an_exit_after_evaluating_leaves_the_later_commit(tmp_path):
    store = Disk(tmp_path / "rows")
    embank.save(tmp_path / "older", *(run := Run(store).train(0, 1)).both)
    run.train(1, 3).bags.close()
    with child(lambda: embank.load(tmp_path / "older", *Run(store).train(3, 4).both)) as process:
        pass
    assert process.exitcode == 0
    Run(store).check(Run().train(0, 3))


def test_training_one_module_makes_the_load_last_for_all(tmp_path):
    def model():
        runs = [Run(Disk(tmp_path / name)) for name in "ab"]
        return runs, nn.ModuleList(run.bags for run in runs), optim.Combined(*(run.optimizer for run in runs))

    runs, *both = model()
    embank.save(tmp_path / "older", *both)
    for run in runs:
        run.train(0, 2).bags.close()
    runs, *both = model()
    embank.load(tmp_path / "older", *both)
    runs[1].train(0, 1)
    for run in runs:
        run.bags.close()
    for count, run in enumerate(model()[0]):
        run.check(Run().train(0, count))


@pytest.mark.parametrize(("trains", "evaluates"), [(2, 2), pytest.param(2, 3, marks=pytest.mark.long), (2, 0), (0, 2)])
def test_the_same_on_any_number_of_ranks(tmp_path, trains, evaluates):
    store, saved = Disk(tmp_path / "rows"), tmp_path / "older"
    older = on(trains, job, store=store, train=[0], save=saved)[0]
    later = on(trains, job, store=store, train=[1, 2])[0]
    assert_same_bits(on(evaluates, job, store=store, load=saved)[0], older)
    assert_same_bits(on(trains, job, store=store)[0], later)
    resumed = on(evaluates, job, store=store, load=saved, train=[5])[0]
    assert_same_bits(on(evaluates, job, store=store)[0], resumed)
