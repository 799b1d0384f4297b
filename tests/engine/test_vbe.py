"""Variable batches and the rest, against FBGEMM's own wheel."""

import dataclasses

import pytest
import torch

from embank import Batch, EmbeddingBags, Table, generate_vbe_metadata, optim
from embank.errors import BatchError
from embank.init import Normal
from tests.support.reference import assert_near, assert_same_bits, random_batch, train, weights_of


@pytest.fixture
def fbgemm():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.native
def test_documented_example(device):
    found = dataclasses.asdict(generate_vbe_metadata([[2, 1], [1, 3]], [4, 8], device=device))
    assert {value.device.type for value in found.values() if torch.is_tensor(value)} == {device.type}
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in found.items()} == {
        "B_offsets": [0, 3, 7],
        "B_offsets_rank_per_feature": [[0, 2, 3], [0, 1, 4]],
        "output_offsets_feature_rank": [0, 8, 16, 20, 44],
        "max_B": 4,
        "max_B_feature_rank": 3,
        "output_size": 44,
        "row_output_offsets": [0, 4, 16, 8, 20, 28, 36],
        "b_t_map": [0, 1, 2, 2**30, 2**30 + 1, 2**30 + 2, 2**30 + 3],
        "info_B_num_bits": 30,
        "info_B_mask": 2**30 - 1,
    }


@pytest.mark.parametrize(("features", "ranks"), [(1, 1), (3, 2), (8, 5), (37, 1)])
def test_metadata_equals_fbgemms(fbgemm, features, ranks):
    torch.manual_seed(features)
    sizes, dims = torch.randint(5, (features, ranks)), torch.randint(1, 9, (features,)) * 4
    sizes[0, 0] = 3
    ours = generate_vbe_metadata(sizes, dims)
    theirs = fbgemm.generate_vbe_metadata(
        torch.arange(sizes.sum() + 1), sizes.tolist(), fbgemm.PoolingMode.SUM, dims, torch.device("cpu")
    )
    for name in theirs._fields if hasattr(theirs, "_fields") else vars(theirs):
        if getattr(theirs, name) is not None:
            assert_same_bits(getattr(ours, name), getattr(theirs, name))
    per_bag = torch.ops.fbgemm.generate_vbe_metadata(
        *(theirs.B_offsets, theirs.B_offsets_rank_per_feature, theirs.output_offsets_feature_rank),
        torch.cat([dims.new_zeros(1), dims.cumsum(0)]).int(),
        *(-1, False, theirs.max_B_feature_rank, ours.info_B_num_bits, int(sizes.sum())),
    )
    assert_same_bits((ours.row_output_offsets, ours.b_t_map), tuple(per_bag))


@pytest.mark.parametrize(("sizes", "dims"), [([1, -1], [4, 4]), ([[1], [1, 2]], [4, 4]), ([1], [4, 4]), ([2**31], [4])])
def test_bad_metadata(sizes, dims):
    with pytest.raises(BatchError):
        generate_vbe_metadata(sizes, dims)


@pytest.mark.parametrize("sizes", [6, [[2, 1], [1, 3], [4, 0]]])
def test_training_equals_fbgemms(fbgemm, sizes):
    torch.manual_seed(0)
    bags = EmbeddingBags([Table("a", 9, 16, features=["a", "c"], init=Normal()), Table("b", 30, 8, init=Normal())])
    specs = [(t.rows, t.dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for t in bags.tables]
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 0, 1], optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
    )
    for target, rows in zip(peer.split_embedding_weights(), weights_of(bags).values(), strict=True):
        target.copy_(rows)
    optimizer = optim.RowwiseAdagrad(bags)
    for _ in range(3):
        batch = random_batch(bags, sizes, weighted=True)
        out = peer(batch.ids, batch.offsets, batch.weights, None, None if sizes == 6 else sizes)
        assert_near(bags(batch), out)
        out.backward(gradient := torch.randn_like(out))
        train(bags, optimizer, batch, gradient)
    for expected, rows in zip(peer.split_embedding_weights(), weights_of(bags).values(), strict=True):
        assert_near(rows, expected)


def test_keyed_jagged_tensor():
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor").KeyedJaggedTensor
    bags = EmbeddingBags([Table("a", 9, 16), Table("b", 9, 16)])
    ids, lengths = torch.tensor([1, 2, 3, 4]), torch.tensor([2, 0, 1, 1])
    expected = bags(Batch.from_dict({"a": [[3], [4]], "b": [[1, 2], []]}))
    assert_same_bits(bags(jagged(["b", "a"], ids, lengths=lengths)), expected)
    inverse = ["a", "b"], torch.tensor([[1, 2], [0, 0]])
    variable = jagged(["b", "a"], ids, lengths=lengths, stride_per_key_per_rank=[[1], [3]], inverse_indices=inverse)
    assert_same_bits(bags(variable), bags(Batch.from_dict({"a": [[3], [4]], "b": [[1, 2], [1, 2]]})))
