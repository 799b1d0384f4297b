"""Every update rule, against torch's own optimizer or a float64 formula."""

import copy

import pytest
import torch

from embank import Batch, Cache, EmbeddingBags, Embeddings, Table, optim
from embank.errors import ConfigError
from embank.init import Constant, Normal
from embank.stores import Host
from tests.support.formulas import adam, adam_family, ftrl, lars, rowwise_adagrad
from tests.support.reference import Reference, assert_near, assert_same_bits, random_batch, train, weights_of

ALL = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam, optim.AdamW]
ALL += [optim.RowwiseAdam, optim.Lamb, optim.RowwiseLamb, optim.Lars, optim.Ftrl]


def sgd_with_limits(w, g, s, t, lr, clip_value, max_norm):
    w = w - lr * g.clamp(-clip_value, clip_value)
    return w * min(1, max_norm / w.norm())


def lazy_adamw(w, g, s, t, lr, weight_decay, lazy):
    return adam_family(False, False)(w, g, s, t, lr, weight_decay=weight_decay)


class Lion(optim.TableOptimizer):
    def __init__(self, model, lr, betas=(0.9, 0.99), **common):
        super().__init__(model, dict(lr=lr, betas=betas), **common)

    def rule(self, row, lr, betas):
        momentum = row.state("momentum")
        row.weight -= lr * optim.sign(betas[0] * momentum + (1 - betas[0]) * row.grad)
        row.store(momentum=betas[1] * momentum + (1 - betas[1]) * row.grad)


def lion(w, g, s, t, lr):
    direction = (0.9 * s["m"] + 0.1 * g).sign()
    s["m"][:] = 0.99 * s["m"] + 0.01 * g
    return w - lr * direction


def custom(rule):
    return type("Custom", (optim.TableOptimizer,), {"rule": lambda self, row, lr: rule(row, lr)})


def whole_vocabulary(row, lr):
    w, g = row.weight, row.grad
    count = row.state("count", per_row=True) + 1
    row.store(count=count)
    mixed = optim.exp(-abs(w)) + optim.log(1 + g**2) + abs(g) ** 1.5 + 2**w + ((g >= 0) & (w != 0)) - (w <= 0)
    row.weight = w - lr / count * optim.minimum(mixed, 3) + optim.total(w) / 100 - optim.norm(g) / 50


def whole_vocabulary_formula(w, g, s, t, lr):
    s["v"] += 1
    mixed = (-w.abs()).exp() + (1 + g**2).log() + g.abs() ** 1.5 + 2**w + (g >= 0).double() - (w <= 0).double()
    return w - lr / s["v"] * mixed.clamp(max=3) + w.sum() / 100 - g.norm() / 50


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", dict(momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True)),
        ("SGD", dict(lr=0.1, momentum=0.5, nesterov=True)),
        ("Adagrad", dict()),
        ("Adagrad", dict(lr=0.1, lr_decay=0.5, weight_decay=0.1, initial_accumulator_value=2.0, eps=0.01)),
        ("Adam", dict()),
        ("Adam", dict(lr=0.1, betas=(0.0, 0.5), eps=0.01, weight_decay=0.1, amsgrad=True)),
        ("AdamW", dict(lr=0.1)),
    ],
)
def test_same_arguments_give_torchs_result(device, kind, options):
    dense = torch.nn.Embedding(5, 10)
    bags = Embeddings.from_torch([dense], device=device)
    ours, theirs = (
        getattr(optim, kind)(bags, **options),
        getattr(torch.optim, kind)(dense.double().parameters(), **options),
    )
    for _ in range(4):
        ids, gradient = torch.cat([torch.arange(5), torch.randint(5, (6,))]), torch.randn(11, 10)
        train(bags, ours, Batch(ids, [0, 11]).to(device), gradient)
        dense(ids).backward(gradient.double())
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(weights_of(bags)["0"], dense.weight.detach().float(), rtol=1e-5, atol=2e-6)
    (state,) = ours.state.values()
    for name, value in theirs.state[dense.weight].items():
        assert_near(state[name], value)


@pytest.mark.parametrize(
    ("kind", "formula", "options"),
    [
        (optim.RowwiseAdagrad, rowwise_adagrad, dict(initial_accumulator_value=0.5)),
        (optim.RowwiseAdagrad, rowwise_adagrad, dict(weight_decay=0.1)),
        (optim.RowwiseAdagrad, rowwise_adagrad, dict(weight_decay=0.1, decoupled_weight_decay=True)),
        (optim.AdamW, lazy_adamw, dict(weight_decay=0.1, lazy=True)),
        (optim.AdamW, adam, dict(weight_decay=0.1)),
        (optim.RowwiseAdam, adam_family(True, False), dict(weight_decay=0.1, betas=(0.8, 0.9))),
        (optim.Lamb, adam_family(False, True), dict(weight_decay=0.1)),
        (optim.RowwiseLamb, adam_family(True, True), dict()),
        (optim.Lars, lars, dict(weight_decay=0.1, eta=0.5)),
        (optim.Ftrl, ftrl, dict(l1=0.5, l2=0.1, beta=1.0)),
        (optim.SGD, sgd_with_limits, dict(clip_value=0.5, max_norm=3.0)),
        (Lion, lion, dict()),
        (lambda bags, lr: custom(whole_vocabulary)(bags, {"lr": lr}), whole_vocabulary_formula, dict()),
    ],
)
@pytest.mark.long_in_interpreter
def test_formula_on_the_touched_rows_of_variable_batches(device, kind, formula, options):
    tables = [Table("a", 12, 10, features=["a", "c"], pooling="mean", init=Normal()), Table("b", 9, 130, init=Normal())]
    bags = EmbeddingBags(tables, device=device)
    optimizer, reference, states = kind(bags, lr=0.1, **options), Reference(bags), {}
    for step in range(1, 4):
        batch = random_batch(bags, [[2, 1], [0, 1], [1, 2]], weighted=True)
        (expected,) = reference.output(batch)
        gradient = torch.randn_like(expected)
        train(bags, optimizer, batch, gradient)
        expected.backward(gradient)
        for name, weights in reference.weights.items():
            for row in weights.grad.any(1).nonzero().flatten().tolist():
                zeros = torch.zeros_like(weights.grad[row])
                state = states.setdefault((name, row), {"m": zeros, "v": zeros.clone(), "new": True})
                weights.data[row] = formula(weights.data[row], weights.grad[row], state, step, 0.1, **options)
                state["new"] = False
            weights.grad = None
    for name, rows in weights_of(bags).items():
        assert_near(rows, reference.weights[name])
        assert torch.equal(rows == 0, reference.weights[name] == 0)
    assert kind is not optim.Ftrl or (weights_of(bags)["b"] == 0).any()


@pytest.mark.parametrize("kind", ALL)
def test_zero_rows_and_zero_gradients(device, kind):
    bags = Embeddings([Table("t", 2, 10, init=Constant(0))], device=device)
    optimizer = kind(bags, lr=0.1, **({} if kind in (optim.SGD, optim.Lars, optim.Ftrl) else {"eps": 0}))
    train(bags, optimizer, Batch([0, 1], [0, 2]).to(device), torch.tensor([[0.0], [1.0]]).expand(2, 10))
    rows = weights_of(bags)["t"]
    assert_same_bits(rows[0], torch.zeros(10))
    assert (rows[1] < 0).all()


def test_options_can_be_switched_on_later(device):
    bags = Embeddings([Table("t", 1, 10, init=Constant(1))], device=device)
    optimizer, batch = optim.SGD(bags, lr=0.0), Batch([0], [0, 1]).to(device)
    train(bags, optimizer, batch, torch.ones(1, 10))
    optimizer.param_groups[0].update(lr=0.5, momentum=0.5)
    for _ in range(2):
        train(bags, optimizer, batch, torch.ones(1, 10))
    assert_same_bits(weights_of(bags)["t"], torch.full((1, 10), 1 - 0.5 - 0.75))


@pytest.mark.parametrize(
    "options",
    [
        dict(lr=-1),
        dict(lr=float("nan")),
        dict(lr="0.1"),
        dict(lr=None),
        dict(betas=(0.9, 1.0)),
        dict(betas=0.9),
        dict(betas=(0.9, 0.8)),
        dict(max_norm=0),
        dict(tables="t"),
        dict(tables=["x"]),
        dict(tables=[]),
        dict(tables=[{"lr": 1}]),
        dict(tables=[{"tables": ["t"], "momentum": 0.9}]),
        dict(tables=[{"tables": ["t"]}] * 2),
    ],
)
def test_bad_options(options):
    bags = Embeddings([Table("t", 1, 10)])
    with pytest.raises(ConfigError):
        optim.Adam(bags, **options)
    optim.Adam(bags)  # the failure claimed nothing


def test_unknown_option():
    with pytest.raises(TypeError, match="foreach"):
        optim.Adam(Embeddings([Table("t", 1, 10)]), foreach=True)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda row, lr: 1 if row.grad > 0 else 0, "cannot branch"),
        (lambda row, lr: row.store(m=row.grad), "row.state"),
        (lambda row, lr: row.store(m=row.state("m", per_row=True) + row.grad), "one number per row"),
        (lambda row, lr: row.grad * torch.ones(1), "plain numbers"),
        (lambda row, lr: [row.state(str(n)) for n in range(6)], "up to 5"),
    ],
)
def test_mistakes_in_a_rule(rule, message):
    with pytest.raises(ConfigError, match=message):
        custom(rule)(Embeddings([Table("t", 1, 10)]), {"lr": 1})


@pytest.mark.native
def test_per_row_state_of_a_wide_row_that_then_becomes_per_element(device):
    class Counting(optim.TableOptimizer):
        def rule(self, row, lr, per_row):
            count = row.state("count", per_row=per_row) + 1
            row.store(count=count)
            row.weight -= lr * count

    bags = Embeddings([Table("t", 2000, 4097, init=Constant(0))], device=device)
    optimizer, batch = Counting(bags, dict(lr=1, per_row=True)), Batch(range(2000), [0, 2000]).to(device)
    for per_row in (True, True, False):
        optimizer.param_groups[0]["per_row"] = per_row
        train(bags, optimizer, batch)
    assert (weights_of(bags)["t"] == -(1 + 2 + 1)).all()


@pytest.mark.parametrize("cached", [False, True])
def test_ftrl_goes_on_from_a_written_row(device, cached):
    table = Table("t", 9, 4, storage=Host() if cached else None)
    bags = EmbeddingBags([table], device=device, cache=Cache("4KiB") if cached else None)
    optimizer, batch = optim.Ftrl(bags, lr=0.1, l1=0.5, l2=0.25, beta=1.0), Batch.from_dict({"t": [3]}).to(device)
    bags(batch).sum().backward(), optimizer.step()
    bags.write("t", [3], written := torch.tensor([[5.0, -5.0, 7.0, 9.0]]))
    bags(batch).sum().backward(), optimizer.step()
    assert_near(bags.read("t", [3]).cpu(), written - 0.1 / (1 + 2**0.5 + 0.025))


class FtrlRun:
    """Its steps train row 3, with a gradient that leaves the first weight at 0."""

    def __init__(self, device="cpu", cached=False, **options):
        table = Table("t", 9, 4, storage=Host() if cached else None)
        self.bags = EmbeddingBags([table], device=device, cache=Cache("4KiB") if cached else None, seed=0)
        self.optimizer = optim.Ftrl(self.bags, lr=0.1, l1=0.5, l2=0.25, beta=1.0, **options)

    def step(self):
        out = self.bags(Batch.from_dict({"t": [3]}).to(self.bags.device))
        out.backward(out.new_tensor([[0.2, 1, 1, 1]]))
        self.optimizer.step()
        return self.bags.read("t", [3]).cpu()


@pytest.mark.parametrize("cached", [False, True])
def test_ftrl_goes_on_from_weights_that_are_loaded_alone(device, cached):
    run, resumed = FtrlRun(device, cached), FtrlRun(device)
    run.step()
    run.bags.load_state_dict({"t.weight": torch.full((9, 4), 5.0)})
    if cached:  # a save comes before the next step
        resumed.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
        resumed.bags.load_state_dict(copy.deepcopy(run.bags.state_dict()))
    assert_near((resumed if cached else run).step()[0, 1:], torch.full((3,), 5 - 0.1 / (1 + 2**0.5 + 0.025)))


def test_ftrl_keeps_its_bits_if_weights_are_swapped_out_and_back():
    run, twin = FtrlRun(), FtrlRun()
    run.step(), twin.step()
    for state in {"t.weight": torch.ones(9, 4)}, copy.deepcopy(run.bags.state_dict()):
        run.bags.load_state_dict(state)
    assert_same_bits([run.step(), run.step()], [twin.step(), twin.step()])


@pytest.mark.parametrize("order", [("bags", "optimizer"), ("optimizer", "bags")])
def test_ftrl_resumes_in_either_order_though_its_state_does_not_solve_to_its_weights(order):
    run, resumed = FtrlRun(max_norm=0.01), FtrlRun(max_norm=0.01)
    run.step(), run.step(), resumed.step()
    for part in order:
        getattr(resumed, part).load_state_dict(getattr(run, part).state_dict())
    assert_same_bits(resumed.step(), run.step())
