import json
import math

import pytest
import torch
from torch import nn

import embank
from embank import EmbeddingBags, QuantizedBags, Table, quantize
from embank.stores import Disk
from tests.support.reference import assert_same_bits, weights_of
from tests.support.serving import MIXED, float_bags, holding, served, values_of


def test_it_writes_what_quantize_gives_and_reports_the_errors(command, tmp_path):
    bags = float_bags().bfloat16()
    embank.save(tmp_path / "run", nn.ModuleDict({"bags": bags, "head": nn.Linear(2, 2)}))
    options = "--table", "item=int4", "--table", "tag=fp16", "--json"
    outcome = command("quantize", tmp_path / "run", tmp_path / "new/out", *options)
    opened, expected = QuantizedBags.open(tmp_path / "new/out"), quantize(bags, MIXED)
    assert opened.tables == expected.tables
    assert_same_bits(opened.state_dict(), expected.state_dict())
    for report, (name, values) in zip(json.loads(outcome.stdout)["tables"], weights_of(bags).items(), strict=True):
        stored = expected.stored()[name]
        error = values_of(stored) - values.double()
        assert (report["name"], report["bytes_before"], report["bytes"]) == (name, values.nbytes, stored.rows.nbytes)
        assert report["max_error"] == pytest.approx(float(error.abs().max()), rel=1e-3)
        assert report["relative_error"] == pytest.approx(float(error.norm() / values.double().norm()), rel=1e-3)


def test_many_chunks_and_the_printed_table(command, tmp_path):
    bags = holding(torch.randn(70_000, 64))
    embank.save(tmp_path / "run", bags)
    printed = command("quantize", tmp_path / "run", tmp_path / "out", "--precision", "int4").stdout
    assert "t 70,000 64 int4 17.9 MB 2.5 MB" in " ".join(printed.split())
    assert "14.1% of 17.9 MB" in printed
    assert_same_bits(QuantizedBags.open(tmp_path / "out").state_dict(), quantize(bags, "int4").state_dict())


def test_a_checkpoint_of_stored_tables(command, tmp_path):
    bags = holding(torch.randn(5, 64), storage=Disk(tmp_path / "rows"))
    embank.save(tmp_path / "run", bags)
    assert command("quantize", tmp_path / "run", tmp_path / "out").code == 0
    assert_same_bits(QuantizedBags.open(tmp_path / "out").state_dict(), quantize(bags, "int8").state_dict())
    bags.close()
    vast = EmbeddingBags([Table("t", 2**32 - 1, 16_384, storage=Disk(tmp_path / "vast"))])
    embank.save(tmp_path / "run", vast)
    assert command("quantize", tmp_path / "run", tmp_path / "out", "--precision", "fp32").code == 0
    assert_same_bits(QuantizedBags.open(tmp_path / "out").read("t", [2**31]), vast.read("t", [2**31]))
    vast.close()


def test_choosing_a_module(command, tmp_path):
    embank.save(tmp_path / "run", nn.ModuleDict({"a": float_bags(), "b": holding(torch.zeros(2, 64))}))
    arguments = "quantize", tmp_path / "run", tmp_path / "out"
    assert "it has ['a', 'b']" in command(*arguments).refusal
    assert command(*arguments, "--module", "b").code == 0
    assert QuantizedBags.open(tmp_path / "out").features == ("t",)


def test_refusals_leave_nothing(command, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    assert "saved nothing" in command("quantize", run, out).refusal
    embank.save(run, nn.Linear(1, 1))
    assert "no embank tables" in command("quantize", run, out).refusal
    embank.save(run, holding(torch.tensor([[0.0], [math.nan]]).expand(2, 64)))
    assert "row 1 of table 't' has NaN" in command("quantize", run, out).refusal
    embank.save(run, holding(torch.ones(2, 64)))
    assert "not 'int5'" in command("quantize", run, out, "--precision", "int5", "--table", "t=int8").refusal
    assert "names ['u']" in command("quantize", run, out, "--table", "u=int4").refusal
    assert command("quantize", run, out, "--table", "int4").code == 2
    assert "will not overwrite" in command("quantize", run, run).refusal
    (model,) = run.glob("*-model.safetensors")
    model.write_bytes(model.read_bytes()[:-1] + b"\1")
    assert "damaged" in command("quantize", run, out).refusal
    assert list(tmp_path.iterdir()) == [run]


def test_inspect(command, tmp_path):
    served(pruned=True).save(tmp_path)
    summary = json.loads(command("inspect", tmp_path, "--json", "--verify").stdout)
    assert summary["kind"] == "quantized"
    found = [(t["name"], t["rows"], t["stored_rows"], t["precision"], t["bytes"]) for t in summary["tables"]]
    assert found == [("user", 20, 20, "int8", 400), ("item", 7, 3, "int4", 58), ("tag", 300, 150, "fp16", 2100)]
    assert "tag 300 150 3 fp16 2.1 kB tag (unpooled)" in " ".join(command("inspect", tmp_path).stdout.split())
