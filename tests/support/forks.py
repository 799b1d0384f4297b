"""Forked children for the tests that kill a process while it saves."""

import contextlib
import multiprocessing
import os
import sys

import pytest
import torch
from torch import nn

import embank


@pytest.fixture(autouse=True)
def forkable(threads):
    threads(1)  # OpenMP's threads do not survive a fork


def build():
    with torch.device("meta"):
        model = nn.Sequential(embank.EmbeddingBags([embank.Table("a", 40_000, 16)]), nn.Linear(16, 1))
    return model.to_empty(device="cpu")


@contextlib.contextmanager
def child(function):
    build()  # compiles what the child would otherwise
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    try:
        yield process
        process.join(60)
    finally:
        process.kill()
        process.join()


def watch_file_calls(callback):
    """Calls back with the name of each call that writes, just before it."""

    def profile(frame, event, function):
        if event == "c_call" and (function in (os.fsync, os.replace, os.unlink) or function.__name__ == "write"):
            callback(function.__name__)

    sys.setprofile(profile)
