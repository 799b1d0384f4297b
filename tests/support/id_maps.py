"""Each id map in plain Python, and a module that is checked against them at every step."""

import math
from collections import Counter

import numpy as np
import torch

import embank
from embank import Batch, EmbeddingBags, Table, optim
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores.metadata import InitSpec
from tests.support.reference import assert_near, tensors_of

EXTREMES = [0, -1, 1, -2, 2**63 - 1, -(2**63), 2**32, -(2**32)]


def spread(key, size):
    mixed = (key % 2**64 ^ key % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed * size >> 64 if size >= 2**32 else (mixed >> 32) * size >> 32


def decayed(count, factor):
    return int(np.float32(count) * np.float32(factor))


class PlainModel:
    """`learn` takes a batch's ids with how often each counts. `fresh` has the ids that got rows, with those rows."""

    def __init__(self, table):
        self.options, self.size, self.steps, self.moved, self.fresh = table.ids, table.rows, 0, 0, []
        self.seen = self.found = self.refused = 0

    def row(self, key):
        return key

    def learn(self, uses):
        pass

    def step(self):
        self.steps += 1

    def delete(self, keys):
        pass

    def resize(self, size):
        """Returns how many ids lose their rows."""
        self.size = size
        return 0

    def keep_strongest(self, ranks):
        """The ids in rows that are gone take the first free ones. Returns those that get none."""
        rows = self.rows
        dropped = sorted(rows, key=lambda key: (-ranks[key], rows[key]))[self.size :]
        for key in dropped:
            del rows[key]
        moving = sorted((key for key in rows if rows[key] >= self.size), key=rows.get)
        rows.update(zip(moving, sorted({*range(self.size)} - {*rows.values()}), strict=False))
        self.moved += len(dropped)
        return dropped


class HashedModel(PlainModel):
    def row(self, key):
        return spread(key, self.size)


class PrunedModel(PlainModel):
    def __init__(self, table):
        super().__init__(table)
        self.rows, self.counts = {key: key for key in range(min(table.rows, table.ids.id_space))}, Counter()

    def row(self, key):
        return self.rows.get(key, -1)

    def learn(self, uses):
        counting, interval = self.options.counting, self.options.interval or 1000
        counting = counting or (1 if self.steps < interval else max(1, interval // 128))
        for key, copies in uses if (counting(self.steps) if callable(counting) else self.steps % counting == 0) else ():
            self.counts[key] += 16 * copies
            self.seen, self.found = self.seen + copies, self.found + copies * (key in self.rows)

    def step(self):
        super().step()
        interval, rows = self.options.interval or 1000, self.rows
        if self.steps % interval == 0 or (self.steps < interval and math.log2(self.steps).is_integer()):
            ranked = sorted({*rows, *+self.counts}, key=lambda k: (-self.counts[k], k not in rows, rows.get(k, k)))
            hot = set(ranked[: self.size])
            free = sorted(set(range(min(self.size, self.options.id_space))) - set(rows.values()), reverse=True)
            freed = sorted(free[: len(hot) - len(rows)] + [rows.pop(key) for key in set(rows) - hot])
            self.fresh += zip(sorted(hot - set(rows)), freed, strict=True)
            rows.update(self.fresh)
            self.moved += len(freed)
            if self.steps >= interval:
                self.counts = Counter({key: decayed(n, self.options.decay) for key, n in self.counts.items()})

    def delete(self, keys):
        for key in keys:
            self.rows.pop(key, None), self.counts.pop(key, None)

    def resize(self, size):
        added, self.size = range(self.size, size), size
        others = sorted({*range(self.options.id_space)} - {*self.rows}, key=lambda key: (-self.counts[key], key))
        self.fresh += zip(sorted(others[: len(added)]), added, strict=False)
        self.rows.update(self.fresh)
        return len(self.keep_strongest(self.counts))


class DynamicModel(PlainModel):
    def __init__(self, table):
        super().__init__(table)
        self.rows, self.stamps, self.uses, self.sketch = {}, {}, Counter(), Counter()
        self.spare = math.ceil(table.ids.spare * table.rows)
        self.free, self.counters = list(range(table.rows)), table.ids.sightings or max(2 * table.rows, 65_536)

    def row(self, key):
        return self.rows.get(key, -1)

    def cells(self, key):
        return spread(key, self.counters), spread(key ^ 0x632BE59BD9B4E019, self.counters)

    def learn(self, uses):
        uses = [(key, copies) for key, copies in uses if copies]
        for key, copies in uses:
            for cell in self.cells(key) if key not in self.rows else ():
                self.sketch[cell] += copies
        new = {key for key, _ in uses if key not in self.rows}
        if (least := self.options.admit_after) > 1:
            new = {key for key in new if min(self.sketch[cell] for cell in self.cells(key)) >= least}
        for key, copies in uses:
            if key in self.rows:
                self.use(key, copies)
        if (lacking := len(new) - len(self.free)) > 0:
            self.evict_coldest(max(lacking, min(self.spare, self.idle())), self.steps + 1)
        for key, copies in uses:
            self.seen += copies
            if key in new and key not in self.rows and self.free:
                self.rows[key] = self.free.pop(0)
                self.fresh.append((key, self.rows[key]))
            if key in new and key in self.rows:
                self.use(key, copies)
            elif key in new:
                self.refused += copies

    def use(self, key, copies):
        self.stamps[key], self.uses[key], self.found = self.steps + 1, self.uses[key] + 16 * copies, self.found + copies

    def step(self):
        super().step()
        options = self.options
        if self.steps % (options.interval or (1 if self.size < 64 else 16)):
            return
        if len(+self.sketch) > self.counters / 4:
            self.sketch = Counter({cell: count // 2 for cell, count in self.sketch.items()})
        if options.max_age:
            self.evict([key for key in self.rows if self.steps - self.stamps[key] >= options.max_age])
        elif self.moved and len(self.free) < self.spare / 2:
            self.evict_coldest(min(self.spare - len(self.free), self.idle()), self.steps)
            self.uses = Counter({key: decayed(uses, 1 - options.spare) for key, uses in self.uses.items()})
            for key in sorted(self.rows, key=lambda key: (self.stamps[key], self.rows[key]))[
                : max(0, (self.size + 1) // 2 - len(self.free))
            ]:
                self.uses[key] //= 2
        self.free.sort()

    def delete(self, keys):
        seen = Counter()
        for cells in map(self.cells, keys):
            for cell in cells:
                seen[cell] += min(self.sketch[one] for one in cells)
        self.sketch -= seen
        for key in keys & self.rows.keys():
            self.free = sorted([*self.free, self.rows.pop(key)])
            del self.uses[key]

    def resize(self, size):
        self.size, self.spare = size, math.ceil(self.options.spare * size)
        dropped = self.keep_strongest(self.uses if self.options.evict == "lfu" else self.stamps)
        for key in dropped:
            del self.uses[key]
        self.free = sorted({*range(size)} - {*self.rows.values()})
        return len(dropped)

    def idle(self):
        return sum(self.steps - self.stamps[key] >= 8 for key in self.rows)

    def evict_coldest(self, count, before):
        ranks = self.uses if self.options.evict == "lfu" else self.stamps
        keys = [key for key in self.rows if self.stamps[key] < before]
        self.evict(sorted(keys, key=lambda key: (ranks[key], self.rows[key]))[:count])

    def evict(self, keys):
        self.free, self.moved = self.free + sorted(self.rows.pop(key) for key in keys), self.moved + len(keys)
        for key in keys:
            del self.uses[key]


MODELS = {type(None): PlainModel, Hashed: HashedModel, Pruned: PrunedModel, Dynamic: DynamicModel}


def first_values(table, ids):
    """What a plain table starts with, for any int64: the recipe by which stores make unwritten rows."""
    return torch.from_numpy(InitSpec.of(table, 0).weights(np.array(ids, np.int64))).view(table.dtype)


class Checked:
    """A module under Adagrad, beside the models of its maps and float64 copies of its rows."""

    def __init__(self, tables, device="cpu", **options):
        self.bags = EmbeddingBags(tables, device=device, seed=0, **options)
        self.optimizer = optim.Adagrad(self.bags, lr=0.1, initial_accumulator_value=0.5)
        self.models = {table: MODELS[type(table.ids)](table) for table in map(Named, tables)}
        self.weights = {table: first_values(table, range(table.rows)).double() for table in self.models}
        self.sums = {table: torch.full_like(rows, 0.5) for table, rows in self.weights.items()}

    def train(self, batch):
        bags, ids, offsets = self.bags, batch.ids.tolist(), batch.offsets.tolist()
        names = batch.features or bags.features
        sizes = batch.bags_per_feature(len(names))
        found = bags.split(bags(batch.to(bags.device)), batch.to(bags.device))
        expected, leaves = {}, {}
        for table, model in self.models.items():
            spans, uses = {}, []
            for place, name in enumerate(names):
                if name in table.poolings:
                    first = sum(sizes[:place])
                    own = [range(*offsets[first + bag : first + bag + 2]) for bag in range(sizes[place])]
                    chosen = range(len(own)) if batch.inverse is None else batch.inverse[place].tolist()
                    spans[name] = [[at for at in own[bag] if self.is_good(table, ids[at])] for bag in chosen]
                    copies = Counter(at for span in spans[name] for at in span)
                    uses += [(ids[at], copies[at]) for at in sorted(copies)]
            model.learn(uses)
            self.restart(table)
            leaves[table] = self.weights[table].clone().requires_grad_()
            rows = torch.cat([leaves[table], torch.zeros(1, table.dim)])
            for name, pooling in table.poolings.items():
                parts = [rows[[model.row(ids[at]) for at in span]] for span in spans[name]]
                if batch.weights is not None:
                    parts = [part * batch.weights[span, None] for part, span in zip(parts, spans[name], strict=True)]
                pooled = [p.sum(0, True) / (max(len(p), 1) if pooling == "mean" else 1) for p in parts]
                expected[name] = torch.cat([rows[:0], *(pooled if pooling else parts)])
                assert_near(found[name], expected[name])
        for outputs in found, expected:
            sum((out - 1).square().sum() for out in outputs.values()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for table, model in self.models.items():
            self.sums[table] += leaves[table].grad.square()
            self.weights[table] -= 0.1 * leaves[table].grad / self.sums[table].sqrt()
            model.step()
            self.restart(table)

    def is_good(self, table, key):
        size = table.rows if table.ids is None else getattr(table.ids, "id_space", None)
        return size is None or 0 <= key < size

    def restart(self, table):
        model = self.models[table]
        if model.fresh:
            ids, rows = map(list, zip(*model.fresh, strict=True))
            self.weights[table][rows], self.sums[table][rows], model.fresh = first_values(table, ids).double(), 0.5, []

    def check(self):
        state, stats = self.bags.state_dict(), self.bags.id_stats()
        for (table, model), own in zip(self.models.items(), self.optimizer.state.values(), strict=True):
            assert_near(state[f"{table.name}.weight"][:], self.weights[table])
            assert_near(own["sum"][:], self.sums[table])
            if table.name in stats:
                assert self.bags.ids_of(table.name).tolist() == sorted(model.rows, key=model.rows.get)
                assert self.bags.rows_of(table.name, list(model.rows)).tolist() == list(model.rows.values())
                one = stats[table.name]
                counts = len(model.rows), model.moved, model.seen, model.found, model.refused
                assert (one.used, one.moved, one.seen, one.found, one.refused) == counts


class Named:
    """A table that can key a dict."""

    def __init__(self, table):
        vars(self).update(vars(table), poolings=table.poolings, numbering=table.numbering)


def draw(bags, step, size=4, longest=4, names=None, weighted=False, deduplicated=False, span=24):
    """A batch of skewed ids, whose favourites drift with `step`."""
    tables = {feature: table for table in bags.tables for feature in table.poolings}
    names, ids = names or bags.features, {}
    rng = np.random.default_rng(step)
    for name in names:
        table = tables.get(name, Table("unread", 9, 1))
        space = table.rows if table.ids is None else getattr(table.ids, "id_space", None)
        ranks = [(rng.random(rng.integers(longest + 1)) ** 2 * span).astype(int) + step for _ in range(size)]
        ids[name] = [[rank % space if space else raw_id(rank) for rank in bag.tolist()] for bag in ranks]
    batch = Batch.from_dict(ids)
    batch.weights = torch.from_numpy(rng.random(len(batch.ids), np.float32)) if weighted else None
    batch.inverse = torch.from_numpy(rng.integers(size, size=(len(names), size + 2))) if deduplicated else None
    return batch


def raw_id(rank):
    return EXTREMES[rank] if rank < len(EXTREMES) else (rank << 40) * (-1) ** rank


def step(bags, optimizer, batch):
    outputs = tensors_of(bags(batch.to(bags.device)))
    sum((out.float() - 1).square().sum() for out in outputs).backward()
    optimizer.step()
    optimizer.zero_grad()
    return [out.detach().cpu() for out in outputs]


def everything(bags, optimizer=None):
    """A copy of all state, on the CPU."""
    state = dict(bags.state_dict())
    for number, own in enumerate(optimizer.state.values() if optimizer else ()):
        state |= {f"{number}.{name}": column for name, column in own.items()}
    return {key: (value[:] if value.shape else value).cpu().clone() for key, value in state.items()}


def mixed_tables(**options):
    """A table of every kind."""
    common = {"init": Normal(), **options}
    lfu = Dynamic(admit_after=2, evict="lfu", interval=2, spare=0.4, sightings=64)
    return [
        Table(
            "lru", 9, 4, features={"a": "mean", "b": None}, ids=Dynamic(evict="lru", interval=1, spare=0.3), **common
        ),
        Table("plain", 7, 4, pooling="mean", **common),
        Table("pruned", 5, 4, features={"c": "mean", "d": "sum"}, ids=Pruned(40, interval=3, decay=0.5), **common),
        Table("hashed", 11, 4, ids=Hashed(), **common),
        Table("lfu", 5, 4, ids=lfu, **common),
    ]


class Run:
    def __init__(self, device="cpu", cache=None, seed=0, **options):
        self.bags = EmbeddingBags(mixed_tables(**options), device=device, cache=cache, seed=seed)
        self.optimizer = optim.Adagrad(self.bags, lr=0.1)

    def train(self, first, end, depth=0):
        batches = embank.prefetching([draw(self.bags, number) for number in range(first, end)], self.bags, depth)
        return [step(self.bags, self.optimizer, batch) for batch in batches], everything(self.bags, self.optimizer)
