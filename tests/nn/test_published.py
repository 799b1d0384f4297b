"""Unmodified models of torch-rechub and Hugging Face train alike once they are converted."""

import importlib

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import embank
from tests.support.converted import assert_train_alike, twins

pytestmark = pytest.mark.long  # `make test-long` installs the packages, so each test imports what it needs

ITEMS, DIM, SAMPLES, LENGTH = 40, 16, 6, 5
MLP = {"dims": [8]}


def rechub(path):
    return importlib.import_module(f"torch_rechub.{path}")


def feature(name, **options):
    """One with `pooling` is a sequence. The package's own first values are too small for an error to show."""
    kind = rechub("basic.features").SequenceFeature if "pooling" in options else rechub("basic.features").SparseFeature
    return kind(name, ITEMS, DIM, initializer=rechub("basic.initializers").RandomNormal(0, 0.3), **options)


def sequence(name, pooling="concat", **options):
    return feature(name, pooling=pooling, padding_idx=0, **options)


def inputs():
    is_padding = torch.arange(LENGTH) > torch.arange(SAMPLES)[:, None]
    sequences = {name: torch.randint(1, ITEMS, (SAMPLES, LENGTH)).masked_fill(is_padding, 0) for name in ("seq", "pos")}
    singles = {name: torch.randint(1, ITEMS, (SAMPLES,)) for name in ("user", "item")}
    return sequences | singles | {"neg": torch.randint(1, ITEMS, (SAMPLES, LENGTH))}


def clicks(model):
    return functional.binary_cross_entropy(model(inputs()), torch.rand(SAMPLES).round())


def penalized_clicks(model):
    return clicks(model) + rechub("basic.loss_func").RegularizationLoss(embedding_l1=0.01, embedding_l2=0.01)(model)


def next_item(model):
    return functional.cross_entropy(model(batch := inputs()), batch["item"])


def pairs(model):
    positive, negative = model(inputs())
    return -functional.logsigmoid(positive - negative).mean()


def next_tokens(model):
    return functional.cross_entropy(model((batch := inputs())["seq"]).flatten(0, 1), batch["pos"].flatten())


def fields():
    return [feature("user"), feature("item")]


def history_and_target():
    return [feature("user")], [sequence("seq", shared_with="item")], [feature("item", padding_idx=0)]


MODELS = {
    "ranking.DeepFM": (lambda kind: kind(both := fields(), both, MLP), penalized_clicks),
    "ranking.DCNv2": (lambda kind: kind(fields(), 2, MLP, low_rank=4), clicks),
    "ranking.DIN": (lambda kind: kind(*history_and_target(), MLP, MLP), clicks),
    "ranking.BST": (lambda kind: kind(*history_and_target(), MLP, nhead=2), clicks),
    "matching.DSSM": (
        lambda kind: kind([feature("user"), sequence("seq", "mean")], [feature("item")], MLP, MLP),
        clicks,
    ),
    "matching.SASRec": (
        lambda kind: kind([sequence("seq"), *(sequence(name, shared_with="seq") for name in ("pos", "neg"))], LENGTH),
        pairs,
    ),
    "matching.NARM": (lambda kind: kind(sequence("seq"), 4, 0.2, 0.2), next_item),
    "matching.STAMP": (lambda kind: kind(sequence("seq"), 0.3, 0.3), next_item),
    "generative.HSTUModel": (lambda kind: kind(ITEMS, DIM, 2, 1, 8, 8, LENGTH), next_tokens),
}


def assert_all_converted_and_alike(original, model, loss_of):
    tables = [one for one in model.modules() if isinstance(one, torch.nn.Embedding)]
    assert tables and all(isinstance(one, embank.nn.Embedding) for one in tables)
    first = [one.weight.detach().clone() for one in tables]
    assert_train_alike((original, model), loss_of, steps=5, lr=0.05)
    assert max((one.weight - before).abs().max() for one, before in zip(tables, first, strict=True)) > 1e-3
    outputs = []
    for one in model, embank.to_torch(model):
        torch.manual_seed(0)
        outputs.append(loss_of(one.eval()))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_torch_rechub(name):
    torch.manual_seed(0)
    (package, kind), (make, loss_of) = name.split("."), MODELS[name]
    assert_all_converted_and_alike(*twins(make(getattr(rechub(f"models.{package}"), kind))), loss_of)


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "GPT2LMHeadModel"])
def test_a_language_model_with_tied_weights(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    kind = getattr(importlib.import_module("transformers"), kind)
    sizes = dict(hidden_size=DIM, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=LENGTH)
    torch.manual_seed(0)
    original, model = twins(kind(kind.config_class(vocab_size=ITEMS, intermediate_size=DIM, **sizes)))
    model.tie_weights()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_all_converted_and_alike(original, model, lambda one: one(ids := inputs()["seq"], labels=ids).loss)
    for name, one in ("original", original), ("converted", model):
        one.save_pretrained(tmp_path / name)
    torch.testing.assert_close(*(load_file(path) for path in tmp_path.glob("*/model.safetensors")))
