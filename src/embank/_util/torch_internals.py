"""Every private name of PyTorch's that embank uses. tests/test_torch_internals.py has a canary for each.

A few are hooks that torch looks for on our own classes, so those classes must spell them: `_apply`,
`_save_to_state_dict`, `_load_from_state_dict` and `_fqn_modifiers` on modules, `_step_supports_amp_scaling` on
optimizers, and `_grad`, `_fsdp_flattened`, `__create_write_items__` and its kin on tensors.
"""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from embank._util.threads import uninterrupted

P = ParamSpec("P")
R = TypeVar("R")

# Tensors

version_of: Callable[[Tensor], int] = attrgetter("_version")  # rises with each change in place
base_of: Callable[[Tensor], Any] = attrgetter("_base")  # the tensor that it is a view of, or None
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl  # a value for `__torch_function__`
subclasses_off = torch._C.DisableTorchFunctionSubclass  # a context in which tensor subclasses act as plain tensors
modes_off = torch._C._DisableTorchDispatch  # a context in which operators really run, even while torch traces
swap_contents = torch._C._swap_tensor_impl  # torch.utils.swap_tensors refuses a tensor that torch.compile has seen
unscale_and_check = torch._amp_foreach_non_finite_check_and_unscale_  # the operator that GradScaler calls


def shares_memory(tensor: Tensor) -> bool:
    """Whether any tensor other than this one and its base uses its storage."""
    own = 2 + (tensor._base is not None)  # the tensor, its base, and the storage object below
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > own


def is_unshared(tensor: Tensor) -> bool:
    """Whether its memory can be reached only through this Python object, and by no view, array, graph or DLPack."""
    return tensor._use_count() == 1 and not shares_memory(tensor)  # type: ignore[attr-defined]


def keep_hook(leaf: Tensor, hook: Callable[[Any], None]) -> None:
    """`register_hook`, but also for a frozen leaf or after `swap_contents`. A second call replaces the first."""
    leaf._backward_hooks = hooks = leaf._backward_hooks or OrderedDict()
    hooks[-1] = hook


def keep_post_hook(leaf: Tensor, hook: Callable[[Any], None]) -> None:
    """The same for `register_post_accumulate_grad_hook`."""
    leaf._post_accumulate_grad_hooks = hooks = leaf._post_accumulate_grad_hooks or OrderedDict()
    hooks[-1] = hook


def has_hooks(leaf: Tensor) -> bool:
    """Whether it has a hook of either kind, other than those that were kept."""
    return any(key != -1 for hooks in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) for key in hooks or ())


# The running backward pass

current_pass = torch._C._current_graph_task_id  # a number of its own, or -1 outside one
current_node = torch._C._current_autograd_node
will_execute = torch._C._will_engine_execute_node
is_full_backward = torch.autograd._is_checkpoint_valid  # false if the pass was given `inputs`
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback


_interceptors: list[Any] = []


def intercept_backward_inputs(around: Callable[[Callable[[Any], Any], tuple[Any, ...], bool], Any]) -> None:
    """Sends each backward pass that has `inputs` through `around(run, inputs, accumulates)`, which calls `run(inputs)`.

    `__torch_function__` will not do: torch offers it the inputs only from 2.13, and never if the loss is a subclass.
    """
    run_backward = torch.autograd._engine_run_backward

    @untraced
    @uninterrupted  # as a whole, since several modules may step in it
    @untraced
    def intercepted(*args: Any, **options: Any) -> Any:
        if len(args) < 5 or not args[4]:
            return run_backward(*args, **options)
        return around(partial(with_inputs, args, options), args[4], options["accumulate_grad"])

    @untraced
    def with_inputs(args: tuple[Any, ...], options: dict[str, Any], inputs: Any) -> Any:
        return run_backward(*args[:4], inputs, *args[5:], **options)

    torch.autograd._engine_run_backward = intercepted
    _interceptors.append(intercepted)


def is_backward_intercepted() -> bool:
    """False if other code has since put its own function there, which may pass ours by."""
    return torch.autograd._engine_run_backward in _interceptors


def is_recomputing() -> bool:
    """Whether activation checkpointing is repeating a run that had gradients on, or that the next function has seen."""
    node = current_node()  # only the reentrant kind has a node of its own
    return node is not None and ("Checkpoint" not in node.name() or hasattr(node, "embank_has_seen"))


def is_in_reentrant_checkpoint() -> bool:
    """Whether reentrant activation checkpointing is running without gradients now, to run again with them later."""
    if torch._C._is_fwd_grad_enabled():  # a Function turns this off for its `forward`, and `no_grad` does not
        return False
    frame: Any = None if torch.is_inference_mode_enabled() else inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "forward":
            ctx = frame.f_locals.get("ctx") if "ctx" in frame.f_code.co_varnames else None
            # A Function that was called under `no_grad` has no edges, and will not run again.
            if isinstance(ctx, BackwardCFunction) and "Checkpoint" in type(ctx).__name__ and ctx.next_functions:
                ctx.embank_has_seen = True  # type: ignore[attr-defined]
                return True
        frame = frame.f_back
    return False


# The compiler


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Like `torch.compiler.disable`, but without the second that it takes to import the compiler."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def traced_as_constant(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps the compiler from starting a trace at `function`, when a compiled one calls it after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def constant_result(function: Callable[P, R]) -> Callable[P, R]:
    """Like `torch.compiler.assume_constant_result`, likewise without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # torch 2.11 traces the public is_exporting() as always true


def is_called_by(package: str, frames: int = 1) -> bool:
    """Whether any of the `frames` calls that led to the caller is in a module whose name starts with `package`."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    for _ in range(frames):
        if (frame := frame and frame.f_back) and frame.f_globals.get("__name__", "").startswith(package):
            return True
    return False


# Modules and optimizers


def is_called_by_conversion() -> bool:
    """Whether the caller was called by the loop that converts a module's parameters, as in `to` and `half`."""
    frame: Any = inspect.currentframe()
    return getattr(frame.f_back.f_back, "f_code", None) is nn.Module._apply.__code__


def load_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._load_state_dict_pre_hooks.values()


def optimizer_load_hooks(optimizer: Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """The hooks to run before and after `load_state_dict`."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return before.values(), after.values()


def plain_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """`Optimizer.state_dict` without the wrapper that imports the compiler."""
    return Optimizer.state_dict.__wrapped__(optimizer)  # type: ignore[attr-defined]


def is_step_observed(optimizer: Optimizer, own_hooks: int) -> bool:
    """Whether a profiler waits for the optimizer's steps, or any hook besides `own_hooks` global ones."""
    hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
    hooks += len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return hooks > own_hooks or torch.autograd._profiler_enabled()


def unhooked(step: Callable[P, R]) -> Callable[P, R]:
    """Keeps torch from wrapping an optimizer's `step` in the code that runs hooks and marks the profile."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


# Several processes


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return DistributedDataParallel._active_ddp_module


def ddp_parameters(ddp: Any) -> list[nn.Parameter]:
    """The parameters whose gradients it reduces."""
    return ddp._module_parameters


tensors_in = _find_tensors  # of a wrapper's output


def is_wrapping(module: nn.Module, name: str) -> bool:
    """Whether a submodule of this name is the model of a DistributedDataParallel or a FullyShardedDataParallel."""
    return name == ("module" if isinstance(module, DistributedDataParallel) else "_fsdp_wrapped_module")


def hide_from_ddp(ddp: Any, model: nn.Module, hidden: Iterable[nn.Parameter]) -> bool:
    """Has a DDP that is being built around `model` ignore some parameters. Returns whether any is left to reduce."""
    known = set(map(id, hidden))
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in known:
            ddp.parameters_to_ignore |= {path, path if "." in path else f".{path}"}  # it spells the root's both ways
    own = (
        (f"{path}.{name}", parameter)
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    )
    return any(parameter.requires_grad and name not in ddp.parameters_to_ignore for name, parameter in own)


def is_joining(wrapper: nn.Module) -> bool:
    """Whether it is a DDP inside `Join`."""
    return isinstance(wrapper, DistributedDataParallel) and wrapper._join_config.enable


def fully_sharded_modules() -> list[nn.Module]:
    """Each module of `fully_shard`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def fsdp_parameter_groups(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule):
            state = module._get_fsdp_state()  # older releases of torch have one group at most
            yield from filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def data_parallel_groups(wrapper: Any) -> list[Any]:
    """The process groups over which a DDP, or a module of either FSDP, averages gradients, one after another."""
    if "process_group" in vars(wrapper):
        return [group for group in (wrapper.process_group, vars(wrapper).get("_inter_node_pg")) if group is not None]
    group = next(fsdp_parameter_groups(wrapper), None)
    return group.mesh_info.mesh.get_all_groups() if group else []


def syncs_gradients(wrapper: Any) -> bool:
    """False inside its `no_sync`, or after `set_requires_gradient_sync(False)`."""
    if isinstance(wrapper, DistributedDataParallel):
        return wrapper.require_backward_grad_sync
    if "_sync_gradients" in vars(wrapper):
        return wrapper._sync_gradients
    return any(group.reduce_grads for group in fsdp_parameter_groups(wrapper))


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def new_gloo_group(group: Any, name: str) -> Any:
    """A gloo group with the ranks and the timeout of `group`. Only those ranks call this.

    `new_group` would hang: it needs the ranks outside too, or else that all have made equally many groups.
    """
    c10d: Any = dist.distributed_c10d
    members = dist.get_process_group_ranks(group)
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    timeout = options._timeout if options else dist.default_pg_timeout
    new, _ = c10d._new_process_group_helper(
        len(members), group.rank(), members, "gloo", default_store(), name, timeout=timeout
    )
    c10d._world.pg_group_ranks[new] = {member: rank for rank, member in enumerate(members)}
    return new
