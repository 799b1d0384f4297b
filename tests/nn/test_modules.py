"""`embank.nn`'s constructors and calls, against torch's modules."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import embank
from embank import Cache, optim
from embank.errors import BatchError, ConfigError, UsageError
from embank.ids import Dynamic, Hashed
from embank.init import Constant
from embank.stores import Disk, Host
from tests.support.converted import assert_same_state, assert_train_alike

CACHE = Cache("1MiB")


def pair(kind, device="cpu", own=None, **options):
    theirs = getattr(nn, kind)(20, 4, device=device, **options)
    ours = getattr(embank.nn, kind)(20, 4, device=device, **options, **(own or {}))
    nn.init.normal_(theirs.weight)  # the padding row too, as RecBole does
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_the_constructor_is_torchs_and_draws_the_same_numbers(kind):
    classes, made = (getattr(nn, kind), getattr(embank.nn, kind)), []
    theirs, ours = ([(p.name, p.default) for p in inspect.signature(one).parameters.values()] for one in classes)
    assert ours[: len(theirs)] == theirs
    for one in classes:
        torch.manual_seed(0)
        module = one(20, 4, padding_idx=-1)
        made.append((repr(module), module.padding_idx, module.weight.tolist(), torch.rand(1).item()))
        assert isinstance(module, classes[0]) and [name for name, _ in module.named_parameters()] == ["weight"]
    assert made[0] == made[1]
    values = torch.randn(20, 4)
    for options in {}, {"storage": Host(), "cache": CACHE}:
        frozen = classes[1].from_pretrained(values, **options)
        assert not frozen.weight.requires_grad and torch.equal(frozen.read("weight", range(20)), values)
    assert classes[1].from_pretrained(values, False).weight.requires_grad


@pytest.mark.parametrize("padding_idx", [None, 3])
def test_an_embedding_trains_as_torchs_does(device, padding_idx):
    shapes = iter([(5,), (5,), (2, 3, 4), (2, 3, 4), (), (), (0, 3), (0, 3)])

    def loss_of(module):
        out = module(torch.randint(6, next(shapes), device=device))
        out *= 2  # as SASRec does
        return (out * torch.randn_like(out)).sum()

    assert_train_alike(pair("Embedding", device, padding_idx=padding_idx), loss_of, steps=4)


def test_padding_takes_no_nan_and_ids_may_be_int32_and_strided():
    ids = torch.tensor([[0, 1, 2], [3, 0, 0]], dtype=torch.int32).T
    scale = torch.where(ids == 0, torch.nan, 1)[..., None]
    assert_train_alike(pair("Embedding", padding_idx=0), lambda m: (m(ids) * scale).sum(), equal_nan=True)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_a_bag_trains_as_torchs_does(mode, padding_idx, include_last_offset):
    def loss_of(module):
        ids, offsets = torch.tensor([3, 1, 3, 3, 7, 1, 2]), torch.tensor([0, 2, 2, 4, 7][: 4 + include_last_offset])
        weights = torch.rand(7, requires_grad=True) if mode == "sum" else None
        square = module(ids[:6].view(2, 3), per_sample_weights=None if weights is None else weights[:6].view(2, 3))
        out = torch.cat([module(ids, offsets, weights), square])
        module.weights = weights
        return (out * torch.randn_like(out)).sum()

    modules = pair("EmbeddingBag", mode=mode, padding_idx=padding_idx, include_last_offset=include_last_offset)
    assert_train_alike(modules, loss_of, before_step=lambda module: getattr(module.weights, "grad", None))


def test_nested_ids_work():
    ids = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([5])], layout=torch.jagged)
    assert_train_alike(pair("EmbeddingBag"), lambda module: module(ids).square().sum())
    assert_train_alike(pair("Embedding"), lambda module: module(ids).values().square().sum())


def test_what_is_not_supported_raises_by_name():
    for name, value in ("max_norm", 1.0), ("scale_grad_by_freq", True), ("mode", "max"):
        with pytest.raises(ConfigError, match=f"does not support {name}"):
            embank.nn.EmbeddingBag(20, 4, **{name: value})
        with pytest.raises(ConfigError, match=f"does not support {name}"):
            setattr(embank.nn.EmbeddingBag(20, 4), name, value)
    with pytest.raises(ConfigError, match="float64"):
        embank.nn.Embedding(20, 4, dtype=torch.float64)
    bag, ids = embank.nn.EmbeddingBag(20, 4), torch.tensor([[1, 2]])
    with pytest.raises(UsageError, match="'scale'"):
        bag.scale = nn.Parameter(torch.ones(1))
    for arguments in (ids[0],), (ids, torch.tensor([0])), (ids, None, torch.ones(1, 2)):
        with pytest.raises(BatchError):
            bag(*arguments)
    with pytest.raises(IndexError, match="id 20"):
        bag(ids + 18)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_stored_table_trains_as_torchs_does_and_opens_again(kind, tmp_path):
    def loss_of(module):
        ids = torch.randint(6, (3, 2))
        return module(ids).square().sum() + module.weight[torch.tensor([1, 9])].square().sum()

    theirs, ours = pair(kind, own={"storage": Disk(tmp_path), "cache": CACHE}, padding_idx=0)
    assert_train_alike((theirs, ours), loss_of)
    ours.close()
    with pytest.raises(ConfigError, match="would overwrite"):
        getattr(embank.nn, kind).from_pretrained(torch.ones(20, 4), storage=Disk(tmp_path))
    again = getattr(embank.nn, kind)(20, 4, padding_idx=0, storage=Disk(tmp_path))
    torch.testing.assert_close(again.read("weight", range(1, 20)), theirs.weight[1:])
    assert_same_state(embank.to_torch(again), theirs)
    again.close()


def test_first_values_do_not_replace_what_was_published(tmp_path):
    def served():
        with embank.Replica(tmp_path) as replica:
            return replica.read("weight", range(20))

    with embank.Publisher(earlier := embank.nn.Embedding(20, 4), tmp_path):
        pass
    converted, initialized = embank.convert(nn.Embedding(20, 4), min_size=0), embank.nn.Embedding(20, 4)
    nn.init.xavier_uniform_(initialized.weight), initialized.weight.data.normal_(), initialized.weight[0].sum()
    initialized.weight.data = torch.ones(20, 4)
    initialized.resize("weight", 30)
    copied = embank.EmbeddingBags.from_torch({"weight": nn.EmbeddingBag(20, 4)})
    for module in embank.nn.EmbeddingBag(20, 4, padding_idx=0), converted, initialized, copied:
        with pytest.warns(UserWarning, match="never trained"):
            embank.Publisher(module, tmp_path).close()
    assert torch.equal(served(), earlier.weight)
    with embank.Publisher(converted, tmp_path):
        converted.weight.data.fill_(2)
    assert (served() == 2).all()
    with embank.Publisher(initialized, tmp_path):
        initialized.load_state_dict({"weight": torch.full((30, 4), 3.0)})
    assert (served() == 3).all()


def test_a_new_store_with_padding_does_not_replace_what_was_published(tmp_path):
    with embank.Publisher(trained := embank.nn.Embedding(20, 4, padding_idx=0), tmp_path / "log"):
        pass
    module = embank.nn.Embedding(20, 4, padding_idx=0, storage=Disk(tmp_path / "store"), cache=CACHE)
    warns = pytest.warns(UserWarning, match="never trained")
    with warns, embank.Publisher(module, tmp_path / "log"), embank.Replica(tmp_path / "log") as replica:
        assert torch.equal(replica(embank.Batch.from_dict({"weight": torch.arange(20)})), trained.weight)
    module.close()


def test_a_vast_table_has_zero_padding_and_prefetches():
    module = embank.nn.Embedding(10**10, 4, padding_idx=0, storage=Host(), cache=CACHE, init=Constant(1))
    ids = torch.tensor([[0, 10**9]])
    module.prefetch(ids)
    assert module(ids).sum(2).tolist() == [[0, 4]] and module.weight.shape == (10**10, 4)
    assert not module.engine.tables.caches.prefetches.waiting
    module.weight[[0, 5]] = 2
    module.reset_parameters()
    assert module.weight[[0, 5]].sum(1).tolist() == [0, 4]


@pytest.mark.parametrize("own", [{"storage": Host(), "cache": CACHE}, {"ids": Hashed()}])
def test_a_weight_that_is_not_whole_refuses_what_needs_it(own):
    module = embank.nn.Embedding(20, 4, **own)
    weight, hidden = module.weight, torch.ones(1, 4)
    for use in (
        lambda: hidden @ weight.T,
        lambda: weight[:5],
        lambda: weight**2,
        lambda: nn.init.normal_(weight),
        lambda: nn.init.zeros_(weight),
        lambda: weight.data.normal_(),
        lambda: nn.functional.linear(hidden, weight),
    ):
        with pytest.raises(UsageError, match="needs the whole weight"):
            use()
    with torch.no_grad(), pytest.raises(UsageError, match="a copy"):
        weight[0].zero_()
    weight.requires_grad = False
    assert not module(torch.tensor([1])).requires_grad


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
def test_a_table_of_any_ids_trains_copies_and_is_saved(wrap, tmp_path):
    model, other = (wrap(embank.nn.Embedding(20, 4, padding_idx=-1, ids=Dynamic())) for _ in range(2))
    ids, optimizer = torch.tensor([[10**15, -1], [-7, 10**15]]), optim.SGD(model, lr=1)
    (before := model(ids)).sum().backward()
    optimizer.step()
    expected = before.detach() - torch.tensor([[2, 0], [1, 2]])[..., None]
    assert not expected[0, 1].any()
    embank.save(tmp_path, model)
    embank.load(tmp_path, other)
    third = wrap(embank.nn.Embedding(20, 4, padding_idx=-1, ids=Dynamic()))
    third.load_state_dict(get_model_state_dict(model))
    for one in model, other, third, copy.deepcopy(model):
        torch.testing.assert_close(one.eval()(ids), expected)
    with pytest.raises(UsageError, match="has ids="):
        embank.to_torch(model)


def test_topk_never_gives_the_padding():
    module = embank.nn.Embedding.from_pretrained(-torch.arange(6.0)[:, None].repeat(1, 4), padding_idx=0)
    assert module.topk("weight", torch.ones(4), 2)[1].tolist() == [1, 2]


def test_a_warm_start_leaves_added_rows_as_the_model_made_them(tmp_path):
    embank.save(tmp_path, old := embank.nn.Embedding(20, 4))
    first_values = (new := embank.nn.Embedding(30, 4)).weight.detach().clone()
    embank.warm_start(tmp_path, new)
    assert torch.equal(new(torch.arange(30)), torch.cat([old.weight, first_values[20:]]))
