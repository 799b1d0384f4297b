"""A job that is killed at any point of a change and its commit leaves all stores before it, or all after it."""

import itertools
import os

import pytest

import embank
from embank import Cache, EmbeddingBags, Table, optim
from embank.ids import Dynamic
from embank.init import Normal
from tests.support.changing import by_id, train
from tests.support.forks import forkable  # noqa: F401 (a fixture)
from tests.support.kills import die_at, server, stores_of, was_killed  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*use of fork")]


def opened(stores, rows=20):
    tables = [Table(n, rows, 4, ids=Dynamic(), init=Normal(), storage=one) for n, one in zip("tu", stores, strict=True)]
    bags = EmbeddingBags(tables, cache=Cache(300), seed=0)
    return bags, optim.Adagrad(bags, lr=0.1)


def contents(*model):
    return [{key: [one.tolist() for one in row] for key, row in by_id(*model, name).items()} for name in "tu"]


@pytest.mark.parametrize(("kinds", "change"), [("dr", "resize"), ("dd", "warm start")])
def test_a_kill_at_any_point(tmp_path, server, kinds, change):  # noqa: F811
    def started(name):
        [stores] = stores_of(kinds, tmp_path / name, server)
        train(*(model := opened(stores)), range(20), range(15, 20))
        return stores, model

    def apply(bags, optimizer):
        if change == "resize":
            bags.resize("t", 5), bags.resize("u", 30)
        else:
            embank.warm_start(tmp_path / "saved", bags, optimizer)
        train(bags, optimizer, [17, 18])

    _, other = started("other")
    train(*other, range(100, 110))
    embank.save(tmp_path / "saved", *other)
    other[0].close()
    _, model = started("whole")
    expected = [contents(*model), (apply(*model), contents(*model))[1]]
    model[0].close()

    found = []
    for fatal in itertools.count():
        stores, model = started(str(fatal))
        model[0].close()

        def job(stores=stores, fatal=fatal):
            model = opened(stores)
            die_at(fatal)
            apply(*model)
            model[0].close()
            os._exit(0)

        is_last = not was_killed(job)
        found.append(expected.index(contents(*(model := opened(stores, rows=30)))))
        model[0].close(commit=False)
        if is_last:
            break
    assert found == sorted(found) and (found[0], found[-1]) == (0, 1)
