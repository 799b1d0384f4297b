"""Every optimizer's whole step beside torch's sparse equivalent, and the cost of accumulating micro-batches."""

from dataclasses import replace

import torch

from benchmarks.timing import geometric_mean, output_gradients, print_header, print_row, race, stepper, views
from benchmarks.workloads import CPU_SHAPES, TorchTables, per_table
from embank import Batch, optim

# torch has three sparse optimizers. Each of ours meets the one with as much state per element, or less.
EQUIVALENTS = {
    torch.optim.SGD: [optim.SGD, optim.Lars],
    torch.optim.Adagrad: [optim.Adagrad, optim.RowwiseAdagrad, optim.Ftrl],
    torch.optim.SparseAdam: [optim.Adam, optim.AdamW, optim.RowwiseAdam, optim.Lamb, optim.RowwiseLamb],
}


def speed_ups(shape, bags, batches, gradients):
    peer, parts = TorchTables(shape, bags, torch.float32), [per_table(batch, shape.tables) for batch in batches]
    torch.testing.assert_close(peer(parts[0]), bags(batches[0]))
    for peer_kind, kinds in EQUIVALENTS.items():
        theirs = warm(stepper(peer, peer_kind(peer.parameters(), lr=1e-4), parts, gradients))
        for kind in kinds:
            ours = warm(stepper(bags, kind(bags, lr=1e-4), batches, gradients))
            taken = race({"ours": ours, "theirs": theirs}, rounds=3, turn=0.05)
            yield kind.__name__, taken["theirs"].median / taken["ours"].median


def warm(step):
    step()  # compiles, or allocates state
    return step


def quarters(shape, batch):
    """The batch as four micro-batches, each with a quarter of every feature's bags."""
    for quarter in range(4):
        ids, lengths, weights = [], [], []
        for table_ids, offsets, table_weights in per_table(batch, shape.tables):
            bounds = offsets[(len(offsets) - 1) * quarter // 4 : (len(offsets) - 1) * (quarter + 1) // 4 + 1]
            ids.append(table_ids[bounds[0] : bounds[-1]])
            weights.append(table_weights[bounds[0] : bounds[-1]] if shape.weighted else None)
            lengths.append(bounds.diff())
        offsets = torch.cat([torch.zeros(1, dtype=torch.long), *lengths]).cumsum(0)
        sizes = list(map(len, lengths)) if shape.variable else None
        yield Batch(torch.cat(ids), offsets, torch.cat(weights) if shape.weighted else None, batch_sizes=sizes)


def accumulation_cost(shape, bags, batches, gradients):
    optimizer, micro = optim.RowwiseAdagrad(bags, lr=1e-4), [part for b in batches for part in quarters(shape, b)]
    # Each micro-batch has a gradient of its own, as the whole batch has four times as much.
    memory = torch.randn(4, max(gradient.numel() for gradient in gradients) // 2)
    shapes = [bags(batch).shape for batch in micro]
    parts = [views(memory[number % 4], [size])[0] for number, size in enumerate(shapes)]
    backward = stepper(bags, None, micro, parts)

    def accumulated():
        for _ in range(4):
            backward()
        optimizer.step()
        optimizer.zero_grad()

    taken = race({"whole": stepper(bags, optimizer, batches, gradients), "four": accumulated})
    return taken["four"].median / taken["whole"].median


def main():
    torch.sparse.check_sparse_tensor_invariants.disable()
    ratios, costs = {}, {}
    for shape in CPU_SHAPES:
        # At most 1 GiB of weights, so that two copies with Adam's state fit in memory.
        shape = replace(shape, rows=min(shape.rows, 2**28 // sum(shape.table_dims)))
        bags, batches = shape.module(), shape.batches()
        gradients = output_gradients(bags, batches)
        for name, ratio in speed_ups(shape, bags, batches, gradients):
            ratios.setdefault(name, []).append(ratio)
        if shape.batch >= 4:
            costs[shape.name] = accumulation_cost(shape, bags, batches, gradients)
    print_header("optimizer", "against", "geometric mean", "least")
    for peer_kind, kinds in EQUIVALENTS.items():
        for name in (kind.__name__ for kind in kinds):
            print_row(name, peer_kind.__name__, f"{geometric_mean(ratios[name]):.1f}x", f"{min(ratios[name]):.1f}x")
    print_header("shape", "four micro-batches / one batch")
    for name, cost in {**costs, "geometric mean": geometric_mean(list(costs.values()))}.items():
        print_row(name, f"{cost:.2f}")


if __name__ == "__main__":
    main()
