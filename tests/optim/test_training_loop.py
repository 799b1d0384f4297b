"""The things that people do in a training loop, against the same model built from torch's own modules."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from embank import Batch, EmbeddingBags, Table, optim
from embank.errors import ConfigError, UsageError
from embank.init import Constant, Normal
from tests.support.reference import Model, assert_near, assert_same_bits, random_batch, train, weights_of


@pytest.fixture
def model(device):
    return Model(device)


def assert_trained_alike(model, twin):
    for name, rows in weights_of(model.bags).items():
        assert_near(rows, twin.bags[name].weight)
    assert_near(model.head.weight, twin.head.weight)


def adagrads(model, twin):
    dense = torch.optim.Adagrad(optim.dense_parameters(model), lr=0.1)
    return optim.Combined(dense, optim.Adagrad(model, lr=0.1)), torch.optim.Adagrad(twin.parameters(), lr=0.1)


class Labelled(torch.Tensor):
    """As a loss, it turns every other subclass's `__torch_function__` off during `backward`."""


SELECTIVE = {
    "plainly": lambda loss, handle: loss.backward(inputs=[handle]),
    "by_edge": lambda loss, handle: loss.backward(inputs=[torch.autograd.graph.get_gradient_edge(handle)]),
    "of_a_subclass": lambda loss, handle: loss.as_subclass(Labelled).backward(inputs=[handle]),
}


@pytest.mark.parametrize("how", [*SELECTIVE, "unintercepted"])
@pytest.mark.parametrize("chosen", ["a", "b"])
def test_backward_to_some_tables_reaches_only_those_at_every_step(chosen, how, monkeypatch):
    model = Model("cpu")
    optimizer = optim.SGD(model)
    if how == "unintercepted":  # as if another library had put torch's own function back
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    for step in range(1, 61):
        loss, before = model(model.inputs()), weights_of(model.bags)
        if step % 20:
            loss.backward()
        else:
            SELECTIVE.get(how, SELECTIVE["plainly"])(loss, getattr(model.bags, f"{chosen}_handle"))
        optimizer.step()
        changed = [name for name, rows in weights_of(model.bags).items() if not torch.equal(rows, before[name])]
        assert changed == (["a", "b"] if step % 20 else [chosen])


def test_an_auxiliary_loss_for_one_table_adds_to_its_gradient_only():
    model = Model("cpu")
    optimizer = optim.SGD(model)
    for _ in range(20):
        model(model.inputs()).backward()
        optimizer.step()
    inputs = model.inputs()
    model(inputs).backward()
    once = {name: gradient.to_dense() for name, gradient in model.bags.gradients().items()}
    torch.autograd.backward(model(inputs), inputs=model.bags.b_handle)
    assert_near(model.bags.gradients()["a"].to_dense(), once["a"])
    assert_near(model.bags.gradients()["b"].to_dense(), 2 * once["b"])


def test_handles_are_ordinary_parameters_to_torchs_helpers(tmp_path):
    model, fired = Model("cpu"), []
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    torch.save(dict(model.named_parameters()), tmp_path / "parameters")
    assert torch.load(tmp_path / "parameters").keys() == dict(model.named_parameters()).keys()
    unused = torch.autograd.grad(model.head.weight.sum(), list(model.parameters()), allow_unused=True)
    assert [one is not None for one in unused] == [one is model.head.weight for one in model.parameters()]
    model.bags.b_handle.register_hook(fired.append)
    model(model.inputs()).backward()
    assert fired == [None]


def test_a_gradient_that_is_taken_off_and_put_back_counts():
    model = Model("cpu")
    model(model.inputs()).backward()
    gradient = model.bags.a_handle.grad
    del model.bags.a_handle.grad, model.bags.b_handle.grad
    model.bags.a_handle.grad = gradient
    assert list(model.bags.gradients()) == ["a"]
    model.zero_grad()
    assert not model.bags.gradients()
    with pytest.raises(UsageError, match="gone"):
        model.bags.a_handle.grad = gradient


def steps_of(optimizer):
    return [int(state["step"]) for state in optimizer.state.values()]


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adam])
def test_micro_batches_equal_one_batch_bit_for_bit(model, kind):
    whole, inputs = copy.deepcopy(model), model.inputs(12)
    first, second = kind(model, lr=0.1), kind(whole, lr=0.1)
    before, gradient = weights_of(model.bags), torch.randn(12, 26).to(model.bags.device)
    for start in range(0, 12, 3):
        part = {name: ids[start : start + 3] for name, ids in inputs.items()}
        model.bags(Batch.from_dict(part)).backward(gradient[start : start + 3])
    assert_same_bits(weights_of(model.bags), before)
    first.step()
    train(whole.bags, second, Batch.from_dict(inputs), gradient)
    assert_same_bits(weights_of(model.bags), weights_of(whole.bags))
    assert steps_of(first) == [1, 1]


def two_backwards(model, inputs):
    loss = model(inputs)
    loss.backward(retain_graph=True)
    (loss * 3).backward()


def called_twice(model, inputs):
    (model(inputs) * model({name: ids.flip(1) // 2 for name, ids in inputs.items()})).backward()


def checkpointed(model, inputs):
    checkpoint(model, inputs, use_reentrant=False).backward()


def checkpointed_reentrant(model, inputs):
    scale = model.head.bias.sum() * 0 + 2
    (checkpoint(lambda factor: model(inputs) * factor, scale, use_reentrant=True) + model(inputs)).backward()


def only_some_inputs(model, inputs):
    model(inputs).backward(inputs=list(model.head.parameters()))
    model(inputs).backward(inputs=list(model.parameters()))


def only_some_tables(model, inputs):
    for table in model.bags.parameters():
        model(inputs).backward(inputs=[table])
    model(inputs).backward(inputs=[next(model.bags.parameters()), model.head.weight])


def cleared_by_the_model(model, inputs):
    for set_to_none in (True, False):
        (model(inputs) * 100).backward()
        model.zero_grad(set_to_none)
    model(inputs).backward()


def cleared_for_one_table(model, inputs):
    (model(inputs) * 100).backward()
    next(model.bags.parameters()).grad = None
    model(inputs).backward()


def clipped_by_torch(model, inputs, **options):
    model(inputs).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.01, **options)


def clipped_between_micro_batches(model, inputs):
    clipped_by_torch(model, inputs, foreach=True)
    (model(inputs) / 100).backward()
    return clipped_by_torch(model, inputs, norm_type=float("inf"))


def averaged_by_hand(model, inputs):
    model(inputs).backward()
    for parameter in model.parameters():
        parameter.grad /= 4
        parameter.grad.data.mul_(3)
    return sum(parameter.grad.norm() + parameter.grad.detach().norm(1) for parameter in model.parameters())


def frozen_for_one_pass(model, inputs):
    handle = list(model.bags.parameters())[1]
    handle.requires_grad_(False)
    loss = model(inputs)
    handle.requires_grad_(True)
    (loss + model(inputs)).backward()


def many_micro_batches(model, inputs):
    for shift in range(35):
        model({name: (ids + shift) % 7 for name, ids in inputs.items()}).backward()


@pytest.mark.parametrize(
    "backward",
    [
        frozen_for_one_pass,
        *(
            two_backwards,
            called_twice,
            checkpointed,
            checkpointed_reentrant,
            only_some_tables,
            only_some_inputs,
            cleared_by_the_model,
        ),
        *(cleared_for_one_table, clipped_by_torch, clipped_between_micro_batches, averaged_by_hand, many_micro_batches),
    ],
)
@pytest.mark.long_in_interpreter
def test_loop_trains_as_with_dense_tables(model, backward):
    twin, inputs = model.twin(), model.inputs()
    optimizers = optim.Combined(torch.optim.SGD(model.parameters(), lr=0.1), optim.SGD(model, lr=0.1))
    ours, theirs = backward(model, inputs), backward(twin, inputs)
    if theirs is not None:
        assert_near(ours, theirs)
    for name, gradient in model.bags.gradients().items():
        assert gradient.is_coalesced() and (gradient.indices().diff() > 0).all()
        assert_near(gradient.to_dense(), twin.bags[name].weight.grad)
    optimizers.step()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert_trained_alike(model, twin)
    assert not model.bags.gradients()


@pytest.mark.parametrize("norm_type", [2, 1])
def test_one_norm_over_dense_and_table_gradients(model, norm_type):
    twin, inputs = model.twin(), model.inputs()
    ours, theirs = adagrads(model, twin)
    for max_norm in (0.01, 1000):
        (model(inputs) + twin(inputs)).backward()
        expected = nn.utils.clip_grad_norm_(twin.parameters(), max_norm, norm_type)
        assert_near(optim.clip_grad_norm_(model, max_norm, norm_type), expected)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_alike(model, twin)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("arrangement", ["combined", "combined and fused", "separate, sharing handles"])
@pytest.mark.long_in_interpreter
def test_grad_scaler(model, arrangement, unscale_first):
    twin, scaler = model.twin(), torch.amp.GradScaler(model.bags.device.type, init_scale=65536)
    dense = torch.optim.SGD(model.parameters(), lr=0.1, fused=arrangement == "combined and fused")
    tables, theirs = optim.SGD(model, lr=0.1), torch.optim.SGD(twin.parameters(), lr=0.1)
    optimizers = [optim.Combined(dense, tables)] if "combined" in arrangement else [dense, tables]
    for overflow in (None, "table", "dense", None) if len(optimizers) == 1 else (None, "table", None):
        inputs, before = model.inputs(), weights_of(model.bags)
        loss = model(inputs)
        if overflow:
            loss = loss + 1e36 * (model.head.bias if overflow == "dense" else model.bags(Batch.from_dict(inputs))).sum()
        scaler.scale(loss).backward()
        for optimizer in optimizers if unscale_first else ():
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        if overflow:
            assert_same_bits(weights_of(model.bags), before)
        else:
            twin(inputs).backward()
            theirs.step()
            theirs.zero_grad()
    assert_trained_alike(model, twin)
    assert steps_of(tables) == [2, 2] and scaler.get_scale() < 65536


def test_autocast(model):
    twin, inputs = model.twin(), model.inputs()
    with torch.autocast(model.bags.device.type, torch.bfloat16):
        loss = model(inputs) + twin(inputs)
    loss.backward()
    assert_near(model.bags.gradients()["a"].to_dense(), twin.bags["a"].weight.grad, torch.bfloat16)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_scheduler_drives_each_group(model, tensor_lr):
    twin = model.twin()
    rate = torch.tensor(0.3, device=model.bags.device) if tensor_lr else 0.3
    tables = optim.SGD(model, lr=0.1, tables=[{"tables": ["a"], "lr": rate}, {"tables": ["bags.b"]}])
    ours = optim.Combined(tables, torch.optim.SGD(model.head.parameters(), lr=0.1))
    groups = [{"params": module.parameters()} for module in (twin.bags["a"], twin.bags["b"], twin.head)]
    theirs = torch.optim.SGD([{**groups[0], "lr": 0.3}, *groups[1:]], lr=0.1)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, lambda step: step / 4) for o in (ours, theirs)]
    for _ in range(4):
        inputs = model.inputs()
        (model(inputs) + twin(inputs)).backward()
        for stepped in (ours, theirs, *schedulers):
            stepped.step()
        twin.zero_grad()
        ours.zero_grad()
    assert_trained_alike(model, twin)


def test_an_optimizer_per_table(model):
    twin, inputs = model.twin(), model.inputs()
    (model(inputs) + twin(inputs)).backward()
    for kind, name in (("SGD", "a"), ("Adagrad", "b")):
        for optimizer in (
            getattr(optim, kind)(model, 0.1, tables=[name]),
            getattr(torch.optim, kind)(twin.bags[name].parameters(), 0.1),
        ):
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_alike(model, twin)


def test_a_table_has_one_optimizer(model):
    first, batch = optim.Adam(model), random_batch(model.bags)
    with pytest.raises(ConfigError, match="'a' already has an optimizer"):
        optim.SGD(model)
    train(model.bags, first, batch)
    second = optim.Adam(model, tables=["a"])
    assert steps_of(second) == [0] and not next(iter(second.state.values()))["exp_avg"].any()
    assert steps_of(first) == [1, 1] and first.state_dict()["state"][0]["exp_avg"].any()
    with pytest.raises(ConfigError, match="typo"):
        optim.SGD(model, tables=[{"tables": ["b"]}, {"tables": ["typo"]}])
    with pytest.raises(UsageError, match="taken over table 'a'"):
        first.step()
    del first
    train(model.bags, second, batch)
    assert steps_of(second) == [1]


@pytest.mark.parametrize("how", ["freeze", "requires_grad_"])
def test_freezing(model, how):
    bags, optimizer, batch = model.bags, optim.AdamW(model, lr=0.1), random_batch(model.bags)
    train(bags, optimizer, batch)
    before, state = weights_of(bags), copy.deepcopy(optimizer.state_dict()["state"][0])
    bags.freeze("a") if how == "freeze" else next(bags.parameters()).requires_grad_(False)
    train(bags, optimizer, batch)
    assert_same_bits((weights_of(bags)["a"], optimizer.state_dict()["state"][0]), (before["a"], state))
    assert not torch.equal(weights_of(bags)["b"], before["b"])
    bags.unfreeze("a")
    train(bags, optimizer, batch)
    assert steps_of(optimizer) == [2, 3]
    assert not bags.requires_grad_(False)(batch).requires_grad


def test_update_in_backward(model):
    other, batch = copy.deepcopy(model), random_batch(model.bags)
    optim.RowwiseAdagrad(model, lr=0.1, in_backward=True)
    optimizer = optim.RowwiseAdagrad(other, lr=0.1)
    gc.collect()
    for _ in range(2):
        (model.bags(batch) - 1).square().sum().backward()
        train(other.bags, optimizer, batch)
    assert_same_bits(weights_of(model.bags), weights_of(other.bags))
    with pytest.raises(UsageError, match="in_backward"):
        optim.clip_grad_norm_(model, 1.0)


@pytest.mark.parametrize("recomputed", [False, True])
def test_update_in_backward_refuses_a_scaled_loss_before_any_row_changes(model, recomputed):
    twin, inputs, kind = copy.deepcopy(model), model.inputs(), model.bags.device.type
    optimizer, _ = (optim.SGD(one, lr=0.1, in_backward=True) for one in (model, twin))
    scaler, one = torch.amp.GradScaler(kind), torch.ones((), device=kind, requires_grad=True)
    loss = checkpoint(lambda one: model(inputs) * one, one, use_reentrant=True) if recomputed else model(inputs)
    with pytest.raises(UsageError, match="GradScaler") as refusal:
        (scaler.scale(loss) / 2).backward()
    assert_same_bits(weights_of(model.bags), weights_of(twin.bags))
    with pytest.raises(UsageError, match=str(refusal.value)):
        scaler.step(optimizer)
    scaler.scale(one).backward()  # another model's
    torch.amp.GradScaler(kind, enabled=False).scale(model(inputs)).backward()
    twin(inputs).backward()
    assert_same_bits(weights_of(model.bags), weights_of(twin.bags))


def test_gradient_of_per_sample_weights_queues_no_update(model):
    batch = random_batch(model.bags, weighted=True)
    (gradient,) = torch.autograd.grad(
        model.bags(Batch(batch.ids, batch.offsets, batch.weights.requires_grad_())).sum(), batch.weights
    )
    assert gradient.any() and not model.bags.gradients()
    with pytest.raises(UsageError, match="cannot return the gradient"):
        torch.autograd.grad(model(model.inputs()), list(model.bags.parameters()), allow_unused=True)


def test_batch_can_be_overwritten_after_the_forward_pass(model):
    other, batch = copy.deepcopy(model), random_batch(model.bags, weighted=True)
    train(other.bags, optim.SGD(other, lr=0.1), batch)
    out = model.bags(batch)
    for tensor in (batch.ids, batch.offsets, batch.weights):
        tensor.fill_(10**9)
    (out - 1).square().sum().backward()
    optim.SGD(model, lr=0.1).step()
    assert_same_bits(weights_of(model.bags), weights_of(other.bags))


def test_overwritten_output_gradient_is_refused(model):
    out = model.bags(random_batch(model.bags))
    out.backward(gradient := torch.ones_like(out))
    gradient.zero_()
    with pytest.raises(UsageError, match="changed in place"):
        optim.SGD(model).step()


def test_dense_optimizer_on_all_parameters():
    model = Model("cpu")
    dense = torch.optim.AdamW(model.parameters())
    model(model.inputs()).backward()
    with pytest.raises(UsageError, match="AdamW cannot train table 'a'"):
        dense.step()
    tables = optim.SGD(model)
    dense.step()
    assert len(dense.state) == 2 and model.bags.gradients()
    dense.zero_grad()
    model(model.inputs()).backward()
    with pytest.raises(UsageError, match="cleared by a dense optimizer"):
        tables.step()


def test_what_a_handles_gradient_cannot_do_is_refused():
    model = Model("cpu")
    model(model.inputs()).backward()
    handle = next(model.bags.parameters())
    for misuse in (lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0), lambda: handle.grad / 2):
        with pytest.raises(UsageError, match="clip_value"):
            misuse()
    with pytest.raises(UsageError, match="replaced"):
        handle.grad = torch.ones(1)


def test_never_stepping_warns_and_keeps_memory_bounded():
    model, gradients = Model("cpu"), []
    batch = random_batch(model.bags)
    with pytest.warns(UserWarning, match="no update"):
        for _ in range(300):
            model.bags(batch).backward(gradient := torch.ones(5, 26))
            gradients.append(weakref.ref(gradient.untyped_storage()))
    assert sum(gradient() is not None for gradient in gradients) <= 32


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "state_dict"])
def test_copies_continue_bit_for_bit_and_share_nothing(device, how):
    def build():
        bags = EmbeddingBags([Table("a.b", 9, 16, dtype=torch.bfloat16, init=Normal())], device=device, seed=3)
        return bags, optim.Adam(bags)

    bags, optimizer = build()
    optimizer.param_groups[0]["lr"] = 0.1
    batch, file = random_batch(bags), io.BytesIO()
    train(bags, optimizer, batch)
    torch.save((bags.state_dict(), optimizer.state_dict()) if how == "state_dict" else (bags, optimizer), file)
    file.seek(0)
    if how == "state_dict":
        copies = build()
        for part, state in zip(copies, torch.load(file), strict=True):
            part.load_state_dict(state)
    else:
        copies = copy.deepcopy((bags, optimizer)) if how == "deepcopy" else torch.load(file, weights_only=False)
    train(bags, optimizer, batch)
    assert not torch.equal(*(module.state_dict()["a%2Eb.weight"] for module in (bags, copies[0])))
    train(*copies, batch)
    assert_same_bits(weights_of(copies[0]), weights_of(bags))


def test_state_that_does_not_fit_changes_nothing():
    model, other = Model("cpu"), Model("cpu", rows=8)
    before, optimizer = weights_of(model.bags), optim.Adam(model)
    with pytest.raises(RuntimeError, match=r"size mismatch for bags\.a\.weight"):
        model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*a\.weight(.|\n)*Unexpected.*c\.weight"):
        model.bags.load_state_dict({"c.weight": torch.ones(1)})
    for saved, message in (
        (optim.Adam(other, lr=1).state_dict(), "shape"),
        (optim.Lamb(Model("cpu")).state_dict(), "Lamb"),
    ):
        with pytest.raises(ConfigError, match=message):
            optimizer.load_state_dict(saved)
    assert_same_bits(weights_of(model.bags), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_to_converts_and_training_goes_on(model):
    optimizer, batch = optim.Adam(model, lr=0.1), random_batch(model.bags)
    train(model.bags, optimizer, batch)
    before = weights_of(model.bags)
    model.to(torch.bfloat16)
    assert_same_bits(weights_of(model.bags), {name: rows.bfloat16() for name, rows in before.items()})
    assert model(model.inputs()).dtype == torch.bfloat16
    train(model.bags, optimizer, batch)
    assert steps_of(optimizer) == [2, 2]
    with pytest.raises(ConfigError, match="float64"):
        model.double()


def test_meta_device(device):
    tables = [Table("t", 9, 16)]
    with torch.device("meta"):
        EmbeddingBags([Table("huge", 2**32 - 1, 4096)], seed=0).state_dict()
        bags, assigned = EmbeddingBags(tables, seed=0), EmbeddingBags(tables, seed=0)
    optimizer, real = (
        optim.Adagrad(bags, lr=0.1, initial_accumulator_value=1.0),
        EmbeddingBags(tables, device=device, seed=0),
    )
    batch = random_batch(real)
    with pytest.raises(UsageError, match="to_empty"):
        bags(batch)
    train(bags.to_empty(device=device), optimizer, batch)
    train(real, optim.Adagrad(real, lr=0.1, initial_accumulator_value=1.0), batch)
    assigned.load_state_dict(real.state_dict(), assign=True)
    assert_same_bits([weights_of(bags), weights_of(assigned)], [weights_of(real)] * 2)


def test_memory_is_freed_without_the_garbage_collector():
    model = Model("cpu")
    optimizer = optim.Adam(model)
    train(model.bags, optimizer, random_batch(model.bags))
    rows = weakref.ref(model.bags.engine.tables)
    gc.disable()
    try:
        del model, optimizer
        assert rows() is None
    finally:
        gc.enable()


def test_a_dense_gradient_in_the_same_memory(model):
    batch, position = random_batch(model.bags), nn.Parameter(torch.zeros(5, 26, device=model.bags.device))
    model.bags(batch).backward(torch.ones_like(position))
    expected = model.bags.gradients()["a"].to_dense()
    model.zero_grad()
    ((model.bags(batch)[None] + position[None]) * 1).sum().backward()
    position.grad.data.mul_(0.5)
    assert_same_bits(model.bags.gradients()["a"].to_dense(), expected)


def test_a_closure_for_a_dense_optimizer_on_all_parameters():
    model = Model("cpu")
    dense, tables = torch.optim.Adam(model.parameters()), optim.SGD(model)
    dense.step(lambda: model(model.inputs()).backward())
    tables.step()
    assert len(dense.state) == 2 and steps_of(tables) == [1, 1]


def test_update_in_backward_follows_a_tensor_rate_and_sums_lookups():
    bags, rate = EmbeddingBags([Table("t", 1, 16, init=Constant(1))]), torch.tensor(1.0)
    optimizer, batch = optim.SGD(bags, lr=rate, in_backward=True), Batch([0], [0, 1], torch.ones(1, requires_grad=True))
    rate.fill_(0.25)
    (bags(batch) + bags(batch)).sum().backward()
    assert (weights_of(bags)["t"] == 0.5).all() and batch.weights.grad == 32 and steps_of(optimizer) == [1]


def test_a_kept_loss_does_not_keep_its_batch():
    model = Model("cpu")
    out = model.bags(random_batch(model.bags))
    out.sum().backward()
    with pytest.raises(UsageError, match="second time"):
        out.sum().backward()


def test_options_are_checked_when_they_change():
    group = (optimizer := optim.SGD(Model("cpu"))).param_groups[0]
    for name, value in (("lr", float("nan")), ("max_norm", 0)):
        with pytest.raises(ConfigError, match=name):
            group[name] = value
    assert optimizer.param_groups[0]["max_norm"] is None


@pytest.mark.long
def test_a_module_can_be_sent_to_a_spawned_process():
    bags = Model("cpu").bags.requires_grad_(False)
    batch = random_batch(bags)
    loader = torch.utils.data.DataLoader([batch], None, num_workers=1, collate_fn=bags, multiprocessing_context="spawn")
    assert_same_bits(list(loader), [bags(batch)])


def test_step_hooks_and_the_profiler_see_a_step():
    optimizer, calls = optim.SGD(Model("cpu")), []
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]


def test_entries_of_the_state_can_be_assigned_but_not_dropped(model):
    tables = optim.Adagrad(model, lr=0.1)
    for optimizer in tables, optim.Combined(tables):
        handle, state = next(iter(optimizer.state.items()))
        for view, key in (optimizer.state, handle), (state, "step"):
            changes = {
                "clear": (),
                "pop": (key,),
                "__delitem__": (key,),
                "__setitem__": (key, {}),
                "update": ({key: 0},),
            }
            for method, arguments in changes.items():
                with pytest.raises(UsageError, match="in place"):
                    getattr(view, method)(*arguments)
        state["step"] = torch.tensor(5)
        assert int(optimizer.state[handle]["step"]) == 5
        optimizer.state[handle] = {name: value.cpu() + 1 for name, value in state.items()}  # as Lightning does
        assert int(optimizer.state[handle]["step"]) == 6
    with pytest.raises(UsageError, match="cannot be replaced"):
        tables.state = {}
    assert {type(state) for state in tables.state_dict()["state"].values()} == {dict}


def test_an_optimizer_may_be_collected_while_torch_traces(model):
    optimizer = optim.Adam(model)
    train(model.bags, optimizer, random_batch(model.bags))
    step = next(iter(optimizer.state.values()))["step"]
    with FakeTensorMode():
        del optimizer
        gc.collect()
    assert int(step) == 0
