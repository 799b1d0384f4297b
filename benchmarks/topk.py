"""`topk` against a chunked matrix product in torch, at the fastest of several chunk sizes. Times are in ms.

python -m benchmarks.topk [--quick] [--device cuda]
"""

import argparse
from functools import partial

import torch

import embank
from benchmarks.timing import print_header, print_row, race
from embank import EmbeddingBags, Table

DIM = 64
CASES = [(1, 10), (32, 100), (256, 10), (256, 100)]  # queries and k


def chunked_matmul(chunk_of, rows, queries, k, size):
    found = []
    for start in range(0, rows, size):
        scores, ids = (queries @ chunk_of(slice(start, start + size)).T).topk(min(k, rows - start))
        found.append((scores, ids + start))
    scores, ids = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    scores, places = scores.topk(k)
    return scores, ids.gather(1, places)


def tables(rows, device):
    """Modules by name, each with what gives torch a chunk of the same rows as floats."""
    plain = EmbeddingBags([Table("t", rows, DIM, init=embank.init.Normal())], device=device, seed=0)
    weight = plain.read("t", torch.arange(rows))
    yield "fp32", plain, weight.__getitem__
    dynamic = EmbeddingBags([Table("t", 2 * rows, DIM, ids=embank.ids.Dynamic())], device=device)
    dynamic.write("t", torch.arange(rows), weight)
    yield "fp32, Dynamic", dynamic, weight.__getitem__
    served = embank.quantize(plain, "int8")
    stored = served.stored()["t"].rows
    codes, (scale, bias) = (
        stored[:, 4:].contiguous(),
        stored[:, :4].contiguous().view(torch.float16).float().T[..., None],
    )
    yield "int8", served, lambda span: codes[span].float().mul_(scale[span]).add_(bias[span])


def finished(call):
    return call()[0].cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    rows, rounds = (20_000, 1) if options.quick else (1_000_000, 2)
    print(f"{rows:,} rows of dim {DIM}, on {options.device} with {torch.get_num_threads()} threads")
    print_header("Table", "Queries", "k", "embank", "torch", "Its chunk", "Speed-up")
    for name, bags, chunk_of in tables(rows, options.device):
        for count, k in CASES if name == "fp32" else CASES[:2]:
            queries = torch.randn(count, DIM, device=options.device)
            calls = {size: partial(chunked_matmul, chunk_of, rows, queries, k, size) for size in (2**14, 2**16, 2**18)}
            calls["embank"] = partial(bags.topk, "t", queries, k)
            (scores, ids), expected = calls["embank"](), calls[2**16]()[0]
            torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
            again = (bags.read("t", ids.flatten()).view(count, k, DIM) * queries[:, None]).sum(2)
            torch.testing.assert_close(again, expected, rtol=1e-4, atol=1e-4)
            times = race(
                {key: partial(finished, call) for key, call in calls.items()}, rounds, 0.1 * (rounds - 1) + 1e-3
            )
            ours, size = times.pop("embank"), min(times, key=lambda size: times[size].median)
            print_row(name, count, k, ours, times[size], f"{size:,}", f"{times[size].median / ours.median:.2f}x")


if __name__ == "__main__":
    main()
