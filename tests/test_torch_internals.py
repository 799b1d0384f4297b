"""A canary for each private name of PyTorch's. One that fails says what a new release of torch has changed."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from embank._util import torch_internals as internals
from embank.tables.sharding import Part
from tests.support.reference import ROOT


def leaf():
    return torch.ones(2, requires_grad=True)


def during_backward(look, x=None, **options):
    """What `look` gives inside a backward pass."""
    seen, middle = [], (leaf() if x is None else x) * 2
    middle.register_hook(lambda _: seen.append(look()))
    middle.sum().backward(**options)
    return seen[0]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_every_name_has_a_canary():
    own = (ROOT / "tests/test_torch_internals.py").read_text()
    source = (ROOT / "src/embank/_util/torch_internals.py").read_text()
    names = [
        name
        for name in vars(internals)
        if f"\n{name}" in source or f"def {name}(" in source or f"as {name}\n" in source
    ]
    assert len(names) > 20 and not {name for name in names if f"internals.{name}" not in own} - {
        "P",
        "R",
        "dist",
        "_interceptors",
    }


def test_a_kept_post_hook_runs_and_only_other_hooks_count():
    x, seen = leaf(), []
    internals.keep_hook(x, lambda _: None)
    internals.keep_post_hook(x, lambda one: seen.append(one.grad.tolist()))
    x.sum().backward()
    assert seen == [[1, 1]] and not internals.has_hooks(x)
    for register in x.register_hook, x.register_post_accumulate_grad_hook:
        with register(print):
            assert internals.has_hooks(x)


def test_a_version_rises_with_a_change_through_any_alias():
    tensor = torch.zeros(2)
    before = internals.version_of(tensor.detach())
    tensor[0] = 1
    assert internals.version_of(tensor.detach()) == before + 1


def test_a_view_knows_its_base():
    tensor = torch.zeros(2)
    assert internals.base_of(tensor[:1]) is tensor and internals.base_of(tensor) is None


def test_shared_memory_is_counted():
    tensor, view = torch.zeros(2), torch.zeros(2)[:1]
    assert not internals.shares_memory(tensor) and not internals.shares_memory(view)
    other = tensor.detach()
    assert internals.shares_memory(tensor) and internals.shares_memory(other)


def test_every_kind_of_view_is_counted():
    tensor = torch.zeros(4).view(2, 2)
    for view_of in Tensor.detach, Tensor.numpy, torch.from_dlpack, lambda one: one[0], lambda one: leaf() * one:
        assert internals.is_unshared(tensor)
        view = view_of(tensor)
        assert not internals.is_unshared(tensor)
        del view


def test_a_conversion_reads_gradients_in_its_own_frame():
    class Asking(nn.Parameter):
        grad = property(lambda _: asked.append(internals.is_called_by_conversion()))

    asked, module = [], nn.ParameterList([Asking(torch.ones(1))])
    module.float(), module.zero_grad()
    assert (asked[0], asked[-1]) == (True, False)


def test_a_wrapper_subclass_has_a_shape_and_gets_the_operators():
    class Wrapper(Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.full((1,), float(func is torch.ops.aten.neg.default))

    wrapper = internals.make_wrapper_subclass(Wrapper, (2**40, 4), dtype=torch.float16)
    assert wrapper.shape == (2**40, 4) and type(-wrapper) is Tensor and (-wrapper).item() == 1


def test_trees_are_walked():
    tree = {"a": [torch.ones(1), 2]}
    assert internals.tree_leaves(internals.tree_map_only(Tensor, int, tree)) == [1, 2]


class Spy(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


def test_subclasses_can_be_turned_off():
    spy = Spy(torch.ones(1))
    with internals.subclasses_off():
        assert spy.requires_grad
    with pytest.raises(LookupError):
        assert spy.requires_grad


def test_dispatch_modes_can_be_turned_off():
    real = torch.ones(1)
    with torch._subclasses.FakeTensorMode(), internals.modes_off():
        real.zero_()
    assert real.tolist() == [0]


def test_a_function_can_be_run_while_tracing_and_not_again():
    numbers = iter(range(1, 9))
    number = internals.traced_as_constant(lambda: next(numbers))
    compiled = torch.compile(lambda x: x * number() + number(), fullgraph=True, backend="eager")
    assert [int(compiled(torch.tensor(10))) for _ in range(2)] == [12, 12]


def test_the_inputs_of_every_backward_pass_can_be_intercepted(monkeypatch):
    def around(run, inputs, accumulates):
        seen.append((inputs[0] is x, accumulates))
        return run(inputs)

    x, seen = leaf(), []
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    assert not internals.is_backward_intercepted()
    internals.intercept_backward_inputs(around)
    (x * 2).sum().backward()
    (x * 2).sum().backward(inputs=x)
    assert torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3] and x.grad.tolist() == [4, 4]
    assert seen == [(True, True), (True, False)] and internals.is_backward_intercepted()


def test_a_parameter_can_change_its_class_in_place():
    class Special(nn.Parameter):
        grad = property(lambda self: "computed")

    (parameter := nn.Parameter(torch.ones(1))).__class__ = Special
    assert (parameter * 2).grad_fn.next_functions[0][0].variable.grad == "computed"


def test_contents_are_swapped_across_devices():
    parameter = nn.Parameter(torch.ones(1, device="meta"))
    internals.swap_contents(parameter, nn.Parameter(torch.full((1,), 3.0)))
    assert parameter.item() == 3 and parameter.requires_grad


def test_grad_scaler_unscales_with_the_operator_that_we_intercept():
    class GradientSpy(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    calls, parameter, scaler = [], nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    parameter.grad = torch.ones(1).as_subclass(GradientSpy)
    scaler.unscale_(torch.optim.SGD([parameter]))
    assert internals.unscale_and_check in calls


def test_grad_scaler_leaves_skipping_to_an_optimizer_that_asks():
    class Asking(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            return self.found_inf.item(), self.grad_scale.item()

    parameter, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(parameter.sum() * torch.inf).backward()
    optimizer = Asking([parameter])
    optimizer._step_supports_amp_scaling = True
    assert scaler.step(optimizer) == (1, 4)


def test_the_running_pass_can_be_asked():
    assert (
        internals.current_pass()
        == -1
        < during_backward(internals.current_pass)
        < during_backward(internals.current_pass)
    )
    assert internals.current_node() is None and during_backward(internals.current_node).name() == "MulBackward0"
    assert [during_backward(internals.retains_graph, retain_graph=keep) for keep in (True, False)] == [True, False]
    x = leaf()
    assert during_backward(internals.is_full_backward) and not during_backward(
        internals.is_full_backward, x, inputs=[x]
    )


def test_a_pass_knows_which_leaves_it_accumulates_into():
    x, y = leaf(), leaf()
    product, seen = x * y, []
    product.register_hook(lambda _: seen.extend(internals.will_execute(n) for n, _ in product.grad_fn.next_functions))
    product.sum().backward(inputs=[y])
    assert seen == [False, True]


def test_a_callback_runs_after_all_gradients():
    x, seen = leaf(), []
    during_backward(lambda: internals.after_backward(lambda: seen.append(x.grad.tolist())), x)
    assert seen == [[2, 2]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_exactly_one_run_under_activation_checkpointing_has_gradients_and_is_no_repeat(reentrant):
    runs = []

    def run(x):
        runs.append(torch.is_grad_enabled() and not internals.is_recomputing())
        return x.sin()

    checkpoint(run, leaf(), use_reentrant=reentrant).sum().backward()
    assert len(runs) == 2 and sum(runs) == 1


def test_only_the_first_run_of_a_reentrant_checkpoint_that_will_be_repeated_is_found():
    runs = []

    def run(x):
        runs.append((internals.is_in_reentrant_checkpoint(), internals.is_recomputing()))
        return x.sin()

    checkpoint(run, leaf(), use_reentrant=True).sum().backward()
    for context in torch.no_grad, torch.inference_mode:
        with context():
            run(leaf()), checkpoint(run, leaf(), use_reentrant=True)
    assert runs == [(True, False), (False, True)] + [(False, False)] * 4


def test_the_compiler_stays_out_of_an_eager_function():
    inside = internals.eager(torch.compiler.is_compiling)
    assert torch.compile(lambda x: x + inside(), backend="eager")(torch.zeros(1)).item() == 0


def test_no_trace_starts_at_an_untraced_function():
    def compiled_calls(inner):
        outer = torch.compiler.disable(lambda x: inner(x), recursive=False)
        return torch.compile(lambda x: outer(x), backend="eager")(torch.zeros(1)).item()

    assert compiled_calls(lambda x: x + torch.compiler.is_compiling()) == 1
    torch.compiler.reset()
    assert compiled_calls(internals.untraced(lambda x: x + torch.compiler.is_compiling())) == 0


def test_export_is_told_from_compile_and_takes_a_constant_result():
    class Helper:
        @internals.constant_result
        def untraceable(self):
            return len(subprocess.list2cmdline(["ab"]) + sys._getframe().f_code.co_name[:0])

    class Module(nn.Module):
        helper = Helper()

        def forward(self, x):
            return x + internals.is_exporting() * self.helper.untraceable()

    x = torch.zeros(1)
    assert torch.compile(Module(), backend="eager", fullgraph=True)(x).item() == 0
    assert [torch.export.export(Module(), (x,), strict=s).module()(x).item() for s in (False, True)] == [2, 2]


def test_load_hooks_are_found():
    module, optimizer = nn.Linear(1, 1), torch.optim.SGD([leaf()])
    module.register_load_state_dict_pre_hook(print)
    optimizer.register_load_state_dict_pre_hook(min)
    optimizer.register_load_state_dict_post_hook(max)
    assert [hook.hook for hook in internals.load_pre_hooks(module)] == [print]
    assert [list(hooks) for hooks in internals.optimizer_load_hooks(optimizer)] == [[min], [max]]


def test_the_plain_state_dict_is_the_usual_one():
    optimizer = torch.optim.SGD([leaf()], lr=0.5)
    assert internals.plain_state_dict(optimizer) == optimizer.state_dict()


def test_an_unhooked_step_runs_no_hook_but_can_tell_that_there_is_one():
    class Bare(torch.optim.Optimizer):
        @internals.unhooked
        def step(self):
            return "bare"

    optimizer = Bare([leaf()], {})
    own = next(count for count in range(9) if not internals.is_step_observed(optimizer, count))
    with torch.profiler.profile():
        assert internals.is_step_observed(optimizer, own)
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    assert internals.is_step_observed(optimizer, own) and optimizer.step() == "bare"


def test_ddp_shows_itself_and_its_parameters(one_rank):
    module, seen = nn.Linear(1, 1), []
    module.register_forward_hook(lambda *_: seen.append(internals.running_ddp()))
    (ddp := DistributedDataParallel(module))(torch.ones(1))
    assert seen == [ddp] and internals.running_ddp() is None
    assert list(map(id, internals.ddp_parameters(ddp))) == list(map(id, module.parameters()))


def test_wrappers_show_when_they_are_built_and_when_they_sync(one_rank):
    def on_submodule(root, name, inner):
        if internals.is_wrapping(root, name):
            seen.append(
                isinstance(root, DistributedDataParallel) and internals.hide_from_ddp(root, inner, [inner.bias])
            )

    seen = []
    with nn.modules.module.register_module_module_registration_hook(on_submodule):
        ddp = DistributedDataParallel(nn.Linear(1, 1))
        fsdp = FullyShardedDataParallel(nn.Linear(1, 1), device_id=torch.device("cpu"))
    assert seen == [True, False] and len(ddp._build_params_for_reducer()[0]) == 1 and not internals.is_joining(ddp)
    for wrapper in ddp, fsdp:
        assert internals.data_parallel_groups(wrapper) == [dist.group.WORLD] and internals.syncs_gradients(wrapper)
        with wrapper.no_sync():
            assert not internals.syncs_gradients(wrapper)
    assert len(list(internals.tensors_in({"a": [leaf(), 1], "b": leaf()}))) == 2


def test_a_gloo_group_works(one_rank):
    group = internals.new_gloo_group(dist.group.WORLD, "canary")
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor.item() == 1 and dist.get_process_group_ranks(group) == [0] and group is not dist.group.WORLD


def test_state_dict_keys_are_followed_through_fqn_modifiers():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.ModuleDict({"table": nn.Linear(1, 1, bias=False)})

        def _fqn_modifiers(self):
            return {"table": "hidden"}

        def state_dict(self):
            return self.hidden.state_dict()

    assert list(get_model_state_dict(Module())) == ["table.weight"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_ask_a_tensor_for_its_chunks(tmp_path):
    dcp.save({"t": Part(torch.arange(4.0), (4,), torch.float32, 0, True)}, checkpoint_id=tmp_path)
    dcp.load(state := {"t": Part(torch.zeros(2), (4,), torch.float32, 2, True)}, checkpoint_id=tmp_path)
    assert state["t"].local.tolist() == [2, 3]


def test_a_kept_hook_outlasts_freezing_and_a_swap():
    tensor, seen = torch.ones(2), []
    internals.keep_hook(tensor, seen.append)
    internals.swap_contents(tensor, torch.ones(3))
    internals.keep_hook(tensor, seen.append)
    tensor.requires_grad_().sum().backward()
    assert len(seen) == 1


def test_fsdp_shows_its_modules_and_asks_each_for_its_parameters(one_rank):
    class Module(nn.Linear):
        def named_parameters(self, *args, **options):
            asked.append(internals.is_called_by("torch.distributed.fsdp"))
            return super().named_parameters(*args, **options)

    asked = []
    module = fully_shard(Module(1, 1), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    assert any(asked) and module in internals.fully_sharded_modules()
    assert internals.data_parallel_groups(module) == [dist.group.WORLD] and internals.syncs_gradients(module)
    assert len(list(internals.fsdp_parameter_groups(module))) == 1
    module.set_requires_gradient_sync(False)
    assert not internals.syncs_gradients(module)
    assert internals.default_store().compare_set("canary", "", "first") == b"first"
