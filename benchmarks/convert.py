"""A model's whole training step after `embank.convert`, against the same model with torch's modules."""

import argparse
import copy
import logging
from itertools import cycle

import torch
from torch import nn
from torch.nn import functional

import embank
from benchmarks.timing import print_header, print_row, race, touch_memory
from embank.nn.conversion import MIN_SIZE


class Clicks(nn.Module):
    """A table for each field, and an MLP with a pointwise loss."""

    def __init__(self, tables, rows, dim, samples):
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(rows, dim) for _ in range(tables))
        self.mlp = nn.Sequential(nn.Linear(tables * dim, 64), nn.ReLU(), nn.Linear(64, 1))
        self.rows, self.samples = rows, samples

    def batch(self):
        return torch.randint(self.rows, (len(self.fields), self.samples)), torch.rand(self.samples, 1).round()

    def forward(self, ids, clicked):
        vectors = torch.cat([field(own) for field, own in zip(self.fields, ids, strict=True)], 1)
        return functional.binary_cross_entropy_with_logits(self.mlp(vectors), clicked)


class NextItem(nn.Module):
    """Padded histories of up to 50 items. The loss is over 100 sampled items, or over all through the tied weight."""

    def __init__(self, rows, dim, samples, is_sampled):
        super().__init__()
        self.item, self.user = nn.Embedding(rows, dim, padding_idx=0), nn.Linear(dim, dim)
        self.rows, self.samples, self.is_sampled = rows, samples, is_sampled
        self.item.weight.data.mul_(dim**-0.5)

    def batch(self):
        is_padding = torch.arange(50) > torch.randint(50, (self.samples, 1))
        history = torch.randint(1, self.rows, (self.samples, 50)).masked_fill(is_padding, 0)
        return history, torch.randint(1, self.rows, (self.samples, 101))

    def forward(self, history, candidates):
        user = self.user(self.item(history).mean(1))
        if not self.is_sampled:
            return functional.cross_entropy(user @ self.item.weight.T, candidates[:, 0])
        return -(self.item(candidates) @ user[..., None]).log_softmax(1)[:, 0].mean()


def optimizer_of(model, kind):
    """For "SparseAdam", torch's tables get `sparse=True`. Tables that were converted get embank's Adam in any case."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    dense_kind, others = kind.removeprefix("Sparse"), []
    dense = embank.optim.dense_parameters(model)
    if any(isinstance(table, embank.nn.Embedding) for table in tables):
        others = [getattr(embank.optim, dense_kind)(model, lr=1e-3)]
    elif kind == "SparseAdam":
        for table in tables:
            table.sparse = True
        others = [torch.optim.SparseAdam([table.weight for table in tables], lr=1e-3)]
        dense = [one for one in dense if all(one is not table.weight for table in tables)]
    return [getattr(torch.optim, dense_kind)(dense, lr=1e-3), *others]


def stepper(model, kind, batches):
    optimizers, batches = optimizer_of(model, kind), cycle(batches)

    def step():
        for optimizer in optimizers:
            optimizer.zero_grad()
        (loss := model(*next(batches))).backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return step


def compare(name, make, kind, quick):
    torch.manual_seed(0)
    original = make()
    model, batches = embank.convert(copy.deepcopy(original)), [original.batch() for _ in range(32)]
    converted = sum(isinstance(module, embank.nn.Embedding) for module in model.modules())
    steps = {"torch": stepper(original, kind, batches), "embank": stepper(model, kind, batches)}
    for _ in range(2):
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=1e-4)
    taken = race(steps, rounds=1 if quick else 4, turn=0.01 if quick else 0.2)
    print_row(name, kind, converted, *taken.values(), f"{taken['torch'].median / taken['embank'].median:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small tables, to see that it works")
    quick = parser.parse_args().quick
    logging.getLogger("embank.convert").setLevel(logging.ERROR)
    rows, small, tables = (20_000, 10_000, 3) if quick else (1_000_000, 100_000, 26)
    least = MIN_SIZE // 16
    cases = {
        f"clicks, 2 x {rows:,} x 32": (lambda: Clicks(2, rows, 32, 4096), "Adam", "SparseAdam"),
        f"sampled softmax, {rows:,} x 64": (lambda: NextItem(rows, 64, 256, True), "Adam", "SparseAdam"),
        f"full softmax, {small:,} x 64": (lambda: NextItem(small, 64, 128, False), "Adam", "SGD"),
        f"clicks, {tables} x 1,000 x 16": (lambda: Clicks(tables, 1000, 16, 512), "Adam"),
        f"clicks, {tables} x {least:,} x 16": (lambda: Clicks(tables, least, 16, 512), "Adam", "SparseAdam", "SGD"),
    }
    touch_memory(0.1 if quick else 2)
    print_header("Model", "torch's optimizer", "Tables converted", "Original ms", "Converted ms", "Speed-up")
    for name, (make, *kinds) in cases.items():
        for kind in kinds:
            compare(name, make, kind, quick)


if __name__ == "__main__":
    main()
