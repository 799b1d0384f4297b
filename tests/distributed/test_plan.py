import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embank import Table
from embank.distributed import Plan
from embank.errors import ConfigError
from embank.ids import Pruned
from embank.stores import Disk


def spread(plan, costs):
    totals = np.zeros(plan.ranks)
    for name, cost in costs.items():
        totals[list(plan[name])] += cost / len(plan[name])
    return totals


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(2, 9), st.sampled_from([8, 64, 256]), st.integers(1, 50)), min_size=1, max_size=40),
    st.integers(1, 64),
)
def test_memory_and_load_are_balanced(shapes, ranks):
    tables = [Table(f"t{n}", 10**digits, dim) for n, (digits, dim, _) in enumerate(shapes)]
    lengths = {table.name: length for table, (*_, length) in zip(tables, shapes, strict=True)}
    plan = Plan(tables, ranks, lengths=lengths)
    memory = spread(plan, {table.name: 4 * table.rows * table.dim for table in tables})
    load = spread(plan, {table.name: table.dim * (lengths[table.name] + 1) for table in tables})
    assert memory.max() <= 1.18 * (memory.mean() + 2**26)
    assert load.max() <= 1.18 * load.mean()


def test_tables_stay_whole_where_that_is_fair():
    tables = [Table(f"t{n}", 10**7, 64) for n in range(4)]
    assert sorted(Plan(tables, 2).values()) == [(0,), (0,), (1,), (1,)]
    assert sorted(map(len, Plan(tables[:3], 2).values())) == [1, 1, 2]
    assert Plan([*tables, Table("vast", 10**12, 64, storage=Disk("rows"))], 4)["vast"] == (0, 1, 2, 3)
    assert len(Plan([Table("tiny", 9, 4, ids=Pruned(2))], 8)["tiny"]) == 2


def test_a_large_plan_takes_few_rounds(monkeypatch):
    rounds, place = [], Plan._place
    monkeypatch.setattr(Plan, "_place", lambda *arguments: rounds.append(1) or place(*arguments))
    plan = Plan([Table(f"t{n}", 10**7, 64) for n in range(1100)], 512)
    shares = spread(plan, dict.fromkeys(plan, 1))
    assert len(rounds) < 30 and shares.max() <= 1.15 * shares.mean()


def test_the_others_are_fitted_around_those_that_are_fixed():
    plan = Plan([Table(name, 2**20, 64) for name in "abcd"], 2, {"a": 1, "b": [1]})
    assert plan == {"a": (1,), "b": (1,), "c": (0,), "d": (0,)}
    assert str(plan).splitlines()[1].split() == ["a", "1,048,576", "64", "1"]
    assert str(plan).splitlines()[-1].split() == ["1", "512.0", "MiB", "0.0", "MiB", "50%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(ranks=0), "ranks must be"),
        (dict(fixed={"a": 4}), "from 0 to 3"),
        (dict(fixed={"a": "all"}), "from 0 to 3"),
        (dict(fixed={"a": []}), "from 0 to 3"),
        (dict(fixed={"a": [1, 1]}), "twice"),
        (dict(fixed={"a": range(4)}), "too few rows"),
        (dict(fixed=[0]), "must be a dict"),
        (dict(lengths={"b": 2}), r"names \['b'\]"),
        (dict(lengths={"a": -1}), "numbers from 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Plan([Table("a", 3, 4)], **{"ranks": 4, **arguments})
