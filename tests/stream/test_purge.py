"""A purge also empties the logs of ranks that the job no longer has."""

from contextlib import closing

import numpy as np

from embank import EmbeddingBags, Publisher, Table
from embank.stream.logs import open_log


def test_it_finds_a_rank_that_never_committed_beyond_one_that_never_wrote(log):
    bags = EmbeddingBags([Table("t", 8, 4)])
    with Publisher(bags, log), closing(open_log(log)) as first:
        with closing(first.of_rank(3)) as left:
            left.acquire()
            left.append(partition := f"{'0' * 32}-deltas", 1, 0, np.ones(64, np.uint8))
            assert left.count(partition) == 1
        bags.purge()
        with closing(first.of_rank(3)) as left:
            assert left.count(partition) == 0
