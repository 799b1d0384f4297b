"""torch.compile, through the registered operators."""

import copy

import pytest
import torch
from torch.fx.experimental import _config

from embank import Batch, EmbeddingBags, Embeddings, Table, optim
from embank.errors import UsageError
from embank.ids import Dynamic
from tests.support.reference import Model, assert_near, random_batch, run_python, tensors_of, train, weights_of
from tests.support.tables import mixed_tables, pooled_tables, sequence_tables

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def fresh_compiler():
    # By default the compiler bets that sizes which happen to be equal stay equal.
    with _config.patch(use_duck_shape=False):
        torch.compiler.reset()
        yield


def test_two_lookups_in_one_compiled_model(device):
    def loss_of(model, first, second):
        same_again = model.bags(first) + model.bags(first)
        return model.head(same_again * model.bags(second).sin()).square().mean()

    eager = Model(device)
    model, compiled = copy.deepcopy(eager), torch.compile(loss_of, fullgraph=True, dynamic=True)
    runs = [
        (m, run, optim.Combined(torch.optim.SGD(m.parameters()), optim.Adagrad(m)))
        for m, run in ((eager, loss_of), (model, compiled))
    ]
    for step in range(4):
        batches = [random_batch(eager.bags, 20, 3 + 4 * n + step, weighted=True) for n in range(2)]
        for module, run, optimizer in runs:
            optimizer.param_groups[1]["lr"] = 0.1 / (step + 1)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                for _ in range(2):
                    run(module, *batches).backward()
            optim.clip_grad_norm_(module, 0.5)
            optimizer.step()
            optimizer.zero_grad()
    for name, rows in weights_of(model.bags).items():
        assert_near(rows, weights_of(eager.bags)[name])
    assert [int(state["step"]) for state in runs[1][2].optimizers[1].state.values()] == [4, 4]


@pytest.mark.parametrize(
    "tables", [*(pytest.param(one, marks=pytest.mark.long) for one in (pooled_tables, sequence_tables)), mixed_tables]
)
@pytest.mark.parametrize("form", ["fixed", "variable", "inverse"])
def test_every_batch_form(device, tables, form):
    eager = (Embeddings if tables is sequence_tables else EmbeddingBags)(tables(), device=device)
    bags, features = copy.deepcopy(eager), len(eager.features)
    compiled = torch.compile(bags, fullgraph=True, backend="aot_eager")
    ours, theirs = optim.SGD(bags, lr=0.01), optim.SGD(eager, lr=0.01)
    for _ in range(3):
        sizes = 4 if form == "fixed" else torch.randint(1, 4, (features, 2)).tolist()
        inverse = torch.randint(2, (features, 5)) if form == "inverse" else None
        batch = random_batch(eager, sizes, weighted=True, names=eager.features[::-1], inverse=inverse)
        batch.weights.requires_grad_()
        with torch.no_grad():
            torch.testing.assert_close(tensors_of(compiled(batch)), tensors_of(eager(batch)))
        train(compiled, ours, batch)
        found, batch.weights.grad = batch.weights.grad, None
        train(eager, theirs, batch)
        assert_near(found, batch.weights.grad)
    torch.testing.assert_close(weights_of(bags), weights_of(eager))


def test_id_count_compiles_at_most_twice(device):
    bags = Embeddings(sequence_tables(), device=device)
    compiled = torch.compile(lambda ids, offsets: bags(Batch(ids, offsets)), fullgraph=True, backend="aot_eager")
    for count in range(4, 9):
        with torch.compiler.set_stance("fail_on_recompile" if count > 5 else "default"):
            ids = torch.arange(count, device=device)
            assert compiled(ids, torch.tensor([0, 1, 2, count], device=device)).shape == (count, 16)


def test_gradient_of_other_inputs_queues_no_update(device):
    model = Model(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.autograd.grad(compiled(model.inputs()), model.head.weight)
    assert not model.bags.gradients()
    model.bags.freeze("a")
    compiled(model.inputs()).backward()
    assert list(model.bags.gradients()) == ["b"]


def test_opcheck(device):
    bags = EmbeddingBags(pooled_tables(), device=device)
    batch, form = random_batch(bags, weighted=True), [0, 1, 0, 0, 3, 0, 5]
    arrays = batch.ids, batch.offsets, batch.weights.requires_grad_(), None
    # Stand-ins for the handles, since opcheck differentiates with torch.autograd.grad.
    handles = [handle.detach().clone().requires_grad_() for handle in bags.parameters()]
    torch.library.opcheck(
        torch.ops.embank.lookup, (handles, bags._key, *arrays, form, [5, 36], torch.float32, True, False, True, 0)
    )
    version = torch.tensor([bags.engine.tables.version << 2])
    arrays = torch.randn(5, 36, device=device), bags._key, batch.ids, batch.offsets, batch.weights.detach(), None
    torch.library.opcheck(torch.ops.embank.lookup_backward, (*arrays, batch.ids[:0], version, form, 2, True, 0))


def test_one_compilation_serves_every_module_of_its_shape(device):
    for seed in range(10):
        bags = EmbeddingBags(pooled_tables(), device=device, seed=seed)
        batch = Batch([1, 2, 3], [0, 1, 2, 3]).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert torch.equal(torch.compile(bags, fullgraph=True, backend="aot_eager")(batch), bags(batch))


def test_cached_code_of_another_shape_is_not_reused():
    for dim, dtype in ((16, torch.float32), (3, torch.float32), (3, torch.bfloat16)):
        torch.compiler.reset()
        bags, batch = EmbeddingBags([Table("t", 9, dim)], output_dtype=dtype), Batch([1, 2], [0, 1, 2])
        with torch.no_grad():
            assert torch.equal(torch.compile(lambda m, b: m(b).float() * 2)(bags, batch), bags(batch).float() * 2)


def test_a_whole_training_step_can_be_compiled():
    def step(model, optimizer, inputs):
        model(inputs).backward()
        optim.clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()

    models = Model("cpu"), Model("cpu")
    models[1].load_state_dict(models[0].state_dict())
    inputs = models[0].inputs()
    for model, run in zip(models, (step, torch.compile(step, backend="aot_eager")), strict=True):
        optimizer = optim.Combined(torch.optim.SGD(model.parameters(), lr=0.1), optim.Adam(model, lr=0.1))
        for _ in range(2):
            run(model, optimizer, inputs)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_an_exported_program_holds_its_rows(tmp_path):
    class Scorer(Model):
        def forward(self, ids, offsets):
            return self.head(self.bags(Batch(ids, offsets)))

    model, ids = Scorer("cpu"), {0: torch.export.Dim("ids")}
    example = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2, 2, 3])
    torch.export.save(torch.export.export(model, example, dynamic_shapes=(ids, None)), tmp_path / "model.pt2")
    code = """
        import sys, torch, embank
        program = torch.export.load(sys.argv[1]).module()
        print(program(torch.tensor([6, 5, 4, 3, 20, 21]), torch.tensor([0, 3, 3, 4, 6])).tolist())
    """
    expected = model(torch.tensor([6, 5, 4, 3, 20, 21]), torch.tensor([0, 3, 3, 4, 6]))
    assert run_python(code, tmp_path / "model.pt2").strip() == str(expected.tolist())


def test_two_equal_lookups_both_count_in_an_id_map(device):
    def twice(bags, batch):
        return (bags(batch) + bags(batch)).sum()

    states = []
    for run in twice, torch.compile(twice, fullgraph=True):
        bags = EmbeddingBags([Table("t", 64, 4, ids=Dynamic(admit_after=2, evict="lfu"))], device=device, seed=0)
        optimizer = optim.SGD(bags, lr=1)
        run(bags, Batch.from_dict({"t": [7, 10**12]}).to(device)).backward()
        optimizer.step()
        assert bags.ids_of("t").tolist() == [7, 10**12]
        states.append(bags.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["step", "write", "load", "reset"])
def test_per_sample_weights_refuse_rows_that_changed_after_their_lookup(device, compiled, change):
    bags = EmbeddingBags([Table("t", 9, 4)], device=device)
    optimizer, batch = optim.SGD(bags, lr=1), Batch.from_dict({"t": [7]}, {"t": [2.0]}).to(device)
    look_up = torch.compile(bags, fullgraph=True, backend="aot_eager") if compiled else bags
    weighted = Batch(batch.ids, batch.offsets, batch.weights.clone().requires_grad_())
    late, without_gradient = look_up(weighted), look_up(batch)
    {
        "step": lambda: train(bags, optimizer, batch),
        "write": lambda: bags.write("t", [7], torch.ones(1, 4)),
        "load": lambda: bags.load_state_dict({"t.weight": torch.ones(9, 4)}),
        "reset": bags.reset_parameters,
    }[change]()
    with pytest.raises(UsageError, match="needs the rows that it read"):
        late.sum().backward()
    assert weighted.weights.grad is None and not bags.gradients()
    without_gradient.sum().backward()
    look_up(weighted).sum().backward()
    assert_near(weighted.weights.grad, bags.read("t", [7]).sum(1))
