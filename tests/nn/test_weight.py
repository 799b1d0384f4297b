"""`.weight` as models use it, and all that is done next with a converted model."""

import copy
import gc
import io
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import embank
from embank import optim
from embank.errors import UsageError
from tests.support.converted import assert_same_state, assert_train_alike, optimizer_for, twins


class Tied(nn.Module):
    """The head comes first, so that `to`, `deepcopy` and loads reach the weight before they reach its table."""

    def __init__(self):
        super().__init__()
        self.head, self.item = nn.Linear(4, 20), nn.Embedding(20, 4, padding_idx=0)
        self.head.weight = self.item.weight

    def forward(self, ids):
        return self.head(self.item(ids).mean(1))


def ids_for(model):
    return torch.randint(8, (5, 3), device=model.item.weight.device)


def softmax(model):
    return functional.cross_entropy(model(ids := ids_for(model)).float(), ids[:, 0])


def lookups(model):
    return model.item(ids_for(model)).square().sum()


LOSSES = {
    "tied": softmax,
    "slice": lambda m: (m.item(ids_for(m)) @ m.item.weight[:10].T).logsumexp(-1).mean(),
    "l2": lambda m: lookups(m) + m.item.weight.norm(),
    "l2 of parameters": lambda m: lookups(m) + sum(p.square().sum() for p in m.parameters()),
    "indexed": lambda m: lookups(m) + m.item.weight[ids_for(m)].sum() + m.item.weight[-1].sum(),
    "functional": lambda m: functional.embedding(ids_for(m), m.item.weight, sparse=True).sum() + lookups(m),
    "no lookup": lambda m: m.item.weight.square().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_weights_gradient_adds_to_the_lookups(name):
    assert_train_alike(twins(Tied()), LOSSES[name])


def test_one_update_follows(device):
    models = twins(Tied().to(device))
    assert_train_alike(models, softmax, kind="Adagrad", steps=2)
    assert models[1].head.weight is models[1].item.weight


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, None])
def test_accumulating_and_clipping(clip):
    def loss_of(model):
        for loss in softmax, lookups, softmax:
            loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        softmax(model).backward()
        return softmax(model)

    models = twins(Tied())
    clipped = (lambda model: clip(model.parameters(), 1)) if clip else lambda model: optim.clip_grad_norm_(model, 1)
    assert_train_alike(models, loss_of, before_step=clipped)
    for _ in range(5):
        models[1].item.weight.sum().backward()
    assert len(models[1].item.trainer.pending.of(frozenset([0]))) == 1
    assert torch.equal(models[1].item.gradients()["weight"].to_dense(), torch.full((20, 4), 5.0))


def test_a_stock_optimizer_raises_with_a_line_that_works():
    original, model = twins(Tied())
    optimizers = [torch.optim.AdamW(one.parameters(), lr=0.1, weight_decay=0.5) for one in (original, model)]
    for one in original, model:
        torch.manual_seed(0)
        softmax(one).backward()
    with pytest.raises(UsageError, match="AdamW cannot train") as error:
        optimizers[1].step()
    scope = {"embank": embank, "model": model, "optimizer": optimizers[1]}
    exec(re.search("optimizer = .*", str(error.value))[0], scope)
    optimizers[0].step()
    scope["optimizer"].step()
    assert_same_state(original, model)


def test_an_assigned_gradient_replaces_the_lookups():
    def assign(model):
        model.item.weight.grad = torch.randn(20, 4)

    assert_train_alike(twins(Tied()), softmax, before_step=assign)


def test_a_resized_table_keeps_its_weight_tied():
    _, model = twins(Tied())
    before, optimizer = model.item.weight.detach().clone(), optim.SGD(model, lr=1)
    model.item.resize("weight", 30)
    (model.head.weight.sum() + model.item(torch.tensor([29])).sum()).backward()
    optimizer.step()
    assert torch.equal(model.head.weight, torch.cat([before - 1, -torch.ones(9, 4), torch.full((1, 4), -2)]))
    assert model.item.num_embeddings == 30


def test_a_grad_scaler_sees_both_gradients():
    models = twins(Tied())
    for model in models:
        torch.manual_seed(0)
        scaler, optimizer = torch.amp.GradScaler("cpu"), optimizer_for(model, lr=0.1)
        for factor in 1, torch.inf, 1:
            optimizer.zero_grad()
            scaler.scale(lookups(model) + factor * model.item.weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_state(*models)


def swap_and_restore(weight):
    kept = weight.data
    weight.data = torch.zeros(20, 4)
    weight.data = kept + weight.data + 1


WRITES = [
    nn.init.xavier_uniform_,
    nn.init.trunc_normal_,
    nn.init.orthogonal_,
    lambda weight: weight.data.normal_(),
    lambda weight: weight.data[3].zero_(),
    lambda weight: nn.init.ones_(weight[2]),
    lambda weight: weight.__setitem__(4, 7.0),
    lambda weight: torch._foreach_mul_([weight], 2),
    lambda weight: weight.T.mul_(3),
    lambda weight: torch.narrow(weight, 0, 7, 1).fill_(1),
    swap_and_restore,
]


def test_writes_reach_the_rows_and_a_replica(tmp_path):
    original, model = twins(Tied())
    ids = torch.arange(20)
    with embank.Publisher(model.item, tmp_path) as publisher:
        for write in WRITES:
            publisher.flush()
            for one in original, model:
                torch.manual_seed(0)
                with torch.no_grad():
                    write(one.item.weight)
            assert torch.equal(model.item(ids), original.item(ids))
            publisher.publish()
            publisher.flush()
            with embank.Replica(tmp_path) as replica:
                assert torch.equal(replica(embank.Batch.from_dict({"weight": ids})), original.item.weight)
    assert_train_alike((original, model), softmax)


def test_a_publisher_sees_a_slice_initialized_outside_no_grad(tmp_path):
    original, model = twins(Tied())
    with embank.Publisher(model.item, tmp_path) as publisher:
        publisher.flush()
        for one in original, model:
            nn.init.ones_(one.item.weight[7])
        publisher.flush()
        with embank.Replica(tmp_path) as replica:
            assert torch.equal(replica.read("weight", [7]), torch.ones(1, 4))
            for one in original, model:
                nn.init.ones_(one.item.weight.T[:, 8])
            publisher.flush()
            replica.poll()
            assert torch.equal(replica.read("weight", [8]), torch.ones(1, 4))
        assert_train_alike((original, model), lambda one: (one.item.weight[2:9].T @ one.item.weight[:7]).sum())


def test_a_graph_that_saved_the_old_rows_is_refused():
    _, model = twins(Tied())
    optimizer, stale = optim.SGD(model), model.item.weight.square().sum()
    lookups(model).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    with pytest.raises(UsageError, match="shape"):
        model.item.weight.data = torch.zeros(21, 4)
    with pytest.raises(UsageError):
        model.share_memory()


def test_a_hook_sees_the_whole_gradient():
    models = twins(Tied())
    for model in models:
        model.item.weight.register_hook(lambda gradient: gradient * (torch.arange(20) % 2)[:, None])
    assert_train_alike(models, softmax)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("change", [copy.deepcopy, pickled, lambda model: model.bfloat16().to("cpu", torch.float32)])
def test_copies_and_moves_keep_the_tie(change):
    original, model = twins(Tied())
    before, changed = copy.deepcopy(original), change(model)
    assert changed.head.weight is changed.item.weight and isinstance(changed.item, embank.nn.Embedding)
    assert_train_alike((change(original), changed), softmax)
    if changed is not model:
        assert_same_state(before, model)


def test_half_precision_and_an_optimizer_from_before_the_move():
    original, model = twins(Tied())
    optimizers = [optimizer_for(one, lr=0.1) for one in (original, model)]
    for one, optimizer in zip((original, model), optimizers, strict=True):
        torch.manual_seed(0)
        softmax(one.bfloat16()).backward()
        optimizer.step()
    assert model.item(torch.tensor([1])).dtype == torch.bfloat16
    assert_same_state(original, model, atol=0.02, rtol=0.02)


def test_state_dicts_go_both_ways_and_checkpoints_resume(tmp_path):
    (original, model), (other, resumed) = twins(Tied()), twins(Tied())
    model.load_state_dict(other.state_dict())
    torch.save(model.state_dict(), tmp_path / "state.pt")
    original.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_same_state(original, other)
    assert_train_alike((original, model), softmax)

    optimizers = [optimizer_for(one, "Adam", lr=0.1) for one in (model, resumed)]
    softmax(model).backward()
    optimizers[0].step()
    embank.save(tmp_path / "run", model, optimizers[0])
    embank.load(tmp_path / "run", resumed, optimizers[1])
    for one, optimizer in zip((model, resumed), optimizers, strict=True):
        torch.manual_seed(0)
        optimizer.zero_grad()
        softmax(one).backward()
        optimizer.step()
    assert_same_state(model, resumed, atol=0, rtol=0)


def test_an_averaged_model_follows():
    models = twins(Tied())
    averaged = [torch.optim.swa_utils.AveragedModel(model) for model in models]
    for _ in range(2):
        assert_train_alike(models, softmax, steps=1)
        for average, model in zip(averaged, models, strict=True):
            average.update_parameters(model)
    ids = ids_for(models[0])
    torch.testing.assert_close(*(average(ids) for average in averaged))


def test_assigning_a_weight_ties_it_either_way():
    models = twins(Tied())
    for model in models:
        torch.manual_seed(0)
        model.head = nn.Linear(4, 30)
        model.item.weight = model.head.weight
    assert models[1].item.weight is models[1].head.weight and models[1].item.tables[0].rows == 30
    assert_train_alike(models, softmax)


def test_a_tied_layer_outlives_the_table():
    heads = [model.head for model in twins(Tied())]
    gc.collect()
    assert type(heads[1].weight) is nn.Parameter
    assert_train_alike(heads, lambda head: head(torch.randn(4)).square().sum())


def test_a_model_on_the_meta_device_is_converted_and_then_loaded():
    original = Tied()
    with torch.device("meta"):
        model = embank.convert(Tied(), min_size=0)
        assert model(torch.zeros(5, 3, dtype=torch.int64)).shape == (5, 20)
    model.to_empty(device="cpu")
    model.head.weight = model.item.weight  # torch's own to_empty parts a tie too
    model.load_state_dict(original.state_dict())
    assert_train_alike((original, model), softmax)


def test_functional_calls_and_export_use_torchs_operator():
    original, model = twins(Tied())
    ids, values = ids_for(model), {name: torch.randn_like(value) for name, value in original.named_parameters()}
    torch.testing.assert_close(*(torch.func.functional_call(one, values, ids) for one in (original, model)))
    program = torch.export.export(model, (ids,))
    assert "embank" not in program.graph_module.code
    torch.testing.assert_close(program.module()(ids), original(ids))


@pytest.mark.long
@pytest.mark.parametrize("tied", [False, True])
def test_a_compiled_model_trains_alike(tied):
    original, model = twins(Tied())
    compiled = torch.compile(model if tied else model.item, fullgraph=True, backend="aot_eager")
    calls, rows = {original: original if tied else original.item, model: compiled}, []

    def note_rows(one):
        rows.extend(gradient.indices().numel() for gradient in getattr(one.item, "gradients", dict)().values())

    assert_train_alike((original, model), lambda one: calls[one](ids_for(one)).square().mean(), before_step=note_rows)
    assert len(rows) == 3 and all((count == 20) == tied for count in rows)


def test_a_conversion_that_changes_nothing_keeps_the_gradient():
    def loss(model):
        model(ids := ids_for(model)).sum().backward()
        model.to("cpu").float().cpu()
        return model(ids).square().sum()

    original, model = twins(Tied())
    assert_train_alike((original, model), loss)
    softmax(model).backward()
    with pytest.raises(UsageError, match="zero_grad"):
        model.half()
