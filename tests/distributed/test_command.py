"""`torchrun -m embank train`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from embank import Replica
from embank.checkpoint import describe, read_extra
from tests.support.click_logs import as_text, rows_of, shop_log
from tests.support.command import command, save, train  # noqa: F401


@contextmanager
def torchrun(ranks, *arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, "-m", "embank"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*program, "train", "--json", *arguments], env=environment, stdout=subprocess.PIPE) as job:
        try:
            yield job
        finally:
            job.terminate()  # on which torchrun ends its workers


@pytest.mark.long
def test_two_ranks_train_as_one_process_does(train, save):  # noqa: F811
    options = [save(as_text(rows_of(shop_log(1000)))), "--multi", "tags", "--batch-size", "47"]
    options += ["--optimizer", "adagrad"]
    with torchrun(2, *options) as job:
        result = json.loads(job.communicate(timeout=240)[0])
    assert result["log_loss"] == pytest.approx(train(*options).result["log_loss"], rel=1e-3)


@pytest.mark.long
def test_a_killed_rank_ends_the_job_and_three_ranks_resume_it(train, save):  # noqa: F811
    # The last batch of an epoch has one sample, so some ranks get none.
    options = [save(as_text(rows_of(shop_log(1000)))), "--multi", "tags", "--batch-size", "47", "--epochs", "4"]
    options += ["--ids", "dynamic", "--optimizer", "adagrad"]
    sharded = [*options, "--storage", "rows", "--publish", "log", "--checkpoint", "run"]
    with torchrun(2, *sharded, "--checkpoint-every", "0") as job:
        while job.poll() is None and not Path("run/embank.json").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        workers = [
            int(pid) for file in Path(f"/proc/{job.pid}/task").glob("*/children") for pid in file.read_text().split()
        ]
        assert len(workers) == 2
        os.kill(max(workers), signal.SIGKILL)
        assert job.wait(60) != 0
    assert 0 < read_extra("run")["position"]["samples"] < 3200
    assert describe("run")["ranks"] == 2

    with torchrun(3, *sharded, "--report", "run.png") as job:
        result = json.loads(job.communicate(timeout=240)[0])
    expected = train(*options).result
    assert result["auc"] == pytest.approx(expected["auc"], abs=2e-3)
    assert result["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-3)
    assert (result["rows_in_use"], result["capacity"]) == (expected["rows_in_use"], expected["capacity"])
    assert describe("run")["ranks"] == 3 and Path("run.png").exists()
    with Replica("log") as replica:
        assert replica.version == result["published_version"]
    assert "another run" in train(*options, "--storage", "rows").refusal


LEAVES_EARLY = """
import gc, sys, time, torch, torch.distributed as dist, embank
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
bags, batch = embank.distributed.ShardedBags([embank.Table("a", 9, 16)]), embank.Batch.from_dict({"a": [[1]]})
bags(batch)
time.sleep(0.2 * rank)
bags.prefetch(batch)
del bags
gc.collect()
sys.setswitchinterval(60)  # so that gloo's thread is still waiting for the GIL when Python shuts down
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


@pytest.mark.long
def test_ranks_end_cleanly_with_a_prefetch_under_way(tmp_path):
    programs = [[sys.executable, "-c", LEAVES_EARLY, str(rank), tmp_path / "meeting"] for rank in range(2)]
    ranks = [subprocess.Popen(program, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for program in programs]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
