"""Interleaved timing, so that a noisy moment hits every contender alike."""

import time
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch


@dataclass
class Timing:
    """The median in seconds, and half the interquartile range as a share of it."""

    median: float
    spread: float

    @classmethod
    def of(cls, seconds):
        low, middle, high = np.percentile(seconds, [25, 50, 75])
        return cls(middle, (high - low) / 2 / middle)

    def __str__(self):
        return f"{self.median * 1e3:.3g} ±{self.spread:.0%}"


def race(contenders, rounds=7, turn=0.1):
    """Times named calls, which take turns of `turn` seconds. A turn's first call only warms the caches."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            end, deadline = 0, time.perf_counter() + turn
            while end < deadline:
                start = time.perf_counter()
                call()
                times[name].append((end := time.perf_counter()) - start)
    return {name: Timing.of(taken) for name, taken in times.items()}


def touch_memory(gibibytes):
    """In a virtual machine, memory that has long been free is slow to touch. This leaves some that is not."""
    np.ones(int(gibibytes * 2**30), np.uint8)


def looker(forward, inputs):
    inputs = cycle(inputs)
    return lambda: forward(next(inputs))


def stepper(forward, optimizer, inputs, gradients):
    """A whole training step on each of `inputs` in turn. Without an optimizer, `backward` does the update."""
    cases = cycle(zip(inputs, gradients, strict=True))

    def step():
        batch, gradient = next(cases)
        forward(batch).backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def output_gradients(bags, batches):
    """A gradient for each output. They share memory, as they would when a dense model makes them in turn."""
    shapes = [bags(batch).shape for batch in batches]
    return views(torch.randn(max(shape.numel() for shape in shapes), device=bags.device), shapes)


def views(memory, shapes):
    # Each gets a storage object of its own: a gradient that is seen to be shared would be copied.
    return [torch.from_dlpack(memory[: shape.numel()].view(shape)) for shape in shapes]


def geometric_mean(ratios):
    return float(np.exp(np.log(ratios).mean()))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
