"""What the tests of `items`, `topk` and `embank export` share."""

import pytest
import torch

from embank.modules import base
from embank.tables import search
from tests.support.reference import assert_near


@pytest.fixture
def small_chunks(monkeypatch):
    """64 rows of dim 16, so that tiny tables have several chunks. Call it for another number of bytes."""

    def resize(size):
        for module in base, search:
            monkeypatch.setattr(module, "CHUNK", size)

    resize(64 * 64)
    return resize


def joined(chunks):
    """All ids and all rows, on the CPU."""
    ids, rows = zip(*(list(chunks) or [(torch.empty(0, dtype=torch.int64), torch.empty(0, 16))]), strict=True)
    return torch.cat(ids).cpu(), torch.cat(rows).cpu()


def assert_topk(module, name, ids, rows, queries, k):
    """Against float64 products with all `rows`. Where scores tie, any of the ids will do."""
    scores, found = (part.cpu() for part in module.topk(name, queries, k))
    assert (scores.dtype, found.dtype, scores.requires_grad) == (torch.float32, torch.int64, False)
    products = queries.detach().double() @ rows.double().T
    assert_near(scores, products.topk(min(k, len(ids))).values)
    known, order = ids.sort()
    places = order[torch.searchsorted(known, found)]
    assert torch.equal(ids[places], found) and (found.sort().values.diff() != 0).all()
    assert_near(scores, products.gather(-1, places))
