"""Every feature at once, in random combinations and orders.

Three things take each call: the `subject`, with stores, a cache, prefetches, checkpoints and a publisher; a `twin`
with none of those, which must have the same bits; and a model in plain Python, which the twin must be near.
`EMBANK_EXAMPLES=500 pytest tests/whole/test_machine.py` makes a long run, with a new seed each time.
"""

import contextlib
import copy
import itertools
import os
import random
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, Replica, Table, optim
from embank.errors import IdError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host, Redis
from tests.support.id_maps import everything, raw_id
from tests.support.plain_bags import LR, RULES, PlainBags
from tests.support.reference import assert_near, assert_same_bits, tensors_of

SPAN = 24  # distinct ids of a table
# Each pair of a shape and a rule compiles a kernel, so half precision has only a few.
KERNELS = [(8, torch.float32, kind) for kind in RULES]
KERNELS += [(5, torch.float16, kind) for kind in (optim.Adagrad, optim.RowwiseAdagrad, optim.Adam)]
KERNELS += [(5, torch.bfloat16, optim.Adam)]
MAPS = [
    (SPAN, None),
    (7, Hashed()),
    (6, Pruned(SPAN, interval=2, decay=0.5)),
    (9, Dynamic(interval=1, spare=0.3)),
    (6, Dynamic(admit_after=2, evict="lfu", interval=2, spare=0.5, sightings=64)),
    (16, Dynamic(max_age=2, interval=3)),
]
POOLINGS = [["sum"], ["mean"], ["mean", None], ["sum", "mean"]]
LAYOUTS = ["fixed", "variable", "ranks", "inverse"]
RESTARTS = [None, "after a crash", "after a close", "elsewhere"]
LASTING = ["disk", "other disk", "redis"]

seeds = st.integers(0, 2**16)
tables = st.lists(st.tuples(*map(st.sampled_from, (KERNELS, MAPS, POOLINGS))), min_size=1, max_size=3)
places = st.tuples(*[st.sampled_from([*LASTING, "host", None])] * 3)
caches = st.builds(Cache, st.sampled_from([400, 1, 1500, 1 << 20]), st.sampled_from(["lrfu", "lru", "lfu"])) | st.none()
publishers = st.fixed_dictionaries(
    {
        "precision": st.sampled_from(["fp32", "int8"]),
        "every": st.sampled_from([2, 1, None]),
        "blocking_copy": st.booleans(),
        "snapshot_after": st.sampled_from([None, 2000]),
    }
)


class Form(NamedTuple):
    seed: int
    layout: str
    weighted: bool
    named: bool


forms = st.builds(Form, seeds, st.sampled_from(LAYOUTS), st.booleans(), st.booleans())


def ids_for(table, ranks):
    if isinstance(table.ids, Dynamic | Hashed):
        return list(map(raw_id, ranks))
    return [rank * table.id_limit // SPAN for rank in ranks]  # a plain table may have grown


def batch_of(tables, form):
    rng, owners = random.Random(form.seed), {feature: table for table in tables for feature in table.poolings}
    names = rng.sample([*owners, "unread"], len(owners) + 1) if form.named else list(owners)
    samples, ranks = rng.randint(1, 4), 2 if form.layout == "ranks" else 1
    sizes = [[samples if form.layout == "fixed" else rng.randint(0, 3) for _ in range(ranks)] for _ in names]
    bags = [
        ids_for(owners.get(name, tables[0]), [int(rng.random() ** 2 * SPAN) for _ in range(rng.randint(0, 4))])
        for name, own in zip(names, sizes, strict=True)
        for _ in range(sum(own))
    ]
    ids = torch.tensor(list(itertools.chain(*bags)), dtype=torch.int64)
    inverse = [rng.sample([sample % max(1, *own) for sample in range(4)], 4) for own in sizes]
    return Batch(
        ids,
        torch.tensor([0, *itertools.accumulate(map(len, bags))]),
        torch.tensor([rng.uniform(0.25, 2) for _ in ids]).requires_grad_() if form.weighted else None,
        features=names if form.named else None,
        batch_sizes=None if form.layout == "fixed" else sizes,
        inverse=torch.tensor(inverse) if form.layout == "inverse" else None,
    )


class Trainer:
    def __init__(self, tables, rules, **options):
        self.bags = EmbeddingBags(tables, **options)
        trained = {kind: [t.name for t, own in zip(tables, rules, strict=True) if own is kind] for kind in rules}
        parts = [kind(self.bags, lr=LR, tables=names, **RULES[kind][1]) for kind, names in trained.items()]
        self.optimizer = optim.Combined(*parts)

    def state(self):
        return everything(self.bags, self.optimizer)

    def freeze_only(self, frozen):
        for table in self.bags.tables:
            (self.bags.freeze if table.name in frozen else self.bags.unfreeze)(table.name)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_folder, url, where):
        super().__init__()
        self.folder, self.url, self.where, self.moves = new_folder(), url, where, itertools.count()
        self.subject = self.publisher = self.replica = self.saved = self.committed = None
        self.frozen, self.ahead, self.graphs, self.versions = set(), [], [], []

    @initialize(declared=tables, cache=caches, publishing=publishers | st.none(), seed=seeds)
    def start(self, declared, cache, publishing, seed):
        self.chance = random.Random(seed)
        self.tables, self.rules = [], [kernel[2] for kernel, _, _ in declared]
        for name, ((dim, dtype, _), (rows, ids), poolings) in zip("abc", declared, strict=False):
            features = {f"{name}{number}": pooling for number, pooling in enumerate(poolings)}
            self.tables.append(Table(name, rows, dim, features=features, dtype=dtype, init=Normal(), ids=ids))
        self.model, self.twin = PlainBags(self.tables, self.rules), Trainer(self.tables, self.rules, seed=0)
        self.place(self.where)
        self.build(cache)
        if publishing:
            self.start_publishing(publishing)

    @invariant()
    def training_goes_on(self):
        """Hypothesis leaves out most rules in each run, and without training there would be little to get wrong."""
        if (rng := self.chance).random() < 0.5:
            batches = [Form(rng.getrandbits(16), rng.choice(LAYOUTS), *rng.choices([False, True], k=2)) for _ in "12"]
            self.train(batches, depth=rng.randrange(3))

    def place(self, where):
        name = f"{self.folder.name}-{next(self.moves)}"
        stores = {"host": Host(), "redis": Redis(self.url, namespace=name), None: None}
        stores |= {kind: Disk(self.folder / name / kind) for kind in ("disk", "other disk")}
        self.where, self.stores = where[: len(self.tables)], [stores[kind] for kind in where]

    def build(self, cache, seed=0):
        placed = [replace(table, storage=store) for table, store in zip(self.tables, self.stores, strict=False)]
        self.subject = Trainer(placed, self.rules, cache=cache if any(self.where) else None, seed=seed)
        self.subject.freeze_only(self.frozen)

    def close(self, commit):
        """Closing the module closes its publisher, and the replica waits for the next one."""
        self.subject.bags.close(commit)
        self.publisher = None

    @rule(form=forms)
    def prefetch(self, form):
        self.ahead.append(batch := batch_of(self.tables, form))
        self.subject.bags.prefetch(batch)

    @rule(form=forms, at_once=st.booleans())
    def accumulate(self, form, at_once):
        """It takes a prefetched batch if there is one, and not always the oldest."""
        batch = self.ahead.pop(form.seed % 3 // 2 % len(self.ahead)) if self.ahead else batch_of(self.tables, form)
        self.model.learn(batch, self.frozen)
        expected, rows, weights = self.model.look_up(batch)
        outputs = [tensors_of(one.bags(batch)) for one in (self.twin, self.subject)]
        self.compare(*outputs, expected)
        random_numbers = torch.Generator().manual_seed(form.seed)
        gradients = [torch.randn(one.shape, generator=random_numbers) for one in expected]
        backward(expected, gradients)
        for name, one in self.model.tables.items():
            if name not in self.frozen:
                one.gradient = grad_of(rows[name]) + (0 if one.gradient is None else one.gradient)
        for own in outputs:
            self.graphs.append((own, gradients, weights is not None))
            if at_once:
                backward(*self.graphs.pop()[:2])
            if at_once and weights is not None:
                assert_near(grad_of(batch.weights) + 1, grad_of(weights) + 1)
                batch.weights.grad = None

    @rule()
    def backward(self):
        while self.graphs:
            backward(*self.graphs.pop(0)[:2])

    @rule(batches=st.lists(forms, min_size=1, max_size=5), depth=st.sampled_from([2, 1, 0]))
    def train(self, batches, depth):
        for form in batches:
            for later in range(len(self.ahead), depth + 1 if depth else 0):
                self.prefetch(form._replace(seed=form.seed + later))
            self.accumulate(form, at_once=True)
            self.step()
        if self.publisher:
            self.serve(batches[0], catch_up=True, anew=False, offloaded=False)

    @rule()
    def step(self):
        self.backward()
        for one in self.twin, self.subject:
            one.optimizer.step()
            one.optimizer.zero_grad()
        state = self.twin.bags.state_dict()
        for name, one in self.model.tables.items():
            if one.gradient is not None:
                one.step()
            live = sorted(one.map.rows.values()) if hasattr(one.map, "rows") else range(one.table.rows)
            assert_near(state[f"{name}.weight"][live], one.weights[live], one.table.dtype)
            one.weights[:-1] = state[f"{name}.weight"]  # the model does not round

    @rule(form=forms, gradients=st.booleans())
    def evaluate(self, form, gradients):
        batch = self.ahead[-1] if self.ahead and form.seed % 2 else batch_of(self.tables, form)
        with torch.set_grad_enabled(gradients):
            outputs = [tensors_of(one.bags.eval()(batch)) for one in (self.twin, self.subject)]
        self.compare(*outputs, self.model.look_up(batch)[0])
        self.twin.bags.train(), self.subject.bags.train()

    @precondition(lambda self: not isinstance(self.tables[-1].ids, Dynamic | Hashed))
    @rule(is_negative=st.booleans(), ahead=st.booleans())
    def refuse_a_bad_id(self, is_negative, ahead):
        """Only the subject sees it, so any trace that it leaves will show."""
        (*others, last), bad = self.subject.bags.features, -1 if is_negative else self.tables[-1].id_limit
        batch = Batch.from_dict({**{name: [[SPAN - 1, 2]] for name in others}, last: [[3, bad]]})
        if ahead:
            self.subject.bags.prefetch(batch)
        with pytest.raises(IdError, match=last):
            self.subject.bags(batch)

    @rule(number=seeds)
    def freeze_or_unfreeze(self, number):
        self.backward()
        self.frozen ^= {name := self.tables[number % len(self.tables)].name}
        self.model.tables[name].gradient = None
        self.twin.freeze_only(self.frozen), self.subject.freeze_only(self.frozen)

    @rule(number=seeds, ranks=st.lists(st.integers(0, SPAN - 1), max_size=4))
    def write(self, number, ranks):
        if any(has_weights for *_, has_weights in self.graphs):  # their gradient needs the rows as they were
            self.backward()
        table = self.tables[number % len(self.tables)]
        ids, values = ids_for(table, ranks), torch.randn(len(ranks), table.dim, generator=torch.manual_seed(number))
        error = self.model.tables[table.name].write(ids, values)
        for one in self.twin, self.subject:
            with pytest.raises(error) if error else contextlib.nullcontext():
                one.bags.write(table.name, ids, values)

    @rule(number=seeds, ranks=st.lists(st.integers(0, SPAN - 1), max_size=8), purge=st.booleans())
    def delete(self, number, ranks, purge):
        self.backward()
        table = self.tables[number % len(self.tables)]
        self.model.tables[table.name].delete(ids := ids_for(table, ranks))
        for one in self.twin, self.subject:
            one.bags.delete(table.name, ids)
            if purge:
                one.bags.purge()
        if purge:
            self.committed = self.copies(self.model, self.twin)
        self.read()

    @rule(number=seeds, rows=st.sampled_from([2, 11, 4, 20]))
    def resize(self, number, rows):
        self.step()
        for place, table in enumerate(self.tables):
            if not isinstance(table.ids, Hashed) and (place + number) % 3 < 2:
                size = rows if table.ids else table.rows + rows
                dropped = self.model.tables[table.name].resize(size)
                assert [one.bags.resize(table.name, size) for one in (self.twin, self.subject)] == [dropped] * 2
                self.tables[place] = replace(table, rows=size)
        self.read()

    @precondition(lambda self: self.saved)
    @rule(number=seeds, with_state=st.booleans())
    def warm_start(self, number, with_state):
        self.step()
        name = self.tables[number % len(self.tables)].name
        with_state |= self.model.tables[name].rule is optim.Ftrl  # whose state would follow from the weights
        dropped = self.model.tables[name].warm_start(self.saved[0].tables[name], with_state)
        for one in self.twin, self.subject:
            report = embank.warm_start(
                self.folder / "saved", one.bags, one.optimizer if with_state else None, only=name
            )
            assert (report.loaded, report.dropped.get(name, 0)) == ([name], dropped)
        self.read()

    @rule()
    def read(self):
        for name, one in self.model.tables.items():
            ids = ids_for(one.table, range(SPAN))
            assert self.subject.bags.rows_of(name, ids).tolist() == list(map(one.map.row, ids))
            assert_same_bits(self.subject.bags.read(name, ids).double(), one.weights[list(map(one.row, ids))])
        assert_same_bits(self.subject.state(), self.twin.state())

    @rule()
    def save(self):
        self.backward()
        embank.save(self.folder / "saved", self.subject.bags, self.subject.optimizer)
        self.saved = self.committed = self.copies(self.model, self.twin)

    @precondition(lambda self: self.saved)
    @rule(restart=st.sampled_from(RESTARTS), where=places, cache=caches, crash=st.booleans())
    def load(self, restart, where, cache, crash):
        self.backward()
        self.make_room_for(self.saved, self.committed)
        if restart:
            self.close(commit=restart == "after a close")
            if restart == "elsewhere":
                self.place(where)
            self.build(cache, seed=1)
        self.subject.optimizer.zero_grad()
        for table in self.tables:
            self.subject.bags.resize(table.name, table.rows)
        has_grown = self.go_back_to(self.saved)
        embank.load(self.folder / "saved", self.subject.bags, self.subject.optimizer)
        if restart == "after a close" or self.committed is not self.saved or has_grown:
            self.save()  # a load leaves a later commit in place
        self.committed = self.saved
        if crash and self.is_on_disk():
            self.crash(cache)

    @precondition(lambda self: {*self.where} <= {*LASTING})
    @rule(cache=caches)
    def reopen(self, cache):
        self.backward()
        self.close(commit=True)
        self.build(cache)
        self.committed = self.model, self.twin
        self.model, self.twin = self.copies(*self.committed)

    def is_on_disk(self):
        return {*self.where} <= {"disk", "other disk"}

    @precondition(lambda self: self.committed and self.is_on_disk())
    @rule(cache=caches)
    def crash(self, cache):
        self.backward()
        self.close(commit=False)
        self.make_room_for(self.committed)
        self.build(cache)
        self.go_back_to(self.committed)

    def make_room_for(self, *earlier):
        """A checkpoint or a store fits only tables that are at least as large as its own."""
        for model, _ in earlier:
            self.tables = [replace(t, rows=max(t.rows, model.tables[t.name].table.rows)) for t in self.tables]

    def go_back_to(self, earlier):
        """Returns whether any table is larger now."""
        self.model, self.twin = self.copies(*earlier)
        grown = [table for table in self.tables if table.rows > self.model.tables[table.name].table.rows]
        for table in grown:
            self.model.tables[table.name].resize(table.rows), self.twin.bags.resize(table.name, table.rows)
        return bool(grown)

    def copies(self, model, twin):
        """Without their gradients."""
        model, twin = copy.deepcopy((model, twin))
        for one in model.tables.values():
            one.gradient = None
        twin.freeze_only(self.frozen)
        return model, twin

    @precondition(lambda self: not self.publisher)
    @rule(options=publishers)
    def start_publishing(self, options):
        def note_version():
            self.versions.append(embank.quantize(self.twin.bags, options["precision"]))
            return len(self.versions) - 1

        if not self.versions:
            self.log = Redis(self.url, namespace=self.folder.name) if "redis" in self.where else self.folder / "log"
        self.publisher = Publisher(self.subject.bags, self.log, extra=note_version, **options)

    @precondition(lambda self: self.versions)
    @rule(form=forms, catch_up=st.booleans(), anew=st.booleans(), offloaded=st.booleans())
    def serve(self, form, catch_up, anew, offloaded):
        """Whichever version the replica has, it is the twin as it was then."""
        if catch_up := catch_up and self.publisher:
            self.publisher.publish()
            self.publisher.flush()
        if anew or not self.replica:
            self.close_replica()
            prefetcher = Prefetcher(Disk(self.folder / "served"), Cache(300)) if offloaded else None
            self.replica = Replica(self.log, prefetcher=prefetcher)
        self.replica.poll()
        if catch_up:
            assert (self.replica.error, self.replica.extra) == (None, len(self.versions) - 1)
        expected = self.versions[self.replica.extra]
        tables = [replace(table, rows=then.rows) for table, then in zip(self.tables, expected.tables, strict=True)]
        batch = batch_of(tables, form._replace(weighted=False))
        assert_same_bits(self.replica(batch), expected(batch))
        for table in tables:
            ids = ids_for(table, range(SPAN))
            assert_same_bits(self.replica.read(table.name, ids), expected.read(table.name, ids))

    def close_replica(self):
        if self.replica:
            self.replica.close()

    def compare(self, twin, subject, model):
        assert_same_bits(subject, twin)
        for found, expected in zip(twin, model, strict=True):
            assert_near(found + 1, expected + 1)  # so that a sum near zero is judged by its terms

    def teardown(self):
        if self.subject and self.subject.bags.device.type != "meta":
            try:
                self.step()
                self.read()
                if self.publisher:
                    self.serve(Form(0, "fixed", False, False), catch_up=True, anew=False, offloaded=False)
            finally:
                self.close_replica()
                self.close(commit=False)


def backward(outputs, gradients):
    pairs = [(out, gradient.to(out)) for out, gradient in zip(outputs, gradients, strict=True) if out.requires_grad]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def grad_of(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@pytest.mark.parametrize(
    "where",
    [
        pytest.param([None] * 3, id="memory"),
        pytest.param(["host"] * 3, id="host", marks=pytest.mark.long),
        pytest.param(["disk"] * 3, id="disk", marks=pytest.mark.long),
        pytest.param(["redis"] * 3, id="redis", marks=pytest.mark.long),
        pytest.param(["disk", None, "other disk"], id="two disks", marks=pytest.mark.long),
        pytest.param(["redis", "disk", "host"], id="mixed", marks=pytest.mark.long),
    ],
)
def test_every_feature_at_once(tmp_path, redis_server, where):
    numbers, examples = itertools.count(), int(os.environ.get("EMBANK_EXAMPLES", 0))

    def new_folder():
        shutil.rmtree(tmp_path)
        redis_server.call("FLUSHALL")
        (folder := tmp_path / str(next(numbers))).mkdir(parents=True)
        return folder

    phases = list(Phase) if examples else [Phase.generate]  # shrinking takes minutes
    chosen = settings(max_examples=examples or 8, stateful_step_count=20, derandomize=not examples, phases=phases)
    run_state_machine_as_test(lambda: Machine(new_folder, redis_server.url, where), settings=chosen)
