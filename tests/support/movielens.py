"""Made-up ratings in MovieLens's layouts."""

import numpy as np

SEPARATORS = {".csv": ",", ".dat": "::", ".data": "\t"}


def made_up_ratings(count=6000):
    """Users, movies, stars and times. Users come and go, some are kinder, and many ratings share a second."""
    rng = np.random.default_rng(0)
    users, movies = rng.integers(200, size=count), rng.integers(40, size=count)
    stars = 3.5 + rng.normal(size=200)[users] + rng.normal(0, 0.5, 40)[movies] + rng.normal(0, 0.5, count)
    return 7 * users + 1, 1000 * movies + 1, stars.round().clip(1, 5), 10**9 + 5 * users + rng.integers(15, size=count)


def write_ratings(path):
    header = "userId,movieId,rating,timestamp" if path.suffix == ".csv" else ""
    np.savetxt(path, np.column_stack(made_up_ratings()), "%d", SEPARATORS[path.suffix], header=header, comments="")
    return path


def write_tastes(path):
    """A ratings.csv in which each user rates movies of only one of ten kinds, of 20 movies each."""
    users = np.arange(4000) % 100
    movies = 1000 * (users % 10 + 10 * np.random.default_rng(0).integers(20, size=len(users)))
    ratings = np.column_stack([7 * users, movies, np.full_like(users, 4), np.arange(len(users))])
    np.savetxt(path, ratings, "%d", ",", header="userId,movieId,rating,timestamp", comments="")
    return path
