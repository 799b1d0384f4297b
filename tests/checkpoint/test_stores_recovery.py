"""Stores that are reopened, killed, damaged or raced, with real processes and a real server."""

import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from embank import checkpoint, optim
from embank.errors import CheckpointError, StoreError
from embank.formats.folder import SEGMENTS
from embank.stores import Disk, Redis
from embank.stores.disk import MANIFEST
from tests.support.forks import child, forkable, watch_file_calls  # noqa: F401 (a fixture)
from tests.support.stored_runs import Run, flip, segments_in
from tests.support.stores import DictStore

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "store")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def saved_at(steps, store, saved):
    run = Run(store).train(0, steps)
    embank.save(saved, *run.both, extra=steps)
    return run


def steps_of(run):
    """The count of steps that a run has, having checked that its rows and state are of just that step."""
    steps = int(run.optimizer.state_dict()["state"][0]["step"])
    run.check(Run().train(0, steps))
    return steps


@pytest.mark.long
def test_training_goes_on_in_a_new_process(disk, saved, redis_server):
    stores = [disk, Redis(redis_server.url, namespace="job"), disk]
    saved_at(10, stores, saved).train(30, 33).bags.close()
    script = """if True:
        import sys, embank
        from embank.stores import Disk, Redis
        from tests.support.stored_runs import Run
        saved, path, url = sys.argv[1:]
        run = Run([Disk(path), Redis(url, namespace="job"), Disk(path)], seed=1)
        run.train(embank.load(saved, *run.both), 20).bags.close()"""
    subprocess.run([sys.executable, "-c", script, saved, disk.path, redis_server.url], check=True)
    assert steps_of(Run(stores)) == 20


@pytest.mark.parametrize("end", ["kept", "closed", "collected"])
@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_a_reopened_store_resumes_without_a_load(disk, request, kind, end):
    store = disk if kind == "disk" else Redis(request.getfixturevalue("redis_server").url, namespace="job")
    for start in (0, 3):
        run = Run(store).train(start, start + 3)
        if end == "closed":
            run.optimizer.close()
        elif end == "collected":
            run.optimizer = run.both = None
            gc.collect()
        run.bags.close()
    Run(store, None).bags.close()
    assert steps_of(Run(store).train(6, 8)) == 8


def test_another_class_of_optimizer_starts_fresh(disk):
    Run(disk).train(0, 3).bags.close()
    expected = Run().train(0, 3)
    expected.optimizer = optim.AdamW(expected.bags, lr=0.05)
    Run(disk, optim.AdamW).train(3, 5).check(expected.train(3, 5))


@pytest.mark.parametrize("source", ["disk", "memory"])
@pytest.mark.long
def test_a_kill_before_each_file_call_of_training_saving_and_loading(disk, saved, tmp_path, source):
    def job():
        run, calls = Run(disk), itertools.count()
        watch_file_calls(lambda name: next(calls) == fatal and die())
        if source == "disk":
            embank.save(saved, *run.train(2, 4).both, extra=4)
        embank.load(tmp_path / "first", *run.train(4, 5).both)
        run.train(1, 3).bags.close()

    saved_at(1, Disk(tmp_path / "other") if source == "disk" else None, tmp_path / "first")
    saved_at(2, disk, saved).bags.close()
    for folder in (disk.path, saved):
        shutil.copytree(folder, f"{folder}-start")
    found = []
    for fatal in itertools.count():  # noqa: B007
        for folder in (disk.path, saved):
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}-start", folder)
        with child(job) as process:
            pass
        in_store = steps_of(run := Run(disk))
        in_checkpoint = embank.load(saved, *run.both)
        assert steps_of(run) == in_checkpoint
        found.append((in_store, in_checkpoint))
        run.bags.close()
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    expected = [(2, 2), (4, 2), (4, 4), (3, 4)] if source == "disk" else [(2, 2), (3, 2)]
    assert [state for state, _ in itertools.groupby(found)] == expected


@pytest.mark.long
def test_a_killed_job_leaves_disk_and_redis_at_their_last_commit(disk, saved, redis_server):
    def job():
        run = saved_at(3, stores, saved)  # by a name, so that it still holds its stores when it dies
        run.train(3, 9)
        die()

    stores = [disk, Redis(redis_server.url, namespace="job"), disk]
    with child(job) as process:
        pass
    assert process.exitcode == -signal.SIGKILL
    assert steps_of(run := Run(stores)) == 3
    assert steps_of(run.train(3, 5)) == 5


@pytest.mark.parametrize("namespace", [None, "job"])
def test_a_load_refills_a_server_that_lost_its_data(saved, redis_server, namespace):
    run = saved_at(3, Redis(redis_server.url, namespace=namespace), saved).train(3, 5)
    redis_server.restart()
    with pytest.raises(CheckpointError, match="has lost data"):
        embank.save(saved, *run.both)
    assert embank.load(saved, *run.both) == 3
    assert steps_of(run.train(3, 5)) == 5


@pytest.mark.parametrize("damage", ["row", "segment", "manifest", "no manifest"])
def test_a_load_repairs_a_damaged_disk_store(disk, saved, tmp_path, damage):
    saved_at(3, disk, tmp_path / "linked").bags.close()
    shutil.copytree(tmp_path / "linked", saved)
    for path in segments_in(disk.path / SEGMENTS) if damage in ("row", "segment") else [disk.path / MANIFEST]:
        if damage == "row":
            path.write_bytes(bytes(path.stat().st_size // 2) + path.read_bytes()[path.stat().st_size // 2 :])
        else:
            flip(path) if damage == "manifest" else path.unlink()
    for repair in (False, True):
        run = Run(disk)
        with pytest.raises(StoreError):
            steps_of(run)
        if repair:
            embank.load(saved, *run.both)
            run.train(3, 5)
        run.bags.close()
    assert steps_of(Run(disk)) == 5


def test_a_load_that_runs_out_of_room_leaves_the_last_commit(disk, saved):
    saved_at(1, None, saved)
    Run(disk).train(0, 3).bags.close()
    run, limits = Run(disk).train(3, 6), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (7000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="only partly loaded"):
            embank.load(saved, *run.both)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(StoreError, match="did not finish"):
        run.bags.read("a", [0])
    with pytest.raises(CheckpointError, match="did not finish"):
        embank.save(saved, *run.both)
    run.bags.close()
    assert steps_of(Run(disk)) == 3


@pytest.mark.parametrize("target", ["disk", "memory"])
@pytest.mark.parametrize(("moment", "expected"), [("read_keys", 2), ("verify_segments", 1), ("apply", 1)])
def test_a_save_in_the_middle_of_a_load(disk, saved, target, moment, expected):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == moment:
            sys.setprofile(None)
            with ThreadPoolExecutor() as other:  # a save on this thread would look like a signal handler's
                other.submit(saved_at, 2, DictStore(), saved).result()

    saved_at(1, DictStore(), saved)
    run = Run(disk if target == "disk" else None)
    sys.setprofile(interrupt)
    try:
        assert embank.load(saved, *run.both) == expected == steps_of(run)
    finally:
        sys.setprofile(None)
    assert checkpoint.read_extra(saved) == 2


def test_loads_while_another_process_saves(disk, saved, tmp_path):
    def job():
        run = Run(Disk(tmp_path / "other"))
        for step in range(40):
            embank.save(saved, *run.train(step, step + 1).both, extra=step + 1)

    saved_at(0, DictStore(), saved)
    with child(job) as process:
        run = Run(disk)
        while process.is_alive():
            assert embank.load(saved, *run.both) == steps_of(run)
    assert process.exitcode == 0 and embank.load(saved, *run.both) == 40
