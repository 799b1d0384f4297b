"""The table in docs/migrating.md against the wheel's signatures, and against what the adapters do."""

import importlib
import inspect
import re

import pytest
import torch

from embank.compat import fbgemm
from embank.errors import ConfigError, UsageError
from tests.support.adapters import HOST, arrays, wheel
from tests.support.reference import ROOT

CLASSES = {
    "Split": wheel().SplitTableBatchedEmbeddingBagsCodegen,
    "Dense": wheel().DenseTableBatchedEmbeddingBagsCodegen,
    "IntNBit": wheel("inference").IntNBitTableBatchedEmbeddingBagsCodegen,
    "SSD": importlib.import_module("fbgemm_gpu.tbe.ssd").SSDTableBatchedEmbeddingBags,
}
ROW = re.compile(r"^\| (`.*?) \| (.*?) \| (same|different|refused) \|", re.MULTILINE)

pytestmark = pytest.mark.parametrize("kind", list(CLASSES))


def listed(kind):
    rows = ROW.findall((ROOT / "docs/migrating.md").read_text())
    return [
        (name, status) for names, kinds, status in rows if kind in kinds.split(", ") for name in names.split("`")[1::2]
    ]


def parameters(function):
    return dict(list(inspect.signature(function).parameters.items()))


def build(kind, folder, **options):
    arguments = {
        "Split": dict(embedding_specs=[(9, 8, HOST, fbgemm.ComputeDevice.CPU)]),
        "Dense": dict(embedding_specs=[(9, 8)], use_cpu=True),
        "IntNBit": dict(embedding_specs=[("", 9, 8, fbgemm.SparseType.INT8, HOST)], device="cpu"),
        "SSD": dict(embedding_specs=[(9, 8)], feature_table_map=None, cache_sets=1, ssd_storage_directory=folder),
    }[kind]
    return getattr(fbgemm, CLASSES[kind].__name__)(**arguments, **options)


def test_it_lists_everything_once(kind):
    theirs = CLASSES[kind]
    members = [name + "()" * callable(getattr(theirs, name)) for name in vars(theirs) if not name.startswith("_")]
    arguments = {*parameters(theirs.__init__), *parameters(theirs.forward)} - {"self"}
    assert sorted(name for name, _ in listed(kind)) == sorted([*members, *arguments])


def test_signatures_are_fbgemms(kind):
    """Names, order and defaults. Ours may have more arguments at the end, and more defaults."""
    theirs, ours = CLASSES[kind], getattr(fbgemm, CLASSES[kind].__name__)
    offered = [name[:-2] for name, status in listed(kind) if name.endswith("()") and status != "refused"]
    for method in ["__init__", *offered]:
        expected, found = parameters(getattr(theirs, method)), parameters(getattr(ours, method))
        assert list(found)[: len(expected)] == list(expected), method
        for name, one in found.items():
            if name not in expected:
                assert one.default is not one.empty, (method, name)
            elif expected[name].default is not one.empty:
                assert one.default == (None if expected[name].default == {} else expected[name].default), (method, name)


def test_what_is_listed_as_refused_raises_by_name(kind, tmp_path):
    theirs, module = CLASSES[kind], build(kind, tmp_path / "open")
    for name in (name for name, status in listed(kind) if status == "refused"):
        if name.endswith("()"):
            with pytest.raises(UsageError, match=re.escape(name)):
                getattr(module, name[:-2])()
        elif name in parameters(theirs.__init__):
            with pytest.raises(ConfigError, match=name):
                build(kind, tmp_path / "unused", **{name: (True, True)})
        elif name in parameters(theirs.forward):
            with pytest.raises(ConfigError, match=name):
                module(*arrays([9]), **{name: torch.ones(1)})
        else:
            with pytest.raises(AttributeError, match=name):
                getattr(module, name)
    assert not (tmp_path / "unused").exists()
