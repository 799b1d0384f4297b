"""Any rank can delete any id, and a purge leaves it in no rank's files."""

import pytest

import embank
from embank import Cache, EmbeddingBags, Publisher, Replica, optim
from embank.distributed import ShardedBags
from embank.stores import Disk
from tests.support.erasing import GONE, KEPT, among, declared, delete, in_files, rows, traces, train
from tests.support.reference import assert_same_bits
from tests.support.sharded_runs import on


def job(group, folder, stored, resumes, erases):
    """Trains, and returns the bytes that the ids `GONE` have had, and the rows that it ends with."""
    tables = declared(Disk(folder / "store") if stored else None)
    options = dict(seed=0, cache=Cache(300) if stored else None)
    if group:
        plan = dict.fromkeys(GONE, range(group.size())) | {"plain": group.size() - 1}
        bags = ShardedBags(tables, group=group, plan=plan, **options)
    else:
        bags = EmbeddingBags(tables, **options)
    optimizer, gone = optim.Adagrad(bags, lr=0.1), set()
    if resumes:
        embank.load(folder / "saved", bags, optimizer)
    with Publisher(bags, folder / "log") as publisher:
        for _ in range(2):
            train(bags, optimizer, GONE, KEPT)
            embank.save(folder / "saved", bags, optimizer)
            publisher.flush()
            gone |= traces(bags, GONE)
        kept = rows(bags, KEPT)
        if erases:
            delete(
                bags,
                {name: ids if group.rank() == number % 2 else [] for number, (name, ids) in enumerate(GONE.items())},
            )
            publisher.flush()
            assert_same_bits(rows(Replica(folder / "log"), GONE), rows(bags, GONE))
            bags.purge()
            embank.save(folder / "saved", bags, optimizer)
        ended = rows(bags, GONE), rows(bags, KEPT)
    bags.close()
    assert_same_bits(ended[1], kept)
    return gone, ended


@pytest.mark.long
@pytest.mark.parametrize(("stored", "sizes"), [(False, [3]), (True, [0, 3])])
def test_no_byte_is_left_even_of_earlier_jobs_with_other_ranks(tmp_path, stored, sizes):
    gone = set()
    for number, size in enumerate(sizes):
        gone |= on(size, job, folder=tmp_path, stored=stored, resumes=number > 0, erases=False)[0][0]
    assert among(gone, in_files(tmp_path)) == gone or stored
    later, ended = on(2, job, folder=tmp_path, stored=stored, resumes=True, erases=True)[0]
    assert not among(gone | later, in_files(tmp_path))
    assert_same_bits(ended[0], rows(EmbeddingBags(declared(), seed=0), GONE))
    loaded = EmbeddingBags(declared(), seed=0)
    embank.load(tmp_path / "saved", loaded)
    for reader in loaded, Replica(tmp_path / "log"):
        assert_same_bits((rows(reader, GONE), rows(reader, KEPT)), ended)
