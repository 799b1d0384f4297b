import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from tests.support.reference import run_python


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def replica_in(output):
    return int(re.search(r"In process (\d+)", output)[1])


@contextlib.contextmanager
def started(folder, until):
    """A demo in a process group of its own, and its replica's process id, once a line starts with `until`."""
    command = [sys.executable, "-m", "embank", "demo", "--rows", "20000", "--steps", "1000000"]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(folder)}, start_new_session=True, **pipes) as demo:
        try:
            lines = [demo.stdout.readline()]
            while lines[-1] and not lines[-1].lstrip().startswith(until):
                lines.append(demo.stdout.readline())
            assert list(folder.glob("embank-demo-*"))
            yield demo, replica_in("".join(lines))
        finally:
            demo.kill()


@pytest.mark.long
def test_the_replica_learns_with_the_trainer_and_moves_to_disk(command, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code, output, _ = command("demo", "--rows", 20_000, "--steps", 160)
    assert code == 0
    first, *lines = [
        line.replace("in RAM", "RAM").split() for line in output.splitlines() if re.match(r" +\d+  0\.", line)
    ]
    assert [int(line[0]) for line in lines] == list(range(20, 161, 20))
    assert float(first[1]) < 0.65 and float(lines[-1][1]) > 0.72
    for line in lines:
        assert float(line[5]) == pytest.approx(float(line[1]), abs=0.002)
        assert 0 < float(line[2].rstrip("%")) < 100 and 0 < float(line[3].rstrip("%")) < 100
    assert [line[6] == "RAM" for line in lines] == [True] * 4 + [False] * 4
    assert re.search(r"Pruning gave [1-9]", output) and re.search(r"[1-9]\S* MB of the replica's", output)
    assert not list(tmp_path.glob("embank-demo-*")) and not is_running(replica_in(output))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("name", "until"), [("SIGINT", "1 "), ("SIGTERM", "Replica")])
@pytest.mark.long
def test_a_signal_to_both_processes_leaves_nothing(tmp_path, name, until):
    with started(tmp_path, until) as (demo, replica):
        os.killpg(demo.pid, number := signal.Signals[name])
        assert demo.communicate(timeout=120)[1].strip() == ""
    assert demo.returncode == 128 + number
    assert not list(tmp_path.glob("embank-demo-*")) and not is_running(replica)


@pytest.mark.long
def test_the_replica_ends_when_the_demo_is_killed(tmp_path):
    with started(tmp_path, "Replica") as (demo, replica):
        demo.kill()
        deadline = time.monotonic() + 60
        while is_running(replica):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_the_replicas_death_is_one_line(command, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("embank.cli.demo.command._introduce", lambda _, replica: os.kill(replica.pid, signal.SIGKILL))
    assert "the replica's process has ended" in command("demo", "--rows", 20_000).refusal
    assert not list(tmp_path.glob("embank-demo-*"))


@pytest.mark.long
def test_a_signal_that_meets_a_callback_is_not_lost():
    program = """
        import ctypes, signal, sys, time
        from embank.cli import app

        @app.app.command()
        def wait(number: int):
            ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(number))()
            time.sleep(60)

        for name in ("SIGINT", "SIGTERM"):
            sys.argv[1:] = ["wait", str(int(signal.Signals[name]))]
            try:
                app.main()
            except SystemExit as exit:
                print(exit.code)
    """
    assert run_python(program).split() == ["130", "143"]
