import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from embank.cli.clicklog.columns import ColumnOptions
from embank.cli.clicklog.log import ClickLog, epoch_batches
from embank.cli.model import OPTIMIZERS
from embank.cli.trainer import Scores
from tests.support.click_logs import as_text, rows_of, shop_log

DATA = Path(__file__).parents[3] / "shared" / "data"


def test_without_a_file_it_says_so_and_finds_the_signal(train):
    outcome = train()
    assert "generated log" in outcome.stderr
    assert outcome.result["auc"] > 0.75
    assert outcome.result["held_out_rows"] == 40_000


@pytest.mark.skipif(not DATA.exists(), reason="needs the public click logs in ../shared/data")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("path", "auc"), [("criteo_raw/train.tsv", 0.72), ("avazu/train.csv", 0.70)])
def test_defaults_on_real_logs(train, path, auc, seed):
    assert train(DATA / path, "--seed", seed).result["auc"] >= auc


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_learns_from_ids(train, save, optimizer):
    path = save(as_text(rows_of(shop_log(3000))))
    assert train(path, "--optimizer", optimizer, "--ignore", "price").result["auc"] > 0.8


def test_it_learns_from_a_multi_valued_column_alone(train, save):
    bags = np.random.default_rng(0).integers(0, 6, (3000, 3))
    path = save(as_text([["y", "seen"], *([int(0 in bag), " ".join(map(str, bag))] for bag in bags)]))
    assert train(path, "--multi", "seen", "--multi-separator", " ").result["auc"] > 0.95


@pytest.mark.cuda
def test_a_gpu_agrees_with_the_cpu(train, save):
    path = save(as_text(rows_of(shop_log(3000))))
    assert train(path, "--device", "cuda").result["auc"] == pytest.approx(train(path).result["auc"], abs=0.01)


def test_options_name_the_columns(command, train, save):
    header = ["Stars", "n1", "n2", "[b]a.b", "x,y", "note"]
    path = save(as_text([header, *([n % 5 + 0.5, n, n % 3, n % 7 + 0.5, "a|b", n] for n in range(100))]))
    options = ["--label", "stars", "--label-threshold", 4, "--dense", "N?", "--ids", "[b]a.b", "--multi", "x,y"]
    columns = train(path, *options, "--ignore", "note").result["columns"]
    assert [columns[role] for role in ("dense", "ids", "multi")] == [["n1", "n2"], ["[b]a.b"], ["x,y"]]
    _, stdout, stderr = command("train", path, *options)
    assert "Ids: [b]a.b, note" in stderr
    assert stdout.startswith("Held-out AUC")


def test_a_column_that_has_another_role_is_not_the_label(train, save):
    path = save(as_text([["target", "y", "user"], *([n // 2 % 2, n % 2, n % 3] for n in range(60))]))
    for option in "--ignore", "--ids":
        assert train(path, option, "Target").result["columns"]["label"] == "y"
    assert train(path, "--ids", "t*").result["columns"]["label"] == "target"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label sold", "no column 'sold' for --label"),
        ("--dense price,age", "no column 'age' for --dense"),
        ("--dense item --ids item", "'item' is given to both --dense and --ids"),
        ("--ignore user,item,city,tags", "no column holds ids"),
        ("--holdout 1", "--holdout must lie between 0 and 1"),
        ("--optimizer newton", "--optimizer must be one of"),
        ("--lr nan", "must be finite"),
        ("--device cuda:99", "--device cuda:99 is not available"),
    ],
)
def test_bad_options(train, save, options, message):
    assert message in train(save(as_text(rows_of(shop_log()))), *options.split()).refusal


def test_divergence_is_an_error(train, save):
    code, stdout, stderr = train(save(as_text(rows_of(shop_log()))), "--optimizer", "sgd", "--lr", 1e30)
    assert (code, stdout) == (1, "")
    assert "training diverged" in stderr


def test_a_pass_holds_each_row_once_and_can_start_at_any_batch(tmp_path):
    rows, path = 100_000, tmp_path / "log.parquet"
    pq.write_table(pa.table({"y": np.arange(rows) % 2, "number": np.arange(rows), "id": ["a"] * rows}), path)
    log = ClickLog([path], ColumnOptions(patterns={"dense": ["number"]}), 0.2)

    def numbers(start):
        return torch.cat([b.dense[:, 0] for b in epoch_batches(log, 3000, None, seed=(0,), start=start, stop=rows)])

    found, ordered = numbers(0), torch.arange(rows).float()
    assert torch.equal(found[:80_000].sort().values, ordered[:80_000])
    assert torch.equal(found[80_000:], ordered[80_000:])
    assert not torch.equal(found, ordered)
    for start in (3000, 30_000, 78_000, 80_000):
        assert torch.equal(numbers(start), found[start:])


def test_metrics_match_scikit_learn():
    torch.manual_seed(0)
    logits = torch.cat([torch.randn(5000) * 2 - 3, torch.zeros(500)]).double()
    labels, metrics = torch.bernoulli(logits.sigmoid()), Scores()
    for part in zip(logits.split(999), labels.split(999), strict=True):
        metrics.add(*part)
    assert metrics.auc == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
    assert metrics.log_loss == pytest.approx(log_loss(labels, logits.sigmoid()))


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("embank", run_name="__main__")
    assert exit.value.code == "embank: the command line needs typer. In a clone of embank, run: pip install '.[cli]'"
