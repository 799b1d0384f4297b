"""Hit rates of the cache's policies on real logs, beside the offline optimum. It times nothing.

python -m benchmarks.cache_policies --criteo train.tsv --avazu train.csv --movielens ratings.csv --amazon Beauty.txt
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import print_header, print_row
from embank import Batch, Cache, Embeddings, Table
from embank.stores import Host

POLICIES, SHARES, DIM = ("lrfu", "lru", "lfu"), (0.05, 0.2), 4
BATCHES = 600  # into which a log is cut


def numbered(columns):
    """A matrix of text as one sequence of ids, row by row. Each column has ids of its own."""
    ids = np.stack([np.unique(column, return_inverse=True)[1] for column in columns.T], 1)
    return (ids * ids.shape[1] + np.arange(ids.shape[1])).ravel()


def read_criteo(path):
    return numbered(np.loadtxt(path, str, delimiter="\t", comments=None)[:, -26:])


def read_avazu(path):
    return numbered(np.loadtxt(path, str, delimiter=",", skiprows=1)[:, 2:])


def read_movielens(path):
    ratings = np.loadtxt(path, delimiter=",", skiprows=1)
    return numbered(ratings[ratings[:, 3].argsort(kind="stable"), :2])


def read_amazon(path):
    return np.concatenate([np.array(line.split()[1:], np.int64) for line in path.read_text().splitlines()])


def hit_rate(batches, rows, slots, policy):
    bags = Embeddings([Table("t", rows, DIM, storage=Host())], cache=Cache(4 * DIM * slots, policy))
    with torch.no_grad():
        for ids in batches:
            bags(Batch.from_dict({"t": torch.from_numpy(ids)}))
    return bags.cache_stats().total.hit_rate


def optimum(batches, rows, slots):
    """Belady's rule, for a cache that must hold all of the current batch: it evicts the rows needed last."""
    next_use, uses = np.full(rows, len(batches)), []
    for number, ids in reversed(list(enumerate(batches))):
        uses.append(next_use[ids])
        next_use[ids] = number
    cached, hits = np.empty(0, np.int64), 0
    for ids in batches:
        others = np.setdiff1d(cached, ids, assume_unique=True)
        hits, next_use[ids] = hits + len(cached) - len(others), uses.pop()
        cached = np.concatenate([ids, others[next_use[others].argsort()]])[:slots]
    return hits / sum(map(len, batches))


def main():
    readers = {"criteo": read_criteo, "avazu": read_avazu, "movielens": read_movielens, "amazon": read_amazon}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in readers:
        parser.add_argument(f"--{name}", type=Path)
    paths = {name: path for name, path in vars(parser.parse_args()).items() if path}
    print_header("log", "cache", *POLICIES, "offline optimum")
    for name, path in paths.items():
        distinct, ids = np.unique(readers[name](path), return_inverse=True)
        batches, rows = [np.unique(part) for part in np.array_split(ids, BATCHES)], len(distinct)
        for share in SHARES:
            slots = int(share * rows)
            rates = [*(hit_rate(batches, rows, slots, policy) for policy in POLICIES), optimum(batches, rows, slots)]
            print_row(name, f"{share:.0%}", *(f"{rate:.1%}" for rate in rates))


if __name__ == "__main__":
    main()
