"""Tables go from FBGEMM's inference module to ours, and back."""

import pytest
import torch

from embank import EmbeddingBags, QuantizedBags, Table, quantize
from embank.errors import ConfigError
from embank.init import Normal
from tests.support.reference import assert_near, random_batch

fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")

PRECISIONS = ["fp32", "fp16", "fp8", "int8", "int4", "int2"]


def peer_of(precisions, rows=30, **options):
    specs = [(name, rows, 64, fbgemm.SparseType(name), fbgemm.EmbeddingLocation.HOST) for name in precisions]
    options = {"output_dtype": fbgemm.SparseType.FP32, "device": "cpu", **options}
    return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(specs, **options)


def filled(precisions, **options):
    source = EmbeddingBags([Table(name, 30, 64, init=Normal()) for name in precisions])
    ours = quantize(source, {name: name for name in precisions})
    return ours, peer_of(precisions, weight_lists=ours.fbgemm_weights(), **options)


def check_same(ours, peer, weighted=False, dtype=torch.float32):
    batch = random_batch(ours, weighted=weighted)
    assert_near(ours(batch), peer(batch.ids.int(), batch.offsets.int(), batch.weights), dtype)


@pytest.mark.parametrize("row_alignment", [1, 16])
def test_there_and_back(row_alignment):
    ours, peer = filled(PRECISIONS, row_alignment=row_alignment)
    check_same(ours, peer, weighted=True)
    torch.testing.assert_close(QuantizedBags.from_fbgemm(peer).state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_pruned_tables_with_mean_pooling():
    remap = torch.randint(-20, 30, (100,), dtype=torch.int32).clamp(min=-1)
    _, peer = filled(["int4", "int8"], index_remapping=[remap, None], pooling_mode=fbgemm.PoolingMode.MEAN)
    ours = QuantizedBags.from_fbgemm(peer)
    assert [table.rows for table in ours.tables] == [100, 30]
    check_same(ours, peer)


def test_shared_tables():
    _, peer = filled(["int4", "int8"], feature_table_map=[0, 0, 1])
    ours = QuantizedBags.from_fbgemm(peer)
    assert ours.features == ("int4_0", "int4_1", "int8")
    check_same(ours, peer)
    assert QuantizedBags.from_fbgemm(peer, features=list("abc")).features == ("a", "b", "c")


def test_unpooled_with_half_output():
    _, peer = filled(["int8", "fp16"], pooling_mode=fbgemm.PoolingMode.NONE, output_dtype=fbgemm.SparseType.FP16)
    ours = QuantizedBags.from_fbgemm(peer)
    assert ours(random_batch(ours)).dtype == torch.float16
    check_same(ours, peer, dtype=torch.float16)


def test_another_fp8_format_is_widened():
    peer = peer_of(["fp8"], fp8_exponent_bits=5, fp8_exponent_bias=15)
    peer.fill_random_weights()
    ours = QuantizedBags.from_fbgemm(peer)
    expected = torch.ops.fbgemm.HFP8QuantizedToFloat(peer.split_embedding_weights()[0][0], 5, 15)
    assert torch.equal(ours.read("fp8", range(30)), expected)


def test_what_cannot_be_read_is_refused():
    hashed = {"index_remapping": [torch.arange(30, dtype=torch.int32)], "use_array_for_index_remapping": False}
    for peer, message in [
        (peer_of(["int8"]), "no weights"),
        (filled(["int8"], **hashed)[1], "hash map"),
        (filled(["int8", "int4"], feature_table_map=[0, 1, 0])[1], "table by table"),
        (torch.nn.Linear(1, 1), "expected an IntNBit"),
    ]:
        with pytest.raises(ConfigError, match=message):
            QuantizedBags.from_fbgemm(peer)
