import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from embank import EmbeddingBags, Table
from embank.stores import Disk
from tests.support.click_logs import as_text, rows_of, shop_log


@pytest.fixture
def options(save):
    return [save(as_text(rows_of(shop_log()))), "--multi", "tags", "--batch-size", "8", "--rows", "64"]


def scores(outcome):
    return outcome.result["auc"], outcome.result["log_loss"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("ids", ["hashed", "dynamic", "pruned"])
def test_every_store_gives_the_bits_of_memory_twice(train, options, redis_server, ids):
    options += ["--ids", ids]
    expected = scores(train(*options))
    for storage in "host", "store", redis_server.url:
        for policy in "lru", "lfu":
            outcome = train(*options, "--storage", storage, "--cache", "1KiB", "--cache-policy", policy)
            assert scores(outcome) == expected
            assert 0 < outcome.result["hit_rate"] < 1
    assert redis_server.call("DBSIZE") == 0
    assert not list(Path("store").rglob("*.rows"))


def test_the_hit_rate_is_shown_where_there_is_a_cache(command, train, options):
    _, stdout, stderr = command("train", *options, "--storage", "store")
    assert "Cache hit rate     9" in stdout
    assert "hit rate 9" in stderr
    assert train(*options, "--storage", "host").result["hit_rate"] is None


def test_a_run_resumes_on_any_storage(train, options, redis_server):
    places = [["--storage", "a"], ["--storage", "a", "--cache", "1KiB"], [], ["--storage", redis_server.url]]
    for epochs, place in enumerate([*places, ["--storage", "b"], ["--storage", "a"]], 1):
        resumed = train(*options, *place, "--checkpoint", "run", "--epochs", epochs)
        assert ("Resuming" in resumed.stderr) == (epochs > 1)
    assert scores(resumed) == scores(train(*options, "--epochs", 6))


def test_committed_tables_are_neither_used_nor_lost(train, options):
    EmbeddingBags([Table("user", 64, 16, storage=Disk("own"))]).close()
    assert train(*options, "--storage", "other", "--checkpoint", "theirs", "--seed", 1).code == 0
    assert train(*options, "--checkpoint", "run").code == 0
    for store in "own", "other":
        before = contents(store)
        for checkpoint in [], ["--checkpoint", "new"], ["--checkpoint", "run"]:
            assert "holds the tables of another run" in train(*options, "--storage", store, *checkpoint).refusal
        assert contents(store) == before


@pytest.mark.parametrize("option", ["--storage", "--publish"])
@pytest.mark.parametrize("text", ["redis:/x", "http://x", "redis//x", "REDIS://:secret@x", ":secret@x/0", ""])
def test_a_mistyped_url_is_no_folder(train, options, option, text):
    refusal = train(*options, option, text).refusal
    assert f"{option} must be a folder, or a URL" in refusal
    assert "secret" not in refusal
    assert list(Path().iterdir()) == [options[0]]


@pytest.mark.parametrize("arguments", ["train log.csv --checkpoint", "quantize run", "inspect"])
def test_a_url_is_no_folder_to_save_in(command, options, arguments):
    assert command(*arguments.split(), "s3://me:secret@bucket/run").refusal.endswith("local file or folder, not a URL")
    assert list(Path().iterdir()) == [options[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cache 1MiB", "--cache needs --storage"),
        ("--storage host --cache big", "size must be"),
        ("--storage host --cache-policy lfu", "--cache-policy needs --cache"),
        ("--storage host --cache 1MiB --cache-policy mru", "must be 'lrfu', 'lru' or 'lfu'"),
        ("--storage log.csv", "--storage must be a folder, but log.csv is a file"),
        ("--checkpoint log.csv", "--checkpoint must be a folder, but log.csv is a file"),
        ("--publish-every 3", "need --publish"),
        ("--publish out --publish-precision int3", "--publish-precision must be one of"),
    ],
)
def test_bad_options(train, options, arguments, message):
    assert message in train(*options, *arguments.split()).refusal


def test_no_password_is_shown_or_saved(command, train, options, redis_server):
    redis_server.call("CONFIG", "SET", "requirepass", "secret-right")
    right, wrong = (redis_server.url.replace("//", f"//:secret-{word}@") for word in ("right", "wrong"))
    outcomes = [
        train(*options, "--storage", right, "--publish", right, "--checkpoint", "run"),
        train(*options, "--storage", wrong),
        train(*options, "--publish", wrong),
        command("follow", right, "--until-caught-up"),
        command("follow", wrong, "--seconds", 0.2),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 1, 1, 0, 1]
    assert "secret" not in repr([outcomes, contents("run")])


def test_an_error_releases_the_store_and_the_log(train, options):
    options += ["--storage", "store", "--publish", "out"]
    assert train(*options, "--optimizer", "sgd", "--lr", 1e30).code == 1
    assert train(*options).code == 0


def test_sigterm_leaves_no_rows_in_redis_and_draws_the_report(signalled, options, redis_server):
    assert (
        signalled("SIGTERM", *options, "--storage", redis_server.url, "--cache", "1KiB", "--report", "a.png").code
        == 143
    )
    assert redis_server.call("DBSIZE") == 0 and Path("a.png").exists()


@pytest.mark.long
def test_ctrl_c_releases_the_store_and_the_log(options, redis_server):
    options += ["--epochs", "100000", "--storage", redis_server.url, "--cache", "1KiB", "--publish", redis_server.url]
    program = [sys.executable, "-m", "embank", "train", *options, "--threads", "1"]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not redis_server.call("KEYS", "embank:private:*:draft"):
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130, stderr
    assert "Traceback" not in stderr
    assert redis_server.call("KEYS", "embank:private*") == []
    assert not redis_server.call("HGET", *redis_server.call("KEYS", "embank:log:*state"), "owner")
