"""`Communicator`: the collective calls of the ranks that share a module's tables."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embank import errors
from embank._util.torch_internals import new_gloo_group
from embank.errors import ConfigError, UsageError

MAX_RANKS = 2**15

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_started: list[Any] = []  # calls on those groups that may still be under way


class Communicator:
    """A process group, with the calls that embank makes on it. Every method is collective.

    Attributes:
        host: The ranks of `group`, in a group of embank's own for all that is on the CPU. So sizes and errors never
            wait for a GPU, and calls need no order with those of DistributedDataParallel.
    """

    def __init__(self, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ConfigError("sharded tables need a process group: call torch.distributed.init_process_group() first")
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that this rank is in, not {group!r}")
        self.rank, self.size = self.group.rank(), self.group.size()
        self.host = _on_host(self.group)

    def all_to_all(
        self, received: Tensor, sent: Tensor, arriving: Any = None, leaving: Any = None, async_op: bool = False
    ) -> Any:
        """`all_to_all_single` on the group for the tensors' device. `arriving` and `leaving` are its split sizes."""
        work = dist.all_to_all_single(received, sent, arriving, leaving, self._group_for(sent), async_op=async_op)
        if async_op and sent.is_cpu:
            _started[:] = [*(earlier for earlier in _started if not earlier.is_completed()), work]
        return work

    def first(self, value: Any) -> Any:
        """The first rank's Python value."""
        dist.broadcast_object_list(values := [value], group=self.host, group_src=0)
        return values[0]

    def any(self, flag: bool) -> bool:
        dist.all_reduce(found := torch.tensor(flag, device="cpu"), dist.ReduceOp.MAX, self.host)
        return bool(found)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self.host)
        return values

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, along a new first axis. Reducing that gives all ranks the same bits."""
        return torch.stack(self.each(tensor))

    def each(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's `tensor`. All have one shape."""
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor.contiguous(), self._group_for(tensor))
        return parts

    def add_up(self, tensor: Tensor) -> None:
        """Replaces `tensor` by the sum of every rank's."""
        dist.all_reduce(tensor, group=self._group_for(tensor))

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with the first rank's."""
        dist.broadcast(tensor, group=self._group_for(tensor), group_src=0)

    def _group_for(self, tensor: Tensor) -> Any:
        return self.host if tensor.is_cpu else self.group

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A context, without collectives in it, that raises on all ranks if it raises on any."""
        try:
            yield
        except Exception as error:
            self.raise_any(error)
        self.raise_any(None)

    def raise_any(self, error: Exception | None) -> None:
        """Raises this rank's `error`, or else a copy of the lowest rank's."""
        if not self.any(error is not None):
            return
        kind = next((kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__), None)
        reports = self.gather(None if error is None else (kind, str(error) if kind else repr(error)))
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report:
                raise getattr(errors, report[0] or UsageError.__name__)(f"on rank {rank}: {report[1]}")


def together(ranks: Communicator | None) -> contextlib.AbstractContextManager[None]:
    return ranks.together() if ranks else contextlib.nullcontext()


def _on_host(group: Any) -> Any:
    if group not in _host_groups:
        with _patient_threads():
            host = new_gloo_group(group, f"embank-{group.group_name}")
        _host_groups[group] = host
        atexit.unregister(_let_threads_finish)
        atexit.register(_let_threads_finish)
    return _host_groups[group]


def _let_threads_finish() -> None:
    """A gloo thread that lets go of a tensor while Python shuts down aborts the process, as after a last prefetch."""
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline and not all(work.is_completed() for work in _started):
        time.sleep(0.01)
    time.sleep(0.05)


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start in this context do not take a core from another when they wake.

    Gloo's socket thread spins on a lock. If it has just displaced the holder, that wastes a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Linux only
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
