"""The stored bytes, against FBGEMM's and torch's, and the values that are refused."""

import math

import pytest
import torch

from embank import Batch, EmbeddingBags, QuantizedBags, Table, optim, quantize
from embank.errors import ConfigError, IdError, RangeError, UsageError
from embank.serving import QuantizedTable, from_prepacked
from embank.stores import Disk
from tests.support.reference import assert_near, assert_same_bits, train
from tests.support.serving import MIXED, PRECISIONS, float_bags, holding, values_of

PREPACK = {"int8": "byte", "int4": "4bit", "int2": "2bit"}


def awkward_rows(dim, count=500):
    """Wide and narrow ranges, ranges below fp16's steps, constant rows, and values half-way between two codes."""
    torch.manual_seed(0)
    kinds = [(1, 0), (0.01, 0), (1e-4, 1), (1e-5, 0), (1e-8, 0), (40, 0), (0, 0.1), (1, -100)]
    rows = [torch.randn(count, dim) * spread + middle for spread, middle in kinds]
    return torch.cat([*rows, torch.randint(31, (count, dim)) / 2, torch.zeros(1, dim)])


def encoded(values, precision):
    return quantize(holding(values), precision).stored()["t"]


def test_known_rows():
    values = torch.tensor([[0.0, 1, 2, 3, 4, 5, 6, 15]])
    assert encoded(values, "int8").rows.tolist() == [[136, 43, 0, 0, 0, 17, 34, 51, 68, 85, 102, 255]]
    assert encoded(values, "int4").rows.tolist() == [[0, 60, 0, 0, 16, 50, 84, 246]]
    assert encoded(values, "int2").rows.tolist() == [[0, 69, 0, 0, 64, 213]]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp8", "int8", "int4", "int2"])
def test_the_bytes_are_fbgemms(precision):
    pytest.importorskip("fbgemm_gpu")
    from fbgemm_gpu.split_embedding_configs import FP8QuantizationConfig, SparseType
    from fbgemm_gpu.tbe.utils import quantize_embs

    values = awkward_rows(64)
    codes, header = quantize_embs(values, SparseType(precision), FP8QuantizationConfig(4, 7))
    assert torch.equal(encoded(values, precision).rows, codes if header is None else torch.cat([header, codes], 1))


@pytest.mark.parametrize(("precision", "dim"), [("int8", 147), ("int4", 291), ("int2", 543), ("int2", 7), ("int4", 1)])
def test_odd_dims_are_torchs_rows_cut_short(precision, dim):
    values = awkward_rows(dim, 20)
    padded = torch.cat([values, values[:, :1].expand(-1, -dim % 8)], 1)
    packed = getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[precision]}_prepack")(padded)
    theirs = from_prepacked(Table("t", *padded.shape), precision, packed)
    assert_same_bits(values_of(encoded(values, precision)), values_of(theirs)[:, :dim])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sources(dtype):
    values = awkward_rows(16).to(dtype)
    assert torch.equal(encoded(values, "int8").rows, encoded(values.float(), "int8").rows)
    assert torch.equal(
        encoded(values.float() * 1.01, "bf16").rows.view(torch.bfloat16), (values.float() * 1.01).bfloat16()
    )


@pytest.mark.native
def test_many_chunks_on_any_device_and_threads(device, threads):
    values = torch.randn(70_000, 64)
    theirs = from_prepacked(Table("t", 70_000, 64), "int4", torch.ops.quantized.embedding_bag_4bit_prepack(values))
    threads(3)
    bags = holding(values).to(device)
    assert torch.equal(quantize(bags, "int4").stored()["t"].rows.cpu(), theirs.rows)
    keep = torch.arange(70_000)[torch.arange(70_000) % 50 > 0]
    assert torch.equal(quantize(bags, "int4", keep={"t": keep}).stored()["t"].rows.cpu(), theirs.rows[keep])


@pytest.mark.parametrize("keep", [None, {"t": [7, 2]}])
def test_a_table_in_a_store(tmp_path, keep):
    tables = [Table("t", 50, 64, storage=storage) for storage in (None, Disk(tmp_path))]
    sources = [EmbeddingBags([table], seed=0) for table in tables]
    for bags in sources:
        train(bags, optim.SGD(bags, lr=0.1), Batch([7, 9], [0, 2]))
    assert_same_bits(*(quantize(bags, "int8", keep=keep).state_dict() for bags in sources))
    sources[1].close()


@pytest.mark.parametrize("precision", ["int8", "int4", "int2"])
def test_constant_rows_are_as_exact_as_fp16(precision):
    constants = torch.tensor([0, 1, -0.1, 1e-6, 3.14159, 60001, -12345.6])[:, None].expand(-1, 64)
    served = quantize(holding(constants), precision)(Batch.from_dict({"t": torch.arange(7)}))
    assert ((served - constants).abs() <= (constants.half() - constants).abs()).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_values_past_the_format_are_refused_by_table_and_row(precision):
    large = {"fp16": 65520, "bf16": 3.4e38, "fp8": 248, "int8": 2e7, "int4": 1e6, "int2": 2e5}.get(precision, math.inf)
    for column, value in enumerate([math.nan, -math.nan, math.inf, -math.inf, large, -large]):
        values = torch.randn(300, 64)
        values[[123, 250], 11 * column] = value
        with pytest.raises(RangeError, match=f"row 123 of table 't' has .*, which {precision} cannot hold"):
            quantize(holding(values), precision)
    with pytest.raises(RangeError, match="row 250 "):
        quantize(holding(values), precision, keep={"t": [3, 250]})


@pytest.mark.parametrize(("precision", "value", "served"), [("fp16", 65519, 65504), ("fp8", 247.9, 240)])
def test_values_at_the_edge_are_kept(precision, value, served):
    assert quantize(holding(torch.full((1, 64), -float(value))), precision).read("t", [0])[0, 0] == -served


def test_imported_rows_are_checked():
    values = torch.randn(9, 8)
    values[4, 0] = -1e5  # torch's header is fp32, and holds it
    prepacked = from_prepacked(Table("t", 9, 8), "int8", torch.ops.quantized.embedding_bag_byte_prepack(values))
    floats = QuantizedTable(Table("t", 9, 8), "fp16", values.half().view(torch.uint8))
    for stored in (prepacked, floats):
        with pytest.raises(RangeError, match="row 4 of table 't'"):
            QuantizedBags([stored])
    for entry in (9, -2, 2**32):
        with pytest.raises(ConfigError, match=f"names row {entry}"):
            QuantizedBags([QuantizedTable(Table("t", 2, 16), "fp8", floats.rows, torch.tensor([0, entry]))])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(float_bags(), "int3"), ConfigError, "one of fp32"),
        (lambda: quantize(float_bags(), {"user": "int8"}), ConfigError, "lacks the tables"),
        (lambda: quantize(float_bags(), {**MIXED, "usr": "int8"}), ConfigError, "usr"),
        (lambda: quantize(float_bags(), "int8", keep={"usr": [1]}), ConfigError, "usr"),
        (lambda: quantize(float_bags(), "int8", keep={"user": [20]}), IdError, "id 20"),
        (lambda: quantize(float_bags(), "int8", output_dtype=torch.int8), ConfigError, "output_dtype"),
        (lambda: quantize(float_bags("meta"), "int8"), UsageError, "meta"),
        (lambda: quantize(torch.nn.Linear(1, 1), "int8"), ConfigError, "EmbeddingBags"),
        (lambda: QuantizedBags([Table("t", 1, 1)]), ConfigError, "QuantizedTable"),
        (lambda: QuantizedTable(Table("t", 1, 8), "int8", torch.zeros(1, 16).byte()), ConfigError, "12 uint8"),
        (lambda: QuantizedTable(Table("t", 2, 8), "int8", torch.zeros(1, 12).byte()), ConfigError, "needs a remap"),
        (lambda: from_prepacked(Table("t", 1, 8), "int8", torch.zeros(1, 12).byte()), ConfigError, "16 uint8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("precision", PREPACK)
def test_prepacked_rows_give_torchs_output(precision):
    values, ids, offsets = torch.randn(50, 64), torch.randint(50, (9,)), torch.tensor([0, 4, 4, 9])
    packed = getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[precision]}_prepack")(values)
    look_up = getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[precision]}_rowwise_offsets")
    ours = QuantizedBags([from_prepacked(Table("t", 50, 64), precision, packed)])(Batch(ids, offsets))
    theirs = look_up(packed, ids, offsets, include_last_offset=True)
    assert_near(ours, theirs, torch.float16 if precision == "int8" else torch.float32)


@pytest.mark.filterwarnings("ignore")
def test_torchs_quantized_modules():
    from torch.ao import nn, quantization

    bag, sequence = torch.nn.EmbeddingBag(50, 64, mode="mean"), torch.nn.Embedding(50, 64)
    bag.qconfig = quantization.float_qparams_weight_only_qconfig_4bit
    sequence.qconfig = quantization.float_qparams_weight_only_qconfig
    bag, sequence = nn.quantized.EmbeddingBag.from_float(bag), nn.quantized.Embedding.from_float(sequence)
    ids = torch.randint(50, (4, 3))
    pooled, unpooled = QuantizedBags.from_torch({"a": bag, "b": sequence})(Batch.from_dict({"a": ids, "b": ids}))
    assert_near(pooled, bag(ids.flatten(), torch.arange(0, 12, 3)))
    assert_near(unpooled["b"], sequence(ids.flatten()), torch.float16)
    with pytest.raises(ConfigError, match="must be a torch"):
        QuantizedBags.from_torch([torch.nn.Embedding(2, 2)])
