"""Initial values and stochastic rounding."""

import pytest
import torch

from embank import Batch, Embeddings, Table, optim
from embank.init import Constant, Normal, Uniform
from tests.support.reference import assert_same_bits, train, weights_of


def first_rows(device, rows=1000, name="t", seed=0, **options):
    return weights_of(Embeddings([Table(name, rows, 130, **options)], device=device, seed=seed))[name]


@pytest.mark.parametrize(
    ("init", "expected"),
    [(None, torch.distributions.Uniform(-0.01, 0.01)), (Normal(1, 2), torch.distributions.Normal(1, 2))],
)
@pytest.mark.long_in_interpreter
def test_distribution(device, init, expected):
    rows = first_rows(device, init=init)
    values = rows.flatten().sort().values
    assert (expected.cdf(values) - torch.linspace(0, 1, len(values))).abs().max() < 0.006  # Kolmogorov, p = 0.0002
    for a, b in ((rows[1:], rows[:-1]), (rows[:, 1:], rows[:, :-1]), (rows, first_rows(device, seed=1, init=init))):
        assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.012


def test_a_row_depends_on_seed_name_and_id_alone(device):
    rows = first_rows(device, 40)
    assert_same_bits(first_rows(device, 7), rows[:7])
    assert not torch.equal(first_rows(device, 40, "other"), rows)
    assert_same_bits(first_rows(device, 40, dtype=torch.float16), rows.half())
    assert_same_bits(first_rows(device, 2, init=Constant(0.3)), torch.full((2, 130), 0.3))


def test_version_1_of_the_generator_never_changes(device):
    found = [first_rows(device, 3, init=init)[2, 128:] for init in (Uniform(0, 1), Normal())]
    torch.testing.assert_close(
        torch.cat(found), torch.tensor([0.2259752, 0.0427104, -0.1250222, 0.2097085]), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.float16, 1.5, 2**-10),
        (torch.float16, -300.0, 2**-2),
        (torch.float16, 0.0, 2**-24),
        (torch.bfloat16, -1.5, 2**-7),
    ],
)
def test_rounding_is_unbiased(device, dtype, start, spacing):
    bags = Embeddings([Table("t", 10, 4097, dtype=dtype, init=Constant(start))], device=device)
    optimizer, batch = optim.SGD(bags, lr=1), Batch(range(10), [0, 10]).to(device)
    train(bags, optimizer, batch, torch.zeros(10, 4097))
    assert (weights_of(bags)["t"] == start).all()
    for steps in (1, 2):
        train(bags, optimizer, batch, torch.full((10, 4097), spacing / 8))
        moved = (start - weights_of(bags)["t"].double()) / spacing
        assert moved.unique().tolist() == list(range(steps + 1))  # each step draws afresh
        assert abs(moved.mean() - steps / 8) < 0.008


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_keeps_nan_and_infinity(device, dtype):
    bags = Embeddings([Table("t", 1, 3, dtype=dtype)], device=device)
    gradient = torch.tensor([[float("nan"), float("inf"), -float("inf")]])
    train(bags, optim.SGD(bags, lr=1), Batch([0], [0, 1]).to(device), gradient)
    torch.testing.assert_close(weights_of(bags)["t"].float(), -gradient, equal_nan=True)
