"""Predicts whether a user will give a movie 4 stars or more, from the movies that they rated before.

python examples/movielens.py path/to/ml-latest-small

The path is an unpacked MovieLens data set from https://grouplens.org/datasets/movielens/, or its ratings.csv,
ratings.dat or u.data. The data is GroupLens's, under its own terms: F. M. Harper and J. A. Konstan, "The MovieLens
Datasets: History and Context", ACM TiiS, 2015.

The last fifth of the ratings in time is held out, and a history has only ratings from earlier seconds.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import embank
from embank import Batch, EmbeddingBags, Table

DIM, LIKED = 16, 4
FILES, HEADER = ("ratings.csv", "ratings.dat", "u.data"), "userId,movieId,rating,timestamp"


class DataError(ValueError):
    pass


def read_ratings(path):
    """Users, movies, stars and times, in the file's order."""
    if path.is_dir():
        found = [path / name for name in FILES if (path / name).is_file()]
        if not found:
            raise DataError(f"{path} has none of {', '.join(FILES)}")
        path = found[0]
    if path.suffix == ".zip":
        raise DataError(f"{path} is an archive: unpack it first")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first = file.readline(200).strip()
    if first.replace('"', "") == HEADER:
        layout = dict(delimiter=",", skiprows=1)
    elif first.count("::") == 3:
        layout = dict(delimiter=":", usecols=(0, 2, 4, 6))
    elif first.count("\t") == 3:
        layout = dict(delimiter="\t")
    else:
        raise DataError(f"{path} starts with {first[:50]!r}, not with {HEADER} or four numbers between tabs or ::")
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file
            table = np.loadtxt(path, "i8,i8,f4,i8", encoding="utf-8-sig", quotechar='"', ndmin=1, **layout)
    except ValueError as error:
        raise DataError(f"{path}: every line must be a user, a movie, a rating and a time, but: {error}") from None
    users, movies, stars, times = (table[name] for name in table.dtype.names)
    if len(bad := np.flatnonzero(~((stars >= 0.5) & (stars <= 5)))):
        raise DataError(f"{path}: rating number {bad[0] + 1} is {stars[bad[0]]:g}, not from 0.5 to 5 stars")
    return users, movies, stars, times


class Ratings:
    """Sorted by user and time, so that a rating's history is a slice of the ratings before it."""

    def __init__(self, users, movies, stars, times, longest):
        order = np.lexsort([times, users])
        self.users, self.movies = (np.unique(ids[order], return_inverse=True)[1] for ids in (users, movies))
        self.stars, self.times = stars[order], times[order]
        self.labels = torch.from_numpy(self.stars >= LIKED).float()
        # People rate several movies in one second. None of those is known to precede another.
        self.ends = starts_of_runs(self.users, self.times)
        self.starts = np.maximum(starts_of_runs(self.users), self.ends - longest)

    def batch(self, chosen):
        """Each movie in a history is weighted by how far its rating lies from a middling one."""
        lengths, ones = self.ends[chosen] - self.starts[chosen], np.ones(2 * len(chosen), np.int64)
        past = np.repeat(self.ends[chosen] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        ids = np.concatenate([self.users[chosen], self.movies[chosen], self.movies[past]])
        offsets = np.concatenate([[0], ones, lengths]).cumsum()
        weights = np.concatenate([ones, self.stars[past] - 3.5], dtype=np.float32)
        return Batch(*map(torch.from_numpy, (ids, offsets, weights)), features=["user", "movie", "history"])

    def split(self):
        """The ratings to train on, and the later ones to score."""
        if len(self.times):
            late = self.times >= np.sort(self.times)[len(self.times) * 4 // 5]
            parts = np.flatnonzero(~late), np.flatnonzero(late)
            if all(len(self.labels[part].unique()) == 2 for part in parts):
                return parts
        raise DataError(f"both the first four fifths and the last must have ratings below {LIKED}, and others")


def starts_of_runs(*columns):
    """For each row, the first of the consecutive rows that equal it."""
    differs = np.any([column != np.roll(column, 1) for column in columns], axis=0)
    return np.maximum.accumulate(np.where(differs, np.arange(len(differs)), 0))


class Model(torch.nn.Module):
    def __init__(self, users, movies):
        super().__init__()
        # Rows of the history start at 0.1, so that even a movie that training never saw tells how the user rates.
        history = Table("history", movies, DIM, pooling="mean", init=embank.init.Normal(0.1, 0.01))
        self.bags = EmbeddingBags([Table("user", users, DIM), Table("movie", movies, DIM), history])
        self.head = torch.nn.Linear(3 * DIM, 1)
        torch.nn.init.constant_(self.head.weight, 0.5)
        torch.nn.init.zeros_(self.head.bias)

    def forward(self, batch):
        pooled = self.bags(batch)
        user, movie, history = self.bags.split(pooled, batch).values()
        return self.head(pooled)[:, 0] + ((user + history) * movie).sum(1)


def auc(scores, labels):
    """The chance that a liked movie scores above another. A tie counts as half."""
    liked, others = scores[labels == 1], scores[labels == 0].sort().values
    beaten = torch.searchsorted(others, liked) + torch.searchsorted(others, liked, right=True)
    return beaten.double().mean().item() / (2 * len(others))


def run(path, longest, epochs, seed):
    ratings = Ratings(*read_ratings(path), longest)
    (train, test), rng = ratings.split(), np.random.default_rng(seed)
    print(f"{len(train):,} ratings to train on, and {len(test):,} later ones to score. Data: GroupLens")
    model, size = Model(ratings.users.max() + 1, ratings.movies.max() + 1), min(len(train) // 300 + 16, 4096)
    optimizer = embank.optim.Combined(
        embank.optim.RowwiseAdagrad(model, lr=0.02), torch.optim.Adam(model.head.parameters(), lr=0.002)
    )
    for epoch in range(1, epochs + 1):
        for chosen in np.split(rng.permutation(train), range(size, len(train), size)):
            logits = model(ratings.batch(chosen))
            torch.nn.functional.binary_cross_entropy_with_logits(logits, ratings.labels[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            scores = torch.cat([model(ratings.batch(part)) for part in np.split(test, range(8192, len(test), 8192))])
        print(f"Epoch {epoch}: held-out AUC {auc(scores, ratings.labels[test]):.4f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--history", type=int, default=50, help="the most ratings in a history; 0 for none")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="for the order of the samples")
    options = parser.parse_args(arguments)
    if not 0 <= options.history <= 10_000 or options.epochs < 1 or options.seed < 0:
        parser.error("--history must be from 0 to 10000, --epochs at least 1, and --seed not negative")
    try:
        run(options.path, options.history, options.epochs, options.seed)
    except (DataError, OSError) as error:
        sys.exit(f"movielens.py: {error}")


if __name__ == "__main__":
    main()
