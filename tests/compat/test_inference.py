"""The inference adapter where the wheel is no oracle."""

import copy
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from embank import Batch, Cache, Prefetcher, QuantizedBags
from embank.compat.fbgemm import IntNBitTableBatchedEmbeddingBagsCodegen, SparseType
from embank.errors import BatchError, ConfigError, IdError, RangeError, UsageError
from embank.stores import Disk
from tests.support.adapters import CACHING, HOST, MANAGED, arrays
from tests.support.reference import assert_same_bits

REMAP = torch.tensor([2, -1, 0, 1, -1, 2], dtype=torch.int32)
BATCH = arrays([90, 6], 20)


def served(location=HOST, device="cpu", filled=True, **options):
    specs = [("big", 90, 16, SparseType.INT4, location), ("pruned", 3, 16, SparseType.FP16, location)]
    options = {"index_remapping": [None, REMAP], "output_dtype": SparseType.FP32, **options}
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)
    if filled:
        torch.manual_seed(0)
        module.fill_random_weights()
    return module


def rows_of(module):
    return [rows.clone() for rows, _ in module.split_embedding_weights(False)]


@pytest.mark.parametrize("place", ["managed", "caching", "before", "after", "constructor"])
def test_tables_out_of_memory_give_the_same_bits(place, tmp_path):
    plain, prefetcher = served(), Prefetcher(Disk(tmp_path), Cache(600))
    options = {"managed": dict(location=MANAGED), "caching": dict(location=CACHING)}.get(place, {})
    if place == "constructor":
        options = dict(ssd_prefetcher=prefetcher, ssd_tables=["big"])
    module = served(filled=False, gather_uvm_cache_stats=True, **options)
    if place == "before":
        module.register_ssd_prefetcher(prefetcher)
    module.assign_embedding_weights(plain.split_embedding_weights())
    if place == "after":
        module.register_ssd_prefetcher(prefetcher, [0])
    assert len(module.bags.offloaded) == {"managed": 0, "caching": 2, "before": 2}.get(place, 1)
    module.prefetch(*BATCH)
    assert_same_bits(module(*BATCH), plain(*BATCH))
    assert module.get_uvm_cache_stats()[0] == (place != "managed")
    for one in (module, plain):
        one.set_index_remappings([torch.arange(90).flip(0), REMAP.flip(0)])
        one.embedding_inplace_update([0], [[1, 2, 1]], [rows_of(plain)[0][10:13]])
        codes, scale, _ = one.split_embedding_weights_with_scale_bias(2)[0]
        codes[40:].fill_(7)
        scale.mul_(2)
        one.reset_cache_states()
    assert_same_bits(module(*BATCH), plain(*BATCH))
    assert_same_bits(rows_of(module), rows_of(plain))
    module.close()


def test_on_each_back_end(device):
    module = served(HOST if device.type == "cpu" else CACHING, device)
    expected = [module.bags.read(name, [5, 1]).sum(0) for name in ("big", "pruned")]
    out = module(torch.tensor([5, 1, 5, 1]), torch.tensor([0, 2, 4]))
    assert 0 < out.abs().max() <= 2
    torch.testing.assert_close(out[0], torch.cat(expected))


@pytest.mark.parametrize("alignment", [1, 16])
def test_updates_by_original_id(alignment):
    module, new = served(row_alignment=alignment), [rows.flip(0) for rows in rows_of(served())]
    expected, padding = rows_of(module), torch.zeros(4 if alignment == 16 else 0, dtype=torch.uint8)
    expected[0][7], expected[1][2] = new[0][0], new[1][1]
    flat = torch.cat([new[1][1], new[0][0], padding, new[1][0]])
    module.embedding_inplace_update_internal([1, 0, 1], [5, 7, 4], flat)  # id 4 was pruned
    assert_same_bits(rows_of(module), expected)


def test_a_refused_write_changes_nothing():
    module = served()
    before, pairs = rows_of(module), module.split_embedding_weights()
    nan = torch.full((3, 16), torch.nan).half().view(torch.uint8)
    for error, call, arguments in [
        (BatchError, module.embedding_inplace_update, ([0, 1], [[0], [3]], [before[0][5:6], before[1][:1]])),
        (BatchError, module.embedding_inplace_update, ([2], [[0]], [before[0][5:6]])),
        (BatchError, module.embedding_inplace_update, ([0], [[0]], [before[1][:1]])),
        (RangeError, module.embedding_inplace_update, ([0, 1], [[0], [0]], [before[0][5:6], nan[:1]])),
        (IdError, module.embedding_inplace_update_internal, ([1], [6], before[1][0])),
        (BatchError, module.embedding_inplace_update_internal, ([1], [0], before[0][0])),
        (RangeError, module.assign_embedding_weights, ([(pairs[0][0] * 0, pairs[0][1]), (nan, None)],)),
        (ConfigError, module.assign_embedding_weights, ([(pairs[0][0], None), pairs[1]],)),
        (ConfigError, module.set_index_remappings, ([None, REMAP + 1],)),
        (ConfigError, module.register_ssd_prefetcher, (Prefetcher(Disk("unused")), [2])),
    ]:
        with pytest.raises(error):
            call(*arguments)
    assert_same_bits(rows_of(module), before)
    assert_same_bits(module(*BATCH), served()(*BATCH))


def test_views_outlive_a_new_remapping():
    module = served()
    rows = module.split_embedding_weights()[1][0].view(torch.float16)
    module.set_index_remappings_array([None, None])
    rows[1] = 3
    assert module(torch.tensor([1]), torch.tensor([0, 0, 1]))[0, 16:].tolist() == [3] * 16


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "state_dict", "meta", "assign"])
def test_copies(way):
    module = served()
    if way in ("deepcopy", "pickle"):
        twin = copy.deepcopy(module) if way == "deepcopy" else pickle.loads(pickle.dumps(module))
    else:
        twin = served(device="cpu" if way == "state_dict" else "meta", filled=way == "assign", index_remapping=None)
        twin = twin.to_empty(device="cpu") if way == "meta" else twin
        twin.load_state_dict(module.state_dict(), assign=way == "assign")
    expected = module(*BATCH)
    module.fill_random_weights()
    assert_same_bits(twin(*BATCH), expected)


@pytest.mark.parametrize("location", [HOST, CACHING], ids=["host", "caching"])
def test_the_state_dict_of_cached_tables(location):
    module, twin = served(CACHING), served(location, filled=False)
    twin.load_state_dict(get_model_state_dict(module))
    assert_same_bits(twin(*BATCH), served()(*BATCH))


def test_leaving_the_meta_device_keeps_the_cache_and_the_remapping():
    module = served(CACHING, "meta").to_empty(device="cpu")
    module.assign_embedding_weights(served().split_embedding_weights())
    assert module.bags.offloaded == ("big", "pruned")
    assert_same_bits(module(*BATCH), served()(*BATCH))
    twin = served(CACHING, filled=False)
    twin.load_state_dict(module.state_dict())
    module.to("meta").load_state_dict(twin.state_dict(), assign=True)
    assert module.bags.offloaded == ("big", "pruned")
    assert_same_bits(module(*BATCH), served()(*BATCH))


def test_it_converts_as_fbgemms_class_does():
    assert_same_bits(QuantizedBags.from_fbgemm(module := served())(Batch(*BATCH)), module(*BATCH))


def test_weights_come_first():
    module = served(filled=False)
    with pytest.raises(UsageError, match="initialize_weights"):
        module(*BATCH)
    module.initialize_weights()
    assert not module(*BATCH).any()


def test_a_table_that_was_pruned_away():
    specs = [("", 0, 16, SparseType.INT8, HOST)]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, index_remapping=[torch.full((4,), -1)], device="cpu")
    module.fill_random_weights()
    assert module(torch.tensor([3]), torch.tensor([0, 1])).tolist() == [[0] * 16]


@pytest.mark.parametrize(("rows", "bits", "named"), [(5, 5, "fp8_exponent_bits"), (-5, 4, "rows")])
def test_what_cannot_be_built_raises_by_name(rows, bits, named):
    specs = [("", rows, 8, SparseType.FP8, HOST)]
    with pytest.raises(ConfigError, match=named):
        IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", fp8_exponent_bits=bits)
