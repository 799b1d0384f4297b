"""What is published, and when."""

import copy
import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Embeddings, Publisher, Replica, Table, optim
from embank.errors import ConfigError, RangeError, StreamError, UsageError
from embank.stores import Disk, Host
from embank.stream import message, publisher, publisher_state
from embank.stream.logs.folder import FolderLog
from tests.support.reference import assert_same_bits, random_batch, run_python, tensors_of, train
from tests.support.streams import FolderInside, bytes_of, eventually, zeros
from tests.support.twins import TABLES, Twins


def rows_in(inside, version):
    parts = [data for key, data in inside.messages().items() if key[0].endswith("deltas") and key[1] == version]
    blocks = [block for data in parts for block in message.Message.decode(np.frombuffer(data, np.uint8)).blocks]
    return [(block.table, row) for block in blocks for row in block.rows.tolist()]


@pytest.mark.parametrize("precision", ["fp32", "int4", {"a": "fp8", "b": "bf16", "c": "int8"}])
def test_a_replica_equals_a_fresh_quantize(start, log, small_parts, precision):
    trainer = start(log, precision=precision)
    replica = Replica(log)
    for steps in (0, 1, 3):
        trainer.train(steps)
        assert replica.lag.versions == steps and replica.poll() == steps
        trainer.check(replica)
        assert (replica.version, replica.lag, replica.error) == (trainer.publisher.version, (0, 0), None)
    batch = random_batch(trainer.bags)
    assert_same_bits(tensors_of(Replica(log)(batch)), tensors_of(embank.quantize(trainer.bags, precision)(batch)))


@pytest.mark.parametrize("tier", ["own", "host", "disk"])
@pytest.mark.long_in_interpreter
def test_every_tier_publishes_with_prefetches_in_flight(device, tmp_path, tier):
    store = {"own": None, "host": Host(), "disk": Disk(tmp_path / "store")}[tier]
    twins = Twins(store, Cache(700) if store else None, device).optimize(optim.RowwiseAdagrad)
    twins.train(random_batch(twins.plain))
    interpreted = device.type == "cpu" and twins.cached.engine.tables.backend.reaches_host  # which allows one thread
    with Publisher(twins.cached, tmp_path / "log", precision="int8", every=2, blocking_copy=interpreted) as sender:
        replica = Replica(tmp_path / "log", device=device)
        batches = [random_batch(twins.plain) for _ in range(4)]
        states = [bytes_of(embank.quantize(twins.plain, "int8"))]
        for step, batch in enumerate(embank.prefetching(batches, twins.cached, depth=2), 1):
            twins.train(batch)
            states += [bytes_of(embank.quantize(twins.plain, "int8"))] * (step % 2 == 0)
            replica.poll()
            assert_same_bits(bytes_of(replica), states[replica.version])
        sender.flush()
        replica.poll()
        assert replica.version == 2
        assert_same_bits(bytes_of(replica), states[2])
    twins.check()


@pytest.mark.parametrize("blocking", [False, True])
def test_a_delta_has_each_changed_row_once_and_no_other(tmp_path, blocking):
    bags, inside = EmbeddingBags([Table("a", 50, 4), Table("b", 50, 4)]), FolderInside(tmp_path)
    optimizer = optim.SGD(bags)
    with Publisher(bags, tmp_path, every=2, blocking_copy=blocking):
        bags.freeze("b")
        bags(Batch.from_dict({"a": [40], "b": [41]}))
        for ids in ([3, 1, 3], [1, 9, 9], [20, 20, 20]):
            train(bags, optimizer, Batch.from_dict({"a": ids, "b": ids}))
        bags.write("b", [7], zeros(1, 4))
    assert [rows_in(inside, version) for version in range(4)] == [[], [(0, 1), (0, 3), (0, 9)], [(0, 20), (1, 7)], []]
    assert not Replica(tmp_path).read("b", [7]).any()
    assert bags.engine.tables.changes is None


def test_the_trainer_joins_a_slow_copy_before_it_overwrites_a_row(start, tmp_path, monkeypatch):
    from embank.stream.source import Source

    trainer, read, go = start(tmp_path), Source._encode, threading.Event()
    monkeypatch.setattr(Source, "_encode", lambda *arguments: go.wait(30) and read(*arguments))
    trainer.train(flush=False)  # the step returns though its copy has not read a row
    assert trainer.publisher.version == 0
    threading.Timer(0.1, go.set).start()
    trainer.bags.write("a", range(60), zeros(60))
    eventually(lambda: trainer.publisher.version == 1)
    trainer.check(Replica(tmp_path))


def test_dense_state_is_of_the_same_step_as_the_rows(tmp_path):
    bags, head = Embeddings([Table("a", 9, 4)]), torch.nn.Linear(4, 1)
    optimizer = optim.Combined(optim.SGD(bags, lr=0.1), torch.optim.Adam(head.parameters(), 0.1, fused=True))
    scaler, batch, outputs = torch.amp.GradScaler("cpu"), Batch.from_dict({"a": [1, 2]}), []
    with Publisher(bags, tmp_path, extra=head.state_dict) as sender:
        replica, served = Replica(tmp_path), copy.deepcopy(head)
        for factor in (1, float("inf"), 1):
            scaler.scale(head(bags(batch)).sum() * factor).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            outputs.append(head(bags(batch)))
            head.bias.data += 1  # after the step, so not in its version
            eventually(lambda: sender.version == len(outputs))
            replica.poll()
            with replica.pinned() as held:
                served.load_state_dict(held.extra)
                assert_same_bits(served(held(batch)), outputs[-1])


def test_steps_inside_backward_are_published(tmp_path):
    bags = EmbeddingBags(TABLES)
    optimizer = optim.SGD(bags, lr=0.1, in_backward=True)
    with Publisher(bags, tmp_path) as sender:
        for _ in range(3):
            train(bags, optimizer, random_batch(bags))
    assert sender.version == 3
    assert_same_bits(bytes_of(Replica(tmp_path)), bytes_of(embank.quantize(bags, "fp32")))


@pytest.mark.parametrize("stored", [False, True])
def test_a_load_a_move_and_a_close_reach_the_replica(start, tmp_path, stored):
    tables = [replace(table, storage=Disk(tmp_path / "store") if stored else None) for table in TABLES]
    trainer = start(log := tmp_path / "log", EmbeddingBags(tables), every=2)
    trainer.train(2)
    embank.save(tmp_path / "checkpoint", trainer.bags, trainer.optimizer)
    trainer.train(4)
    replica = Replica(log)
    embank.load(tmp_path / "checkpoint", trainer.bags, trainer.optimizer)
    trainer.steps, runs = 2, {replica.run}
    for change in (lambda: None, trainer.bags.reset_parameters if stored else trainer.bags.bfloat16):
        change()
        trainer.history[trainer.steps] = trainer.rows()
        trainer.publisher.flush()
        replica.poll()
        trainer.check(replica)
        runs.add(replica.run)
    assert len(runs) == 3
    trainer.train(flush=False)
    trainer.bags.close()
    replica.poll()
    trainer.check(replica)
    with pytest.raises(UsageError, match="closed"):
        trainer.publisher.publish()


def test_changes_to_raw_memory_need_a_whole_publication(start, tmp_path):
    trainer = start(tmp_path)
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(trainer.bags.state_dict()["a.weight"])).fill_(3)
    trainer.publisher.publish(whole=True)
    trainer.publisher.flush()
    assert Replica(tmp_path).read("a", range(60)).eq(3).all()


@pytest.mark.parametrize("blocking", [False, True])
def test_a_row_that_does_not_fit_is_an_error_and_nothing_is_dropped(start, tmp_path, blocking):
    trainer = start(tmp_path, precision="fp16", blocking_copy=blocking)
    replica = Replica(tmp_path)
    trainer.bags.write("a", [1], torch.ones(1, 8))
    trainer.bags.write("b", [44], torch.full((1, 8), 1e6))
    with pytest.raises(RangeError, match="row 44 of table 'b'"):
        for _ in range(2):
            train(trainer.bags, trainer.optimizer, random_batch(trainer.bags))
    with pytest.raises(RangeError):
        trainer.publisher.flush()
    assert replica.poll() == 0
    with pytest.raises(RangeError, match="row 44 of table 'b'"):
        Publisher(trainer.bags, tmp_path / "another", precision="fp16")
    trainer.bags.write("b", [44], zeros(1))
    trainer.train()
    assert replica.poll() == 1
    trainer.check(replica)


@pytest.mark.parametrize("like", [lambda x: torch.tensor([1, x]).bfloat16(), lambda x: np.array([1, x]), float])
def test_nan_in_the_extra_is_an_error_and_nothing_is_dropped(tmp_path, like):
    bags, state = EmbeddingBags(TABLES), {"head": [like(-np.inf)]}
    with Publisher(bags, tmp_path, extra=lambda: state) as publisher, Replica(tmp_path) as replica:
        bags.write("a", [1], torch.ones(1, 8))
        state["head"] = [like(np.nan)]
        with pytest.raises(RangeError, match=r"extra\['head'\]\[0\]: it has NaN"):
            publisher.flush()
        assert replica.poll() == 0
        state["head"] = [2.0]
        publisher.flush()
        assert replica.poll() == 1 and replica.extra == state and replica.read("a", [1]).eq(1).all()


@pytest.mark.parametrize("stored", [False, True])
def test_a_snapshot_is_scanned_while_training_goes_on(start, tmp_path, monkeypatch, small_parts, stored):
    tables = [replace(table, storage=Host() if stored else None) for table in TABLES]
    bags = EmbeddingBags(tables, cache=Cache(700) if stored else None)
    bags.write("a", range(60), torch.randn(60, 8))
    turns, append = threading.Semaphore(1), FolderLog.append

    def slowly(log, lane, *rest):
        assert lane.endswith("deltas") or turns.acquire(timeout=30)
        append(log, lane, *rest)

    monkeypatch.setattr(FolderLog, "append", slowly)
    monkeypatch.setattr(publisher, "_AWAITED_BYTES", 1)
    trainer = start(tmp_path, bags, every=1000)
    with pytest.raises(StreamError, match="has no snapshot"):
        Replica(tmp_path, timeout=0)
    while trainer.publisher.version is None:
        trainer.train(flush=False)
        turns.release()
    replica = Replica(tmp_path)
    assert 3 < replica.extra < 1000
    trainer.check(replica, replica.extra)


def test_the_log_stays_bounded_and_a_caught_up_replica_skips_snapshots(start, inside, log):
    trainer = start(log, snapshot_after=60_000)
    replica, idle = Replica(log), Replica(log)
    memory = replica.stored()["a"].rows.data_ptr()
    for _ in range(40):
        trainer.train()
        replica.poll()
        trainer.check(replica)
    trainer.publisher.close()
    assert replica.stored()["a"].rows.data_ptr() == memory
    assert len(inside.messages()) < 20 and min(key[1] for key in inside.messages()) > 20
    idle.poll()
    trainer.check(idle)


def test_a_delta_too_large_for_memory_goes_through_a_file(start, tmp_path, monkeypatch, small_parts):
    monkeypatch.setattr(publisher_state, "IN_MEMORY", 1000)
    trainer = start(tmp_path)
    trainer.train(2)
    trainer.check(Replica(tmp_path))


def test_a_second_publisher_is_refused(start, log):
    first = start(log)
    with pytest.raises(StreamError, match="another publisher"):
        start(log)
    first.train(2)
    replica = Replica(log)
    first.publisher.close()
    second = start(log, EmbeddingBags(TABLES, seed=1))
    second.publisher.flush()
    replica.poll()
    second.check(replica)
    assert replica.version == 3


def test_logs_on_one_server_are_apart_and_keep_its_password(start, redis_server):
    redis_server.call("CONFIG", "SET", "requirepass", "s3cret")
    url = redis_server.url.replace("//", "//:s3cret@")
    logs = [url, embank.stores.Redis(url, namespace="a:b*")]
    for seed, log in enumerate(logs):
        start(log, EmbeddingBags(TABLES, seed=seed)).check(Replica(log))
    with pytest.raises(StreamError, match="refused") as caught:
        start(url.replace("s3cret", "wr0ng"))
    assert "wr0ng" not in str(caught.value)


def test_a_dropped_publisher_delivers_and_lets_go(tmp_path):
    bags = EmbeddingBags(TABLES)
    optimizer, sender = optim.SGD(bags), Publisher(bags, tmp_path)
    train(bags, optimizer, random_batch(bags))
    with pytest.warns(UserWarning, match="never closed"):
        del sender
        gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("embank-publish")]
    with pytest.raises(UsageError, match="Keep a reference"):
        train(bags, optimizer, random_batch(bags))
    train(bags, optimizer, random_batch(bags))
    assert Replica(tmp_path).version == 1 and bags.engine.tables.changes is None
    Publisher(bags, tmp_path).close()


@pytest.mark.cuda
def test_tables_that_a_cuda_graph_steps_are_refused(tmp_path):
    bags = EmbeddingBags([Table("a", 9, 4)], device="cuda", seed=0)
    optimizer, batch = optim.SGD(bags), Batch.from_dict({"a": [1]}).to("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        bags(batch).sum().backward(), optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        bags(batch).sum().backward(), optimizer.step()
    with pytest.raises(UsageError, match="CUDA graph"):
        Publisher(bags, tmp_path)


@pytest.mark.long
def test_a_process_may_fork_and_exit_with_everything_open(tmp_path):
    code = """
        import os, sys, embank
        bags = embank.EmbeddingBags([embank.Table("a", 9, 4)])
        optimizer, publisher = embank.optim.SGD(bags), embank.Publisher(bags, sys.argv[1])
        replica = embank.Replica(sys.argv[1]).follow()
        for step in range(3):
            bags(embank.Batch.from_dict({"a": [step]})).sum().backward()
            optimizer.step()
            if step == 1 and not (child := os.fork()):
                bags.write("a", [0], [[9.0] * 4])
                sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code, tmp_path)
    assert (replica := Replica(tmp_path)).version == 3 and replica.read("a", [0]).max() < 1


def test_the_stages_show_in_a_profile(start, tmp_path):
    trainer = start(tmp_path, blocking_copy=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.train()
    assert {"embank.publish", "embank.publish.copy", "embank.publish.flush"} <= {e.name for e in profile.events()}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"every": 0}, "every"),
        ({"precision": "int3"}, "precision"),
        ({"precision": {"a": "int8"}}, "lacks"),
        ({"extra": {}}, "function"),
        ({"extra": object}, "cannot publish extra"),
        ({"timeout": 0}, "timeout"),
        ({"log": 3}, "log must be"),
        ({"log": "s3://bucket"}, "Redis URL"),
    ],
)
def test_bad_options_are_refused_and_leave_the_log_free(tmp_path, options, problem):
    bags = EmbeddingBags(TABLES)
    with pytest.raises(ConfigError, match=problem):
        Publisher(bags, **{"log": tmp_path, **options})
    assert bags.engine.tables.changes is None
    Publisher(bags, tmp_path).close()


@pytest.mark.cuda
@pytest.mark.parametrize("storage", [None, Host()])
def test_a_published_step_does_not_wait_for_the_gpu(tmp_path, storage):
    tables = [Table("a", 10_000, 64, storage=storage)]
    bags = EmbeddingBags(tables, device="cuda", cache=Cache("1MiB") if storage else None, seed=0)
    optimizer, dense = optim.SGD(bags, lr=0.1), torch.zeros(3, device="cuda")
    batch = random_batch(bags, 64)
    with Publisher(bags, tmp_path, extra=lambda: dense) as sender:
        for _ in range(3):
            train(bags, optimizer, batch)
        dense += 0  # loads the kernel, which may wait for the device
        sender.flush()
        torch.cuda._sleep(2_000_000_000)  # about a second
        asleep = torch.cuda.current_stream().record_event()
        dense += 1
        train(bags, optimizer, batch)
        dense += 1
        assert not asleep.query()
    replica = Replica(tmp_path, device="cuda")
    assert replica.extra.tolist() == [1, 1, 1]
    assert_same_bits(bytes_of(replica), bytes_of(embank.quantize(bags, "fp32")))
