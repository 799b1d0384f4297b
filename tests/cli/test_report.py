"""`embank train --report`, and `--metrics-port` of `train`."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from embank.cli import report
from embank.cli import train as train_command
from embank.cli.trainer import ClickTrainer
from tests.support.click_logs import as_text, rows_of, shop_log
from tests.support.scraping import scrape


@pytest.fixture
def log(save):
    return save(as_text(rows_of(shop_log())))


@pytest.fixture
def plotted(train, monkeypatch):
    """Trains with a report. Gives the outcome, and each panel's curves as (2, points) arrays, the finest first."""
    figures, real = [], report.figure_of
    monkeypatch.setattr(report, "figure_of", lambda *arguments: figures.append(real(*arguments)) or figures[-1])

    def plotted(*arguments):
        outcome = train(*arguments, "--report", "run.png")
        assert Path("run.png").read_bytes().startswith(b"\x89PNG")
        assert not list(Path().glob(".*"))
        return outcome, [[line.get_xydata().T for line in axes.lines] for axes in figures.pop().axes]

    return plotted


@pytest.fixture
def steps(monkeypatch):
    """Each step's loss, and each table's rows that its ids have."""
    found, real = [], ClickTrainer._step

    def step(self, samples):
        bags, bounds = self.model.bags, samples.sparse.offsets[:: len(samples.labels)]
        ids = samples.sparse.ids.tensor_split(bounds[1:-1])
        rows = {
            (t.name, row) for t, own in zip(bags.tables, ids, strict=True) for row in bags.rows_of(t.name, own).tolist()
        }
        found.append((float(loss := real(self, samples)), rows))
        return loss

    monkeypatch.setattr(ClickTrainer, "_step", step)
    return found


def test_a_long_run_is_thinned_to_the_means_of_its_steps(plotted, log, steps, monkeypatch):
    monkeypatch.setattr(report, "MOST_POINTS", 16)
    outcome, (loss, hits, speed, rows) = plotted(log, "--batch-size", 4, "--epochs", 2, "--rows", 12)
    losses, reached = zip(*steps, strict=True)
    assert loss[0][0].tolist() == list(range(64, 641, 64))
    assert loss[0][1] == pytest.approx(np.reshape(losses, (10, 16)).mean(1))
    assert loss[-1][1, 0] == outcome.result["log_loss"]
    assert rows[0][1].tolist() == [len(set().union(*reached[:end])) for end in range(16, 161, 16)]
    assert not hits and (speed[0][1] > 0).all()


def test_rows_of_large_hashed_tables_are_estimated(plotted, save, steps, monkeypatch):
    monkeypatch.setattr(report, "_FLAGS", 4000)
    path = save(as_text([["y", "user"], *([n % 2, n] for n in range(10_000))]))
    *_, rows = plotted(path, "--rows", 16_000, "--batch-size", 1000)[1]
    assert rows[0][1, -1] == pytest.approx(len(set().union(*(reached for _, reached in steps))), rel=0.06)


def test_it_shows_the_cache_and_the_map_and_changes_no_result(plotted, train, log):
    options = log, "--storage", "host", "--cache", "1MiB", "--ids", "dynamic", "--batch-size", 3
    outcome, (loss, hits, _, rows) = plotted(*options)
    assert outcome.result["auc"] == train(*options).result["auc"]
    assert hits[0][1, 0] < 0.7 and hits[1][1, -1] == 1
    assert rows[0][:, -1].tolist() == [320, outcome.result["rows_in_use"]]
    assert loss[1][1].std() < loss[0][1].std()


def test_resumed_finished_and_diverged_runs_have_one_too(plotted, train, save):
    log = save(as_text(rows_of(shop_log())), "$\\oops$.csv")  # no formula to matplotlib
    train(log, "--checkpoint", "saved")
    assert plotted(log, "--checkpoint", "saved")[1] == []
    assert plotted(log, "--checkpoint", "saved", "--epochs", 2)[1][0][0][0].tolist() == [384, 448, 512, 576, 640]
    outcome, panels = plotted(log, "--optimizer", "sgd", "--lr", 1e30)
    assert "training diverged" in outcome.stderr and len(panels) == 4


@pytest.mark.cuda
def test_a_gpu_plots_what_the_cpu_does(plotted, log):
    (_, cpu), (_, gpu) = (plotted(log, "--device", device) for device in ("cpu", "cuda"))
    assert np.array_equal(cpu[3][0], gpu[3][0])
    torch.testing.assert_close(cpu[0][0], gpu[0][0], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--report run.txt", "ends in .png"),
        ("--report absent/run.png", "No such file or directory"),
        ("--report folder.png", "is a folder"),
        ("--report log.csv/run.png", "Not a directory"),
        ("--metrics-host 127.0.0.1", "needs --metrics-port"),
    ],
)
def test_bad_options_are_refused_before_the_log_is_read(train, log, options, message):
    Path("folder.png").mkdir()
    assert message in train("absent.csv", *options.split()).refusal
    assert sorted(path.name for path in Path().iterdir()) == ["folder.png", "log.csv"]


@pytest.mark.parametrize(
    ("module", "option"), [("matplotlib", "--report=a.png"), ("prometheus_client", "--metrics-port=0")]
)
def test_only_the_option_needs_its_package(train, log, monkeypatch, module, option):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install" in train(log, option).refusal
    assert train(log).result


def test_metrics_are_served_on_loopback_while_it_trains(train, log, monkeypatch, capsys):
    seen, real = {}, train_command._in_brief

    def look(usage):
        seen.setdefault("url", capsys.readouterr().err.partition("Metrics at ")[2].split("\n")[0])
        seen["metrics"] = scrape(seen["url"])
        return real(usage)

    monkeypatch.setattr(train_command, "_in_brief", look)
    result = json.loads(train(log, "--ids", "dynamic", "--publish", "out", "--metrics-port", 0).stdout)
    assert seen["url"].startswith("http://127.0.0.1:")
    assert sum(seen["metrics"]["embank_id_map_used_rows"].values()) == result["rows_in_use"]
    assert "embank_publisher_version" in seen["metrics"]


def test_a_port_that_is_taken_is_refused(train, log):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot serve metrics" in train(log, "--metrics-port", taken.getsockname()[1]).refusal
