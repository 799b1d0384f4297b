"""Faults that kernels find, reported without the host ever waiting for them."""

import torch
import triton
import triton.language as tl

from embank.kernels.arrays import Fault, Problem

# Word 0 of the status withholds all steps, and word 1 says that some lookup has met a bad id.
# After the first four, each problem has four: claimed, feature, position and value.
SAW_BAD_ID = tl.constexpr(1)
_WORDS = tl.constexpr(4)
_CAUSES_FIRST = (Problem.OFFSET, Problem.ID_COUNT, Problem.ID, Problem.INVERSE)


class Faults:
    def __init__(self, device: torch.device) -> None:
        self.status = torch.zeros(1 + len(Problem), _WORDS.value, dtype=torch.int64, device=device)
        # Kernels write this word of host memory directly, so checking it costs one read, even after a graph replay.
        self.alarm = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._alarm = self.alarm.numpy()

    def take(self, wait: bool) -> Fault | None:
        if not (wait or self._alarm[0]) or (self.status.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        self._wait()
        if not self._alarm[0]:
            return None
        status = self.status.tolist()
        self.status.zero_()
        self._wait()
        self._alarm[0] = 0
        return next((Fault(problem, *status[problem][1:]) for problem in _CAUSES_FIRST if status[problem][0]), None)

    def _wait(self) -> None:
        if self.status.is_cuda:
            torch.cuda.synchronize(self.status.device)


@triton.jit
def report(
    status: tl.tensor,
    alarm: tl.tensor,
    PROBLEM: tl.constexpr,
    bad: tl.tensor,
    feature: tl.tensor,
    position: tl.tensor,
    value: tl.tensor,
) -> None:
    """Records the first of a block's `bad` lanes, unless this problem is already on record."""
    lane = tl.arange(0, bad.shape[0])
    first = tl.min(tl.where(bad, lane, bad.shape[0]))
    if first < bad.shape[0]:
        slot = status + PROBLEM * _WORDS
        if tl.atomic_xchg(slot, 1) == 0:
            tl.store(slot + 1 + 0 * lane, feature, lane == first)
            tl.store(slot + 2 + 0 * lane, position, lane == first)
            tl.store(slot + 3 + 0 * lane, value, lane == first)
        tl.store(status, 1)
        tl.store(alarm, 1)
