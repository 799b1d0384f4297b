"""The processes that share a module's tables, and the ways in which they agree."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embank import errors
from embank.errors import ConfigError, UsageError

MAX_RANKS = 2**15

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Ranks:
    """Every method is collective.

    Attributes:
        group: Carries ids, rows and gradients, on the tables' device.
        host: The same ranks on the CPU. Sizes and errors travel here, so that the host never waits for a GPU.
    """

    def __init__(self, group: Any = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ConfigError("sharded tables need a process group: call torch.distributed.init_process_group() first")
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise ConfigError(f"group must be a process group that this rank is in, not {group!r}")
        self.rank, self.size = self.group.rank(), self.group.size()
        self.host = self.group if "cpu:" in dist.get_backend_config(self.group) else _on_host(self.group)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self.host)
        return values

    def swap(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Sends each rank its rows of `parts`, and returns those that each has sent here. All are on the CPU."""
        sent, sizes = [len(part) for part in parts], torch.empty(self.size, dtype=torch.int64, device="cpu")
        dist.all_to_all_single(sizes, sizes.new_tensor(sent), group=self.host)
        arrived = parts[0].new_empty(int(sizes.sum()), *parts[0].shape[1:])
        dist.all_to_all_single(arrived, torch.cat(list(parts)), sizes.tolist(), sent, self.host)
        return list(arrived.split(sizes.tolist()))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, along a new first axis. Reducing that gives all ranks the same bits."""
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return torch.stack(parts)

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
        kind = next((kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__), None)
        reports = self.gather(error and (kind, str(error) if kind else repr(error)))
        if error:
            raise error
        for rank, report in enumerate(reports):
            if report:
                raise getattr(errors, report[0] or UsageError.__name__)(f"on rank {rank}: {report[1]}")


def together(ranks: Ranks | None) -> contextlib.AbstractContextManager[None]:
    return ranks.together() if ranks else contextlib.nullcontext()


def _on_host(group: Any) -> Any:
    if group not in _host_groups:
        timeout = group._get_backend(torch.device("cuda")).options._timeout
        members = dist.get_process_group_ranks(group)
        _host_groups[group] = dist.new_group(members, timeout, "gloo", use_local_synchronization=True)
    return _host_groups[group]
