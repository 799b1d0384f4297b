"""examples/movielens.py. test_docs.py runs it as a program."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from examples import movielens
from tests.support.movielens import made_up_ratings, write_ratings

HEADER = "userId,movieId,rating,timestamp\n"


@pytest.mark.parametrize("name", movielens.FILES)
def test_each_layout_is_read_from_its_file_or_its_folder(tmp_path, name):
    path = write_ratings(tmp_path / name)
    assert np.array_equal(movielens.read_ratings(path), made_up_ratings())
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert np.array_equal(movielens.read_ratings(tmp_path), made_up_ratings())


def test_a_history_has_only_the_users_latest_ratings_from_earlier_seconds():
    ratings = movielens.Ratings(*made_up_ratings(), longest=5)
    chosen = np.random.default_rng(0).permutation(len(ratings.times))[:500]
    batch = ratings.batch(chosen)
    bounds = batch.offsets[2 * len(chosen) :].tolist()
    for one, start, end in zip(chosen, bounds, bounds[1:], strict=False):
        earlier = np.flatnonzero((ratings.users == ratings.users[one]) & (ratings.times < ratings.times[one]))
        latest = sorted(earlier, key=ratings.times.__getitem__)[-5:]
        assert batch.ids[start:end].tolist() == ratings.movies[latest].tolist()
        assert (batch.weights[start:end] + 3.5).tolist() == ratings.stars[latest].tolist()
    train, test = ratings.split()
    assert ratings.times[train].max() < ratings.times[test].min() and len(test) == pytest.approx(1200, abs=20)


def test_auc_matches_scikit_learn():
    draws = torch.Generator().manual_seed(0)
    scores = torch.randn(1000, generator=draws).round(decimals=1)
    labels = torch.bernoulli(scores.sigmoid(), generator=draws)
    assert movielens.auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


@pytest.mark.parametrize(
    ("name", "text", "given", "message"),
    [
        ("tags.csv", "", ".", "has none of ratings.csv"),
        ("tags.csv", "", "absent", "No such file"),
        ("ml.zip", "PK", "ml.zip", "unpack it"),
        ("movies.csv", "movieId,title,genres\n", "movies.csv", "starts with 'movieId,title"),
        ("ratings.csv", "", ".", "starts with ''"),
        ("ratings.csv", HEADER, ".", "must have ratings below 4, and others"),
        ("ratings.csv", HEADER + "1,2,5,4\n" * 9, ".", "must have ratings below 4, and others"),
        ("ratings.csv", HEADER + "1,2,3,4\n1,2,nan,4\n", ".", "rating number 2 is nan"),
        ("ratings.dat", "1::2::3::4\n1::2\n", ".", "every line must be"),
        ("u.data", "1\tten\t3\t4\n", ".", "'ten'"),
    ],
)
def test_bad_data_gets_one_line(tmp_path, name, text, given, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        movielens.main([str(tmp_path / given)])
