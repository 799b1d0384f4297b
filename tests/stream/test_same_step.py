"""Replicas get the rows and the dense state of one step, and never those of a job that has yet to load."""

import contextlib
import copy

import pytest
import torch

import embank
from embank import Batch, EmbeddingBags, Publisher, Replica, Table, optim
from embank.stores import Disk
from tests.support.streams import eventually

IDS = [1, 2, 5]


class Job:
    """Each step adds 1 to the rows of `IDS` and to both dense parameters."""

    def __init__(self, device="cpu", storages=(None,), **options):
        tables = [Table(f"t{n}", 9, 2, init=embank.init.Constant(), storage=one) for n, one in enumerate(storages)]
        self.bags, self.steps = EmbeddingBags(tables, device=device, seed=0), 0
        self.dense = torch.nn.ParameterList(torch.zeros((), device=device) for _ in "ab")
        self.optimizers = {"t": optim.SGD(self.bags, lr=1, **options)}

    def step(self, order="t"):
        for name, parameter in zip("ab", self.dense, strict=True):
            if name not in self.optimizers:  # after the publisher, which must find them all the same
                self.optimizers[name] = torch.optim.SGD([parameter], lr=1)
        self.steps += 1
        batch = Batch.from_dict(dict.fromkeys(self.bags.features, IDS)).to(self.bags.device)
        (-self.bags(batch).sum() - (sum(self.dense) if order != "t" else 0)).backward()
        for name in order.strip("-"):
            self.optimizers[name].step()
        self.dense.zero_grad()

    def extra(self):
        return [self.steps, *(parameter.item() for parameter in self.dense)]


def served(replica, table="t0"):
    (value,) = replica.read(table, IDS).unique().tolist()
    return value


@pytest.mark.parametrize("order", ["tab", "atb", "abt", "ab"])
def test_every_version_is_of_one_step_and_comes_without_a_flush(tmp_path, order):
    job = Job(in_backward="t" not in order)
    with Publisher(job.bags, tmp_path, extra=job.extra) as publisher, Replica(tmp_path) as replica:
        for step in (1, 2, 3):
            job.step(order)
            eventually(lambda step=step: publisher.version == step)
            assert replica.poll() == 1 and [served(replica), *replica.extra] == [step] * 4


def test_a_version_waits_for_the_dense_step_on_any_device(tmp_path, device):
    job = Job(device, in_backward=True)
    with Publisher(job.bags, tmp_path, extra=job.dense.state_dict, every=2, blocking_copy=True):
        job.step("ab"), job.step("ab")
    replica = Replica(tmp_path)
    assert [replica.version, served(replica), *replica.extra.values()] == [1, 2, 2, 2]


def test_a_skipped_dense_step_holds_a_version_only_until_the_next_backward(tmp_path):
    job = Job()
    with Publisher(job.bags, tmp_path, extra=job.extra, blocking_copy=True) as publisher, Replica(tmp_path) as replica:
        for step in (1, 2):
            job.step("ta")
            eventually(lambda step=step: publisher.version == step - 1)
        assert replica.poll() == 1 and [served(replica), *replica.extra] == [1, 1, 1, 0]
        publisher.flush()
        assert replica.poll() == 1 and [served(replica), *replica.extra] == [2, 2, 2, 0]


def test_a_flush_sends_dense_weights_that_no_optimizer_has_changed(tmp_path):
    job = Job()
    with Publisher(job.bags, tmp_path, extra=job.dense.state_dict) as publisher:
        job.step()
        job.dense[0].data += 1
        publisher.flush(), publisher.flush()
    replica = Replica(tmp_path)
    assert [replica.version, served(replica), *replica.extra.values()] == [2, 1, 1, 0]


@pytest.mark.long
def test_a_version_waits_for_a_compiled_dense_step(tmp_path):
    job = Job()
    with Publisher(job.bags, tmp_path, extra=job.extra):
        job.optimizers |= {name: torch.optim.SGD([one], lr=1) for name, one in zip("ab", job.dense, strict=True)}
        job.optimizers["b"].step = torch.compile(job.optimizers["b"].step, backend="eager")
        job.step("tab")
    assert Replica(tmp_path).extra == [1, 1, 1]


def first_run(folder, storages=(None,)):
    """Leaves a checkpoint and a log of step 2, and returns a replica of that."""
    job = Job(storages=storages)
    with Publisher(job.bags, folder / "log") as publisher:
        assert publisher.version == 0
        job.step(), job.step()
    embank.save(folder / "checkpoint", job.bags)
    job.bags.close()
    return Replica(folder / "log")


@pytest.mark.parametrize("kinds", ["m", "dm"])
def test_a_publisher_that_is_made_before_the_load_sends_nothing_untrained(tmp_path, kinds):
    storages = [Disk(tmp_path / "store") if kind == "d" else None for kind in kinds]
    replica, job = first_run(tmp_path, storages), Job(storages=storages)
    unused = contextlib.closing(Publisher(job.bags, tmp_path / "log"))
    with pytest.warns(UserWarning, match="call publish"), unused, pytest.raises(embank.errors.CheckpointError):
        embank.load(tmp_path / "missing", job.bags)
    with Publisher(job.bags, tmp_path / "log") as publisher:
        assert (publisher.version, replica.poll(), served(Replica(tmp_path / "log"))) == (None, 0, 2)
        embank.load(tmp_path / "checkpoint", job.bags)
        publisher.flush()
        assert replica.poll() == 1 and {served(replica, table.name) for table in job.bags.tables} == {2}
        job.step()
    assert replica.poll() == 1 and served(replica) == 3
    job.bags.close()


@pytest.mark.parametrize("way", ["load", "state dict", "store"])
def test_a_restored_job_is_served_when_its_publisher_is_made(tmp_path, way):
    storages = [Disk(tmp_path / "store") if way == "store" else None]
    replica, job = first_run(tmp_path, storages), Job(storages=storages)
    if way == "load":
        embank.load(tmp_path / "checkpoint", job.bags)
    elif way == "state dict":
        job.bags.load_state_dict({"t0.weight": torch.full((9, 2), 2.0)})
        job.bags.half()
    with Publisher(job.bags, tmp_path / "log") as publisher:
        assert publisher.version == 3 and replica.poll() == 1 and served(replica) == 2
    job.bags.close()


@pytest.mark.parametrize("way", ["step", "publish", "write", "copy"])
def test_a_fresh_start_replaces_the_earlier_run(tmp_path, way):
    replica, job = first_run(tmp_path), Job()
    if way == "write":
        job.bags.write("t0", IDS, torch.ones(3, 2))
    with Publisher(copy.deepcopy(job.bags) if way == "copy" else job.bags, tmp_path / "log", every=10) as publisher:
        assert replica.poll() == 0
        if way in ("step", "publish"):
            job.step() if way == "step" else publisher.publish()
            eventually(lambda: publisher.version == 3)
    assert replica.poll() == 1 and served(replica) == (way in ("step", "write"))
