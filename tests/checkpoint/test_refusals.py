import contextlib
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import embank
from embank import optim
from embank.checkpoint import describe, verify
from embank.errors import CheckpointError, ConfigError
from tests.support.checkpoints import Model, assert_refused, file_of, rewrite_manifest, trained

ROLES = ["model", "optimizer", "extra"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    embank.save(folder, *trained(), extra={1: (np.ones(2), b"x", {2**70}, torch.ones(9))})
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


@pytest.fixture(scope="module")
def target():
    return trained(seed=1)


def test_other_tables(saved):
    assert_refused(saved, *trained(1, rows=49), r"'bags.user.weight' has shape \(50, 4\) .* \(49, 4\) in the model")
    assert_refused(saved, *trained(1, dtype=torch.bfloat16), "em.weight' is torch.float16 in the checkpoint")


def test_other_dense_state(saved):
    model = Model(1)
    model.third = model.second
    del model.norm
    assert_refused(saved, model, None, "checkpoint lacks the state 'third.bias'.*model lacks the state 'norm.bias'")
    model = Model(1)
    model.second.bias = model.first.bias
    assert_refused(saved, model, None, "'second.bias' is tied to 'first.bias'")


@pytest.mark.parametrize(
    ("tables", "dense", "reorder", "match"),
    [
        (optim.Adagrad, torch.optim.AdamW, list, "embank.optim.Adam .* this one is embank.optim.Adagrad"),
        (optim.Adam, torch.optim.SGD, list, "torch.optim.AdamW, and this one .* torch.optim.SGD"),
        (optim.Adam, torch.optim.AdamW, lambda p: [p[1], p[0], *p[2:]], r"norm.weight \[8\] where .* norm.bias"),
        (optim.Adam, torch.optim.AdamW, lambda p: p[:-1], "second.bias .* where this one trains nothing"),
        (optim.Adam, torch.optim.AdamW, lambda p: [{"params": p[:1]}, {"params": p[1:]}], r"groups of \[5\]"),
    ],
)
def test_other_optimizers(saved, tables, dense, reorder, match):
    model = Model(1)
    optimizer = optim.Combined(tables(model, lr=0.1), dense(reorder(optim.dense_parameters(model)), lr=0.1))
    assert_refused(saved, model, optimizer, match)


def test_no_saved_optimizer(tmp_path, target):
    embank.save(tmp_path, Model())
    assert_refused(tmp_path, *target, "saved without an optimizer")


def test_a_failing_hook_is_reported_as_a_partial_load(saved):
    model = Model()
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match=r"partly loaded.*ZeroDivisionError"):
        embank.load(saved, model)


def test_wrong_arguments(tmp_path, target):
    with pytest.raises(ConfigError, match="extra="):
        embank.save(tmp_path, target[0], {"step": 1})
    with pytest.raises(ConfigError, match="the model itself"):
        embank.save(tmp_path, target[0].state_dict())


def test_the_meta_device(saved):
    with torch.device("meta"):
        model = Model()
    for call in (embank.load, embank.save):
        with pytest.raises(CheckpointError, match=r"bags\.user\.weight.*to_empty"):
            call(saved, model)
    assert 1 in embank.load(saved, model.to_empty(device="cpu"))


def test_nothing_saved(tmp_path, target):
    assert_refused(tmp_path, *target, "has no embank.json")
    assert_refused(tmp_path / "absent", *target, "no such folder")
    (tmp_path / "model.pt").touch()
    assert_refused(tmp_path / "model.pt", *target, "no such folder")
    with pytest.raises(CheckpointError, match="cannot save"):
        embank.save(tmp_path / "model.pt", nn.Identity())


@pytest.mark.parametrize("role", ROLES)
def test_damaged_files(saved, target, role):
    path = file_of(saved, role)
    data = path.read_bytes()
    for damaged, problem in [
        (data[:-1], "it has .* bytes"),
        (data + b"\0", "it has .* bytes"),
        (data[:-1] + bytes([data[-1] ^ 1]), "the checksum of '.+' is wrong"),
        (b"\xff" * 8 + data[8:], "its header differs"),
    ]:
        path.write_bytes(damaged)
        assert_refused(saved, *target, f"{path.name} is damaged: {problem}")
    path.unlink()
    assert_refused(saved, *target, f"{path.name} is missing")
    if hasattr(os, "mkfifo"):
        os.mkfifo(path)
        assert_refused(saved, *target, "not a regular file")


def test_swapped_blocks(tmp_path):
    embank.save(tmp_path, model := nn.Embedding(3, 2**18))
    data = file_of(tmp_path, "model").read_bytes()
    file_of(tmp_path, "model").write_bytes(data[: -(2**21)] + data[-(2**20) :] + data[-(2**21) : -(2**20)])
    assert_refused(tmp_path, model, None, "checksum of 'weight'")


@pytest.mark.parametrize(("field", "match"), [({"version": 99}, "format version 99"), ({"kind": "log"}, "kind 'log'")])
def test_later_formats_are_neither_read_nor_overwritten(saved, target, field, match):
    rewrite_manifest(saved, lambda fields: fields.update(field))
    assert_refused(saved, *target, match)
    with pytest.raises(CheckpointError, match=f"will not overwrite.*{match}"):
        embank.save(saved, *target)


def test_file_names_stay_in_the_folder(saved, target):
    outside = file_of(saved, "model").rename(saved.parent / file_of(saved, "model").name)
    for name in (str(outside), f"../{outside.name}"):
        rewrite_manifest(saved, lambda fields, name=name: fields["files"]["model"].update(name=name))
        assert_refused(saved, *target, "is not the name of one of embank's files")
    embank.save(saved, *target)
    assert outside.exists()


@settings(max_examples=100)
@given(data=st.data())
def test_any_changed_byte_or_cut_is_refused(saved, target, data):
    path = data.draw(st.sampled_from(["manifest", *ROLES]))
    path = saved / "embank.json" if path == "manifest" else file_of(saved, path)
    whole = path.read_bytes()
    at, flip = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(0, 255))
    path.write_bytes(whole[:at] + (bytes([whole[at] ^ flip]) + whole[at + 1 :] if flip else b""))
    try:
        assert_refused(saved, *target, path.name)
        with pytest.raises(CheckpointError, match=path.name):
            verify(saved)
    finally:
        path.write_bytes(whole)


def places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else []:
        yield tree, key
        yield from places(item)


DELETE = object()
NONSENSE = [DELETE, None, True, -1, 2**62, 1.5, "", "O", [], [[]], {}, [2**40] * 2, {"Size": [2**62]}]


@pytest.mark.filterwarnings("ignore:the checkpoint used version")
@settings(max_examples=200)
@given(place=st.randoms(use_true_random=True), value=st.sampled_from(NONSENSE))
def test_nonsense_under_a_right_checksum_gives_a_named_error_in_bounded_memory(original, saved, place, value):
    def spoil(fields):
        tree, key = place.choice(list(places(fields)))
        if value is DELETE:
            del tree[key]
        else:
            tree[key] = value

    shutil.copy(original / "embank.json", saved)
    rewrite_manifest(saved, spoil)
    target = trained(steps=0)
    tracemalloc.start()
    try:
        for read in (describe, lambda path: embank.load(path, *target)):
            with contextlib.suppress(CheckpointError):
                read(saved)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def two_tables(first=None, second=None):
    features = {"a": first or {"x": "sum", "y": "sum"}, "b": second or {"z": "sum"}}
    return [embank.Table(name, 9, 4, features=own) for name, own in features.items()]


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        (two_tables()[::-1], "tables are in another order: it has 'a' where the model has 'b'"),
        (two_tables({"y": "sum", "x": "sum"}), "features are in another order: it has 'x' where the model has 'y'"),
        (two_tables({"x": "sum", "y": "mean"}), "'y' reads table 'a' with pooling 'sum' .* pooling 'mean'"),
        (two_tables({"x": "sum"}, {"y": "sum", "z": "sum"}), "'y' reads table 'a' .* table 'b'"),
    ],
)
def test_tables_that_would_give_the_dense_layers_other_inputs(tmp_path, tables, problem):
    embank.save(tmp_path, saved := embank.EmbeddingBags(two_tables(), seed=1))
    assert_refused(tmp_path, embank.EmbeddingBags(tables), None, problem)
    embank.load(tmp_path, renamed := embank.EmbeddingBags(two_tables({"x": "sum", "new": "sum"})))
    assert torch.equal(renamed.read("a", range(9)), saved.read("a", range(9)))
