"""Stores of every kind, and a kill at the n-th call that changes one."""

import itertools
import os
import pickle
import signal
import socket
import sys
import threading

import pytest

from embank.stores import Disk, Redis
from embank.stores.redis import namespace
from tests.support.forks import child
from tests.support.stores import DictStore


class FileStore(DictStore):
    """A user's store that lasts, and cannot go back."""

    def __init__(self, path):
        self.path = path

    def open(self):
        self.rows, self.last_note = pickle.loads(self.path.read_bytes()) if self.path.exists() else ({}, None)
        return self

    def commit(self, note):
        self.last_note = note
        self.path.with_suffix(".new").write_bytes(pickle.dumps((self.rows, note)))
        os.replace(self.path.with_suffix(".new"), self.path)


def die_at(fatal, requests=True):
    """Kills this process before its `fatal`th rename, or request to a server."""
    calls, send = itertools.count(), socket.socket.sendall

    def count():
        if threading.current_thread() is threading.main_thread() and next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    if requests:
        socket.socket.sendall = lambda self, data: (count(), send(self, data))
    sys.setprofile(lambda _, event, function: event == "c_call" and function is os.replace and count())


def was_killed(job):
    with child(job) as process:
        pass
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def stores_of(kinds, folder, server=None):
    """`kinds` has a word for each module, and a letter for each store."""
    numbers = itertools.count()
    makers = {
        "d": lambda name: Disk(folder / name),
        "r": lambda name: Redis(server.url, namespace=f"{folder}/{name}"),
        "u": lambda name: FileStore(folder / name),
    }
    folder.mkdir()
    return [[makers[kind](f"store{next(numbers)}") for kind in word] for word in kinds.split()]


@pytest.fixture
def server(redis_server, monkeypatch):
    monkeypatch.setattr(namespace, "MISSED_BEATS", 0)  # so that nobody waits for a killed job's lease
    return redis_server
