"""The processes that train one model: those that torchrun has started, or else this one alone."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from embank.engine.ranks import Ranks, together


@dataclass(frozen=True)
class Team:
    """Its methods are collective."""

    ranks: Ranks | None = None

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks else 0

    @property
    def size(self) -> int:
        return self.ranks.size if self.ranks else 1

    def sum(self, values: Tensor) -> Tensor:
        """In place, on the CPU. For flags, it gives whether any rank has them."""
        if self.ranks:
            dist.all_reduce(
                values, dist.ReduceOp.MAX if values.dtype is torch.bool else dist.ReduceOp.SUM, self.ranks.host
            )
        return values

    def totals(self, *numbers: float) -> list[float]:
        return self.sum(torch.tensor(numbers, dtype=torch.float64)).tolist() if self.ranks else list(numbers)

    def together(self) -> AbstractContextManager[None]:
        return together(self.ranks)


def local_rank() -> int:
    """Among the team's processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _was_launched() else 0


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if not _was_launched():
        yield Team()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _stdout_to_stderr():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        team = Team(Ranks())
    yield team
    dist.destroy_process_group()  # not after an error: it would wait for calls that the others never join


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The gloo of torch 2.10 prints as it connects, which would spoil `--json`."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _was_launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched() and os.environ.get("WORLD_SIZE") != "1"
