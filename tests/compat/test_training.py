"""The training adapters where the wheel is no oracle: against formulas, torch, and their own plain form."""

import copy
import io
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import embank
from embank.compat import fbgemm
from embank.compat.fbgemm import BoundsCheckMode, OptimType, PoolingMode, SparseType, WeightDecayMode
from embank.errors import BatchError, ConfigError, IdError, UsageError
from tests.support.adapters import CACHING, DEVICE, HOST, MANAGED, SHAPES, arrays, everything, filled, split, step
from tests.support.reference import assert_near, assert_same_bits, run_python

ADAM = dict(optimizer=OptimType.ADAM, learning_rate=0.1)
ROWWISE = dict(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1)
LR, DECAY, EPS, BETA1, BETA2, ETA, MOMENTUM = 0.1, 0.05, 1e-3, 0.8, 0.9, 0.3, 0.7


def formula(name, w, g, m, v, t):
    """FBGEMM's update of some rows, in float64. It returns their weights and their two states."""

    def norm(x):
        return x.norm(dim=1, keepdim=True)

    def mean(x):
        return x.mean(1, keepdim=True).expand_as(x)

    if name == "LARS_SGD":
        m = MOMENTUM * m + LR * ETA * norm(w) / (norm(g) + DECAY * norm(w)) * (g + DECAY * w)
        return w - m, m, v
    if name == "EXACT_ROWWISE_ADAGRAD":  # with L2 decay and max_norm
        m = m + mean((g + DECAY * w) ** 2)
        rate = LR / (m.sqrt() + EPS)
        w = (1 - rate * DECAY) * w - rate * g
        return w * (2.5 / norm(w)).clamp(max=1), m, v
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * (mean(g * g) if "ROWWISE" in name else g * g)
    u = m / (1 - BETA1**t) / ((v / (1 - BETA2**t)).sqrt() + EPS) + DECAY * w
    return w - LR * (norm(w) / norm(u) if "LAMB" in name else 1) * u, m, v


@pytest.mark.parametrize(
    "name",
    [
        "ADAM",
        "ADAM by row",
        "PARTIAL_ROWWISE_ADAM",
        "LAMB",
        "PARTIAL_ROWWISE_LAMB",
        "LARS_SGD",
        "EXACT_ROWWISE_ADAGRAD",
    ],
)
def test_optimizers_follow_fbgemms_formulas(name):
    name, _, by_row = name.partition(" ")
    options = dict(optimizer=OptimType[name], learning_rate=LR, eps=EPS, weight_decay=DECAY, eta=ETA, momentum=MOMENTUM)
    if name == "EXACT_ROWWISE_ADAGRAD":
        options |= dict(weight_decay_mode=WeightDecayMode.L2, max_norm=2.5)
    extra = fbgemm.UserEnabledConfigDefinition(use_rowwise_bias_correction=bool(by_row))
    module = split([(12, 8)], extra_optimizer_config=extra, **options)
    module.update_hyper_parameters({"beta1": BETA1, "beta2": BETA2})
    module.set_optimizer_step(3)
    (weight,), (states,) = module.split_embedding_weights(), module.split_optimizer_states()
    w, counts = weight.double(), torch.zeros(12, 1).double()
    m, v = torch.zeros_like(w), torch.zeros_like(w)
    for t in range(4, 8):
        torch.manual_seed(t)
        ids, gradient = torch.randint(12, (9,)), torch.randn(9, 8)
        module(ids, torch.arange(10)).backward(gradient)
        g, rows = torch.zeros_like(w).index_add_(0, ids, gradient.double()), ids.unique()
        counts[rows] += 1
        w[rows], m[rows], v[rows] = formula(name, w[rows], g[rows], m[rows], v[rows], counts[rows] if by_row else t)
    assert module.iter.tolist() == [7]
    assert_near(weight, w)
    assert len(states) == (3 if by_row else 2 if "ADAM" in name or "LAMB" in name else 1)
    for state, expected in zip(states, (m, v, counts), strict=False):
        assert_near(state, expected if state.ndim == 2 else expected[:, 0])


@pytest.mark.parametrize("stochastic", [True, False])
def test_rounding(stochastic):
    module = split([(500, 8)], weights_precision=SparseType.FP16, stochastic_rounding=stochastic, learning_rate=1e-4)
    module.weights_host.fill_(1)
    module = copy.deepcopy(module)
    module(torch.arange(500), torch.arange(501)).sum().backward()
    assert float(module.weights_host.double().mean()) == pytest.approx(1 - 1e-4 * stochastic, abs=1.5e-5)


@pytest.mark.parametrize("sizes", [3, [[1, 2], [0, 3], [2, 2], [1, 0]]], ids=["fixed", "variable"])
def test_features_in_any_order_over_odd_and_empty_tables(sizes):
    shapes, table_map = [(9, 3), (0, 8), (5, 8)], [2, 0, 1, 2]
    module = split(shapes, feature_table_map=table_map, learning_rate=1)
    tables = [weight.clone().requires_grad_() for weight in module.split_embedding_weights()]
    indices, offsets = arrays([shapes[table][0] for table in table_map], sizes)
    by_rank, bag = [[sizes]] * 4 if isinstance(sizes, int) else sizes, 0
    blocks = [[] for _ in by_rank[0]]
    for table, counts in zip(table_map, by_rank, strict=True):
        for rank, count in enumerate(counts):
            bags = [tables[table][indices[offsets[b] : offsets[b + 1]]].sum(0) for b in range(bag, bag + count)]
            bag += count
            blocks[rank].append(torch.stack(bags) if bags else torch.zeros(0))
    fixed = isinstance(sizes, int)
    expected = torch.cat(blocks[0], 1) if fixed else torch.cat([one.flatten() for rank in blocks for one in rank])
    out = module(indices, offsets, batch_size_per_feature_per_rank=None if fixed else sizes)
    assert_near(out, expected)
    torch.autograd.backward([out, expected], [torch.randn(out.shape)] * 2)
    for weight, table in zip(module.split_embedding_weights(), tables, strict=True):
        assert_near(weight, table - table.grad)
    assert module.weights_physical_offsets == [0, 27, 27]


def test_an_empty_table_among_managed_ones(device):
    module = split([(5, 8), (0, 8), (3, 8)], [MANAGED] * 3, device)
    module.weights_uvm[40:] = 2
    assert step(module, rows=(5, 0, 3), device=device)[:, 16:].remainder(2).eq(0).all()
    assert module.weights_uvm.shape == (64,)


def test_modules_share_one_vbe_output():
    sizes, gradient = [[2, 1], [1, 3]], torch.randn(56)
    indices, offsets = arrays([50, 7], sizes)
    whole, first, second = split(), split(SHAPES[:1]), split(SHAPES[1:])
    second.weights_host.copy_(whole.split_embedding_weights()[1].flatten())
    expected = whole(indices, offsets, batch_size_per_feature_per_rank=sizes)
    cut, out = int(offsets[3]), torch.empty(56)
    parts = [(first, indices[:cut], offsets[:4], [[0], [24]]), (second, indices[cut:], offsets[3:] - cut, [[16], [32]])]
    for (module, *batch, starts), own in zip(parts, sizes, strict=True):
        out = module(*batch, None, None, [own], vbe_output=out, vbe_output_offsets=torch.tensor(starts))
    assert_same_bits(out, expected)
    torch.autograd.backward([out, expected], [gradient] * 2)
    assert_same_bits(everything(first) + everything(second), everything(whole))
    for starts in ([[0], [8]], [[0], [50]], [[-1], [24]]):
        with pytest.raises(BatchError, match="vbe_output_offsets"):
            first(*parts[0][1:3], None, None, sizes[:1], vbe_output=out, vbe_output_offsets=torch.tensor(starts))


def test_no_optimizer_gives_a_sparse_gradient():
    module = copy.deepcopy(split(locations=[DEVICE] * 2, optimizer=OptimType.NONE, pooling_mode=PoolingMode.NONE))
    dense = module.weights_dev.detach().clone().requires_grad_()
    indices, offsets = arrays([50, 7])
    rows = indices + 50 * (torch.arange(len(indices)) >= offsets[5])
    module(indices, offsets, total_unique_indices=len(rows.unique())).square().sum().backward()
    dense[rows].square().sum().backward()
    assert module.weights_dev.grad._nnz() == len(rows.unique())
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert_near(module(indices, offsets), (dense - 0.1 * dense.grad)[rows])
    with pytest.raises(UsageError, match=r"OptimType\.NONE"):
        module.set_learning_rate(1)


def test_dense_tables_follow_their_parameter():
    module, batch = dense_tables(), arrays([50, 7])
    before, twin = module(*batch).detach(), copy.deepcopy(module)
    with torch.no_grad():
        twin.weights *= 2
    assert_near(twin(*batch), 2 * before)
    assert_same_bits(module(*batch), before)
    module.to("meta").load_state_dict(twin.state_dict(), assign=True)
    assert_near(module(*batch), 2 * before)
    module.half()(*batch).sum().backward()
    assert module.weights.grad.dtype == module.split_embedding_weights()[0].dtype == torch.float16


def dense_tables(shapes=SHAPES):
    return fbgemm.DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=True)


def test_the_bags_of_dense_tables_are_their_parameter():
    twin, state = copy.deepcopy(dense_tables()), dense_tables().state_dict()
    twin.bags.write("0", [0], torch.ones(1, 8))
    assert twin.weights[:8].eq(1).all()
    twin.load_state_dict(state, assign=True)
    assert_same_bits(twin.bags.read("0", [0])[0], state["weights"][:8])


def test_copied_dense_tables_can_go_to_another_process():
    """Their memory is then the parameter's, and this much of it is unmapped when torch moves that."""
    module = copy.deepcopy(dense_tables([(600_000, 8)] * 2))
    expected = module(*(batch := arrays([600_000] * 2)))
    twin = ForkingPickler.loads(ForkingPickler.dumps(module))
    assert_same_bits([twin(*batch), module(*batch)], [expected] * 2)


def test_dense_tables_keep_their_description():
    module = dense_tables().to("meta").to_empty(device="cpu")
    assert module.state_dict()["weights_offsets"].tolist() == [0, 400]
    with pytest.raises(RuntimeError, match="other tables"):
        torch.nn.Sequential(module).load_state_dict(torch.nn.Sequential(dense_tables(SHAPES[::-1])).state_dict())
    assert not module.weights.any()


def test_per_sample_weights_get_the_gradient_of_the_rows_that_were_read():
    """A teacher's pass with other weights comes between the student's forward and backward passes."""
    module, batch = dense_tables(), (torch.tensor([3]), torch.tensor([0, 1, 1]))
    out = module(*batch, weights := torch.ones(1, requires_grad=True))
    torch.func.functional_call(module, {"weights": torch.zeros(456)}, batch)
    out.sum().backward()
    assert_near(weights.grad[0], module.weights[24:32].sum())


@pytest.mark.parametrize("kind", ["dense", "no optimizer"])
def test_weights_that_are_swapped_out_come_back(kind):
    """As when a model is evaluated with averaged weights."""
    module, batch = dense_tables() if kind == "dense" else split(optimizer=OptimType.NONE), arrays([50, 7])
    ((name, parameter),) = module.named_parameters()
    before, own = module(*batch).detach(), parameter.data
    parameter.data = 2 * own
    assert_same_bits(module.split_embedding_weights()[1].flatten(), 2 * own.flatten()[400:])
    with torch.inference_mode():
        assert_same_bits(module(*batch), 2 * before)
    parameter.data = own
    assert_same_bits(torch.func.functional_call(module, {name: 4 * own}, batch), 4 * before)
    assert_same_bits(module(*batch), before)
    parameter.data = own.flatten()[8:]
    with pytest.raises(UsageError, match="456 values"):
        module(*batch)


def test_managed_tables_train_as_plain_ones(device):
    shapes, rows, options = [(50, 8), (300, 8), (7, 8)], (50, 300, 7), dict(device=device, **ROWWISE)
    plain = split(shapes, **options)
    options |= dict(cache_sets=1, gather_uvm_cache_stats=True)
    cached = split(shapes, [MANAGED, CACHING, DEVICE], **options)
    views, sums = cached.split_embedding_weights(), cached.momentum1_dev
    assert {view.device for view in views} == {cached.current_device}
    for seed in range(2):
        assert_same_bits(step(cached, seed, rows, device), step(plain, seed, rows, device))
        assert_same_bits([view.clone().cpu() for view in views], everything(plain)[:3])
    assert_same_bits(step(cached, 3, rows, device), step(plain, 3, rows, device))
    assert_same_bits(sums.clone(), torch.cat(everything(plain)[3:]))

    for module in (plain, cached):
        module.split_embedding_weights()[1][5:, 2:4].mul_(3)
        module.reset_cache_states()
    cached.reset_uvm_cache_stats()
    indices, offsets = (array.to(device) for array in arrays(rows, seed=2))
    cached.prefetch(indices, offsets)
    assert_same_bits(cached(indices, offsets), plain(indices, offsets))
    distinct = len(indices[: offsets[5]].unique()) + len(indices[offsets[5] : offsets[10]].unique())
    assert cached.get_uvm_cache_stats()[:4].tolist() == [1, len(indices), distinct, distinct]
    cached(indices, offsets)
    assert cached.get_uvm_cache_stats(use_local_cache=True)[:3].tolist() == [1, len(indices), distinct]
    assert cached.get_uvm_cache_stats(True)[3] < distinct and cached.get_uvm_cache_stats()[0] == 2

    elsewhere = split(shapes, **ROWWISE)
    elsewhere.load_state_dict(cached.state_dict())
    assert_same_bits(everything(elsewhere), everything(plain))


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("location", [HOST, CACHING], ids=["host", "caching"])
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "state_dict", "meta", "assign", "checkpoint", "dcp"])
def test_a_copy_goes_on_as_the_original(way, location, tmp_path):
    options = dict(locations=[location] * 2, gradient_clipping=True, max_gradient=0.3, **ADAM)
    module = split(**options)
    step(module)
    if way in ("deepcopy", "pickle"):
        twin = copy.deepcopy(module) if way == "deepcopy" else pickled(module)
    elif way == "checkpoint":
        embank.save(tmp_path, torch.nn.Sequential(module))
        embank.load(tmp_path, torch.nn.Sequential(twin := split(**options)))
    elif way == "dcp":
        set_model_state_dict(twin := split(**options), get_model_state_dict(module))
    else:
        twin = split(device="cpu" if way == "state_dict" else "meta", **options)
        twin = twin.to_empty(device="cpu") if way == "meta" else twin
        twin.load_state_dict(pickled(module.state_dict()), assign=way == "assign")
    assert_same_bits(step(twin, 1), step(module, 1))
    assert_same_bits(everything(twin), everything(module))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    module = split(**ADAM)
    step(module)
    before = everything(module)
    for other in (split([(7, 8), (50, 8)], **ADAM), split(optimizer=OptimType.PARTIAL_ROWWISE_ADAM)):
        with pytest.raises(RuntimeError, match=r"other tables|size mismatch for momentum2"):
            module.load_state_dict(other.state_dict())
    assert_same_bits(everything(module), before)
    assert "momentum1_host" in module.load_state_dict(split().state_dict(), strict=False).missing_keys
    with pytest.raises(RuntimeError, match="meta device"):
        split(device="meta").load_state_dict(split().state_dict())


def test_a_gpus_state_dict_loads_with_its_unflushed_cache():
    shapes = [(50, 8), (7, 8), (9, 4)]
    state, module = split(shapes, [CACHING, DEVICE, CACHING]).state_dict(), split(shapes)
    keys, lines, expected = torch.full((1, 32), -1), torch.randn(32, 8), everything(module)
    keys[0, 4], keys[0, 9] = 49, 50 + 2
    expected[0][49], expected[2][2] = lines[4], lines[9, :4]
    module.weights_host.zero_()
    module.load_state_dict(state | {"lxu_cache_state": keys, "lxu_cache_weights": lines, "lxu_state": keys})
    assert_same_bits(everything(module), expected)


def test_flat_buffers_stay_live_after_a_change_of_dtype():
    module = split(**ROWWISE).half()
    assert module.weights_precision == SparseType.FP16
    module.weights_host[400:] = 2
    step(module)
    assert_same_bits(module.momentum1_host[50:], module.get_optimizer_state()[1]["sum"])
    assert module.split_embedding_weights()[1].mean() > 1.5


@pytest.mark.parametrize("location", [DEVICE, CACHING], ids=["device", "caching"])
def test_an_assignment_that_would_do_nothing_raises(location):
    module = split(locations=[location] * 2, **ROWWISE)
    module.momentum1_dev += 1
    assert module.split_optimizer_states()[1][0].tolist() == [1] * 7
    for name, value in dict(momentum1_dev=copy.deepcopy(module.momentum1_dev), pooling_mode=PoolingMode.MEAN).items():
        with pytest.raises(UsageError, match=name):
            setattr(module, name, value)
    with pytest.raises(UsageError, match="copy_"):
        module.momentum1_dev.data = torch.zeros(57)
    torch.nn.Parameter(module.momentum1_dev).data.mul_(2)
    assert pickled(module.momentum1_dev).tolist() == [2] * 57


def test_inside_a_model_with_a_dense_optimizer():
    model = torch.nn.ModuleList([module := split(), head := torch.nn.Linear(16, 1)]).eval()
    optimizer, batch = torch.optim.Adam(model.parameters()), arrays([50, 7])
    for trained in (True, False, True):
        before = everything(module.requires_grad_(trained))
        head(module(*batch)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert [not torch.equal(*pair) for pair in zip(everything(module), before, strict=True)] == [trained] * 2


def test_a_table_that_is_frozen_by_name_stays_so():
    before = everything(module := split())
    module.bags.freeze("1")
    with pytest.raises(UsageError, match="cannot be frozen alone"):
        module.bags.freeze("0")
    step(module)
    assert [torch.equal(*pair) for pair in zip(everything(module), before, strict=True)] == [False, True]


def test_under_torch_compile():
    eager, module = split(**ROWWISE), split(**ROWWISE)
    compiled, dense = torch.compile(module, fullgraph=True, backend="aot_eager"), torch.optim.SGD(module.parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*handle")
        for _ in range(2):
            assert_same_bits(step(compiled), step(eager))
            dense.step()
    assert_same_bits(everything(module), everything(eager))


@pytest.mark.parametrize("mode", list(BoundsCheckMode), ids=lambda mode: mode.name)
def test_bad_batches(mode, recwarn):
    module = split([(6, 8)], bounds_check_mode=mode)
    before = everything(module)
    if "FATAL" in mode.name:
        with pytest.raises(IdError, match="id 6 at position 0"):
            module(torch.tensor([6, -1]), torch.tensor([0, 2]))
    else:
        (out := module(torch.tensor([6, -1]), torch.tensor([0, 2]))).sum().backward()
        assert not out.any()
    assert sum("skipped" in str(warning.message) for warning in recwarn) == ("WARNING" in mode.name)
    with pytest.raises(BatchError, match="offset 7"):
        module(torch.tensor([1, 2]), torch.tensor([0, 7]))
    assert_same_bits(everything(module), before)


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_bad_ids_are_counted_after_a_copy_or_a_move():
    module, batch = split([(6, 8)]), (torch.tensor([6, 7]), torch.tensor([0, 2]))
    for change in (copy.copy, copy.deepcopy, lambda one: one.to("meta").to_empty(device="cpu")):
        (module := change(module))(*batch)
        assert module.bounds_check_warning.tolist() == [2]


def test_the_last_reference_frees_the_tables():
    step(module := split(**ADAM))
    engine = weakref.ref(module.bags.engine)
    del module
    assert engine() is None


def test_views_of_stored_tables_act_as_tensors():
    module, ids = split(locations=[CACHING] * 2, **ROWWISE), torch.tensor([4, 1, 4])
    views = [
        (one.split_embedding_weights()[0], one.split_optimizer_states()[0][0]) for one in (module, split(**ROWWISE))
    ]
    for weight, state in views:
        weight.data[3].zero_()
        weight[5:7, 1] = 4
        weight += 1
        torch.nn.init.constant_(weight[9], 2.0)
        weight.t()[2].mul_(2)
        weight.index_add_(0, ids, torch.ones(3, 8))
        torch.add(weight[:1], 1, out=weight[20:21])
        weight[weight > 3] = 0
        weight.view(-1)[13:29] = 7
        weight[10:, 2:5][ids] += 1
        weight[:, ids] -= 3
        torch._foreach_mul_(weight.split(4, 1), 2)
        state[ids], state[7] = 3.0, weight[8, 0]
        with pytest.raises(IndexError):
            weight[:4][ids]
    assert_same_bits(*views)
    assert_same_bits(module.bags.read("0", range(50)), views[1][0])
    assert views[0][1].tolist() == views[1][1].numpy().tolist()
    assert f"{views[0][1][4]:.1f}" == "3.0"
    with pytest.raises(UsageError, match="no memory to share"):
        torch.from_dlpack(views[0][0])


@pytest.mark.parametrize("taken_inside", [False, True])
def test_views_of_stored_tables_in_inference_mode(taken_inside):
    results = []
    for module in (split(locations=[CACHING] * 2), split()):
        with torch.inference_mode(taken_inside):
            weight = module.split_embedding_weights()[0]
        with torch.inference_mode():
            weight.reshape(-1)[3:9] = 2
            results.append([weight.half(), weight.t().contiguous(), weight[:, :3].flatten(), weight.cpu().clone()])
    assert_same_bits(*results)


def test_the_flat_buffers_of_stored_tables_are_live():
    shapes, ids = [(50, 8), (0, 8), (7, 4)], torch.tensor([427, 3, 400])
    cached, plain = split(shapes, [CACHING] * 3, **ROWWISE), split(shapes, **ROWWISE)
    buffers = (cached.weights_uvm, cached.momentum1_dev), (plain.weights_host, plain.momentum1_host)
    for module, (weights, state) in zip((cached, plain), buffers, strict=True):
        weights[395:405] = torch.arange(10)
        weights[ids] += state[ids % 57] + torch.arange(3)
        state[48:].fill_(2)
        step(module, rows=(50, 0, 7))
    assert_same_bits(*buffers)
    assert_same_bits(everything(cached), everything(plain))


def test_pruned_rows_are_reset():
    module, bare = split(**ADAM), split(optimizer=OptimType.NONE)
    module(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 2, 4])).sum().backward()
    expected = everything(module)
    for column in (expected[1], *expected[4:]):
        column[3] = 0
    for one in (module, bare):
        one.reset_embedding_weight_momentum(*map(torch.tensor, ([1, 3], [0, 1, 2], [1], [1])))
    for table, run in [(-1, 0), (2, 0), (0, 2)]:
        with pytest.raises(BatchError, match=f"table {table} and run {run}"):
            module.reset_embedding_weight_momentum(*map(torch.tensor, ([1, 3], [0, 1, 2], [0, table], [0, run])))
    assert_same_bits(everything(module), expected)
    assert not bare.weights_dev[53].any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weight_decay", dict(weight_decay=0.1)),
        ("weight_decay", dict(weight_decay=0.1, **ROWWISE)),
        ("weight_decay_mode", dict(weight_decay=0.1, weight_decay_mode=WeightDecayMode.L2, **ADAM)),
        ("momentum", dict(momentum=0.5)),
        ("optimizer", dict(optimizer=OptimType.SGD)),
        ("optimizer", dict(optimizer=SparseType.FP16)),
        ("weight_decay_mode", dict(weight_decay_mode=WeightDecayMode.COWCLIP)),
        ("weights_precision", dict(weights_precision=SparseType.INT8)),
        ("output_dtype", dict(output_dtype=SparseType.INT8)),
        ("cache_precision", dict(cache_precision=SparseType.FP16, locations=[CACHING] * 2)),
        ("optimizer_state_dtypes", dict(optimizer_state_dtypes={"momentum1": SparseType.BF16})),
        ("uvm_non_rowwise_momentum", dict(uvm_non_rowwise_momentum=True, locations=[DEVICE] * 2, **ADAM)),
        ("enable_raw_embedding_streaming", dict(enable_raw_embedding_streaming=True)),
        ("feature_table_map", dict(feature_table_map=[0, 0])),
        ("table_names", dict(table_names=["one"])),
        ("PoolingMode.NONE", dict(shapes=[(5, 4), (5, 8)], pooling_mode=PoolingMode.NONE)),
    ],
)
def test_what_cannot_be_honoured_raises_by_name(name, options):
    with pytest.raises(ConfigError, match=name):
        split(**options)


def test_a_later_weight_decay_is_refused_in_the_wrong_mode():
    module = split(optimizer=OptimType.LARS_SGD, weight_decay_mode=WeightDecayMode.DECOUPLE)
    with pytest.raises(ConfigError, match="NONE or L2, not DECOUPLE"):
        module.update_hyper_parameters({"lr": 1, "weight_decay": 0.1})
    assert module.get_learning_rate() == 0.01


def ssd(folder, shapes=SHAPES, **options):
    return fbgemm.SSDTableBatchedEmbeddingBags(shapes, None, 1, str(folder), device="cpu", **options)


@pytest.mark.parametrize("backend", ["SSD", "DRAM", "Redis"])
def test_ssd_tables_train_as_those_in_memory(backend, tmp_path, request):
    if backend == "Redis":
        place = dict(store=embank.stores.Redis(request.getfixturevalue("redis_server").url))
    else:
        place = dict(backend_type=fbgemm.BackendType[backend])
    module, plain = filled(ssd(tmp_path, **place, **ADAM)), split(**ADAM)
    for seed in range(4):
        assert_same_bits(step(module, seed), step(plain, seed))
    assert_same_bits(everything(module), everything(plain))
    assert list(module.get_optimizer_state(None)[0]) == ["momentum1", "momentum2"]
    module.close()


def test_a_refused_ssd_module_leaves_its_folder_as_it_was(tmp_path):
    step(module := ssd(tmp_path, **ADAM))
    before = everything(module)
    module.close()
    with pytest.raises(ConfigError, match="lr") as raised:
        ssd(tmp_path, learning_rate=-1)
    assert_same_bits(everything(ssd(tmp_path, **ADAM)), before)
    assert raised.traceback


def test_a_vast_ssd_table_resumes_from_its_folder_and_from_a_checkpoint(tmp_path):
    shapes, rows = [(10**12, 8), (7, 8)], (10**12, 7)
    module = ssd(tmp_path / "rows", shapes, ssd_uniform_init_lower=1, ssd_uniform_init_upper=2, **ADAM)
    view = module.split_embedding_weights()[0][0]
    assert 1 <= view[-5:].min() < view.narrow(0, 10**11, 5).max() + 1 <= 3
    view[torch.tensor([3, 10**12 - 1])] = 5.0
    assert view[[-1, 3], 2].tolist() == [5, 5]
    with pytest.raises(UsageError, match="GiB"):
        view.sum()
    step(module, 0, rows)
    embank.save(tmp_path / "saved", module, module.table_optimizer)
    expected = [step(module, 0, rows) for _ in range(3)]
    embank.load(tmp_path / "saved", module, module.table_optimizer)
    assert_same_bits(step(module, 0, rows), expected[0])
    module.flush()
    del module, view
    module = ssd(tmp_path / "rows", shapes, **ADAM)
    assert_same_bits([step(module, 0, rows) for _ in range(2)], expected[1:])


@pytest.mark.parametrize("kind", ["split", "ssd"])
def test_rows_stream_to_a_replica(kind, tmp_path):
    params = fbgemm.RESParams(log=tmp_path / "log", table_names=["user", "item"])
    options = dict(enable_raw_embedding_streaming=True, res_params=params, **ROWWISE)
    module = split(**options) if kind == "split" else filled(ssd(tmp_path / "rows", **options))
    for seed in range(3):
        step(module, seed)
    if kind == "split":
        module.init_embedding_weights_uniform(1, 2)
        step(module)
        module.flush()
        module.split_embedding_weights()[1].data.mul_(2)
    else:
        module.reset_cache_states()
        module.flush()
        module.split_embedding_weights()[0][0][3:9] = 4
    module.flush()
    replica = embank.Replica(tmp_path / "log")
    replica.poll()
    assert_same_bits([replica.read("user", range(50)), replica.read("item", range(7))], everything(module)[:2])
    module.close()


@pytest.mark.long
def test_it_needs_neither_fbgemm_nor_torchrec():
    run_python("""
        import sys
        sys.modules["fbgemm_gpu"] = sys.modules["torchrec"] = None
        from embank.compat.fbgemm import *
        specs = [(5, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)]
        assert not SplitTableBatchedEmbeddingBagsCodegen(specs).weights_host.any()
    """)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_placeholder_among_the_inputs_of_backward_stands_for_all_tables(compiled):
    tbe = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(4, 8, HOST, fbgemm.ComputeDevice.CPU)] * 3)
    before = [weight.clone() for weight in tbe.split_embedding_weights()]
    forward = torch.compile(tbe, backend="aot_eager") if compiled else tbe
    forward(torch.arange(3), torch.arange(4)).sum().backward(inputs=list(tbe.parameters()))
    assert not any(map(torch.equal, before, tbe.split_embedding_weights()))
