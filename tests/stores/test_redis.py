"""Redis stores on a real server, through outages, lost data and rival jobs."""

import itertools
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack, closing

import numpy as np
import pytest

from embank import EmbeddingBags, Table
from embank.errors import ConfigError, StoreError
from embank.stores import Redis
from embank.stores.redis import namespace as namespaces
from tests.support.stores import Checked, all_keys, ids, noise

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")

STATE, ROWS, DRAFT = (f"embank:named:job:{key}" for key in ("state", "rows", "draft"))
SECRET = "hunter2"


@pytest.fixture
def join(redis_server):
    """Opens a store on the test's server."""
    with ExitStack() as stack:

        def join(namespace="job", model=(), url=redis_server.url, **options):
            return Checked(stack.enter_context(closing(Redis(url, namespace=namespace, **options).open())), model)

        yield join


@pytest.fixture
def fork():
    """Runs a function in another process."""
    processes = []

    def fork(function):
        processes.append(multiprocessing.get_context("fork").Process(target=function))
        processes[-1].start()
        return processes[-1]

    yield fork
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(namespaces, "BEAT_SECONDS", 0.02)


def exit_code(process):
    process.join(30)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def committed(job):
    job.write(range(1000), 100)
    job.records.commit(b"first")
    return job


def assert_refuses_until_cleared(job, reason):
    for call in (
        lambda: job.check([1, 10**9], 8),
        lambda: job.records.write(ids(1), noise(1, 8)),
        lambda: all_keys(job.records),
        lambda: job.records.commit(b"never"),
    ):
        with pytest.raises(StoreError, match=rf"{reason}.*embank\.load"):
            call()
    job.clear()
    job.write(range(500, 1500), 12)
    job.records.commit(b"recovered")
    job.check_all()


def test_declaring_a_store_contacts_nothing(redis_server):
    redis_server.kill()
    store = Redis(redis_server.url, retries=0)
    assert len({store, Redis(redis_server.url, retries=0), Redis(redis_server.url, retries=0, namespace="a")}) == 2
    with pytest.raises(StoreError, match=f"cannot reach {redis_server.url}"):
        store.open()


@pytest.mark.parametrize(
    "options",
    [{"url": url} for url in (None, "", "localhost", "http://localhost", "redis://", "redis://localhost/zero")]
    + [{"url": "redis://localhost?socket_timeout=1"}, {"url": "redis://localhost?ssl_ca_certs=a"}]
    + [{"namespace": ""}, {"namespace": 3}, {"timeout": 0}, {"timeout": float("nan")}, {"retries": -1}],
)
def test_bad_declarations(options):
    pytest.importorskip("redis")
    with pytest.raises(ConfigError, match=f"(?i){next(iter(options))}"):
        Redis(**{"url": "redis://localhost"} | options)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match=r"embank\[redis\]"):
        Redis("redis://localhost")


def test_databases_and_unix_sockets(redis_server, join):
    redis_server.restart("--unixsocket", "socket")
    job = committed(join(url=f"{redis_server.url}/3"))
    join().check_all()
    join(model=job.model, url=f"unix://{redis_server.folder}/socket?db=3").check_all()


def test_many_rows_go_in_each_command(redis_server, join):
    job = join()
    job.write(range(50_000), 264)
    job.check(range(50_000), 264)
    assert int(redis_server.call("INFO", "stats").split(b"total_commands_processed:")[1].split()[0]) < 500


def test_a_record_may_be_larger_than_a_chunk_but_has_a_limit(join):
    job = join()
    job.write([1, 2], 5 << 20)
    with pytest.raises(StoreError, match="64 MiB"):
        job.records.write(ids(1), np.zeros((1, 65 << 20), np.uint8))
    job.check_all()


def test_a_server_that_is_down_is_an_error_until_it_returns(redis_server, join):
    job = committed(join(retries=1))
    job.write([5], 8)
    redis_server.stop()
    for call in (job.check_all, job.records.clear, lambda: job.records.write(ids(1), noise(1, 8))):
        with pytest.raises(StoreError, match=rf"cannot reach {redis_server.url} \(tries: 2\)"):
            call()
    redis_server.start()
    job.write([6], 8)
    job.check_all()


def test_retries_outlast_a_short_outage(redis_server, join):
    job = committed(join(retries=8))
    redis_server.stop()
    (restart := threading.Timer(0.1, redis_server.start)).start()
    job.write(range(30_000), 8)
    restart.join()
    job.check_all()


@pytest.mark.long
def test_a_frozen_server_times_out_and_its_late_replies_are_not_mistaken(redis_server, join):
    job = committed(join(timeout=0.4, retries=1))
    with redis_server.paused():
        for call in (lambda: job.check([1], 100), lambda: job.write(range(40_000), 264)):
            with pytest.raises(StoreError, match=f"(?i){redis_server.url}.*timed? ?out"):
                call()
    job.write(range(40_000), 20)
    job.records.commit(b"second")
    job.check([2], 100)
    job.check_all()


def test_a_write_that_arrives_late_does_not_undo_a_newer_one(redis_server, join, monkeypatch):
    job, sent, send = committed(join()), [], socket.socket.sendall
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendall", lambda self, data: (sent.append(bytes(data)), send(self, data)))
        job.write([1], 8)
    job.write([1], 8)
    with socket.create_connection(("127.0.0.1", redis_server.port), timeout=30) as late, late.makefile("rb") as lines:
        late.sendall(next(request for request in sent if b"MULTI" in request) + b"PING\r\n")
        assert b"+PONG\r\n" in lines
    job.check_all()


def test_a_job_whose_connections_were_dropped_keeps_its_lease(redis_server, join):
    job = committed(join())
    redis_server.call("CLIENT", "KILL", "TYPE", "normal")
    with pytest.raises(StoreError, match="in use"):
        join().clear()
    job.write([1], 8)
    job.check_all()


def test_listing_keys_survives_a_dropped_connection_but_not_a_restart(redis_server, join):
    job = join()
    job.write(range(30_000), 8)
    first, second = job.records.keys(), job.records.keys()
    batches = [next(first)], [next(second)]
    redis_server.call("CLIENT", "KILL", "TYPE", "normal")
    assert np.sort(np.concatenate([*batches[0], *first])).tolist() == list(range(30_000))
    redis_server.stop()
    redis_server.start()
    with pytest.raises(StoreError, match="restarted"):
        next(second)


@pytest.mark.parametrize("namespace", ["job", None])
@pytest.mark.parametrize("loss", ["flush", "restart", "older snapshot", "rows", "draft", "state"])
def test_lost_data_is_an_error_until_the_store_is_cleared(redis_server, join, namespace, loss):
    job = committed(join(namespace))
    if loss == "older snapshot":
        redis_server.call("SAVE")
    job.write(range(10), 100)  # the number of rows stays the same
    if loss == "flush":
        redis_server.call("FLUSHALL")
    elif loss in ("rows", "draft", "state"):  # a private store has only its draft
        redis_server.call("DEL", *redis_server.call("KEYS", f"*:{loss}") or redis_server.call("KEYS", "*:draft"))
    else:
        redis_server.restart()
    assert_refuses_until_cleared(job, "lost data")


def test_a_snapshot_from_before_a_clear_is_noticed(redis_server, join):
    job = committed(join())
    redis_server.call("SAVE")
    job.clear()
    redis_server.restart()
    assert_refuses_until_cleared(job, "lost data")


def test_eviction_is_noticed_by_writers_readers_and_later_jobs(redis_server, join):
    job = committed(join())
    reader = join()
    redis_server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "maxmemory", 1)
    wait_until(lambda: not redis_server.call("EXISTS", ROWS))
    redis_server.call("CONFIG", "SET", "maxmemory", 0)
    with pytest.raises(StoreError, match="lost data"):
        reader.check([1], 8)
    assert_refuses_until_cleared(job, "lost data")
    job.records.close()
    redis_server.call("DEL", ROWS)
    assert_refuses_until_cleared(join(), "lost data")


def test_a_named_table_is_not_started_on_a_server_that_may_have_evicted_it(redis_server):
    def bags(namespace):
        return EmbeddingBags([Table("t", 9, 4, storage=Redis(redis_server.url, namespace=namespace))])

    redis_server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    (first := bags("job")).write("t", [0], [[1.0] * 4])
    first.close()
    redis_server.call("CONFIG", "SET", "maxmemory", "1gb")
    bags("job").close(), bags(None).close()
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    wait_until(lambda: not redis_server.call("DBSIZE"))
    with pytest.raises(StoreError, match="noeviction"):
        bags("job")


def test_a_full_server_refuses_writes_and_can_still_be_read_and_cleared(redis_server, join):
    job = committed(join())
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        job.records.write(ids(1, 5000), noise(2, 8))
    job.check_all()
    job.records.close()
    (successor := join()).clear()
    successor.records.commit(b"empty")
    assert not redis_server.call("EXISTS", ROWS)


def test_uncommitted_writes_are_seen_by_nobody_else_and_are_removed_at_close(redis_server, join):
    job = committed(join())
    reader = join(model=job.model)
    for change in (lambda: job.write(range(990, 1010), 100), job.clear, lambda: job.write([1], 8)):
        change()
        job.check_all()
        reader.check_all()
    job.records.close()
    with pytest.raises(StoreError, match="closed"):
        job.check([1], 8)
    assert not redis_server.call("EXISTS", DRAFT)
    join(model=reader.model).check_all()


def test_what_an_earlier_release_left_uncommitted_is_refused_until_it_is_cleared(redis_server, join):
    committed(join()).records.close()
    redis_server.call("HSET", STATE, "dirty", 1)
    assert_refuses_until_cleared(join(), "did not commit")


def test_a_reader_follows_its_commit_while_that_is_folded(join):
    job = committed(join())
    job.write(range(500, 6000), 12)
    job.records.commit(b"second", undoable=True)
    readers = [join(model=job.model) for _ in range(2)]
    readers[0].check_all()
    job.write(range(7000), 20)
    readers[0].check_all()
    readers[1].check(range(7000), 100)


@pytest.mark.parametrize("key", [ROWS, DRAFT])
def test_a_loss_before_a_fold_still_shows_after_it(redis_server, join, key):
    job = committed(join())
    job.write(range(990, 1010), 12)
    job.records.commit(b"second", undoable=True)
    job.records.close()
    redis_server.call("DEL", key)
    (successor := join()).clear()
    successor.records.close()
    assert_refuses_until_cleared(join(), "lost data")


def test_a_second_live_writer_is_refused(join):
    job = committed(join())
    rival = join(model=job.model)
    for call in (rival.records.clear, lambda: rival.records.write(ids(1), noise(1, 8))):
        with pytest.raises(StoreError, match=f"in use by another job .*-{os.getpid()}-"):
            call()
    rival.records.close()
    job.write([2], 8)
    job.check_all()


def test_a_job_does_not_go_on_from_rows_that_changed_since_it_opened(join):
    late = join()
    committed(join()).records.close()
    for call in (late.check_all, lambda: late.write([1], 8)):
        with pytest.raises(StoreError, match="changed by another job"):
            call()


@pytest.mark.parametrize("clears", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_job_that_is_killed_before_any_request_leaves_its_last_commit(redis_server, join, fork, monkeypatch, clears):
    def second(job):
        if clears:
            job.clear()
        job.write(range(700, 1300), 12)

    def train():
        requests, send = itertools.count(), socket.socket.sendall

        def send_or_die(self, data):
            if threading.current_thread() is threading.main_thread() and next(requests) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            send(self, data)

        job = join(model=models[b"first"])
        socket.socket.sendall = send_or_die
        second(job)
        job.records.commit(b"second")
        job.write(range(2000), 8)
        os._exit(0)

    monkeypatch.setattr(namespaces, "MISSED_BEATS", 0)
    monkeypatch.setattr("embank.stores.redis.records._FOLDED_ROWS", 250)
    models, found = {b"first": committed(join("model")).model}, []
    second(twin := join(None, models[b"first"]))
    models[b"second"] = twin.model
    for fatal in itertools.count():  # noqa: B007
        redis_server.call("DEL", STATE, ROWS, DRAFT)
        committed(join()).records.close()
        code, successor = exit_code(fork(train)), join()
        found.append(successor.records.note())
        successor.model = dict(models[found[-1]])
        successor.check_all()
        successor.write([5, 5000], 16)
        successor.records.commit(b"third")
        successor.check_all()
        successor.records.close()
        assert not redis_server.call("EXISTS", DRAFT)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and found == sorted(found) and min(map(found.count, models)) >= 3


def test_a_job_that_wakes_to_find_a_successor_changes_nothing(redis_server, join, fork, impatient):
    def train():
        job = committed(join())
        os.kill(os.getpid(), signal.SIGSTOP)
        for call in (lambda: job.write(range(30_000), 8), lambda: job.records.commit(b"stale")):
            with pytest.raises(StoreError, match="another job"):
                call()
        job.records.close()

    sleeper = fork(train)
    assert os.WIFSTOPPED(os.waitpid(sleeper.pid, os.WUNTRACED)[1])
    successor = join()
    successor.write(range(1000), 12)
    os.kill(sleeper.pid, signal.SIGCONT)
    assert exit_code(sleeper) == 0
    successor.write([3], 12)
    successor.check_all()
    assert join().records.note() == b"first"
    assert sorted(redis_server.call("KEYS", "*")) == [DRAFT.encode(), ROWS.encode(), STATE.encode()]


def test_processes_read_one_store_at_once(join, fork):
    job = committed(join())

    def serve():
        for _ in range(10):
            join(model=job.model).check_all()
            job.check_all()  # inherited
        with pytest.raises(StoreError, match="fork"):
            job.write([1], 8)
        job.records.close()

    assert [exit_code(reader) for reader in [fork(serve) for _ in range(3)]] == [0, 0, 0]
    job.write([1], 8)
    job.check_all()


def test_stores_without_a_namespace_are_private_and_leave_nothing(redis_server, join):
    first, second = committed(join(None)), join(None)
    second.check_all()
    second.write(range(10), 8)
    first.check_all()
    first.records.close()
    second.check_all()
    second.records.close()
    assert redis_server.call("KEYS", "*") == []


@pytest.mark.long
def test_a_job_that_ends_without_closing_leaves_nothing(redis_server):
    script = f"""
import sys, embank.stores
assert not {{"numba", "redis"}} & set(sys.modules)
records = embank.stores.Redis({redis_server.url!r}).open()
records.commit(b"")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert redis_server.call("KEYS", "*") == []


def test_private_rows_of_a_long_dead_job_are_removed(redis_server, join, fork, impatient):
    def train():
        committed(join(None))
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(fork(train)) == -signal.SIGKILL
    (dead,) = redis_server.call("ZRANGE", "embank:private", 0, -1)
    idle = committed(join(None))
    committed(join())
    wait_until(lambda: int(redis_server.call("HGET", STATE, "beat")) > 2 * namespaces.MISSED_BEATS)
    assert len(redis_server.call("KEYS", "embank:private:*")) == 4
    redis_server.call("ZINCRBY", "embank:private", -namespaces.ABANDONED_SECONDS, dead)
    wait_until(lambda: len(redis_server.call("KEYS", "embank:private:*")) == 2)
    idle.check_all()


def test_a_namespace_is_only_text(redis_server, join):
    names = ["a", "a:rows", "a%3Arows", "*", "a\r\nb c", "']] --", "{a}", "таблица", "\udc80"]
    redis_server.call("SET", "a", "someone else's")
    jobs = [join(name) for name in names]
    for width, job in enumerate(jobs, 5):
        job.clear()
        job.write(range(width), width)
    for job in jobs:
        job.check_all()
    assert redis_server.call("GET", "a") == b"someone else's"


def assert_tells_no_secret(error):
    assert SECRET not in "".join(traceback.format_exception(error))
    while error:
        assert SECRET not in repr(error)
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("form", ["redis://:{}@{}", "redis://default:{}@{}/1", "redis://{1}?password={0}"])
def test_passwords_are_used_and_never_shown(redis_server, join, form, caplog):
    caplog.set_level(logging.DEBUG)
    url = form.format(f"{SECRET}%2F%40", f"127.0.0.1:{redis_server.port}")
    assert SECRET not in f"{Redis(url)} {Redis(url)!r}"
    assert redis_server.url in repr(Redis(url))
    redis_server.restart("--requirepass", f"{SECRET}/@")
    job = committed(join(url=url, retries=0))
    job.check_all()
    for options in (["--requirepass", "another"], ["--rename-command", "AUTH", ""], None):
        redis_server.restart(*options) if options else redis_server.kill()
        for call in (Redis(url, retries=0).open, job.check_all):
            with pytest.raises(StoreError, match=redis_server.url) as caught:
                call()
            assert_tells_no_secret(caught.value)
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{}/x@localhost",
        "redis://user:1/{}@localhost",
        "redis://user:1?{}@localhost",
        "redis://user:1#{}@localhost",
        "redis://user:{}",
        "redis://:[{}]@localhost",
        "redis://localhost?password=a&{}=b",
        "unix://:a/{}@/socket",
        "redsi://:{}@localhost",
    ],
)
def test_a_badly_quoted_password_is_refused_and_not_shown(form):
    pytest.importorskip("redis")
    with pytest.raises(ConfigError, match="Percent-encode") as caught:
        Redis(form.format(SECRET))
    assert_tells_no_secret(caught.value)
