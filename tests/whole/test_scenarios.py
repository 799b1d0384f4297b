"""What users of embedding libraries run into, where it takes several of embank's parts to get it right."""

import copy

import pytest
import torch
from torch import nn

import embank
from embank import Batch, Cache, EmbeddingBags, Embeddings, Prefetcher, Table, optim
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host, Redis
from tests.support.id_maps import draw, everything, step
from tests.support.plain_bags import LR, RULES, PlainBags
from tests.support.reference import Model, assert_near, assert_same_bits, random_batch, run_python, tensors_of, train


@pytest.fixture(params=["memory", "host", "cached host", "disk", "redis"])
def tier(request, tmp_path):
    """A store and a cache."""
    if request.param == "redis":
        return Redis(request.getfixturevalue("redis_server").url), Cache(100)
    stores = {"memory": None, "host": Host(), "cached host": Host(), "disk": Disk(tmp_path)}
    return stores[request.param], None if request.param in ("memory", "host") else Cache(100)


def test_without_triton_tables_are_trained_quantized_and_served(tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None  # so importing it fails
        import torch, embank
        from embank import Batch, EmbeddingBags, Table
        ones, store = embank.init.Constant(1), embank.stores.Disk(sys.argv[1] + "/store")
        tables = [Table("a", 9, 8, init=ones), Table("b", 9, 8, init=ones, storage=store, ids=embank.ids.Dynamic())]
        bags, batch = EmbeddingBags(tables), Batch.from_dict({"a": [[1]], "b": [[-5]]})
        optimizer = embank.optim.SGD(bags, lr=0.5)
        with embank.Publisher(bags, sys.argv[1] + "/log", precision="int8"):
            bags(batch).sum().backward()
            optimizer.step()
        embank.quantize(bags, "int8").save(sys.argv[1] + "/quantized")
        for served in embank.QuantizedBags.open(sys.argv[1] + "/quantized"), embank.Replica(sys.argv[1] + "/log"):
            print(served(batch).unique().item())
    """
    assert run_python(code, tmp_path).split() == ["0.5", "0.5"]


@pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)
def test_every_optimizer_under_every_pooling(device, kind):
    table = Table("t", 12, 8, features={"sum": "sum", "mean": "mean", "none": None}, init=Normal())
    bags, plain = EmbeddingBags([table], device=device, seed=0), PlainBags([table], [kind])
    optimizer, batch = kind(bags, lr=LR, **RULES[kind][1]), random_batch(bags, 2)
    expected, rows, _ = plain.look_up(batch.to("cpu"))
    gradients = [torch.randn(one.shape) for one in expected]
    torch.autograd.backward(tensors_of(bags(batch)), [one.to(device) for one in gradients])
    torch.autograd.backward(expected, [one.double() for one in gradients])
    optimizer.step()
    plain.tables["t"].gradient = rows["t"].grad
    plain.tables["t"].step()
    assert_near(bags.read("t", range(12)), plain.tables["t"].weights[:-1])


@pytest.mark.parametrize("overflow", ["table", "dense"])
def test_an_overflow_anywhere_leaves_state_and_step_counts_alone(overflow):
    model, scaler = Model("cpu"), torch.amp.GradScaler("cpu", init_scale=65536)
    optimizer = optim.Combined(torch.optim.Adam(optim.dense_parameters(model)), optim.Adam(model, lr=0.1))
    for factor in 0, 1e36:
        before, inputs = copy.deepcopy(everything(model, optimizer)), model.inputs()
        huge = model.head.bias if overflow == "dense" else model.bags(Batch.from_dict(inputs))
        scaler.scale(model(inputs) + factor * huge.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_same_bits(everything(model, optimizer), before)
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}


def test_gradients_are_torchs_coalesced_sparse_ones():
    theirs, ids = nn.EmbeddingBag(20, 8, mode="mean", sparse=True), torch.tensor([[9, 3, 9], [3, 17, 3]])
    ours, gradient = EmbeddingBags.from_torch({"t": theirs}), torch.randn(2, 8)
    ours(Batch.from_dict({"t": ids})).backward(gradient)
    theirs(ids).backward(gradient)
    found, expected = ours.gradients()["t"], theirs.weight.grad.coalesce()
    assert found.indices().tolist() == expected.indices().tolist() == [[3, 9, 17]]
    assert_near(found.values(), expected.values())


def test_each_tables_scheduled_rate_survives_a_checkpoint(tmp_path):
    def build(rate):
        bags = EmbeddingBags([Table(name, 4, 8, init=embank.init.Constant(0)) for name in "ab"])
        optimizer = optim.SGD(bags, lr=rate, tables=[{"tables": ["a"]}, {"tables": ["b"], "lr": 4 * rate}])
        return bags, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def update(bags, optimizer, scheduler, row):
        train(bags, optimizer, Batch.from_dict({"a": [row], "b": [row]}), torch.ones(1, 16))
        scheduler.step()
        return [-bags.read(name, [row])[0, 0].item() for name in "ab"]

    first, second = build(1.0), build(7.0)
    assert update(*first, row=0) == [1, 4]
    embank.save(tmp_path, *first[:2], extra=first[2].state_dict())
    second[2].load_state_dict(embank.load(tmp_path, *second[:2]))
    assert [update(*second, row=row) for row in (1, 2)] == [[0.5, 2], [0.25, 1]]


def trained_with_maps(steps, seed=0, saved=None):
    maps = {"hashed": Hashed(), "pruned": Pruned(40, interval=3), "dynamic": Dynamic(evict="lfu", interval=2)}
    bags = EmbeddingBags([Table(name, 9, 5, dtype=torch.float16, ids=ids) for name, ids in maps.items()], seed=seed)
    optimizer = optim.AdamW(bags, lr=0.01, weight_decay=0.1)
    if saved:
        embank.load(saved, bags, optimizer)
    for number in steps:
        step(bags, optimizer, draw(bags, number))
    return bags, optimizer


@pytest.mark.long
def test_id_maps_rounding_and_decay_go_on_bit_for_bit_in_a_new_process(tmp_path):
    embank.save(tmp_path, *trained_with_maps(range(10)))
    code = """
        import sys, embank
        from tests.whole.test_scenarios import trained_with_maps
        embank.save(sys.argv[1], *trained_with_maps(range(10, 20), seed=1, saved=sys.argv[1]))
    """
    run_python(code, tmp_path)
    assert_same_bits(everything(*trained_with_maps([], saved=tmp_path)), everything(*trained_with_maps(range(20))))


@pytest.mark.parametrize("options", [dict(), dict(lr=0.1, initial_accumulator_value=2.0)], ids=["defaults", "given"])
def test_adagrads_arguments_give_torchs_result_on_every_tier(tier, options):
    bags = Embeddings([Table("t", 12, 8, storage=tier[0], init=Normal())], cache=tier[1])
    dense = nn.Embedding.from_pretrained(bags.read("t", range(12)).double(), freeze=False)
    ours, theirs = optim.Adagrad(bags, **options), torch.optim.Adagrad(dense.parameters(), **options)
    for ids in torch.randint(12, (5, 4), generator=torch.manual_seed(0)):
        gradient = torch.randn(4, 8) * (1 if options else 1e-8)  # a tiny one shows the default of eps
        train(bags, ours, Batch(ids, [0, 4]), gradient)
        dense(ids).backward(gradient.double())
        theirs.step()
        theirs.zero_grad()
    assert_near(bags.read("t", range(12)), dense.weight)


@pytest.mark.native
def test_an_id_that_comes_100_000_times_gets_one_update(device):
    bags, gradient = Embeddings([Table("t", 4, 8, init=Normal())], device=device), torch.rand(100_000, 8)
    before, optimizer = bags.read("t", range(4)).cpu(), optim.Adagrad(bags, lr=0.1)
    train(bags, optimizer, Batch(torch.full((100_000,), 2), [0, 100_000]).to(device), gradient)
    before[2] -= 0.1  # Adagrad's first update has the size of its rate
    assert_near(bags.read("t", range(4)), before)
    assert_near(next(iter(optimizer.state.values()))["sum"][2], gradient.double().sum(0).square())


@pytest.mark.parametrize("ids", [None, Dynamic(evict="lfu")], ids=["plain", "lfu"])
def test_per_sample_weights_count_on_every_tier(tier, ids):
    bags = EmbeddingBags([Table("t", 12, 8, storage=tier[0], ids=ids)], cache=tier[1])
    bags.write("t", [3, 7], rows := torch.tensor([[4.0], [8.0]]).expand(2, 8))
    batch = Batch([3, 7], [0, 2], torch.tensor([0.25, 2], requires_grad=True))
    (output := bags(batch)).sum().backward()
    assert output.unique().tolist() == [17] and torch.equal(batch.weights.grad, rows.sum(1))
    assert bags.gradients()["t"].values()[:, 0].tolist() == [0.25, 2]
    served = embank.quantize(bags, "int8", prefetcher=tier[1] and Prefetcher(Host(), tier[1]))
    assert served(Batch(batch.ids, batch.offsets, batch.weights.detach())).unique().tolist() == [17]
