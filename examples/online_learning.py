"""A trainer learns from a stream of clicks, and a replica in another process serves what it has learned so far.

python examples/online_learning.py

Halfway through, the users' tastes change. The replica's AUC falls with the trainer's and recovers with it, while a
model that was exported just before goes stale. It needs scikit-learn, for the AUC.
"""

import copy
import multiprocessing
import tempfile

import torch
from sklearn.metrics import roc_auc_score

import embank
from embank import Batch, EmbeddingBags, Table

SIZES, DIM = {"user": 5_000, "item": 1_000}, 16
STEPS, REPORT_EVERY = 400, 50


def clicks(step, count, seed):
    """Each user and item has a hidden effect on the odds of a click, which is drawn anew halfway."""
    tastes, draws = torch.Generator().manual_seed(int(step > STEPS // 2) + 10**7), torch.Generator().manual_seed(seed)
    ids = {name: torch.randint(size, (count,), generator=draws) for name, size in SIZES.items()}
    odds = sum(torch.randn(size, generator=tastes)[ids[name]] for name, size in SIZES.items())
    return Batch.from_dict(ids), torch.bernoulli(odds.sigmoid(), generator=draws)


def new_head():
    return torch.nn.Linear(len(SIZES) * DIM, 1)


@torch.no_grad()
def auc(tables, head, step):
    batch, labels = clicks(step, 20_000, seed=10**6)
    return roc_auc_score(labels, head(tables(batch)))


def serve(log, pipe):
    """All that it knows of the model comes through the log. The pipe only says when to report."""
    head = new_head()
    with embank.Replica(log).follow() as replica:
        while step := pipe.recv():
            with replica.pinned() as served:  # so that the rows and the dense layer are of one step
                head.load_state_dict(served.extra["head"])
                pipe.send((served.extra["step"], auc(served, head, step)))


def train(log, pipe):
    torch.manual_seed(0)
    bags, head, step = EmbeddingBags([Table(name, size, DIM) for name, size in SIZES.items()]), new_head(), 0
    optimizer = embank.optim.Combined(embank.optim.SGD(bags, lr=300), torch.optim.SGD(head.parameters(), lr=0.05))
    print("step  replica's step  trainer's AUC  replica's AUC  export's AUC")
    with embank.Publisher(bags, log, precision="int8", every=5, extra=lambda: dict(step=step, head=head.state_dict())):
        for step in range(1, STEPS + 1):
            batch, labels = clicks(step, 2048, seed=step)
            torch.nn.functional.binary_cross_entropy_with_logits(head(bags(batch))[:, 0], labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % REPORT_EVERY == 0:
                if step <= STEPS // 2:
                    export = embank.quantize(bags, "int8"), copy.deepcopy(head)
                own, exported = auc(bags, head, step), auc(*export, step)
                pipe.send(step)
                reached, served = pipe.recv()
                print(f"{step:4}  {reached:14}  {own:13.3f}  {served:13.3f}  {exported:12.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        here, there = context.Pipe()
        server = context.Process(target=serve, args=(folder, there), daemon=True)
        server.start()
        there.close()
        train(folder, here)
        here.send(None)
        server.join()
