import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from embank.ids import Hashed, hash
from tests.support.click_logs import as_text, rows_of, shop_log

RELEASED = Path(__file__).parent / "released"  # a log, and the checkpoint of a version without id maps
ROWS = rows_of(shop_log(1000))


def released_row(text, rows):
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return ((state ^ state >> 32) * 0x9E3779B97F4A7C15 % 2**64 >> 32) * rows >> 32


@pytest.mark.parametrize("rows", [1, 37, 131_072, 10**9, 2**32 - 1])
def test_every_text_keeps_its_released_row(rows):
    texts = ["", "São Paulo", *map(str, range(-1000, 1000))]
    assert Hashed().build(rows).find(hash(pa.array(texts))).tolist() == [released_row(text, rows) for text in texts]


def test_consecutive_texts_get_distinct_ids_that_spread_over_an_id_space():
    texts = pa.array(np.arange(500_000)).cast(pa.string())
    assert len(np.unique(hash(texts))) == len(texts)  # 32 bits would collide
    counts = np.bincount(hash(texts, 1024).numpy())
    assert len(counts) == 1024
    assert counts.var() < 1.2 * counts.mean()  # as for random ids
    assert hash(texts[7:9]).tolist() == hash(pa.array([" 7 ", "8.0"])).tolist()


@pytest.mark.parametrize("storage", [[], ["--storage", "store"]])
def test_a_released_checkpoint_resumes(train, tmp_path, monkeypatch, storage):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    options = ["log.csv", "--multi", "tags", "--dim", 2, "--rows", 37, "--batch-size", 8, "--checkpoint", "run"]
    assert "was trained with --ids hashed, not dynamic" in train(*options, "--ids", "dynamic").refusal
    # As that version printed them. The last run loads what the second has saved.
    for epochs, log_loss in (1, 0.68508696), (2, 0.65319668), (2, 0.65319668):
        outcome = train(*options, *storage, "--epochs", epochs)
        assert "Resuming" in outcome.stderr
        assert outcome.result["log_loss"] == pytest.approx(log_loss, abs=1e-6)


@pytest.mark.parametrize("ids", ["dynamic", "pruned"])
def test_a_map_learns_and_resumes(train, save, ids):
    options = [save(as_text(ROWS)), "--ids", ids, "--ignore", "price", "--batch-size", 16, "--rows", 50]
    assert train(*options, "--checkpoint", "run").result["auc"] > 0.8
    assert train(*options, "--checkpoint", "run", "--epochs", 2).result == train(*options, "--epochs", 2).result


def test_rows_in_use_and_their_share_of_the_traffic(command, train, save):
    path = save(as_text([["y", "item"], *([n % 2, n % 10] for n in range(100))]))
    result = train(path, "--ids", "dynamic", "--rows", 4, "--batch-size", 80).result
    assert [result[key] for key in ("rows_in_use", "capacity", "coverage")] == [4, 4, 0.4]
    _, stdout, stderr = command("train", path, "--ids", "dynamic")
    assert "Rows in use        10 of 320\nTraffic with a row 100.0%" in stdout
    assert "10 rows cover 100.0%" in stderr
    assert train(path, "--ids", "pruned").result["id_space"] == 8 * 320
    assert train(path, "--ids", "pruned", "--id-space", 320).result["coverage"] == 1


def test_ids_still_names_columns(train, save):
    path = save(as_text([["y", "Dynamic", "size"], *([n % 2, n % 3 + 0.5, n % 5 + 0.5] for n in range(100))]))

    def meaning(arguments):
        result = train(path, *arguments.split()).result
        return result["id_map"], result["columns"]["ids"]

    assert meaning("--ids size --ids pruned") == ("pruned", ["size"])
    assert meaning("--ids DYNAMIC") == ("hashed", ["dynamic"])
    assert meaning("--ids dynamic,size") == ("hashed", ["dynamic", "size"])
    assert meaning("--ids dynamic --ids DYNAMIC") == ("dynamic", ["dynamic"])
    assert meaning("--ids dynamic --ids size --ignore dynamic") == ("dynamic", ["size"])
    assert "could mean the id map or the column" in train(path, "--ids", "dynamic").refusal
    assert "one map, not hashed and pruned" in train(path, "--ids", "pruned", "--ids", "hashed").refusal
    assert "--id-space needs --ids pruned" in train(path, "--id-space", 9).refusal
