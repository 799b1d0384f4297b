import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import embank
from embank.checkpoint import read_extra
from tests.support.click_logs import as_text, rows_of, shop_log

ROWS = rows_of(shop_log(1000))


def saved_tensors(folder):
    return {
        key: value.tolist() for path in Path(folder).rglob("*.safetensors") for key, value in load_file(path).items()
    }


@pytest.mark.long
def test_a_killed_run_resumes_bit_for_bit(train, save):
    options = [save(as_text(ROWS)), "--multi", "tags", "--batch-size", "7", "--epochs", "3", "--rows", "64"]
    program = [sys.executable, "-m", "embank", "train", *options, "--checkpoint", "killed", "--checkpoint-every", "0"]
    with subprocess.Popen(program, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not Path("killed/embank.json").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        process.kill()
    assert 0 < read_extra("killed")["position"]["samples"] < 2400

    resumed = train(*options, "--checkpoint", "killed")
    assert "Resuming from killed" in resumed.stderr
    assert resumed.result == train(*options, "--checkpoint", "whole").result
    assert saved_tensors("killed") == saved_tensors("whole") != {}


@pytest.mark.parametrize(
    ("signals", "code", "samples"), [("SIGINT", 130, 192), ("SIGTERM", 143, 192), ("SIGINT SIGINT", 130, 64)]
)
def test_one_signal_saves_the_step_that_it_meets(train, signalled, save, signals, code, samples):
    options = save(as_text(ROWS)), "--ids", "dynamic", "--storage", "store", "--rows", 64
    assert signalled(signals, *options, "--checkpoint", "run").code == code
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = train(*options, "--checkpoint", "run")
    assert f"Resuming from run after {samples} samples" in resumed.stderr
    assert resumed.result["log_loss"] == train(*options, "--storage", "other").result["log_loss"]


def test_a_run_of_one_untimed_step_can_be_scored(command, signalled, save):
    options = save(as_text(ROWS)), "--batch-size", 800, "--checkpoint", "run"
    signalled("SIGINT SIGINT", *options, "--epochs", 9)
    assert "Held-out AUC" in command("train", *options).stdout


def test_a_finished_run_is_scored_again_or_continued(command, train, save):
    path = save(as_text(ROWS))
    first = train(path, "--checkpoint", "run").result
    assert train(path.rename("moved.csv"), "--checkpoint", "run").result == first
    assert train("moved.csv", "--checkpoint", "run", "--epochs", 2).result == train("moved.csv", "--epochs", 2).result
    assert "2 epochs, more than --epochs" in train("moved.csv", "--checkpoint", "run").refusal
    assert "RowwiseAdagrad" in command("inspect", "run", "--json").stdout


def test_held_out_rows_do_not_change_the_model(train, save):
    strange = [[0.5, 1, 2, 1e9, 3, number % 2] for number in range(200)]
    for folder, rows in (("usual", ROWS), ("strange", ROWS[:801] + strange)):
        assert train(save(as_text(rows)), "--checkpoint", folder).code == 0
    assert saved_tensors("usual") == saved_tensors("strange") != {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("log.csv --lr 0.5", "was trained with --lr 0.03, not 0.5"),
        ("log.csv --holdout 0.3", "was trained with --holdout 0.2, not 0.3"),
        ("log.csv --dense item", "was trained without column 'item' in --dense"),
        ("log.csv --ignore item", "was trained with column 'item' in --ids"),
        ("log.csv --label-threshold 1", "was trained without --label-threshold."),
        ("other.csv", "was trained on other data than other.csv"),
        ("log.csv log.csv", "was trained on 1 file(s), not 2"),
    ],
)
def test_another_run_is_refused_by_name(train, save, arguments, message):
    save(as_text([ROWS[0], *ROWS[:0:-1]]), "other.csv")
    assert train(save(as_text(ROWS)), "--checkpoint", "run").code == 0
    assert f"run: this checkpoint {message}" in train(*arguments.split(), "--checkpoint", "run").refusal


def test_a_checkpoint_of_the_users_own_is_not_overwritten(train, save):
    embank.save("own", torch.nn.Linear(1, 1), extra={"step": 1})
    assert "was not written by `embank train`" in train(save(as_text(ROWS)), "--checkpoint", "own").refusal
    assert read_extra("own") == {"step": 1}


def test_inspect_refuses_in_one_line(command, tmp_path):
    assert str(tmp_path) in command("inspect", tmp_path).refusal
