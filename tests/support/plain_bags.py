"""A whole module and its optimizers in plain Python and float64: id maps, rows, gradients and steps."""

import copy
import itertools
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch

from embank import Batch, optim
from embank.errors import IdError, UsageError
from embank.ids import Dynamic
from tests.support.formulas import adam, adam_family, ftrl, lars, rowwise_adagrad
from tests.support.id_maps import MODELS, first_values
from tests.support.reference import Reference


def adagrad(w, g, s, t, lr, eps, initial_accumulator_value):
    s["v"] += g * g + s["new"] * initial_accumulator_value
    return w - lr * g / (s["v"].sqrt() + eps)


# A large eps keeps a gradient near zero from magnifying float32's rounding.
RULES = {
    optim.SGD: (lambda w, g, s, t, lr: w - lr * g, dict()),
    optim.Adagrad: (adagrad, dict(eps=0.01, initial_accumulator_value=0.5)),
    optim.RowwiseAdagrad: (rowwise_adagrad, dict(eps=0.01, initial_accumulator_value=0.25)),
    optim.Adam: (adam, dict(eps=0.01)),
    optim.AdamW: (adam, dict(eps=0.01, weight_decay=0.1)),
    optim.RowwiseAdam: (adam_family(True, False), dict(eps=0.01)),
    optim.Lamb: (adam_family(False, True), dict(eps=0.01)),
    optim.RowwiseLamb: (adam_family(True, True), dict(eps=0.01)),
    optim.Lars: (lars, dict(eta=0.5)),
    optim.Ftrl: (ftrl, dict(beta=1.0)),
}
LR = 0.1


class PlainTable:
    """`weights` has one more row, of zeros, for the ids that have none."""

    def __init__(self, table, rule):
        self.table, self.rule, self.map = table, rule, MODELS[type(table.ids)](table)
        self.weights = torch.cat([first_values(table, range(table.rows)).double(), torch.zeros(1, table.dim)])
        self.states, self.steps, self.gradient = {}, 0, None

    def row(self, key):
        return self.map.row(key) % len(self.weights)

    def learn(self, uses):
        self.map.learn(uses)
        self._restart()

    def step(self):
        (formula, options), self.steps = RULES[self.rule], self.steps + 1
        for row in self.gradient[:-1].any(1).nonzero().flatten().tolist():
            zeros = torch.zeros_like(self.gradient[row])
            state = self.states.setdefault(row, {"m": zeros, "v": zeros.clone(), "new": True})
            self.weights[row] = formula(self.weights[row], self.gradient[row], state, self.steps, LR, **options)
            state["new"] = False
        self.gradient = None
        self.map.step()
        self._restart()

    def write(self, ids, values):
        """Returns the error that it should meet, if any."""
        missing = [key for key in dict.fromkeys(ids) if self.map.row(key) < 0]
        if missing and not isinstance(self.table.ids, Dynamic):
            return IdError
        if missing and len(missing) > len(self.map.free):
            return UsageError
        for key in missing:
            self.map.rows[key], self.map.stamps[key] = self.map.free.pop(0), self.map.steps + 1
            self.states.pop(self.map.rows[key], None)
        for key, value in zip(ids, values, strict=True):
            self.weights[self.row(key)] = value.to(self.table.dtype)
            if self.rule is optim.Ftrl:  # the z that solves to these weights
                weights = self.weights[self.row(key)]
                state = self.states.setdefault(self.row(key), {"v": torch.zeros_like(weights)})
                state["m"] = -weights * (RULES[self.rule][1]["beta"] + state["v"].sqrt()) / LR
            if self.rule is optim.AdamW:  # no decay is due from before the write
                zeros = torch.zeros_like(self.weights[0])
                self.states.setdefault(self.row(key), {"m": zeros, "v": zeros.clone()})["last"] = self.steps
        return None

    def delete(self, ids):
        for row in {self.map.row(key) for key in ids} - {-1}:
            self.weights[row] = first_values(self.table, [row])[0]
            self.states.pop(row, None)
            if self.gradient is not None:
                self.gradient[row] = 0
        self.map.delete(set(ids))

    def resize(self, size):
        """Returns how many ids lose their rows."""
        if size == self.table.rows:
            return 0
        before, weights, states = dict(getattr(self.map, "rows", {})), self.weights, self.states
        dropped, self.table = self.map.resize(size), replace(self.table, rows=size)
        sources = {row: row for row in range(min(size, len(weights) - 1))}
        sources |= {row: before[key] for key, row in getattr(self.map, "rows", {}).items() if key in before}
        self.weights = torch.cat([first_values(self.table, range(size)).double(), weights[-1:]])
        self.weights[list(sources)] = weights[list(sources.values())]
        self.states = {row: copy.deepcopy(states[source]) for row, source in sources.items() if source in states}
        self._restart()
        return dropped

    def warm_start(self, saved, with_state):
        size, self.gradient = self.table.rows, None
        vars(self).update(copy.deepcopy(vars(saved)))
        if not with_state:
            self.states, self.steps = {}, 0
        return self.resize(size)

    def _restart(self):
        for key, row in self.map.fresh:
            self.weights[row] = first_values(self.table, [key])[0]
            self.states.pop(row, None)
        self.map.fresh = []


class PlainBags:
    def __init__(self, tables, rules):
        self.tables = {table.name: PlainTable(table, rule) for table, rule in zip(tables, rules, strict=True)}
        self.owners = {feature: one for one in self.tables.values() for feature in one.table.poolings}

    def learn(self, batch, frozen):
        places = list(self._places(batch))
        for name, one in self.tables.items():
            if name not in frozen:
                one.learn([(key, copies) for owner, key, copies in places if owner is one])

    def look_up(self, batch):
        """The outputs, and the leaves that they come from: each table's rows by name, and the per-sample weights."""
        rows = [owner.row(key) if owner else 0 for owner, key, _ in self._places(batch)]
        layout = dict(features=batch.features, batch_sizes=batch.batch_sizes, inverse=batch.inverse)
        weights = None if batch.weights is None else batch.weights.detach().double().requires_grad_()
        reference = _Reference(self)
        outputs = reference.output(Batch(torch.tensor(rows, dtype=torch.int64), batch.offsets, **layout), weights)
        return outputs, reference.weights, weights

    def _places(self, batch):
        """For each id of the batch: its table, the id, and how many samples use it."""
        names, ids = batch.features or list(self.owners), batch.ids.tolist()
        spans = itertools.pairwise(batch.offsets.tolist())
        for place, (name, size) in enumerate(zip(names, batch.bags_per_feature(len(names)), strict=True)):
            copies = Counter(range(size) if batch.inverse is None else batch.inverse[place].tolist())
            for bag, (start, end) in enumerate(itertools.islice(spans, size)):
                yield from ((self.owners.get(name), key, copies[bag]) for key in ids[start:end])


class _Reference(Reference):
    def __init__(self, plain):
        tables = [replace(one.table, rows=len(one.weights)) for one in plain.tables.values()]
        self.bags = SimpleNamespace(tables=tables, features=list(plain.owners))
        self.weights = {name: one.weights.clone().requires_grad_() for name, one in plain.tables.items()}
