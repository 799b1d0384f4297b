"""What a store has after its module was dropped, or its process has ended, without `close()`."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import embank
from embank._util.threads import check_ranks_in_step
from embank.compat import fbgemm
from embank.stores import Disk, Redis
from tests.support import sharded_runs
from tests.support.forks import child, forkable  # noqa: F401 (a fixture)
from tests.support.ranks import run as run_on_ranks
from tests.support.reference import assert_same_bits, run_python
from tests.support.stored_runs import Run
from tests.support.stores import DictStore, Watched

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def check_steps(store, steps):
    (run := Run(store)).check(Run().train(0, steps))
    run.bags.close()


# Each ending is a script of its own, but they share the time that importing takes.
SCRIPT = """
import atexit, gc, os, signal, sys, threading
from embank.stores import Disk, Redis
from tests.support.stored_runs import Run
import torch

def main(then=lambda: None):
    run = Run(store).train(0, 3)
    then()

def refuse(*_):
    raise RuntimeError("can't create new thread at interpreter shutdown")

def forever(run, has_begun):
    for step in range(10**9):
        run.train(step, step + 1)
        has_begun.set()

torch.set_num_threads(1)
folder, url, *endings = sys.argv[1:]
Run(Disk(f"{folder}/warm")).train(0, 3).bags.close()
gc.freeze()
for number, ending in enumerate(endings):
    if not os.fork():
        store = Disk(f"{folder}/{number}")
        exec(ending)
        break
else:
    for _ in endings:
        os.wait()
"""
ENDINGS = {
    "main()": 3,
    "run = Run(store).train(0, 3); sys.exit(0)": 3,
    "raise SystemExit(main())": 3,
    "try: main(lambda: sys.exit(1))\nexcept SystemExit: pass": 3,
    "try: main(lambda: sys.exit(1))\nexcept SystemExit as error: raise SystemExit(error.code - 1)": 3,
    "main(); raise SystemExit(1)": 0,
    "raise SystemExit(main() or 'diverged')": 0,
    "main(); 1 / 0": 0,
    "main(lambda: signal.raise_signal(signal.SIGINT))": 0,
    "main(lambda: sys.exit('diverged'))": 0,
    "main(lambda: exit(1))": 0,
    "main(lambda: os._exit(0) if os.fork() and os.wait() else None)": 0,
    "threading.Timer(0.1, main).start()": 3,
    "threading.Thread(target=forever, args=(Run(store), e := threading.Event()), daemon=True).start(); e.wait()": None,
    # Python 3.12 starts no thread at exit, and here the first write is then.
    "run = Run(Redis(url, namespace='job'), cache=None).train(0, 3)\n"
    "atexit.register(setattr, threading.Thread, 'start', refuse)": 0,
}


@pytest.mark.long
def test_a_script_commits_unless_it_fails(tmp_path, redis_server):
    command = [sys.executable, "-c", SCRIPT, tmp_path, redis_server.url, *ENDINGS]
    errors = subprocess.run(command, check=True, capture_output=True, text=True, timeout=200).stderr
    assert errors.count("stays at its last commit") == 6, errors
    for number, steps in enumerate(ENDINGS.values()):
        if steps is None:
            run = Run(Disk(tmp_path / str(number)))
            steps = max(int(run.optimizer.state_dict()["state"][0]["step"]), 1)
            run.bags.close()
        check_steps(Disk(tmp_path / str(number)), steps)
    check_steps(Redis(redis_server.url, namespace="job"), 3)


@pytest.mark.long
@pytest.mark.parametrize(("status", "steps"), [(0, 3), (1, 0)])
def test_a_console_script_commits_by_the_status_that_its_main_returns(tmp_path, status, steps):
    """In a new process, where `sys.exit` is looked up before there is any table."""
    code = f"""
import sys
from embank.stores import Disk
from tests.support.stored_runs import Run
sys.exit(Run(Disk(sys.argv[1])).train(0, 3) and {status})
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, timeout=200).returncode == status
    check_steps(Disk(tmp_path), steps)


def worker(_, store, ending):
    run = Run(store).train(0, 3)
    ending()
    return run


@pytest.mark.parametrize(
    ("ending", "steps"),
    [
        (int, 3),
        (lambda: sys.exit(0), 3),
        (lambda: sys.exit(2), 0),
        (lambda: 1 / 0, 0),
        (lambda: signal.raise_signal(signal.SIGINT), 0),  # which torch's launcher hides
    ],
)
def test_a_worker_commits_unless_it_fails(tmp_path, ending, steps):
    workers = torch.multiprocessing.start_processes(worker, (Disk(tmp_path), ending), join=False, start_method="fork")
    workers.processes[0].join(60)
    check_steps(Disk(tmp_path), steps)


def test_a_fork_commits_only_what_it_has_opened(tmp_path, redis_server):
    inherited, own = Redis(redis_server.url, namespace="parent"), Redis(redis_server.url, namespace="child")
    run = Run(inherited).train(0, 2)
    with child(lambda: Run(own).train(0, 3)) as process:
        pass
    assert process.exitcode == 0
    run.bags.close(commit=False)
    check_steps(inherited, 0)
    check_steps(own, 3)


@pytest.mark.parametrize("kind", ["disk", "own", "in backward"])
def test_a_dropped_module_is_committed_before_its_store_is_opened_again(tmp_path, kind):
    store = DictStore() if kind == "own" else Disk(tmp_path)
    gc.disable()
    try:
        for start in 0, 2:
            Run(store, in_backward=kind == "in backward").train(start, start + 2)
    finally:
        gc.enable()
    check_steps(store, 4)


@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_a_dropped_module_does_not_stop_a_fresh_start_in_a_removed_store(tmp_path, redis_server, kind):
    store = Disk(tmp_path / "store") if kind == "disk" else Redis(redis_server.url, namespace="removed")
    Run(store).train(0, 2).bags.close()
    Run(store).train(2, 4)
    shutil.rmtree(store.path) if kind == "disk" else redis_server.call("FLUSHALL")
    check_steps(store, 0)


@pytest.mark.parametrize("kind", ["own", "redis"])
def test_a_module_that_was_replaced_before_it_was_dropped_leaves_its_store_to_the_next(redis_server, kind, caplog):
    store = DictStore() if kind == "own" else Redis(redis_server.url, namespace="replaced")
    run = Run(store, cache=embank.Cache("1MiB")).train(5, 7)
    run = Run(store)
    assert "is not committed" in caplog.text
    run.train(0, 3)
    Run()
    run.bags.close()
    check_steps(store, 3)


@pytest.mark.parametrize("remedy", ["load", "close"])
def test_new_rows_that_a_failed_store_did_not_take_are_no_obstacle(tmp_path, redis_server, remedy):
    store = Redis(redis_server.url, namespace="failed")
    bags = embank.EmbeddingBags([embank.Table("a", 2, 4, ids=embank.ids.Dynamic(), storage=store)])
    bags.write("a", [7], torch.ones(1, 4))
    embank.save(tmp_path, bags)
    redis_server.call("FLUSHALL")
    with pytest.raises(embank.errors.StoreError, match="lost data"):
        bags(embank.Batch.from_dict({"a": [8, 9]}))
    if remedy == "load":
        embank.load(tmp_path, bags)
        assert bags.read("a", [7, 8, 9]).sum(1).tolist() == [4, 0, 0]
    bags.close(commit=False)


def test_the_search_for_a_signal_handler_keeps_no_module_alive_and_leaves_locals_alone():
    def caller(setting):
        settings = locals()
        check_ranks_in_step(2)
        return settings["setting"]

    bags = Run().bags
    reference = weakref.ref(bags)
    assert caller(5) == 5
    del bags
    assert reference() is None


def test_a_module_that_has_moved_or_was_only_written_is_committed(device, tmp_path):
    bags = Run(Disk(tmp_path), None).bags
    embank.save(tmp_path / "saved", bags)
    bags.write("a", [3], torch.ones(1, 8))
    bags.to(device)
    del bags
    assert Run(Disk(tmp_path), None).bags.read("a", [3]).eq(1).all()


def test_a_dropped_module_is_freed_at_once_or_when_the_next_is_made(tmp_path):
    untrained, trained = (weakref.ref(Run(Disk(tmp_path / str(n))).train(0, n).bags.engine.tables) for n in (0, 2))
    assert not untrained() and trained()
    state = Run(Disk(tmp_path / "kept")).train(0, 2).bags.state_dict()
    assert not trained()
    (run := Run(kind=None)).bags.load_state_dict(state)
    run.check(Run().train(0, 2))


def test_a_dropped_module_that_cannot_commit_stops_only_its_own_successor(caplog):
    stores = [Watched(), Watched()]
    runs = [Run(store).train(0, 2) for store in stores]
    for store in stores:
        store.failing.add("write")
    runs.pop()
    Run()
    assert "could not commit a Watched" in caplog.text
    runs.pop()
    with pytest.raises(OSError, match="full"):
        Run(stores[0])


def test_the_dropped_modules_of_a_model_are_committed_all_or_none(tmp_path):
    stores = [Watched(), Disk(tmp_path)]
    runs = [Run(store, cache=embank.Cache("1MiB")).train(0, 2) for store in stores]
    embank.optim.Combined(*(run.optimizer for run in runs))
    stores[0].failing.add("write")
    runs.clear()
    with pytest.raises(OSError, match="full"):
        Run(stores[0])
    stores[0].failing.clear()
    for store in stores:
        check_steps(store, 0)


def test_an_adapter_is_committed_too(tmp_path):
    """In a new process, since a CUDA build of torch refuses a backward pass in a fork."""
    code = """
        import sys, torch
        from embank.compat.fbgemm import SSDTableBatchedEmbeddingBags
        module = SSDTableBatchedEmbeddingBags([(10, 4)], None, 1, sys.argv[1], device="cpu", learning_rate=1.0)
        module.split_embedding_weights()[0][0][:] = torch.zeros(10, 4)
        module(torch.tensor([3]), torch.tensor([0, 1])).sum().backward()
    """
    run_python(code, tmp_path)
    module = fbgemm.SSDTableBatchedEmbeddingBags([(10, 4)], None, 1, str(tmp_path), device="cpu")
    assert torch.allclose(module.debug_split_embedding_weights()[0].sum(1), -4.0 * (torch.arange(10) == 3))


def sharded_rows(group, store, seeds):
    bags, optimizer = sharded_runs.built(group, store)
    sharded_runs.steps(group, bags, optimizer, seeds)
    return sharded_runs.rows(bags)


@pytest.mark.long
def test_a_dropped_sharded_module_is_committed_before_its_store_is_opened_again(tmp_path):
    run_on_ranks(2, sharded_rows, store=Disk(tmp_path), seeds=[0, 1])
    found, expected = (
        run_on_ranks(2, sharded_rows, store=store, seeds=seeds)[0]
        for store, seeds in [(Disk(tmp_path), [2]), (None, [0, 1, 2])]
    )
    assert_same_bits(found, expected)
    run_on_ranks(2, sharded_rows, store=None, seeds=[])


def rank_of_job(rank, folder, failing):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    sharded_rows(dist.group.WORLD, Disk(folder / "rows"), [0, 1])
    dist.destroy_process_group()
    assert rank != failing


@pytest.mark.long
@pytest.mark.parametrize(("failing", "seeds"), [(None, [0, 1]), (0, []), (1, [])])
def test_the_ranks_of_a_job_commit_all_or_none(tmp_path, failing, seeds):
    expected = run_on_ranks(2, sharded_rows, store=None, seeds=seeds)[0]
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    ranks = [context.Process(target=rank_of_job, args=(rank, tmp_path, failing), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join(100)
        assert process.exitcode == (rank == failing)
    assert_same_bits(run_on_ranks(2, sharded_rows, store=Disk(tmp_path / "rows"), seeds=[])[0], expected)
