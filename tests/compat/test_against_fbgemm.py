"""Both libraries on the same random tables, batches and optimizers, wherever the wheel is right."""

import enum

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from embank.compat import fbgemm
from tests.support.adapters import arrays, everything, filled, peer, split, step, wheel
from tests.support.reference import assert_near, assert_same_bits

theirs, inference = wheel(), wheel("inference")
Optim, Pooling, Type = theirs.OptimType, theirs.PoolingMode, theirs.SparseType


@pytest.fixture(autouse=True)
def one_thread(threads):
    """On a busy machine, the wheel's threads spend most of these small batches waiting for each other."""
    threads(1)


@st.composite
def layouts(draw, dims=(4, 8)):
    """Shapes, a feature_table_map, a pooling mode and batch sizes."""
    pooling = draw(st.sampled_from(list(Pooling)))
    dims = st.sampled_from(dims[-1:] if pooling == Pooling.NONE else dims)
    shapes = draw(st.lists(st.tuples(st.integers(1, 40), dims), min_size=1, max_size=3))
    table_map = [table for table in range(len(shapes)) for _ in range(draw(st.integers(1, 2)))]
    sizes = draw(st.integers(1, 6))
    if pooling != Pooling.NONE and draw(st.booleans()):
        per_rank = st.lists(st.integers(1, 4), min_size=(ranks := draw(st.integers(1, 3))), max_size=ranks)
        sizes = [draw(per_rank) for _ in table_map]
    return shapes, table_map, pooling, sizes


def run_both(modules, layout, seed, weighted, dtype=torch.float32, index_type=torch.int64):
    """One forward and backward pass. It compares outputs and the gradients of per-sample weights."""
    shapes, table_map, _, sizes = layout
    index_type = index_type if isinstance(sizes, int) else torch.int64  # or else the wheel corrupts the heap
    indices, offsets = arrays([shapes[table][0] for table in table_map], sizes, seed, index_type)
    assume(len(indices))
    results = []
    for module in modules:
        torch.manual_seed(seed)
        weights = torch.randn(len(indices), requires_grad=True) if weighted else None
        wanted = torch.randint(2, (len(table_map),), dtype=torch.int32) if weighted and seed % 2 else None
        out = module(indices.clone(), offsets.clone(), weights, wanted, None if isinstance(sizes, int) else sizes)
        out.backward(torch.randn(out.shape).to(out))
        results.append((out, weights.grad if weighted else out))
    for ours, expected in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        assert_near(ours, expected, dtype)


@settings(max_examples=120)
@given(
    layout=layouts(),
    optimizer=st.sampled_from([Optim.EXACT_SGD, Optim.EXACT_ADAGRAD, Optim.EXACT_ROWWISE_ADAGRAD]),
    weighted=st.booleans(),
    clipping=st.booleans(),
    index_type=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 999),
)
def test_training(layout, optimizer, weighted, clipping, index_type, seed):
    shapes, table_map, pooling, sizes = layout
    assume(isinstance(sizes, int) or optimizer != Optim.EXACT_ADAGRAD)
    options = dict(feature_table_map=table_map, pooling_mode=pooling, optimizer=optimizer, learning_rate=0.1, eps=0.01)
    options |= dict(gradient_clipping=clipping, max_gradient=0.5)
    modules = split(shapes, **options), peer(shapes, **options)
    for n in range(3):
        run_both(modules, layout, seed + n, weighted and pooling == Pooling.SUM, index_type=index_type)
        for module in modules:
            module.set_learning_rate(0.05 / (n + 1))
    for ours, expected in zip(*map(everything, modules), strict=True):
        assert_near(ours, expected)
    assert [list(one) for one in modules[0].get_optimizer_state()] == [
        list(one) for one in modules[1].get_optimizer_state()
    ]


@settings(max_examples=20)
@given(layout=layouts(dims=(8,)), mode=st.sampled_from(["L2", "DECOUPLE"]), seed=st.integers(0, 999))
def test_half_precision_with_weight_decay(layout, mode, seed):
    options = dict(feature_table_map=layout[1], pooling_mode=layout[2], optimizer=Optim.EXACT_ROWWISE_ADAGRAD, eps=0.01)
    options |= dict(weights_precision=Type.FP16, output_dtype=Type.FP16, stochastic_rounding=False, learning_rate=0.3)
    options |= dict(weight_decay=0.2, weight_decay_mode=theirs.WeightDecayMode[mode])
    modules = split(layout[0], **options), peer(layout[0], **options)
    run_both(modules, layout, seed, False, torch.float16)
    for ours, expected in zip(*map(everything, modules), strict=True):
        assert_near(ours, expected, torch.float16)


@pytest.mark.filterwarnings("ignore:fbgemm..dense")
@settings(max_examples=30)
@given(layout=layouts(), weighted=st.booleans(), seed=st.integers(0, 999))
def test_dense_tables(layout, weighted, seed):
    assume(layout[2] != Pooling.NONE and isinstance(layout[3], int))  # the wheel ignores both
    modules = []
    for library in (fbgemm, theirs):
        torch.manual_seed(seed)
        modules.append(library.DenseTableBatchedEmbeddingBagsCodegen(*layout[:2], pooling_mode=layout[2], use_cpu=True))
    assert_same_bits(dict(modules[0].state_dict()), dict(modules[1].state_dict()))
    for n in range(2):  # the gradients add up
        run_both(modules, layout, seed + n, weighted and layout[2] == Pooling.SUM)
    assert_near(modules[0].weights.grad, modules[1].weights.grad)


def test_a_module_that_is_called_twice_updates_twice():
    modules = [make(optimizer=Optim.EXACT_ADAGRAD, learning_rate=0.5) for make in (split, peer)]
    for module in modules:
        (module(*arrays([50, 7], seed=1)) * module(*arrays([50, 7], seed=2))).sum().backward()
    for ours, expected in zip(*map(everything, modules), strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_backward_pass_has_the_options_of_its_lookup(compiled):
    """TorchRec sets the rate in `zero_grad()`, which many loops call just before backward."""
    modules = [make(optimizer=Optim.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1) for make in (split, peer)]
    ours = torch.compile(modules[0], fullgraph=True, backend="aot_eager") if compiled else modules[0]
    for module in (ours, modules[1]):
        for n in range(3):
            out = module(*arrays([50, 7]))
            module.set_learning_rate(0.5 + n) if n else module.update_hyper_parameters({"lr": 0.5, "eps": 0.3})
            out.square().sum().backward()
            assert module.get_learning_rate() == 0.5 + n
    for found, expected in zip(*map(everything, modules), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_state_dicts_load_in_both_directions(optimizer):
    options = dict(optimizer=Optim[optimizer], feature_table_map=[0, 0, 1])
    for source, target in [(peer(**options), split(**options)), (split(**options), peer(**options))]:
        step(source, rows=(50, 50, 7))
        target.load_state_dict(source.state_dict())
        assert_same_bits(dict(target.state_dict()), dict(source.state_dict()))
        assert_near(step(target, 1, (50, 50, 7)), step(source, 1, (50, 50, 7)))
        assert_near(everything(target)[0], everything(source)[0])
        torch.testing.assert_close(target.get_all_states(), source.get_all_states())


@settings(max_examples=60)
@given(
    layout=layouts(dims=(16,)),
    kinds=st.lists(st.sampled_from(["fp32", "fp16", "fp8", "int8", "int4", "int2"]), min_size=3, max_size=3),
    pruned=st.lists(st.booleans(), min_size=3, max_size=3),
    alignment=st.sampled_from([None, 16]),
    weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_inference(layout, kinds, pruned, alignment, weighted, seed):
    shapes, table_map, pooling, _ = layout
    torch.manual_seed(seed)
    specs = [
        ("", *shape, Type(kind), theirs.EmbeddingLocation.HOST) for shape, kind in zip(shapes, kinds, strict=False)
    ]
    # The wheel finds a feature's remapping by the feature's number, and a pruned id breaks it unpooled or in fp8.
    sound = len(table_map) == len(shapes) and pooling != Pooling.NONE and "fp8" not in kinds[: len(shapes)]
    remaps = [
        torch.randint(-1, n, (60,)).int() if sound and p else None for (n, _), p in zip(shapes, pruned, strict=False)
    ]
    options = dict(pooling_mode=pooling, device="cpu", row_alignment=alignment, output_dtype=Type.FP32)
    ours = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(specs, table_map, remaps, **options)
    ours.fill_random_weights()
    other = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, table_map, remaps, weight_lists=ours.split_embedding_weights(), **options
    )
    assert_same_bits(ours.split_embedding_weights_with_scale_bias(2), other.split_embedding_weights_with_scale_bias(2))
    last_rows = [rows[-1:].clone() for rows, _ in other.split_embedding_weights(False)]
    for module in (ours, other):
        module.embedding_inplace_update(list(range(len(specs))), [[0]] * len(specs), last_rows)
    ids = [shapes[table][0] if remaps[table] is None else 60 for table in table_map]
    indices, offsets = arrays(ids, 4, seed, torch.int32)
    assume(len(indices))
    weights = torch.randn(len(indices)) if weighted and pooling == Pooling.SUM else None
    assert_near(ours(indices, offsets, weights), other(indices, offsets, weights))


def test_an_inference_state_dict_brings_its_remapping():
    specs = [("a", 3, 16, Type.INT8, theirs.EmbeddingLocation.HOST)]
    remap = torch.tensor([2, -1, 0, 1, -1], dtype=torch.int32)
    ours = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu")
    ours.fill_random_weights()
    options = dict(index_remapping=[remap], device="cpu", weight_lists=ours.split_embedding_weights())
    hashed = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, use_array_for_index_remapping=False, **options)
    with pytest.raises(RuntimeError, match="hash map"):
        ours.load_state_dict(hashed.state_dict())
    other = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, **options)
    ours.load_state_dict(other.state_dict())
    batch = arrays([5], dtype=torch.int32)
    assert ours(*batch).dtype == torch.float16
    assert_near(ours(*batch), other(*batch), torch.float16)


@settings(max_examples=30)
@given(sizes=st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=1, max_size=4) | st.none())
def test_vbe_metadata(sizes):
    offsets, dims = torch.arange(sum(map(sum, sizes or [])) + 1), torch.arange(1, len(sizes or []) + 1) * 4
    arguments = offsets, sizes, Pooling.SUM, dims, torch.device("cpu")
    ours, expected = fbgemm.generate_vbe_metadata(*arguments), theirs.generate_vbe_metadata(*arguments)
    assert_same_bits(ours._asdict(), expected._asdict())
    assert ours._fields == expected._fields


def test_enums_have_the_same_members():
    from fbgemm_gpu.tbe.ssd.ssd_config import BackendType

    kinds = {name: kind for name, kind in vars(fbgemm).items() if isinstance(kind, enum.EnumMeta)}
    assert len(kinds) == 11
    for name, kind in kinds.items():
        other = {**vars(theirs), "BackendType": BackendType, "EmbOptimType": Optim}[name]
        assert {one.name: one.value for one in kind} == {one.name: one.value for one in other}
        assert all(one == other[one.name] == one and hash(one) == hash(other[one.name]) for one in kind)
    for method in ("as_int", "as_dtype", "bit_rate", "align_size", "is_float", "__str__"):
        assert [getattr(one, method)() for one in fbgemm.SparseType] == [getattr(one, method)() for one in Type]
    assert all(fbgemm.SparseType.from_int(one.as_int()) == one for one in Type)


@pytest.mark.parametrize("kind", ["fp32", "fp16", "fp8", "int8", "int4", "int2"])
def test_row_sizes(kind):
    for name, arguments in {"unpadded_row_size_in_bytes": (), "rounded_row_size_in_bytes": (16,)}.items():
        assert getattr(fbgemm, name)(40, Type(kind), *arguments) == getattr(inference, name)(40, Type(kind), *arguments)


def test_bad_ids_are_counted_as_there_but_leave_row_0_alone():
    indices, offsets = torch.tensor([9, -2, 2]), torch.tensor([0, 1, 2, 3])
    ours, other = filled(split([(6, 8)])), peer([(6, 8)])
    before = everything(ours)[0]
    with pytest.warns(UserWarning, match="skipped"):
        ours(indices, offsets).sum().backward()
    assert indices.tolist() == [9, -2, 2]
    other(indices, offsets).sum().backward()
    assert ours.bounds_check_warning.tolist() == other.bounds_check_warning.tolist() == [2]
    assert torch.equal(everything(ours)[0][0], before[0]) and not torch.equal(everything(other)[0][0], before[0])
    assert_near(everything(ours)[0][1:], everything(other)[0][1:])
    ours(indices, offsets)  # which FBGEMM has repaired
    assert ours.bounds_check_warning.tolist() == [0]
