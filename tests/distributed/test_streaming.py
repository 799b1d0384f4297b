"""One replica follows all ranks, and sees whole versions."""

import shutil
import time

import pytest
import torch
import torch.distributed as dist

import embank
from embank import Batch, Prefetcher, Publisher, Replica, optim
from embank.distributed import ShardedBags
from embank.errors import StreamError
from embank.stores import Disk, Host
from embank.stream.publisher_state import PublisherState
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits, random_batch, train, weights_of
from tests.support.sharded_runs import IDS, built, on, rows, steps
from tests.support.sharding import plans, tables
from tests.support.streams import eventually


def publish(group, log, storage=None, seed=0):
    bags, optimizer = built(group, storage, seed)
    with Publisher(bags, log, extra=lambda: seed):
        steps(group, bags, optimizer, range(4))
    batch = Batch.from_dict(dict.fromkeys(bags.features, IDS.view(-1, 3)))
    with torch.no_grad():
        return rows(bags), batch, bags(batch)


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_a_replica_follows_trainers_of_any_number_of_ranks(tmp_path, request, kind):
    log, replica = request.getfixturevalue("redis_server").url if kind == "redis" else tmp_path, None
    for seed, (size, storage) in enumerate(
        [(3, None), (2, Host()), (0, None), (3, Host()), (1, None)][: 3 if kind == "redis" else 5]
    ):
        expected, batch, pooled = on(size, publish, log=log, storage=storage, seed=seed)[0]
        replica = replica or Replica(log)
        replica.poll()
        for one in (replica, Replica(log)):
            assert (one.extra, one.error) == (seed, None)
            assert_same_bits(rows(one), expected)
            torch.testing.assert_close(one(batch), pooled)


@on_ranks(3)
def test_every_version_is_of_one_step_though_ranks_skip_and_snapshot_on_their_own(group, tmp_path):
    (bags, optimizer), rank, seen = built(group), group.rank(), set()
    history, now = {0: rows(bags)}, [0]
    publisher = Publisher(bags, tmp_path / "log", every=None, extra=lambda: now[0], snapshot_after=(2 + 3 * rank) << 14)
    options = dict(prefetcher=Prefetcher(Disk(tmp_path / "served"))) if rank == 1 else {}
    replica = Replica(tmp_path / "log", **options) if rank < 2 else None
    for step in range(1, 31):
        now[0] = step
        with pytest.MonkeyPatch.context() as patch:
            if step % (4 + rank) == 0:  # a rank whose log has no room folds the step into a later version
                publisher.sync()
                patch.setattr(PublisherState, "has_room", False)
            steps(group, bags, optimizer, [step])
            publisher.publish()
            bags.write("raw", [1000 + step], torch.zeros(1, 16))
        if step % 5 == 2:
            publisher.flush()
        history[step] = rows(bags)
        if replica and not 10 < step < 20:
            replica.poll()
            assert_same_bits(rows(replica), history[replica.extra])
            seen.add(replica.extra)
    publisher.close()
    if replica:
        replica.poll()
        assert replica.extra == 30 and len(seen) > 3
        assert_same_bits(rows(replica), history[30])
        replica.close()


def small(group, seed=0):
    bags = ShardedBags(tables(), group=group, plan=plans(group)[1], seed=seed)
    return bags, optim.SGD(bags, lr=0.1)


@on_ranks(2)
def test_ranks_whose_logs_are_behind_skip_the_same_steps(group, tmp_path):
    (bags, optimizer), now = small(group), [0]
    with Publisher(bags, tmp_path, extra=lambda: now[0]) as publisher, Replica(tmp_path) as replica:
        for now[0] in range(1, 5):
            with pytest.MonkeyPatch.context() as patch:
                if now[0] % 2 == group.rank():
                    patch.setattr(PublisherState, "has_room", False)
                train(bags, optimizer, random_batch(bags))
                publisher.sync()
        publisher.flush()
        assert (replica.poll(), replica.version, replica.extra) == (1, 1, 4)


@on_ranks(2)
@pytest.mark.parametrize("stuck", [0, 1])
def test_the_last_whole_version_opens_however_far_one_rank_has_got_alone(group, tmp_path, stuck):
    log, rank = tmp_path / "log", group.rank()
    own = "embank-rank-1/" * stuck

    def alone(bags, optimizer, publisher):
        for _ in range(3):
            train(bags, optimizer, random_batch(bags))
            if rank != stuck:
                publisher._writer.log.request_snapshot()
            publisher.publish()
            publisher.flush()

    def check(expected):
        with Replica(log, timeout=0) as replica:
            assert replica.error is None
            assert_same_bits(weights_of(replica), expected)
        dist.barrier(group)

    bags, optimizer = small(group)
    with pytest.MonkeyPatch.context() as patch, Publisher(bags, log, every=None) as publisher:
        train(bags, optimizer, random_batch(bags))
        publisher.flush()
        expected = weights_of(bags)
        if rank == stuck:  # from here on it writes where no one reads
            shutil.copytree(log / own, tmp_path / "void")
            patch.setattr(publisher._writer.log, "_path", tmp_path / "void")
        dist.barrier(group)
        alone(bags, optimizer, publisher)
    check(expected)

    for seed in (1, 2):  # restarts that one rank does not survive
        bags, optimizer = small(group, seed)
        with Publisher(bags, tmp_path / "void" if rank == stuck else log, every=None) as publisher:
            alone(bags, optimizer, publisher)
        check(expected)

    with Publisher(bags, log, every=None) as publisher:
        alone(bags, optimizer, publisher)
    check(weights_of(bags))
    for part in (log, log / "embank-rank-1"):
        assert len(list(part.glob("embank-" + "?" * 32 + "-[0-9]*"))) <= 2  # snapshots


@on_ranks(2)
def test_a_version_waits_for_the_slowest_rank(group, tmp_path):
    (bags, optimizer), now = built(group), [0]
    log, head = tmp_path / "log", "embank-rank-1/embank-log.head"
    with Publisher(bags, log, extra=lambda: now[0], every=2) as publisher:
        first, earlier = rows(bags), (log / head).read_bytes()
        now[0] = 1
        steps(group, bags, optimizer, range(3))
        embank.save(tmp_path / "run", bags, optimizer)
    last, copy = rows(bags), tmp_path / f"copy{group.rank()}"
    shutil.copytree(log, copy)
    (copy / head).write_bytes(earlier)
    with Replica(copy).follow() as replica:
        time.sleep(0.05)
        assert (replica.extra, replica.error) == (0, None)
        assert_same_bits(rows(replica), first)
        shutil.copy(log / head, copy / head)
        eventually(lambda: replica.lag.versions == 0)
        assert_same_bits(rows(replica), last)
    dist.barrier(group)

    with Publisher(bags, log) as publisher, Replica(log) as replica:
        steps(group, bags, optimizer, range(2))
        embank.load(tmp_path / "run", bags, optimizer)
        publisher.flush()
        replica.poll()
        assert_same_bits(rows(replica), last)
        with pytest.raises(StreamError, match="publisher"):
            Publisher(bags, log if group.rank() else tmp_path / "other")
    # One rank of the new job has published, and the other not yet.
    shutil.rmtree(copy / "embank-rank-1")
    shutil.copytree(log / "embank-rank-1", copy / "embank-rank-1")
    with pytest.raises(StreamError, match="no version in common"):
        Replica(copy, timeout=0)


@on_ranks(2)
def test_restarted_ranks_send_nothing_before_they_load_and_then_every_change(group, tmp_path):
    (bags, optimizer), log = built(group), tmp_path / "log"
    with Publisher(bags, log):
        steps(group, bags, optimizer, range(2))
    embank.save(tmp_path / "run", bags, optimizer)
    last, (bags, optimizer) = rows(bags), built(group)
    with Publisher(bags, log) as publisher, Replica(log) as replica:
        assert publisher.version is None
        assert_same_bits(rows(replica), last)
        embank.load(tmp_path / "run", bags, optimizer)
        publisher.flush()
        if group.rank():
            for part in (
                bags.state_dict()[key] for key, t in zip(bags.state_keys(), bags.tables, strict=True) if not t.ids
            ):
                if part.local is not None:
                    part.local.mul_(2)
        publisher.flush()
        replica.poll()
        assert_same_bits(rows(replica), rows(bags))
