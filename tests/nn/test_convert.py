"""`embank.convert` and `embank.to_torch`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import embank
from embank import Cache, optim
from embank.errors import ConfigError, UsageError
from embank.stores import Disk, Host
from tests.support.converted import assert_same_state, assert_train_alike, twins


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def converted(model):
    return [path for path, module in model.named_modules() if isinstance(module, embank.EmbeddingBags)]


def shared_model():
    model = nn.ModuleDict(
        {
            "target": nn.Embedding(20, 4),
            "history": nn.EmbeddingBag(20, 4),
            "clicks": nn.EmbeddingBag(20, 4),
            "padded": nn.Embedding(20, 4, padding_idx=1),
            "frozen": nn.Embedding.from_pretrained(torch.randn(20, 4)),
        }
    )
    model.history.weight = model.clicks.weight = model.padded.weight = model.target.weight
    model["again"] = model.history
    return model


def loss_of(model):
    return sum(module(torch.randint(6, (3, 2))).square().mean() for module in model.values())


def test_objects_sharing_freezing_hooks_and_random_numbers_are_kept():
    original, calls = shared_model(), []
    model = copy.deepcopy(original).eval()
    model.frozen.register_forward_hook(lambda *_: calls.append(1))
    before, state = [*model.modules(), *model.parameters()], torch.get_rng_state()
    assert embank.convert(model, min_size=0) is model and torch.equal(torch.get_rng_state(), state)
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert len(converted(model)) == 5 and not model.target.training and not model.frozen.weight.requires_grad
    assert_train_alike((original, embank.convert(model, min_size=0)), loss_of, kind="Adagrad")
    assert len(calls) == 3
    loss_of(model).backward()
    assert model.target.gradients()["weight"].indices().max() < 6  # no module's gradient is dense


def test_shared_tables_are_copied_and_saved(tmp_path):
    (original, model), (_, other) = twins(shared_model()), twins(shared_model())
    embank.save(tmp_path, model, optim.Adam(model))
    embank.load(tmp_path, other, optim.Adam(other))
    assert_train_alike((original, copy.deepcopy(other)), loss_of)


@pytest.mark.parametrize("load", [embank.load, embank.warm_start])
@pytest.mark.parametrize("order", [1, -1], ids=["table_first", "softmax_first"])
def test_a_tied_table_loads_into_a_larger_one(tmp_path, load, order):
    def built(rows):
        layers = dict(item=nn.Embedding(rows, 8), target=nn.Embedding(rows, 8), out=nn.Linear(8, rows, bias=False))
        layers["out"].weight = layers["target"].weight = layers["item"].weight
        model = embank.convert(nn.ModuleDict([*layers.items()][::order]), min_size=0)
        return model, optim.Adam(model)

    def step(model, optimizer):
        model.out(model.item(torch.tensor([1, 2])))[:, :30].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    old, new = built(30), built(40)
    step(*old)
    embank.save(tmp_path, *old)
    load(tmp_path, *new)
    for one in old, new:
        step(*one)
    torch.testing.assert_close(new[0].out.weight[:30], old[0].out.weight[:])


def mixed_model():
    hooked = nn.Embedding(2**17, 4)
    hooked.weight.register_hook(lambda gradient: gradient)
    odd = {
        "normed": nn.Embedding(20, 4, max_norm=1),
        "max": nn.EmbeddingBag(20, 4, mode="max"),
        "wide": nn.Embedding(20, 4).double(),
        "scaled": Scaled(20, 4),
        "hooked": hooked,
        "wrapped": nn.utils.parametrizations.weight_norm(nn.Embedding(20, 4)),
    }
    return nn.ModuleDict({"large": nn.Embedding(2**17, 4), "small": nn.Sequential(nn.Embedding(20, 4)), **odd})


def test_it_says_which_it_left_and_why(caplog):
    assert converted(embank.convert(mixed_model())) == ["large"]
    reasons = ["min_size=524,288", "max_norm=1", "mode='max'", "float64", "Scaled", "hooks", "ParametrizedEmbedding"]
    for message, name, reason in zip(caplog.messages, list(mixed_model())[1:], reasons, strict=True):
        assert f"left {name}" in message and reason in message


def test_names_choose_and_a_bad_one_changes_nothing(caplog):
    model = mixed_model()
    for names, problem in (["large", "normed"], "max_norm"), (["large", "smal"], "names no"), ("large", "a list"):
        with pytest.raises(ConfigError, match=problem):
            embank.convert(model, names)
    assert not converted(model)
    assert converted(embank.convert(model, ["small.*"])) == ["small.0"] and not caplog.messages
    assert len(converted(embank.convert(shared_model(), ["target"]))) == 4


def test_a_table_moves_to_a_store_which_is_never_overwritten(tmp_path):
    def make():
        return nn.ModuleDict({"item": nn.Embedding(20, 4, padding_idx=0)})

    options = {"storage": {"item": Disk(tmp_path)}, "cache": Cache("1MiB")}
    original, model = twins(make(), **options)
    assert_train_alike((original, model), loss_of)
    model.item.close()
    with pytest.raises(ConfigError, match="would overwrite"):
        embank.convert(model := make(), **options)
    assert type(model.item) is nn.Embedding and model.item.weight.shape == (20, 4)
    with torch.device("meta"):
        model = embank.convert(make(), **options)
    assert_same_state(original, model.to_empty(device="cpu"))
    model.item.close()
    with pytest.raises(ConfigError, match="shared"):
        embank.convert(shared_model(), storage={"target": Host()})


def test_to_torch_gives_an_independent_copy_without_embank():
    original, model = twins(shared_model())
    for one in original, model:
        one["head"] = nn.Linear(4, 20, bias=False)
        one.head.weight = one.target.weight
    stock = embank.to_torch(model)
    assert b"embank" not in pickle.dumps(stock)
    for name, module in original.items():
        assert type(stock[name]) is type(module) and vars(stock[name]).keys() == vars(module).keys()
    assert stock.head.weight is stock.history.weight and stock.again is stock.history
    before = copy.deepcopy(original)
    assert_train_alike(
        (original, stock), lambda one: loss_of({key: one[key] for key in ("target", "history", "frozen")})
    )
    assert_same_state(before, model)
    with pytest.raises(UsageError, match="no module like"):
        embank.to_torch(embank.EmbeddingBags([embank.Table("item", 20, 4)]))
