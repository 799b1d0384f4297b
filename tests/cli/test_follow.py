import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import torch

import embank
from embank import EmbeddingBags, Publisher, Replica, Table
from embank.checkpoint import open_tables
from tests.support.click_logs import as_text, rows_of, shop_log
from tests.support.scraping import scrape


@contextlib.contextmanager
def follower(*arguments, stdout=subprocess.PIPE):
    program = [sys.executable, "-m", "embank", "follow", "--interval", "0.02", "--seconds", "120", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(program, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def publisher(tmp_path):
    bags = EmbeddingBags([Table("item", 100, 4)])
    with Publisher(bags, tmp_path / "log") as publisher:
        for row in range(3):
            bags.write("item", [row], torch.ones(1, 4))
            publisher.flush()
        yield publisher


@pytest.mark.long
def test_it_waits_for_a_trainer_follows_it_and_stops_at_ctrl_c(train, save, redis_server):
    path, log = save(as_text(rows_of(shop_log()))), redis_server.url
    with follower(log, "--json") as process:
        assert process.stderr.readline().startswith("Waiting: ")
        last = train(path, "--batch-size", 4, "--publish", log).result["published_version"]
        status = next(status for status in map(json.loads, process.stdout) if status["version"] == last)
        assert (status["lag_versions"], status["error"]) == (0, None)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 0


@pytest.mark.parametrize(("precision", "error"), [("fp32", 0), ("int8", 0.01)])
def test_the_log_ends_with_the_trained_model(train, save, precision, error):
    options = [save(as_text(rows_of(shop_log()))), "--batch-size", 10, "--rows", 64]
    result = train(*options, "--checkpoint", "run", "--publish", "out", "--publish-precision", precision).result
    assert result["log_loss"] == train(*options).result["log_loss"]
    assert result["published_version"] == 4  # after steps 10, 20, 30 and 32
    with open_tables("run") as contents:
        saved = {key: contents.value(value, "model") for key, value in contents.checkpoint["model"].items()}
    with Replica("out") as replica:
        dense = {key: value for key, value in saved.items() if not key.startswith("bags.")}
        torch.testing.assert_close(replica.extra, dense, rtol=0, atol=0)
        ids = torch.arange(1000)
        rows = saved["bags.user.weight"][embank.ids.Hashed().build(64).find(ids)]
        assert error / 1000 <= (replica.read("user", ids) - rows).abs().max() <= error


def test_it_stops_once_caught_up(command, publisher, tmp_path):
    code, stdout, _ = command("follow", tmp_path / "log", "--until-caught-up", "--json")
    status = json.loads(stdout)
    assert (code, status["version"], status["rows"], status["lag_versions"]) == (0, 3, 103, 0)
    assert status["rows_per_second"] > 0


def test_it_stops_after_some_time(command, publisher, tmp_path):
    code, stdout, _ = command("follow", tmp_path / "log", "--seconds", 0.3, "--interval", 0.1)
    assert code == 0
    assert all(line.startswith("Version 3  lag 0 versions, 0.00 s  ") for line in stdout.splitlines() or [""])


def test_a_terminal_gets_one_line_that_is_redrawn_and_prometheus_the_metrics(publisher, tmp_path):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, follower(tmp_path / "log", "--metrics-port", 0, stdout=theirs) as process:
        os.close(theirs)
        seen = b""
        while seen.count(b"Version 3") < 2:
            seen += screen.read(100)
        url = process.stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        assert scrape(url)["embank_replica_version"] == {("replica",): publisher.version}
    assert b"\n" not in seen


def test_it_fails_if_time_runs_out_first(command, publisher, tmp_path):
    code, _, stderr = command("follow", tmp_path / "none", "--seconds", 0.2)
    assert (code, stderr.count("Waiting")) == (1, 1)
    assert "found no version to follow" in stderr
    assert not (tmp_path / "none").exists()

    publisher.close()  # or it would mend the log with a snapshot
    max((tmp_path / "log").glob("*-deltas/*")).unlink()
    code, stdout, stderr = command("follow", tmp_path / "log", "--until-caught-up", "--seconds", 0.2)
    assert code == 1
    assert "Version 2  lag 1 versions" in stdout
    assert "did not catch up" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [("redis:/x", "LOG must be a folder"), ("x --interval nan", "must be above 0")]
)
def test_bad_options(command, arguments, message):
    assert message in command("follow", *arguments.split()).refusal
