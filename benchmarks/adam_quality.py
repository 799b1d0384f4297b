"""Held-out quality under torch's dense Adam, and under embank's with and without `lazy=True`. It times nothing.

    python -m benchmarks.adam_quality --sequences Beauty.txt --movielens ml-latest-small --criteo train.tsv

Each data set is optional. The three runs of a seed share their first weights, batches and dropout, and every
hyperparameter, so they differ only in the tables' optimizer. The target is to come within 3% of dense Adam.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import embank
from benchmarks.timing import print_header, print_row
from examples import movielens, sasrec

KINDS = ("dense", "lazy", "default")
TOLERANCE = 0.03


class DeepFM(nn.Module):
    """All fields share one table."""

    def __init__(self, rows, fields, dim=8):
        super().__init__()
        self.table = nn.Embedding(rows, dim)
        nn.init.normal_(self.table.weight, std=0.01)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(fields * dim, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids):
        vectors = self.table(ids)
        return self.deep(vectors)[:, 0] + (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2


def optimizer_of(model, kind, seed, options):
    """Converts the model unless `kind` is dense, and then seeds all that training draws."""
    name, arguments = "AdamW" if options.adamw else "Adam", dict(lr=options.lr, weight_decay=options.weight_decay)
    tables = []
    if kind != "dense":
        tables = [getattr(embank.optim, name)(embank.convert(model, min_size=0), lazy=kind == "lazy", **arguments)]
    dense = getattr(torch.optim, name)(embank.optim.dense_parameters(model), fused=True, **arguments)
    torch.manual_seed(seed)
    return embank.optim.Combined(*tables, dense) if tables else dense


def next_item(options):
    known, held_out, items = sasrec.read_sequences(options.sequences, options.length)

    def run(kind, seed):
        model = sasrec.SASRec(items, options.length, options.dim, options.layers)
        optimizer = optimizer_of(model, kind, seed, options)
        for _ in range(options.epochs):
            sasrec.train_epoch(model, optimizer, known)
        return float((sasrec.ranks_of(model, known, held_out) <= 10).double().mean())

    return run


def clicks(columns, labels, batch, options):
    """The last fifth of the samples is held out."""
    distinct = [np.unique(column, return_inverse=True) for column in columns]
    starts = np.cumsum([0, *(len(values) for values, _ in distinct)])
    ids = torch.from_numpy(np.stack([numbers for _, numbers in distinct], 1) + starts[:-1])
    labels, end = torch.from_numpy(labels).float(), len(labels) * 4 // 5

    def run(kind, seed):
        model = DeepFM(int(starts[-1]), len(columns))
        optimizer = optimizer_of(model, kind, seed, options)
        for _ in range(options.click_epochs):
            for chosen in torch.randperm(end).split(batch):
                nn.functional.binary_cross_entropy_with_logits(model(ids[chosen]), labels[chosen]).backward()
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            return movielens.auc(model(ids[end:]), labels[end:])

    return run


def studies(options):
    if options.sequences:
        yield "SASRec, HR@10", next_item(options)
    if options.movielens:
        users, movies, stars, _ = movielens.read_ratings(options.movielens)
        order = np.random.default_rng(0).permutation(len(users))
        yield "DeepFM, MovieLens, AUC", clicks([users[order], movies[order]], stars[order] >= 4, 256, options)
    if options.criteo:
        columns = np.loadtxt(options.criteo, str, delimiter="\t", unpack=True)
        yield "DeepFM, Criteo, AUC", clicks(columns[14:], columns[0] == "1", 64, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequences", type=Path, help="a file as for examples/sasrec.py")
    parser.add_argument("--movielens", type=Path, help="a folder with ratings.csv")
    parser.add_argument("--criteo", type=Path, help="a click log as Criteo ships it, of which the ids are used")
    for name, default in dict(seeds=3, epochs=15, click_epochs=1, length=12, dim=32, layers=1).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--weight-decay", type=float, default=0)
    parser.add_argument("--adamw", action="store_true")
    parser.add_argument("--quick", action="store_true", help="one seed and one epoch")
    options = parser.parse_args()
    if not (options.sequences or options.movielens or options.criteo):
        parser.error("name at least one data set")
    if options.quick:
        options.seeds = options.epochs = 1
    torch.set_num_threads(1)  # the batches are small
    print_header("Model", "Adam", "Mean", "Range over seeds", "Against dense")
    misses = []
    for title, run in studies(options):
        means = {}
        for kind in KINDS:
            scores = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                scores.append(run(kind, seed))
            means[kind] = np.mean(scores)
            spread = f"{min(scores):.4f} to {max(scores):.4f}"
            print_row(title, kind, f"{means[kind]:.4f}", spread, f"{means[kind] / means['dense'] - 1:+.1%}")
        if not means["default"] >= (1 - TOLERANCE) * means["dense"]:
            misses.append(title)
    if misses:
        raise SystemExit(f"The default is more than {TOLERANCE:.0%} below dense Adam: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
