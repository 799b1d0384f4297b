"""Held-out AUC against physical rows, for a full table and for each id map.

Run it as `python -m benchmarks.id_quality --movielens FOLDER --plot docs/ids.png`. The folder has the `ratings.csv` of
a MovieLens data set. Only the item table is mapped. Its memory counts weights, optimizer state and the map.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.timing import print_header, print_row
from embank import Batch, EmbeddingBags, Table, optim
from embank.ids import Dynamic, Hashed, Pruned
from examples.movielens import read_ratings

DIM = 16
SHARES = (0.01, 0.03, 0.1, 0.3)
MAPS = {
    "Hashed": lambda items: Hashed(),
    "Pruned": lambda items: Pruned(items, interval=100),
    "Dynamic": lambda items: Dynamic(),
    "Dynamic, lru": lambda items: Dynamic(evict="lru"),
}


@dataclass
class Log:
    """`train` and `test` are (3, samples): user, item and label."""

    users: int
    items: int
    train: np.ndarray
    test: np.ndarray
    batch: int


def drifting_zipf(rng, samples, users=1000, items=100_000, periods=20):
    """In each period, 5% of items trade places in popularity."""
    law, ranking = np.cumsum(np.arange(1, items + 1) ** -1.05), rng.permutation(items)
    parts = []
    for _ in range(periods):
        parts.append(ranking[np.searchsorted(law, rng.random(samples // periods) * law[-1])])
        moving = rng.choice(items, items // 20, replace=False)
        ranking[moving] = ranking[np.roll(moving, 1)]
    return labelled(rng, np.concatenate(parts), users, items, held_out=len(parts[-1]) // 2)


def fading_items(rng, samples, users=1000, items=100_000, life=0.05):
    """Items appear one after another, as news does, and fade over the share `life` of the log."""
    appeal = np.minimum(rng.pareto(1.2, items) + 1, 300)
    item = rng.choice(items, samples, p=appeal / appeal.sum())
    time = item / items + rng.exponential(life, samples)
    item = item[time.argsort()][: np.count_nonzero(time < 1)]
    return labelled(rng, rng.permutation(items)[item], users, items, held_out=samples // 200)


def labelled(rng, item, users, items, held_out):
    """Each user and item adds a planted number to the logit. The last samples are held out."""
    user = rng.integers(users, size=len(item))
    logit = rng.normal(0, 0.5, users)[user] + rng.normal(0, 1.5, items)[item] - 1
    log = np.stack([user, item, rng.logistic(size=len(item)) < logit])
    return Log(users, items, log[:, :-held_out], log[:, -held_out:], batch=1024)


def movielens(rng, folder, epochs=2):
    """Is a rating 4 or more? A random fifth is held out. Movies get random numbers, since low ones are the popular."""
    user, movie, rating, _ = read_ratings(folder)
    (users, user), (movies, movie) = (np.unique(column, return_inverse=True) for column in (user, movie))
    log = rng.permutation(np.stack([user, rng.permutation(len(movies))[movie], rating >= 4]), axis=1)
    test, train = np.split(log, [log.shape[1] // 5], axis=1)
    return Log(len(users), len(movies), np.hstack([rng.permutation(train, axis=1) for _ in range(epochs)]), test, 256)


def evaluate(log, rows, ids, seed):
    """Trains a factorization machine. Returns its AUC, the item table's bytes, and how many of those are the map's."""
    bags = EmbeddingBags([Table("user", log.users, DIM), Table("item", rows, DIM, ids=ids)], seed=seed)
    bias = torch.zeros(1, requires_grad=True)
    optimizer = optim.Combined(optim.RowwiseAdagrad(bags, lr=0.05), torch.optim.Adagrad([bias], lr=0.1))

    def logits(part):
        user, item = bags(Batch(torch.from_numpy(part[:2].ravel()), torch.arange(2 * part.shape[1] + 1))).split(DIM, 1)
        return bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)

    for start in range(0, log.train.shape[1], log.batch):
        part = log.train[:, start : start + log.batch]
        torch.nn.functional.binary_cross_entropy_with_logits(logits(part), torch.from_numpy(part[2]).float()).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        auc = roc_auc_score(log.test[2], logits(log.test))
    own = sum(stats.bytes for stats in bags.id_stats().values())
    return auc, rows * 4 * (DIM + 1) + own, own


def study(title, logs):
    """For each kind of table, an array of rows, bytes and mean AUC."""
    items, curves = logs[0].items, {}
    print_header(title, "Rows", "Memory, KB", "Of which the map", "AUC", "Range over seeds")
    for name, make in {"Full": lambda items: None, **MAPS}.items():
        points = []
        for rows in [items] if name == "Full" else [round(share * items) for share in SHARES]:
            aucs, sizes, own = np.array([evaluate(log, rows, make(items), seed) for seed, log in enumerate(logs)]).T
            kilobytes = (f"{size.mean() / 1e3:,.0f}" for size in (sizes, own))
            print_row(name, f"{rows:,}", *kilobytes, f"{aucs.mean():.4f}", f"{aucs.min():.4f} to {aucs.max():.4f}")
            points.append((rows, sizes.mean(), aucs.mean()))
        curves[name] = np.array(points).T
    return curves


def plot(studies, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2 * len(studies)), layout="constrained")
    grid = figure.subplots(len(studies), 2, sharey="row", squeeze=False)
    for (title, curves), row in zip(studies.items(), grid, strict=True):
        for column, (axes, label) in enumerate(zip(row, ["Physical rows", "Bytes, with the map"], strict=True)):
            axes.axhline(curves["Full"][2, 0], color="black", linestyle=":", linewidth=1)
            axes.plot(*curves["Full"][[column, 2]], "k*", markersize=9, label="Full")
            for name, marker in zip(MAPS, "os^v", strict=True):
                axes.plot(*curves[name][[column, 2]], marker=marker, markersize=4, label=name)
            axes.set(title=title, xlabel=label, xscale="log")
            axes.grid(alpha=0.25)
        row[0].set_ylabel("Held-out AUC")
    grid[0, 0].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="a folder with ratings.csv")
    parser.add_argument("--samples", type=int, default=1_000_000, help="in each synthetic log")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the batches are small
    generators = [np.random.default_rng(seed) for seed in range(options.seeds)]
    logs = {"Drifting Zipf log": [drifting_zipf(rng, options.samples) for rng in generators]}
    if options.movielens:
        logs["MovieLens"] = [movielens(rng, options.movielens) for rng in generators]
    logs["Fading items"] = [fading_items(rng, options.samples) for rng in generators]
    studies = {title: study(title, own) for title, own in logs.items()}
    if options.plot:
        plot(studies, options.plot)


if __name__ == "__main__":
    main()
