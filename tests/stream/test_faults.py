"""Logs that are damaged, slow, away or empty, and Ctrl-C."""

import gc
import itertools
import sys
import threading
import weakref

import pytest

from embank import EmbeddingBags, Replica, Table
from embank.errors import EmbankError, StreamError
from embank.ids import Dynamic
from embank.stores import Redis
from embank.stream import target
from embank.stream.logs.folder import FolderLog
from tests.support.damage import Message
from tests.support.fuzzing import bounded
from tests.support.streams import FolderInside, eventually
from tests.support.twins import TABLES


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("missing", "part 1 is missing"),
        ("flipped", "checksum"),
        ("cut off", "checksum"),
        ("empty", "cut off"),
        ("swapped", "is part 1 of delta 3"),
        ("duplicate", "is part 0 of delta 2"),
        ("other run", "is part 1 of delta 2 of run"),
    ],
)
def test_a_bad_delta_is_refused_until_a_snapshot_passes_it(start, inside, log, tmp_path, small_parts, fault, problem):
    start(tmp_path / "other").train(2)
    trainer, other = start(log), FolderInside(tmp_path / "other")
    replica = Replica(log)
    trainer.train(3)
    messages, key = inside.messages(), inside.key(2, 1)
    replacements = {
        "missing": None,
        "flipped": flipped(messages[key], -70),
        "cut off": messages[key][:-64],
        "empty": b"",
        "swapped": messages[inside.key(3, 1)],
        "duplicate": messages[inside.key(2, 0)],
        "other run": other.messages()[other.key(2, 1)],
    }
    inside.put(key, replacements[fault])
    assert replica.poll() == 1 and problem in str(replica.error) and replica.lag.versions >= 2
    trainer.check(replica, step=1)
    trainer.publisher.flush()  # which finds that the replica has asked for a snapshot
    replica.poll()
    trainer.check(replica)
    assert replica.error is None


def test_an_idle_trainer_answers_a_replica_that_cannot_join(start, inside, log):
    trainer = start(log)
    trainer.train(2)
    key = inside.key(0, lane="0")
    inside.put(key, flipped(inside.messages()[key], 400))
    trainer.check(Replica(log))


def test_messages_that_come_again_are_harmless(start, inside, log):
    trainer = start(log)
    trainer.train(1)
    old_head = inside.head()
    trainer.train(2)
    replica, messages = Replica(log), inside.messages()
    trainer.publisher.close()
    inside.put_head(old_head)
    assert (replica.poll(), replica.error, replica.lag.versions) == (0, None, 0)
    trainer.check(replica)
    successor = start(log, EmbeddingBags(TABLES, seed=1))
    successor.publisher.close()
    assert replica.poll() == 1
    for key, data in messages.items():
        inside.put(key, data)
    inside.put_head(old_head)
    assert replica.poll() == 0 and "earlier run" in str(replica.error)
    successor.check(replica)


def test_a_damaged_head_is_reported_and_mended(start, inside, log):
    trainer = start(log)
    replica = Replica(log)
    trainer.train()
    trainer.publisher.close()
    inside.put_head(flipped(inside.head(), 50))
    assert replica.poll() == 0 and "the head" in str(replica.error)
    with pytest.raises(StreamError, match="checksum"):
        Replica(log, timeout=0)
    successor = start(log, EmbeddingBags(TABLES, seed=1))
    replica.poll()
    successor.check(replica)


def test_a_log_that_loses_its_data_gets_a_new_snapshot(start, inside, log):
    trainer = start(log)
    with Replica(log).follow() as replica:
        for steps in (2, 0):  # the second time, the publisher has to notice by itself
            run = replica.run
            inside.wipe()
            trainer.train(steps, flush=bool(steps))
            eventually(lambda: replica.run != run and replica.extra == trainer.steps)  # noqa: B023
            trainer.check(replica)


def test_other_tables_are_refused_and_other_sizes_are_not(start, tmp_path):
    start(tmp_path, EmbeddingBags([Table("a", 9, 4)])).publisher.close()
    replica = Replica(tmp_path)
    larger = start(tmp_path, EmbeddingBags([Table("a", 20, 4)]), precision="int8")
    larger.publisher.close()
    assert replica.poll() == 1
    start(tmp_path, EmbeddingBags([Table("a", 20, 8)])).train()
    assert replica.poll() == 0 and "other tables" in str(replica.error)
    larger.check(replica)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the process's memory")
@pytest.mark.parametrize("ids", [None, Dynamic()])
def test_a_table_that_fits_no_memory_is_named(start, tmp_path, ids):
    tables = [Table("small", 9, 4), Table("vast", 8, 4, ids=ids)]
    (first := start(tmp_path, EmbeddingBags(tables))).publisher.close()
    replica = Replica(tmp_path)
    start(tmp_path, EmbeddingBags(tables)).publisher.close()
    tree = (snapshot := Message(next(tmp_path.glob("embank-*-1/*")))).read()
    for described in filter(None, [vast := tree["note"]["tables"][1], vast["ids"]]):
        described["rows"] = 2**30 if ids else 2**46
    snapshot.write(tree)
    with bounded(1):
        with pytest.raises(MemoryError, match=r"do not fit in memory\. Table 'vast' .* GiB") as caught:
            Replica(tmp_path)
        assert isinstance(caught.value, EmbankError)
        assert replica.poll() == 0 and "Table 'vast'" in str(replica.error)
    first.check(replica)


def test_a_snapshot_that_cannot_be_served_is_not_kept(start, tmp_path, monkeypatch):
    start(tmp_path).publisher.close()
    replica, blank, made = Replica(tmp_path), target.blank, weakref.WeakSet()
    start(tmp_path).publisher.close()
    (inside := FolderInside(tmp_path)).put(inside.key(1), b"")  # the delta that completes the new run's snapshot
    monkeypatch.setattr(target, "blank", lambda *arguments: made.add((placed := blank(*arguments)).tables) or placed)
    assert replica.poll() == 0 and "delta 1" in str(replica.error)
    gc.collect()
    assert not made


def test_changes_coalesce_behind_a_log_that_hangs(start, tmp_path, monkeypatch):
    trainer, append, go = start(tmp_path, blocking_copy=True), FolderLog.append, threading.Event()
    replica = Replica(tmp_path)
    monkeypatch.setattr(FolderLog, "append", lambda *arguments: go.wait(30) and append(*arguments))
    trainer.train(50, flush=False)
    trainer.publisher.sync()
    assert trainer.publisher.version == 0
    go.set()
    eventually(lambda: replica.poll() and replica.extra == 50)  # without another call from the trainer
    trainer.check(replica)
    assert replica.version == 17


@pytest.mark.parametrize("comeback", ["whole", "older", "empty"])
def test_an_outage_is_an_error_and_publishing_resumes(start, redis_server, comeback):
    log = Redis(redis_server.url, timeout=1)
    trainer = start(log, timeout=0.3)
    if comeback == "older":
        redis_server.call("SAVE")
    trainer.train(2)
    replica = Replica(log)
    run = replica.run
    redis_server.stop() if comeback == "whole" else redis_server.kill()
    with pytest.raises(StreamError, match="keeps every change"):
        eventually(lambda: trainer.train(flush=False))
    with pytest.raises(StreamError, match="cannot reach"):
        trainer.publisher.flush()
    assert replica.poll() == 0 and "cannot reach" in str(replica.error)
    trainer.check(replica, step=2)
    trainer.publisher._state._timeout = 30
    redis_server.start()
    trainer.train()
    replica.poll()
    trainer.check(replica)
    assert (replica.run == run) == (comeback == "whole")


def test_a_full_server_is_an_error_that_names_the_cause(start, redis_server):
    trainer = start(redis_server.url, timeout=0.2)
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StreamError, match="OOM"):
        trainer.train()
    trainer.publisher._state._timeout = 30
    redis_server.call("CONFIG", "SET", "maxmemory", 0)
    trainer.train()
    trainer.check(Replica(redis_server.url))


def test_a_folder_keeps_the_files_of_others(start, tmp_path):
    trainer = start(tmp_path)
    own = [tmp_path / "embank-notes", next(tmp_path.glob("embank-*-deltas")) / "notes"]
    for path in own:
        path.write_text("mine")
    trainer.publisher.close()
    start(tmp_path)
    assert [path.read_text() for path in own] == ["mine"] * 2
    with pytest.raises(StreamError, match="cannot publish"):
        start(own[0])


def test_a_publisher_that_was_replaced_cannot_disturb_its_successor(start, inside, log):
    first = start(log, timeout=1)
    with first.publisher._writer._committing:  # as if it were suspended
        inside.wipe()
        second = start(log, EmbeddingBags(TABLES, seed=1))
    with pytest.raises(StreamError, match="another publisher"):
        first.train()
    first.publisher._stop()
    second.train()
    second.check(Replica(log))


def interrupted(call, at):
    """Ctrl-C as the `at`-th Python function starts, where signal handlers run. Returns whether there were so many."""
    calls = itertools.count()

    def trace(frame, *_):
        if (
            frame.f_code.co_filename.endswith(("publisher.py", "publisher_state.py", "threading.py"))
            and next(calls) == at
        ):
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("blocking", [False, True])
def test_publishing_goes_on_after_ctrl_c(start, tmp_path, blocking):
    trainer, replica = start(tmp_path, every=None, blocking_copy=blocking), Replica(tmp_path)
    for at in itertools.count():
        trainer.train(flush=False)
        if not interrupted(trainer.publisher.publish, at):
            break
        trainer.publisher.publish()
        eventually(lambda: replica.poll() and replica.extra == trainer.steps)
        trainer.check(replica)
        trainer.publisher.flush()
    assert at > 3
