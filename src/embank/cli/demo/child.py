"""The replica's process, which never outlives the demo."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from embank.cli.demo.plan import Plan
from embank.cli.demo.serving import Service
from embank.errors import EmbankError, StreamError


class Child:
    """Runs methods of a `Service` in a new process, one after another. Whoever starts it must `kill` it."""

    def __init__(self, plan: Plan) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(plan, theirs))
        # A terminal sends Ctrl-C to both processes. The child inherits ignoring it, and leaves the matter to us.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with theirs:
                self._process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        self.pid = self._process.pid

    def ask(self, method: Callable[..., Any], *arguments: Any) -> None:
        with suppress(ConnectionError):  # `answer` will say so
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise StreamError(f"the replica's process has ended, with status {self._process.exitcode}") from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _main(plan: Plan, pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    try:
        with closing(Service(plan)) as service:
            while True:
                method, arguments = pipe.recv()
                pipe.send(method(service, *arguments))
    except (EOFError, ConnectionError):  # the parent was killed
        pass
    except (EmbankError, OSError, MemoryError) as error:
        pipe.send(error)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
