"""What embank should compute, in plain float64 PyTorch, and the helpers that compare it with the real thing."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.init import Normal

ROOT = Path(__file__).parents[2]


class Reference:
    """Dense float64 copies of a module's tables, looked up bag by bag."""

    def __init__(self, bags):
        self.bags = bags
        self.weights = {name: rows.double().requires_grad_() for name, rows in weights_of(bags).items()}

    def __call__(self, batch, weights=None):
        """Each feature's rows, by name. Bad ids are left out."""
        names = batch.features or self.bags.features
        ids, offsets = batch.ids.cpu().long(), batch.offsets.tolist()
        weights = batch.weights if weights is None else weights
        weights = torch.ones(len(ids)) if weights is None else weights.cpu()
        sizes = (
            [sum(s) for s in batch.batch_sizes] if batch.batch_sizes else [len(offsets[1:]) // len(names)] * len(names)
        )
        result = {}
        for table in self.bags.tables:
            good = (ids >= 0) & (ids < table.rows)
            rows = self.weights[table.name][ids.where(good, 0)] * (weights * good)[:, None]
            for feature, pooling in table.poolings.items():
                place = names.index(feature)
                chosen = range(sizes[place]) if batch.inverse is None else batch.inverse[place].tolist()
                first, parts = sum(sizes[:place]), [rows[:0]]
                for bag in chosen:
                    span = slice(*offsets[first + bag : first + bag + 2]) if sizes[place] else slice(0)
                    divisor = max(1, int(good[span].sum())) if pooling == "mean" else 1
                    parts.append(rows[span].sum(0, keepdim=True) / divisor if pooling else rows[span])
                result[feature] = torch.cat(parts)
        return result

    def output(self, batch, weights=None):
        """The same, as a list of the tensors that the module returns."""
        rows = self(batch, weights)
        poolings = {feature: p for table in self.bags.tables for feature, p in table.poolings.items()}
        if isinstance(self.bags, Embeddings):
            return [torch.cat([rows[name] for name in batch.features or poolings if name in rows])]
        pooled = {name: rows[name] for name in poolings if poolings[name]}
        if batch.batch_sizes and batch.inverse is None:
            sizes = dict(zip(batch.features or poolings, batch.batch_sizes, strict=True))
            by_rank = zip(*(part.split(list(sizes[name])) for name, part in pooled.items()), strict=True)
            joined = torch.cat([torch.zeros(0), *(block.flatten() for blocks in by_rank for block in blocks)])
        else:
            joined = torch.cat(list(pooled.values()), 1) if pooled else torch.zeros(0)
        return [joined, *(rows[name] for name in poolings if not poolings[name])]


class Model(nn.Module):
    """Two tables under a linear layer. Calling it gives a loss."""

    def __init__(self, device, rows=7):
        super().__init__()
        tables = [Table("a", rows, 16, init=Normal()), Table("b", 30, 10, pooling="mean", init=Normal())]
        self.bags, self.head = EmbeddingBags(tables, device=device, seed=0), nn.Linear(26, 1, device=device)

    def inputs(self, samples=6):
        return {name: torch.randint(7, (samples, 3), device=self.bags.device) for name in "ab"}

    def forward(self, inputs):
        if isinstance(self.bags, EmbeddingBags):
            pooled = self.bags(Batch.from_dict(inputs))
        else:
            pooled = torch.cat([table(inputs[name]) for name, table in self.bags.items()], 1)
        return (self.head(pooled) - 1).square().mean()

    def twin(self):
        """The same model on `nn.EmbeddingBag`, with dense gradients."""
        twin, rows = copy.deepcopy(self), weights_of(self.bags)
        tables = {
            t.name: nn.EmbeddingBag.from_pretrained(rows[t.name], False, mode=t.pooling) for t in self.bags.tables
        }
        twin.bags = nn.ModuleDict(tables).to(self.bags.device)
        return twin


def tensors_of(output):
    return [output[0], *output[1].values()] if isinstance(output, tuple) else [output]


def weights_of(bags):
    return {table.name: bags.read(table.name, range(table.rows)).cpu() for table in bags.tables}


def assert_near(actual, expected, dtype=torch.float32):
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale + 1e-9)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_step(bags, batch):
    """Compares the output, the per-sample weights' gradient and one SGD step with the reference."""
    reference, optimizer = Reference(bags), optim.SGD(bags, lr=0.5)
    weights = None if batch.weights is None else batch.weights.detach().double().requires_grad_()
    batch = batch.to(bags.device)
    if weights is not None:
        batch.weights = batch.weights.detach().requires_grad_()
    outputs, expected = tensors_of(bags(batch)), reference.output(batch, weights)
    pairs = [(out, wanted) for out, wanted in zip(outputs, expected, strict=True) if out.numel() or wanted.numel()]
    for out, wanted in pairs:
        assert_near(out, wanted, out.dtype)
    gradients = [torch.randn(out.shape).to(out) for out in outputs]
    torch.autograd.backward(outputs, gradients)
    loss = sum((wanted.flatten() * g.cpu().flatten()).sum() for wanted, g in zip(expected, gradients, strict=True))
    if loss.requires_grad:
        loss.backward()
    optimizer.step()
    optimizer.close()
    if weights is not None:
        assert_near(batch.weights.grad, torch.zeros_like(weights) if weights.grad is None else weights.grad)
    for name, rows in weights_of(bags).items():
        before = reference.weights[name]
        assert_near(rows, before if before.grad is None else before - 0.5 * before.grad, rows.dtype)


def random_batch(bags, sizes=5, longest=4, weighted=False, names=None, **options):
    """`sizes` is one batch size, or `batch_sizes`. `names` gives the features an order of their own."""
    rows = {feature: table.rows for table in bags.tables for feature in table.poolings}
    order = names or bags.features
    counts = [sizes] * len(order) if isinstance(sizes, int) else [int(torch.tensor(s).sum()) for s in sizes]
    lengths = [torch.randint(longest + 1, (count,)) for count in counts]
    ids = torch.cat([torch.randint(rows.get(n, 9), (int(k.sum()),)) for n, k in zip(order, lengths, strict=True)])
    offsets = torch.cat([torch.zeros(1, dtype=torch.long), *lengths]).cumsum(0)
    weights, batch_sizes = torch.randn(len(ids)) if weighted else None, None if isinstance(sizes, int) else sizes
    return Batch(ids, offsets, weights, features=names, batch_sizes=batch_sizes, **options).to(bags.device)


def train(bags, optimizer, batch, gradient=None):
    """One step on a loss that depends on the rows, or on a given output gradient."""
    outputs = tensors_of(bags(batch))
    if gradient is None:
        sum((out.float() - 1).square().sum() for out in outputs).backward()
    else:
        outputs[0].backward(gradient.to(outputs[0]))
    optimizer.step()
    optimizer.zero_grad()


def run_python(code, *args, **environment):
    """Runs `code` in a new process, and returns what it printed."""
    environment = {**os.environ, **environment}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
