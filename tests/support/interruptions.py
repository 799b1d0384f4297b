"""Meets a training loop with a signal or a fork, at line after line. A hang ends the process with a traceback.

To try every line: python -m tests.support.interruptions handler_saves FOLDER 15 1

Every gradient is 1 and so is the learning rate. After n whole steps, row 0 of each table and the dense weight are -n.
"""

import atexit
import contextlib
import faulthandler
import itertools
import json
import linecache
import os
import re
import signal
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import embank
from embank import Batch, Cache, EmbeddingBags, Table, optim
from embank.errors import UsageError
from embank.ids import Dynamic
from embank.init import Constant
from embank.stores import Disk

PATIENCE = 60  # seconds, for a busy machine


class Run(nn.Module):
    """A module in memory and one on disk, which publish if `publishes`."""

    def __init__(self, folder, publishes=True, in_backward=False):
        super().__init__()
        self.folder, self.numbers = folder, itertools.count(1)
        self.plain = EmbeddingBags([Table("t", 999, 4, init=Constant()), Table("u", 999, 4, init=Constant())])
        self.stored = stored_bags(folder)
        self.dense = nn.Parameter(torch.zeros(1))
        self.optimizer = optim.SGD(self, lr=1, in_backward=in_backward)
        if not in_backward:
            self.optimizer = optim.Combined(self.optimizer, torch.optim.SGD([self.dense], lr=1))
        modules = {"plain": self.plain, "stored": self.stored} if publishes else {}
        self.publishers = [embank.Publisher(bags, folder / f"{name}-log") for name, bags in modules.items()]

    def train_and_save(self):
        ids = [[0, next(self.numbers) % 998 + 1]]
        self.stored.prefetch(batch := Batch.from_dict({"t": ids, "u": ids}))
        (self.plain(batch).sum() + self.stored(batch).sum() + self.dense.sum()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.save("regular")

    def save(self, name):
        embank.save(self.folder / name, self, self.optimizer, extra=self.dense.item())

    def check_saved(self, name):
        with embank.checkpoint.open_tables(self.folder / name) as saved:
            steps = [-float(saved.weights(table["key"])[[0]].mean()) for table in saved.tables]
            steps += [table["steps"] for table in saved.tables]
        if isinstance(self.optimizer, optim.Combined):
            steps.append(-embank.checkpoint.read_extra(self.folder / name))
        assert len(set(steps)) == 1, f"mixed steps: {steps}"

    def close(self):
        self.stored.close()
        self.plain.close()


def stored_bags(folder):
    options = dict(init=Constant(), storage=Disk(folder / "store"))
    tables = [Table("t", 999, 4, **options), Table("u", 32, 4, ids=Dynamic(), **options)]
    return EmbeddingBags(tables, cache=Cache("512B"))


def lines_of(call, every, only_locked=False):
    """One in `every` of the distinct lines of embank's that `call` runs, or of those that follow a lock's."""
    lines, last = {}, {}

    def trace(frame, event, _):
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            if not only_locked or re.search(r"with .*(lock|self\._|_listing)", last.get(frame.f_code, "")):
                lines[line] = None
            last[frame.f_code] = linecache.getline(*line)
        return trace

    traced(call, trace)
    return list(lines)[::every]


def traced(call, trace):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    sys.settrace(lambda frame, *_: trace if frame.f_globals.get("__name__", "").startswith("embank.") else None)
    try:
        call()
    finally:
        sys.settrace(None)


def at_lines(lines, call, interrupt):
    """Calls `interrupt` the first time that `call` reaches each of `lines`."""
    lines = set(lines)

    def trace(frame, event, _):
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) in lines:
            lines.remove(line)
            interrupt()
        return trace

    traced(call, trace)


def warm(run):
    for _ in range(3):
        run.train_and_save()
    return run


def handler_saves(folder, number, every, in_backward=False):
    run, outcomes = warm(Run(folder, in_backward=in_backward)), Counter()

    def handler(*_):
        try:
            run.save("regular")
            run.check_saved("regular")
            outcomes["saved"] += 1
        except UsageError as error:
            assert "flag" in str(error)
            outcomes["refused"] += 1

    signal.signal(number, handler)
    for line in lines_of(run.train_and_save, every):
        at_lines([line], run.train_and_save, lambda: signal.raise_signal(number))
    run.check_saved("regular")
    for publisher in run.publishers:
        publisher.close()
    assert embank.Replica(folder / "stored-log").read("u", [0]).mean() == run.plain.read("t", [0]).mean()
    return outcomes


def handler_closes(folder, number, every):
    outcomes = Counter()

    def handler(*_):
        run.close()
        sys.exit()

    signal.signal(number, handler)
    run = warm(Run(folder / "first"))
    lines = lines_of(run.train_and_save, every)
    run.close()
    for n, line in enumerate(lines):
        (run := Run(folder / str(n))).train_and_save()
        try:
            at_lines([line], run.train_and_save, lambda: signal.raise_signal(number))
            run.close()
        except SystemExit:
            outcomes["closed"] += 1
            bags = stored_bags(run.folder)
            replicas = [embank.Replica(run.folder / f"{name}-log") for name in ("plain", "stored")]
            rows = [float(one.read(name, [0]).mean()) for one in (bags, *replicas) for name in "tu"]
            assert set(rows) == {run.dense.item()}, f"mixed steps: {rows}"
            bags.close()
        except UsageError as error:
            assert "flag" in str(error)
            outcomes["refused"] += 1
    return outcomes


def forks(folder, every, only_locked=False):
    run, outcomes = warm(Run(folder)), Counter()
    replica = embank.Replica(folder / "plain-log")
    collector, batch = embank.metrics.Collector(), Batch.from_dict({"t": [0], "u": [0]})

    def work():
        run.train_and_save()
        run.stored.read("t", [0]), run.stored.cache_stats()
        run.plain(batch).sum().backward(inputs=list(run.plain.parameters()))
        run.plain.zero_grad()
        run.publishers[0].flush()
        replica.poll()
        collector.add(replica)
        EmbeddingBags([Table("t", 1, 4)]).state_dict()

    def in_child():
        signal.alarm(PATIENCE // 2)
        for bags in run.plain, replica:
            assert len(bags(batch).unique()) == 1
        assert torch.equal(run.plain.read("t", [0]), run.plain.state_dict()["u.weight"][:1])
        embank.save(folder / "child", run.plain)
        run.plain(batch).sum().backward(inputs=list(run.plain.parameters()))
        run.plain.write("t", [0], torch.ones(1, 4))
        EmbeddingBags([Table("t", 1, 4)]).state_dict()
        collector.add(run.plain), collector.collect(), replica.poll(), replica.close(), run.plain.close()
        stored = run.stored
        for call in (
            lambda: stored(batch),
            lambda: stored.read("t", [0]),
            stored.state_dict,
            lambda: embank.save(folder / "child", stored),
            stored.close,
            lambda: stored.close(commit=False),
        ):
            with contextlib.suppress(UsageError):
                call()
        atexit._run_exitfuncs()

    def fork(forked):
        if not (child := os.fork()):
            try:
                faulthandler.register(signal.SIGALRM, chain=True)
                in_child()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        forked.set()
        outcomes[os.waitpid(child, 0)[1]] += 1

    def interrupt():
        (thread := threading.Thread(target=fork, args=[forked := threading.Event()])).start()
        forkers.append(thread)
        forked.wait(0.03)  # or else the fork waits for this thread

    work()
    for line in lines_of(work, every, only_locked):
        forkers = []
        at_lines([line], work, interrupt)
        for thread in forkers:
            thread.join()
    run.close()
    assert stored_bags(folder).read("u", [0]).mean() == run.dense.item()
    return outcomes


def main(name, folder, *numbers):
    torch.set_num_threads(1)
    os.fsync = lambda descriptor: None  # nothing here cuts the power
    print(json.dumps(globals()[name](Path(folder), *map(int, numbers))))


if __name__ == "__main__":
    main(*sys.argv[1:])
