"""Code that takes a table's handle for its weights is refused, and code that only passes by goes on."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim.swa_utils import AveragedModel

from embank import optim
from embank.errors import UsageError
from tests.support.reference import Model, assert_near, assert_same_bits, weights_of

PENALTIES = {
    "squares": lambda model: sum(p.pow(2).sum() for p in model.parameters()),
    "norms": lambda model: sum(torch.norm(p) for p in model.parameters() if p.dim() > 1),
    "one table": lambda model: model.bags.b_handle.abs().sum(),
}
WRITES = {
    "init": nn.init.normal_,
    "matrices": lambda p: p.dim() > 1 and nn.init.xavier_uniform_(p),
    "data": lambda p: p.data.uniform_(),
    "init of data": lambda p: nn.init.constant_(p.data, 1),
    "operator": lambda p: p.__imul__(0.5),
    "index": lambda p: p.data.__setitem__(0, 1),
    "average": lambda p: setattr(p, "data", 0.5 * p.data + 0.5 * p.data),
    "another's": lambda p: setattr(p, "data", next(Model("cpu").parameters()).data),
    "foreach": lambda p: torch._foreach_mul_([p.detach()], 0.5),
}


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_penalty_over_parameters_is_refused(device, penalty):
    model = Model("meta").to_empty(device=device)
    (0 * PENALTIES[penalty](model)).backward()
    with pytest.raises(UsageError, match="weight_decay"):
        (1e-6 * PENALTIES[penalty](model)).backward()


def test_a_compiled_penalty_is_refused_and_compiled_logging_is_not():
    model = Model("cpu")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(inputs, penalize):
        logged = sum(p.detach().norm() + p.data.norm() for p in model.parameters())
        return model(inputs) + (PENALTIES["squares"](model) if penalize else logged)

    step(model.inputs(), False).backward()
    with pytest.raises(UsageError, match="weight_decay"):
        step(model.inputs(), True).backward()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_parameters_is_refused(write):
    model = Model("cpu")
    with torch.no_grad(), pytest.raises(UsageError, match="dense_parameters"):
        WRITES[write](next(model.parameters()))
    model(model.inputs())


def test_an_operator_that_passes_the_handles_methods_by_is_refused_at_the_next_lookup():
    model = Model("cpu")
    average = copy.deepcopy(model).requires_grad_(False)
    with torch.no_grad():
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
    with pytest.raises(UsageError, match="state_dict"):
        average(model.inputs())


def test_averaged_model_is_refused_unless_the_tables_are_frozen():
    model = Model("cpu")
    with pytest.raises(UsageError, match="state_dict"):
        AveragedModel(model).update_parameters(model)
    model.bags.requires_grad_(False)
    averaged, inputs = AveragedModel(model), model.inputs()
    for _ in range(2):
        averaged.update_parameters(model)
    assert_near(averaged(inputs), model(inputs))
    model.bags.unfreeze("b")
    with pytest.raises(UsageError, match="state_dict"):
        averaged.update_parameters(model)


def test_a_handle_can_be_given_its_own_data_and_be_copied_in_inference_mode():
    model = Model("cpu")
    for parameter in model.parameters():
        parameter.data = parameter.data.float().contiguous()
    with torch.inference_mode():
        copied = copy.deepcopy(model.bags)
    assert_same_bits(weights_of(copied), weights_of(model.bags))


def test_a_scaler_can_unscale_in_a_compiled_function():
    model, scaler = Model("cpu"), torch.amp.GradScaler("cpu")
    optimizer, twin, inputs = optim.SGD(model, lr=0.1), copy.deepcopy(model), model.inputs()
    scaler.scale(model(inputs)).backward()
    twin(inputs).backward()
    torch.compile(lambda: scaler.unscale_(optimizer), backend="eager")()
    assert_near(*(one.bags.gradients()["b"].to_dense() for one in (model, twin)))


def test_parameters_can_be_logged():
    model, file = Model("cpu"), io.BytesIO()
    dense = optim.dense_parameters(model)
    assert_same_bits(*(sum(p.data.square().sum() for p in some) for some in (model.parameters(), dense)))
    values = [p.detach() for p in model.parameters()]
    assert all(value.cpu().numpy().shape == value.shape and repr(value) for value in values)
    torch.save(copy.deepcopy(values) + values, file)
    assert {type(value) for value in torch.load(io.BytesIO(file.getvalue()))} == {torch.Tensor}


@pytest.mark.parametrize("foreach", [False, True])
def test_torch_can_have_a_dense_optimizer_make_state_for_handles(foreach):
    model = Model("cpu")
    before = weights_of(model.bags)
    get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters(), foreach=foreach))
    model(model.inputs())
    assert_same_bits(weights_of(model.bags), before)
