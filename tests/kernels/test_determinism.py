"""Large, skewed steps give the same bits however the work is divided."""

import pytest
import torch

from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.init import Normal
from tests.support.reference import assert_near, assert_same_bits, weights_of

pytestmark = pytest.mark.native

IDS = {
    "one row": lambda count: torch.full((count,), 77),
    "two rows": lambda count: torch.randint(2, (count,)),
    "skewed": lambda count: (50_000 ** torch.rand(count).square()).long() - 1,
    "strided": lambda count: torch.randint(48, (count,)) * 1024,
    "uniform": lambda count: torch.randint(50_000, (count,)),
}


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("ids", IDS)
def test_any_thread_count_and_rerun(device, threads, ids, pooled):
    tables = [Table("big", 50_000, 16, features=["a", "b"], init=Normal()), Table("small", 50_000, 16, init=Normal())]
    ids, weights = IDS[ids](150_000), torch.rand(150_000)
    lengths = torch.cat([torch.full((2000,), 73), torch.full((1000,), 4)])
    batch = Batch(ids, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), weights).to(device)
    gradient, results = torch.randn((1000, 48) if pooled else (150_000, 16)), []
    for count in (1, 2, 7):
        threads(count)
        bags = (EmbeddingBags if pooled else Embeddings)(tables, device=device, seed=0)
        before, optimizer = weights_of(bags)["big"], optim.SGD(bags, lr=0.5)
        (out := bags(batch)).backward(gradient.to(device))
        norm, sums = optim.clip_grad_norm_(bags, 1e9), bags.gradients()["big"].to_dense()
        optimizer.step()
        results.append((out, norm, sums, weights_of(bags)))
    assert_same_bits(results[1:], results[:1] * 2)

    per_id = (
        gradient.view(1000, 3, 16).transpose(0, 1).flatten(0, 1).repeat_interleave(lengths, 0) if pooled else gradient
    )
    terms = (per_id * weights[:, None]).double()[:146_000]
    expected = torch.zeros(50_000, 16, dtype=torch.float64).index_add_(0, ids[:146_000], terms)
    assert_near(sums, expected)
    assert_near(weights_of(bags)["big"], before - 0.5 * expected)
