"""Signal handlers that save or close, and children that are forked beside other threads."""

import json
import os
import re
import signal
import threading
import time
from functools import partial

import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import embank
from embank import Batch, EmbeddingBags, Publisher, Replica, Table, optim
from embank.distributed import ShardedBags
from embank.errors import UsageError
from embank.init import Constant
from embank.tables.table_set import TableSet
from tests.support.ranks import on_ranks
from tests.support.reference import ROOT, run_python
from tests.support.streams import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.long
def test_a_signal_or_a_fork_at_any_line_neither_hangs_nor_mixes_steps(tmp_path):
    code = """
        import sys
        from signal import SIGALRM, SIGTERM, SIGUSR1
        from tests.support.interruptions import main
        main("handler_saves", f"{sys.argv[1]}/saves", SIGTERM, 83)
        main("handler_saves", f"{sys.argv[1]}/in_backward", SIGUSR1, 89, True)
        main("handler_closes", f"{sys.argv[1]}/closes", SIGTERM, 97)
        main("handler_saves", f"{sys.argv[1]}/alarm", SIGALRM, 59)
        main("forks", f"{sys.argv[1]}/forks", 5, True)
    """
    saves, in_backward, closes, alarm, forks = map(json.loads, run_python(code, tmp_path).splitlines())
    assert [*saves, *in_backward, *closes, *forks] == ["saved", "saved", "closed", "0"] and alarm["refused"]


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def step_with_a_signal(number):
    """A model, and a function that steps it with a signal between its tables and its dense layer."""
    model = torch.nn.Sequential(EmbeddingBags([Table("t", 9, 4, init=Constant())]), torch.nn.Linear(4, 1))
    dense = torch.optim.SGD(model[1].parameters())
    dense.register_step_pre_hook(lambda *_: signal.raise_signal(number))
    optimizer = optim.Combined(optim.SGD(model), dense)
    model(Batch.from_dict({"t": [0]})).sum().backward()
    return model, optimizer.step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_handler_of_sigterm_waits_for_the_whole_step(tmp_path, handle, number):
    def handler(*_):
        embank.save(tmp_path, model, extra=model[1].bias.item())

    handle(signal.SIGTERM, handler), handle(number, handler)
    model, step = step_with_a_signal(number)
    step()
    assert embank.checkpoint.read_extra(tmp_path) == model[1].bias.item()


def with_names(call, number, frame):
    call()


def test_another_handler_is_refused_inside_a_step_and_not_outside(tmp_path, handle):
    def without_arguments(number, frame):
        del number, frame
        call()

    model, step = step_with_a_signal(signal.SIGHUP)
    for call in partial(embank.save, tmp_path, model), model.state_dict, model[0].close:
        for handler in (lambda *_: call()), partial(with_names, call), without_arguments:  # noqa: B023
            handle(signal.SIGHUP, handler)
            with pytest.raises(UsageError, match="flag"):
                step()
    assert not list(tmp_path.iterdir()) and model[0].device.type == "cpu"
    signal.raise_signal(signal.SIGHUP)
    assert model[0].device.type == "meta"


def test_a_hook_is_not_taken_for_a_handler(tmp_path):
    bags = EmbeddingBags([Table("t", 9, 4)])
    (out := bags(Batch.from_dict({"t": [0]}))).register_hook(lambda _: embank.save(tmp_path, bags))
    out.sum().backward()
    embank.checkpoint.verify(tmp_path)


@on_ranks(2)
def test_ranks_refuse_a_handler_instead_of_waiting_for_each_other(group, tmp_path):
    bags = ShardedBags([Table("t", 9, 4)], group=group)
    with Publisher(bags, tmp_path / "log") as publisher:
        for call in (partial(embank.save, tmp_path, bags), publisher.close, bags.close) * (group.rank() == 0):
            before = signal.signal(signal.SIGTERM, partial(with_names, call))
            with pytest.raises(UsageError, match="flag"):
                signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, before)


def in_child(check):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("which", ["tables", "stores", "property", "compiler"])
def test_a_lock_that_another_thread_holds_is_free_in_a_child(tmp_path, which):
    bags, inside = EmbeddingBags([Table("t", 9, 4)]), threading.Event()
    locks = dict(tables=bags.engine.lock, stores=bags.engine.tables.stores_locked(), compiler=global_compiler_lock)
    lock = locks.get(which) or getattr(TableSet._numbers, "lock", bags.engine.lock)

    def hold():
        with lock:
            inside.set(), time.sleep(0.2)
            if which == "tables":  # while the fork waits
                embank.save(tmp_path, bags)

    def use():
        with global_compiler_lock:
            bags.read("t", [0]), bags.close()

    (thread := threading.Thread(target=hold, daemon=True)).start()
    inside.wait()
    assert in_child(use)()
    thread.join()


def test_a_child_does_not_wait_for_its_parents_team_of_threads(threads):
    threads(2)
    bags, batch = EmbeddingBags([Table("t", 50_000, 16)]), Batch.from_dict({"t": torch.arange(50_000)})
    bags(batch)
    assert in_child(lambda: bags(batch))()


def test_a_replica_goes_on_following_in_a_child(tmp_path):
    bags = EmbeddingBags([Table("t", 9, 4)])
    with Publisher(bags, tmp_path) as publisher, Replica(tmp_path).follow() as replica:
        succeeded = in_child(lambda: eventually(lambda: replica.read("t", [0]).sum() == 4))
        bags.write("t", [0], torch.ones(1, 4))
        publisher.flush()
        assert succeeded()


def test_every_lock_comes_from_new_lock():
    for path in (ROOT / "src/embank").rglob("*.py"):
        assert path.name == "threads.py" or not re.search(r"\bR?Lock\(\)", path.read_text()), path
