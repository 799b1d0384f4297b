"""The time from import to the end of the first step, and the memory that training takes beyond the tables."""

import os
import subprocess
import sys
import tempfile

from benchmarks.timing import print_header, print_row

FIRST_STEP = """
import sys, time, torch, embank
start, dims = time.perf_counter(), list(map(int, sys.argv[1].split(",")))
bags = embank.EmbeddingBags([embank.Table(f"t{n}", 10_000, dim) for n, dim in enumerate(dims)])
optimizer = embank.optim.RowwiseAdagrad(bags)
bags(embank.Batch(torch.arange(len(dims)), torch.arange(len(dims) + 1))).sum().backward()
optimizer.step()
print(f"{time.perf_counter() - start:.2f}")
"""
MEMORY = """
import sys, torch, embank
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024
def train(rows, samples):
    bags = embank.EmbeddingBags([embank.Table(f"t{n}", rows, 64) for n in range(8)])
    optimizer = embank.optim.RowwiseAdagrad(bags)
    for _ in range(50):
        batch = embank.Batch(torch.randint(rows, (160 * samples,)), torch.arange(0, 160 * samples + 1, 20))
        bags(batch).backward(torch.ones(samples, 512))
        optimizer.step()
train(10, 1)
before, (rows, samples) = megabytes("VmRSS"), map(int, sys.argv[1].split(","))
train(rows, samples)
print(f"{megabytes('VmHWM') - before - 8 * rows * 65 * 4 / 2**20:.0f}")
"""


def run(code, argument, cache):
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
    return subprocess.check_output([sys.executable, "-c", code, argument], env=environment, text=True).strip()


def main():
    print_header("dims", "nothing compiled, s", "afterwards, s")
    for dims in ("64", "4,16,32,48,128,256", "1,3,10,130,4097"):
        with tempfile.TemporaryDirectory() as cache:
            print_row(dims, run(FIRST_STEP, dims, cache), run(FIRST_STEP, dims, cache))
    print_header("rows in each of 8 tables", "ids per batch", "MiB beyond tables and state")
    for rows, samples in ((100_000, 2048), (2_000_000, 2048), (2_000_000, 8192)):
        print_row(f"{rows:,}", f"{160 * samples:,}", run(MEMORY, f"{rows},{samples}", ""))


if __name__ == "__main__":
    main()
