"""One replica follows all ranks, and sees whole versions."""

import shutil
import time

import pytest
import torch
import torch.distributed as dist

import embank
from embank import Batch, Prefetcher, Publisher, Replica
from embank.errors import StreamError
from embank.stores import Disk, Host
from tests.distributed.processes import on_ranks
from tests.distributed.test_checkpoints import IDS, built, on, rows, steps
from tests.reference import assert_same_bits
from tests.stream.models import eventually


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
    for seed, (size, storage) in enumerate([(3, None), (2, Host()), (0, None), (3, Host()), (1, None)]):
        expected, batch, pooled = on(size, publish, log=log, storage=storage, seed=seed)[0]
        replica = replica or Replica(log)
        replica.poll()
        for one in (replica, Replica(log)):
            assert (one.extra, one.error) == (seed, None)
            assert_same_bits(rows(one), expected)
            torch.testing.assert_close(one(batch), pooled)


@on_ranks(3)
@pytest.mark.parametrize("offloaded", [False, True])
def test_every_version_is_of_one_step_though_ranks_skip_and_snapshot_on_their_own(group, tmp_path, offloaded):
    (bags, optimizer), rank, history, seen = built(group), group.rank(), {}, set()
    history[0], now = rows(bags), [0]
    publisher = Publisher(bags, tmp_path / "log", extra=lambda: now[0], snapshot_after=(3 + 4 * rank) << 14)
    options = dict(prefetcher=Prefetcher(Disk(tmp_path / "served"))) if offloaded else {}
    replica = Replica(tmp_path / "log", **options) if rank == 0 else None
    for step in range(1, 61):
        now[0] = step
        # A rank whose log has no room folds the step into a later version.
        with pytest.MonkeyPatch.context() as patch:
            if step % (4 + rank) == 0:
                publisher.sync()
                patch.setattr(type(publisher._sender), "has_room", False)
            steps(group, bags, optimizer, [step])
            bags.write("raw", [1000 + step], torch.zeros(1, 16))
        if step % 10 == 7:
            publisher.flush()
        history[step] = rows(bags)
        if replica and step % 20 < 15:
            replica.poll()
            assert_same_bits(rows(replica), history[replica.extra])
            seen.add(replica.extra)
    publisher.close()
    if replica:
        replica.poll()
        assert replica.extra == 60 and len(seen) > 5
        assert_same_bits(rows(replica), history[60])
        replica.close()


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
