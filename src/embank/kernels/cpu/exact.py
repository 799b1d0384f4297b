"""A sum that does not depend on the order of its terms, as the order of rows depends on the thread count."""

import numpy as np

from embank.kernels.cpu.raw import address, pointer
from embank.kernels.cpu.simd import clear, new_row


def sum_exactly(values: int, starts: int, count: int, totals: int) -> int:
    """Sums `count` stretches of float32. Those that share an exponent add up exactly in float64."""
    memory = new_row(1024)
    bins, bounds = pointer(address(memory), np.float64), pointer(starts, np.int64)
    bits, floats = pointer(values, np.uint32), pointer(values, np.float32)
    for stretch in range(count):
        clear(memory)
        for at in range(bounds[stretch], bounds[stretch + 1]):
            if bits[at]:
                bins[np.int64(bits[at]) >> 23] += floats[at]
        total = 0.0
        for exponent in range(512):
            total += bins[exponent]
        pointer(totals, np.float64)[stretch] = total
    return 0
