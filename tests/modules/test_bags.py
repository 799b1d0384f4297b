"""Lookups and their gradients, against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.errors import BatchError, ConfigError, IdError
from embank.init import Normal
from tests.support.reference import (
    Reference,
    assert_near,
    assert_same_bits,
    check_step,
    random_batch,
    train,
    weights_of,
)
from tests.support.tables import mixed_tables, pooled_tables, sequence_tables


def test_matches_torch_at_any_dim(device):
    modules = {f"d{dim}": nn.EmbeddingBag(6, dim, mode="sum") for dim in (1, 3, 10, 130, 4097)}
    bags = EmbeddingBags.from_torch(modules, device=device)
    ids = {name: torch.randint(6, (3, 2)) for name in modules}
    expected = torch.cat([module(ids[name]) for name, module in modules.items()], 1)
    batch, gradient = Batch.from_dict(ids).to(device), torch.randn_like(expected)
    assert_near(bags(batch), expected)
    train(bags, optim.Adagrad(bags, lr=0.1), batch, gradient)
    expected.backward(gradient)
    torch.optim.Adagrad([module.weight for module in modules.values()], lr=0.1).step()
    for name, rows in weights_of(bags).items():
        assert_near(rows, modules[name].weight)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("sizes", [5, 0, [1, 3, 0, 2, 4], [[2, 1], [1, 3], [0, 2], [0, 0], [3, 0]]])
def test_pooled_and_unpooled_side_by_side(device, sizes, weighted):
    bags = EmbeddingBags(mixed_tables(), device=device)
    check_step(bags, random_batch(bags, sizes, weighted=weighted))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_and_output(device, dtype):
    bags = EmbeddingBags(mixed_tables(dtype), device=device, output_dtype=dtype)
    assert bags(random_batch(bags))[0].dtype == dtype
    check_step(bags, random_batch(bags, weighted=True))


@pytest.mark.parametrize("kind", [EmbeddingBags, Embeddings])
@pytest.mark.parametrize("names", [["c", "a", "b"], ["b", "other", "c", "a"]])
def test_features_are_matched_by_name(device, kind, names):
    bags = kind(sequence_tables(), device=device)
    check_step(bags, random_batch(bags, names=names, weighted=True))


@pytest.mark.parametrize("tables", [mixed_tables, pooled_tables, sequence_tables])
def test_inverse_equals_the_expanded_batch(device, tables):
    bags = (Embeddings if tables is sequence_tables else EmbeddingBags)(tables(), device=device)
    sizes = [1, 3, 0, 2, 4][: len(bags.features)]
    inverse = torch.stack([torch.randint(max(size, 1), (6,)) for size in sizes])
    check_step(bags, random_batch(bags, sizes, weighted=True, names=bags.features[::-1], inverse=inverse))


def test_inverse_on_a_feature_with_no_bags_in_a_half_output(device):
    bags = EmbeddingBags(mixed_tables(), device=device, output_dtype=torch.float16)
    inverse = torch.zeros(5, 3, dtype=torch.int32)
    check_step(bags, random_batch(bags, [0, 1, 0, 1, 1], inverse=inverse))


def test_int32_and_strided_inputs(device):
    bags = EmbeddingBags(pooled_tables(), device=device)
    batch = random_batch(bags, weighted=True)
    spread = [torch.stack([t, t], 1)[:, 0] for t in (batch.ids.int(), batch.offsets, batch.weights)]
    check_step(bags, Batch(*spread))
    check_step(bags, Batch(batch.ids, batch.offsets.int()))


def test_only_empty_bags(device):
    bags = EmbeddingBags(mixed_tables(), device=device)
    batch = random_batch(bags, longest=0, weighted=True)
    assert not bags(batch)[0].any()
    check_step(bags, batch)


@pytest.mark.parametrize("kind", [EmbeddingBags, Embeddings])
@pytest.mark.parametrize("loss", ["cat", "sum", "transposed", "lazy zeros"])
def test_output_gradients_in_any_layout(device, kind, loss):
    bags = kind(sequence_tables(), device=device)
    reference, batch = Reference(bags), random_batch(bags)
    for out in (bags(batch), *reference.output(batch)):
        wide = torch.cat([out.new_ones(len(out), 3), out], 1)
        factors = torch.arange(wide.numel()).reshape(wide.shape).to(out)
        losses = {"cat": (wide * factors).sum(), "sum": out.sum(), "transposed": (out.T @ factors).sum()}
        losses.get(loss, out.sgn().sum()).backward()
    for name, gradient in bags.gradients().items():
        assert_near(gradient.to_dense(), reference.weights[name].grad)


@pytest.mark.long_in_interpreter
def test_runs_of_every_length(device):
    tables = [Table("t", 40, 16, pooling=None, init=Normal()), Table("u", 40, 3, pooling=None, init=Normal())]
    bags = EmbeddingBags(tables, device=device)
    lengths = torch.tensor([1, 2, 7, 8, 9, 16, 255, 256, 257, 513, 1024, 1025])
    ids = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    check_step(bags, Batch(torch.cat([ids, ids[:700]]), [0, len(ids), len(ids) + 700], torch.randn(len(ids) + 700)))


@pytest.mark.native
@given(st.data())
@settings(max_examples=150)
def test_random_modules_and_batches(device, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    poolings = st.lists(st.sampled_from(["sum", "mean", None]), min_size=1, max_size=3)
    shapes = st.tuples(st.sampled_from([1, 5, 1000]), st.sampled_from([3, 16]), poolings)
    tables = [
        Table(f"t{t}", rows, dim, features={f"f{t}{f}": p for f, p in enumerate(features)}, init=Normal())
        for t, (rows, dim, features) in enumerate(data.draw(st.lists(shapes, min_size=1, max_size=3)))
    ]
    bags = EmbeddingBags(tables, device=device)
    names = data.draw(st.permutations([*bags.features, "unused"]))
    sizes = torch.randint(5, (len(names), data.draw(st.integers(1, 3))))
    inverse = (torch.rand(len(names), 7) * sizes.sum(1, keepdim=True)).long() if data.draw(st.booleans()) else None
    check_step(bags, random_batch(bags, sizes.tolist(), 6, data.draw(st.booleans()), names, inverse=inverse))


@pytest.mark.parametrize("sizes", [4, [1, 3, 0, 2, 4], [[2, 1], [1, 3], [0, 2], [0, 0], [3, 0]]])
def test_split(device, sizes):
    for bags in (EmbeddingBags(mixed_tables(), device=device), Embeddings(sequence_tables(), device=device)):
        own = sizes if isinstance(sizes, int) else sizes[: len(bags.features)]
        batch = random_batch(bags, own, names=bags.features[::-1])
        parts, expected = bags.split(bags(batch), batch), Reference(bags)(batch)
        assert tuple(parts) == bags.features
        for name, part in parts.items():
            assert_near(part, expected[name])


def test_a_large_output_of_several_parts_trains_as_small_ones_do():
    ids, results = torch.randint(7, (180_000, 2)), []
    for pieces in (1, 16):
        bags = EmbeddingBags(mixed_tables(), seed=0)
        for piece in ids.chunk(pieces):
            pooled, unpooled = bags(Batch.from_dict(dict.fromkeys(bags.features, piece)))
            (pooled.mul_(2).square().sum() + unpooled["history"].relu_().sum()).backward()  # "tag" gets no gradient
        results.append({name: gradient.to_dense() for name, gradient in bags.gradients().items()})
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)
    assert_same_bits(bags.read("user", ids.flatten()), bags.state_dict()["user.weight"][ids.flatten()])


def test_outputs_can_be_changed_in_place():
    bags = EmbeddingBags(mixed_tables())
    pooled, unpooled = bags(random_batch(bags, 20_000))
    (pooled.mul_(2).sum() + unpooled["tag"].relu_().sum()).backward()
    bags = EmbeddingBags(pooled_tables())
    bags(random_batch(bags, 20_000)).mul_(0).sum().backward()
    assert not bags.gradients()["a"].values().any()


def test_large_outputs_never_share_memory():
    bags = EmbeddingBags(pooled_tables())
    first, second = random_batch(bags, 20_000), random_batch(bags, 20_000)
    with torch.no_grad():
        view = bags(first)[5:]
        expected = view.clone()
        for _ in range(3):
            bags(second)
    assert_same_bits(view, expected)


def test_read_and_write(device):
    bags = EmbeddingBags(pooled_tables(), device=device)
    before, values = weights_of(bags)["a"], torch.randn(3, 16)
    bags.write("a", [4, 2, 4], values)
    before[2], before[4] = values[1], values[2]
    assert_same_bits(weights_of(bags)["a"], before)
    with pytest.raises(IdError, match="id 9 at position 1 is outside table 'a'"):
        bags.write("a", [0, 9], values[:2])
    with pytest.raises(IdError, match="id -1"):
        bags.read("a", [-1])
    with pytest.raises(BatchError, match=r"shape \(1, 16\)"):
        bags.write("a", [0], values)
    with pytest.raises(ConfigError, match="no table 'c'"):
        bags.read("c", [0])
    assert_same_bits(weights_of(bags)["a"], before)


def test_from_torch_keeps_sharing_modes_and_freezing():
    modules = {
        "target": nn.Embedding(5, 3),
        "history": nn.EmbeddingBag(5, 3),
        "user": nn.EmbeddingBag(4, 3, mode="sum"),
    }
    modules["history"].weight = modules["target"].weight
    modules["user"].requires_grad_(False)
    bags = EmbeddingBags.from_torch(nn.ModuleDict(modules))
    assert [table.poolings for table in bags.tables] == [{"target": None, "history": "mean"}, {"user": "sum"}]
    assert [handle.requires_grad for handle in bags.parameters()] == [True, False]
    assert_same_bits(weights_of(bags)["target"], modules["target"].weight.detach())


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"mode": "max"}])
def test_from_torch_refuses_what_it_cannot_honour(options):
    with pytest.raises(ConfigError, match=r"max_norm|max"):
        EmbeddingBags.from_torch([nn.EmbeddingBag(5, 3, **options)])


@pytest.mark.parametrize(
    "options",
    [{"cache": "1GiB"}, {"out_of_range": "clamp"}, {"output_dtype": torch.int8}, {"seed": 0.5}, {"device": "xla"}],
)
def test_bad_options(options):
    with pytest.raises(ConfigError):
        EmbeddingBags(pooled_tables(), **options)


def test_bad_tables():
    for tables in ([], Table("a", 1, 1), [Table("a", 1, 1)] * 2, [Table("a", 1, 1), Table("b", 1, 1, features=["a"])]):
        with pytest.raises(ConfigError):
            EmbeddingBags(tables)
    for tables in (pooled_tables(), [Table("a", 1, 1, pooling="mean")]):
        with pytest.raises(ConfigError):
            Embeddings(tables)


@pytest.mark.native
@pytest.mark.long
def test_last_row_of_a_table_past_2_to_the_31_elements(device):
    rows = 2**31 // 64 + 5
    bags = EmbeddingBags([Table("t", rows, 64, dtype=torch.float16)], device=device, seed=0)
    batch = Batch(torch.tensor([rows - 1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)).to(device)
    before = bags.read("t", [rows - 1, 4])
    assert before[0].any()
    assert_same_bits(bags(batch), before[:1].float())
    train(bags, optim.RowwiseAdagrad(bags, lr=1), batch, torch.ones(1, 64))
    assert_near(bags.read("t", [rows - 1]), before[:1] - 1, torch.float16)
    assert_same_bits(bags.read("t", [4]), before[1:])
