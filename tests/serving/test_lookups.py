"""Quantized lookups, against float64."""

import pytest
import torch

from embank import Batch, EmbeddingBags, Embeddings, QuantizedBags, Table, quantize
from embank.errors import BatchError, IdError
from embank.init import Normal
from embank.serving import QuantizedTable
from tests.support.reference import ROOT, assert_near, assert_same_bits, random_batch, run_python
from tests.support.serving import PRECISIONS, check_lookup, float_bags, holding, served, values_of

DIMS = {"fp8": (1, 31, 144), "int8": (1, 3, 64, 147), "int4": (1, 6, 63, 64, 291), "int2": (1, 2, 7, 64, 543)}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_any_dim(device, precision):
    tables = [Table(f"d{dim}", 9, dim, init=Normal()) for dim in DIMS.get(precision, (3,))]
    bags = quantize(EmbeddingBags(tables, device=device), precision)
    check_lookup(bags, random_batch(bags, 3, weighted=True))


def test_every_fp8_byte(device):
    stored = QuantizedTable(Table("t", 256, 1), "fp8", torch.arange(256, dtype=torch.uint8)[:, None])
    out = QuantizedBags([stored], device=device)(Batch.from_dict({"t": torch.arange(256)}).to(device))
    assert_same_bits(out.cpu().double(), values_of(stored))


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("sizes", [5, 0, [1, 3, 0, 2, 4], [[2, 1], [1, 3], [0, 2], [0, 0], [3, 0]]])
def test_pooled_unpooled_and_variable(device, sizes, pruned):
    bags = served(device, pruned)
    check_lookup(bags, random_batch(bags, sizes, weighted=pruned))


def test_inverse_other_features_and_int32_ids(device):
    bags, names = served(device, pruned=True), ["tag", "likes", "other", "user", "history", "item"]
    batch = random_batch(bags, [2, 3, 2, 4, 2, 3], names=names, inverse=torch.randint(2, (6, 5)))
    batch.ids, batch.offsets = batch.ids.int(), batch.offsets.int()
    check_lookup(bags, batch)
    assert bags.split(bags(batch), batch)["likes"].shape == (5, 11)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_output(device, dtype):
    bags = served(device, output_dtype=dtype)
    assert bags(random_batch(bags))[0].dtype == dtype
    check_lookup(bags, random_batch(bags))


def test_fp32_gives_the_bits_of_training(device):
    tables = [Table("a", 9, 16, init=Normal()), Table("b", 50, 16, features=["b", "c"], init=Normal())]
    for source in (float_bags(device), Embeddings(tables, device=device)):
        batch = random_batch(source, weighted=True)
        with torch.no_grad():
            assert_same_bits(quantize(source, "fp32")(batch), source(batch))


def test_a_pruned_id_reads_zeros_and_counts_in_a_mean(device):
    rows = torch.tensor([[1.0], [2.0], [8.0]]).view(torch.uint8)
    stored = QuantizedTable(Table("t", 4, 1, pooling="mean"), "fp32", rows, torch.tensor([2, -1, 0, 1]))
    bags = QuantizedBags([stored], device=device, out_of_range="skip")
    batch = Batch.from_dict({"t": [[0, 1], [1], [0, 1, -1, -2, 4]]}).to(device)
    assert bags(batch).tolist() == [[4], [0], [4]]
    assert bags.skipped_ids() == {"t": 3}


def test_a_table_that_keeps_nothing(device):
    bags = quantize(holding(torch.ones(5, 3)), "int8", keep={"t": []}, device=device)
    assert bags(Batch.from_dict({"t": [[0, 4]]}).to(device)).tolist() == [[0, 0, 0]]
    assert not bags.read("t", [2]).any()


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize(("feature", "bad", "rows"), [("item", 7, 7), ("item", -1, 7), ("user", -1, 20)])
def test_errors_name_the_users_id_and_the_original_size(device, pruned, feature, bad, rows):
    bags = served(device, pruned)
    ids = {name: [[0]] for name in bags.features}
    with pytest.raises(IdError, match=f"feature '{feature}': id {bad} at position .* which has {rows} (rows|ids)"):
        bags(Batch.from_dict({**ids, feature: [[0, bad]]}).to(device))
        bags.check()
    check_lookup(bags, Batch.from_dict(ids).to(device))


@pytest.mark.parametrize("out_of_range", ["raise", "skip"])
def test_bad_offsets_of_a_pruned_table(device, out_of_range):
    bags = quantize(holding(torch.ones(5, 3)), "int8", keep={"t": [1]}, device=device, out_of_range=out_of_range)
    with pytest.raises(BatchError, match="offset 9 at position 1"):
        bags(Batch([0, 1], [0, 9, 2]).to(device))
        bags.check()


@pytest.mark.native
def test_long_bags_and_many_tasks(device):
    bags = served(device, pruned=True)
    check_lookup(bags, random_batch(bags, 40, longest=2000))


@pytest.mark.native
def test_rows_past_two_gibibytes(device):
    rows = 2**31 // 68 + 9
    blank = QuantizedTable(Table("t", rows, 64), "int8", torch.zeros(1, 68, dtype=torch.uint8).expand(rows, -1))
    bags = QuantizedBags([blank], device="meta").to_empty(device=device)  # untouched pages take no memory
    values = torch.arange(64.0)[None] * 255 / 63
    bags.write("t", [rows - 1], values)
    batch = Batch(torch.tensor([rows - 1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32))
    assert_near(bags(batch.to(device)), values.round())
    assert_near(bags.read("t", [rows - 1]), values.round())


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs a processor that can run AVX2")
@pytest.mark.long
def test_avx2():
    chosen = "(any_dim and cpu and (int4 or fp8)) or (odd_dims and int2) or (bytes_are and (fp8 or int8))"
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2"}
    assert " passed" in run_python(code, "-q", "-k", chosen, ROOT / "tests/serving", **haswell)
