"""Retrieves the movies that a user will rate next, with a tower for users and a tower for movies.

python examples/two_tower.py path/to/ml-latest-small

The path is as for movielens.py, whose reader this uses. The data is GroupLens's, under its own terms: F. M. Harper and
J. A. Konstan, "The MovieLens Datasets: History and Context", ACM TiiS, 2015.

Each user's last tenth of ratings is held out. Recall is the share of those whose movie is among the k retrieved from
all movies, given the user's ratings from earlier seconds.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from movielens import DataError, read_ratings, starts_of_runs

import embank
from embank import Batch, EmbeddingBags, Table

DIM, HISTORY, BATCH_SIZE = 64, 10, 512


class Ratings:
    """Sorted by user and time, so that a rating's history is a slice of the ratings before it. Ids stay raw."""

    def __init__(self, users, movies, _, times):
        order = np.lexsort([times, users])
        self.users, self.movies = users[order], movies[order]
        firsts, self.ends = starts_of_runs(self.users), starts_of_runs(self.users, times[order])
        self.starts = np.maximum(firsts, self.ends - HISTORY)
        counts = np.searchsorted(self.users, self.users, side="right") - firsts
        is_late = np.arange(len(order)) - firsts >= 0.9 * counts
        self.train, self.test = np.flatnonzero(~is_late), np.flatnonzero(is_late)
        if not len(self.test):
            raise DataError("no user has ten ratings, so none can be held out")

    def batch(self, chosen):
        lengths, ones = self.ends[chosen] - self.starts[chosen], np.ones(len(chosen), np.int64)
        past = np.repeat(self.ends[chosen] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        ids = np.concatenate([self.users[chosen], self.movies[past], self.movies[chosen]])
        return Batch.from_lengths(ids, np.stack([ones, lengths, ones]), features=["user", "history", "movie"])


class TwoTowers(torch.nn.Module):
    """The movie tower is a table and no more, so `topk` can search it."""

    def __init__(self, users, movies):
        super().__init__()
        raw = dict(ids=embank.ids.Dynamic())  # with rows to spare, so that no id is evicted
        movie = Table("movie", 2 * movies, DIM, features={"history": "mean", "movie": "sum"}, **raw)
        self.bags = EmbeddingBags([Table("user", 2 * users, DIM, **raw), movie])
        self.mix = torch.nn.Linear(2 * DIM, DIM)

    def query(self, batch):
        return self.mix(self.bags(batch, features=["user", "history"]))

    def forward(self, batch):
        """The score of each sample's query with each sample's movie."""
        return self.query(batch) @ self.bags(batch, features=["movie"]).T


def recall(found, wanted):
    return (found == wanted[:, None]).any(1).float().mean().item()


def run(path, k, epochs, seed):
    ratings, rng = Ratings(*read_ratings(path)), np.random.default_rng(seed)
    print(f"{len(ratings.train):,} ratings to train on, and {len(ratings.test):,} to retrieve. Data: GroupLens")
    movies, counts = np.unique(ratings.movies[ratings.train], return_counts=True)
    torch.manual_seed(seed)
    model = TwoTowers(len(np.unique(ratings.users)), len(movies))
    optimizer = embank.optim.Combined(
        embank.optim.RowwiseAdagrad(model, lr=0.1), torch.optim.Adam(model.mix.parameters(), lr=0.003)
    )
    wanted = torch.from_numpy(ratings.movies[ratings.test])
    for epoch in range(1, epochs + 1):
        model.train()
        for chosen in np.array_split(rng.permutation(ratings.train), -(-len(ratings.train) // BATCH_SIZE)):
            # The other samples' movies are the negatives. Popular ones turn up more often, which this corrects for.
            popularity = torch.from_numpy(counts[np.searchsorted(movies, ratings.movies[chosen])]).log()
            logits = model(ratings.batch(chosen)) - popularity
            torch.nn.functional.cross_entropy(logits, torch.arange(len(chosen))).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            queries = model.eval().query(ratings.batch(ratings.test))
        trained = recall(model.bags.topk("movie", queries, k)[1], wanted)
        print(f"Epoch {epoch}: recall@{k} {trained:.4f}")
    served = recall(embank.quantize(model.bags, "int8").topk("movie", queries, k)[1], wanted)
    popular = recall(torch.from_numpy(movies[np.argsort(-counts)[:k]]), wanted)
    print(
        f"Recall@{k} of the model, of its int8 table, and of the most popular: {trained:.4f} {served:.4f} {popular:.4f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("-k", type=int, default=50, help="how many movies to retrieve")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.k < 1 or options.epochs < 1 or options.seed < 0:
        parser.error("-k and --epochs must be at least 1, and --seed not negative")
    try:
        run(options.path, options.k, options.epochs, options.seed)
    except (DataError, OSError) as error:
        sys.exit(f"two_tower.py: {error}")


if __name__ == "__main__":
    main()
