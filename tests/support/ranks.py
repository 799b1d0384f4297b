"""Runs a test on real processes, joined by gloo on loopback. Three of them serve all tests, as starting takes long."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock
from numba.core import event

# Smaller groups leave out the first process, so that a group's ranks are not the world's.
_MEMBERS = {1: [2], 2: [1, 2], 3: [0, 1, 2]}
_SHARED_IMPORTS = [
    __name__,
    "embank.distributed",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch._dynamo",
]
_running = []


def on_ranks(*sizes):
    """The test runs on each rank of a group of each size, and takes the group first. Its fixtures are pickled."""

    def decorate(test):
        @functools.wraps(test)
        def run_all(size, **fixtures):
            assert run(size, test, **fixtures) == [None] * size

        _, *others = inspect.signature(test).parameters.values()
        run_all.__signature__ = inspect.Signature([inspect.Parameter("size", others[0].kind if others else 1), *others])
        return pytest.mark.parametrize("size", sizes)(run_all)

    return decorate


def run(size, function, **arguments):
    """What each rank of a group of `size` returns from `function(group, **arguments)`."""
    if not _running:
        _start()
    pipes = [_running[rank][1] for rank in _MEMBERS[size]]
    results = {}
    try:
        for pipe in pipes:
            pipe.send((size, function.__module__, function.__name__, arguments))
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, 150)
            assert ready, "the ranks hang"
            for pipe in ready:
                failure, results[pipe] = _answer(pipe)
                if failure:
                    pytest.fail(f"on rank {pipes.index(pipe)}:\n{failure}", pytrace=False)
    except BaseException:
        _stop()
        raise
    if EOFError in map(type, results.values()):
        _stop()
    return [results[pipe] for pipe in pipes]


def _answer(pipe):
    """A process that has died gives an EOFError as its result."""
    try:
        return pipe.recv()
    except EOFError as error:
        return None, error


def _start():
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork
    context, folder = multiprocessing.get_context(method), tempfile.TemporaryDirectory()
    context.set_forkserver_preload(_SHARED_IMPORTS)
    for rank in range(3):
        own, other = context.Pipe()
        process = context.Process(target=_serve, args=(rank, folder.name, other), daemon=True)
        process.start()
        other.close()
        _running.append((process, own, folder))


@atexit.register
def _stop():
    for process, _, folder in _running:
        process.kill()
        process.join()
        folder.cleanup()
    _running.clear()


class _OneAtATime(event.Listener):
    """So that one rank compiles a kernel, and the others find it in the cache."""

    def __init__(self, folder):
        self._lock = FileLock(f"{folder}/compiling")

    def on_start(self, _):
        self._lock.acquire()

    def on_end(self, _):
        self._lock.release()


def _serve(rank, folder, pipe):
    event.register("numba:compiler_lock", _OneAtATime(folder))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1 + rank % 2)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=120), world_size=3, rank=rank)
    groups = {size: dist.new_group(members) for size, members in _MEMBERS.items()}
    while True:
        size, module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((None, inspect.unwrap(getattr(importlib.import_module(module), name))(groups[size], **arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
