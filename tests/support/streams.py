"""A small trainer that publishes, and a way into either kind of log."""

import re
import time

import torch

import embank
from embank import EmbeddingBags, Publisher, optim
from embank.stream.logs import open_log
from tests.support.reference import assert_same_bits, random_batch, train
from tests.support.twins import TABLES


class Trainer:
    """`history` has the rows after each step, by the count that `extra` carries."""

    def __init__(self, log, bags=None, precision="fp32", **options):
        self.bags = bags or EmbeddingBags(TABLES, seed=0)
        self.optimizer, self.precision, self.steps = optim.Adagrad(self.bags, lr=0.1), precision, 0
        self.history = {0: self.rows()}
        self.publisher = Publisher(self.bags, log, precision=precision, extra=lambda: self.steps, **options)

    def rows(self):
        return bytes_of(embank.quantize(self.bags, self.precision))

    def train(self, steps=1, flush=True):
        for _ in range(steps):
            self.steps += 1
            train(self.bags, self.optimizer, random_batch(self.bags))
            self.history[self.steps] = self.rows()
        if flush:
            self.publisher.flush()

    def check(self, replica, step=None):
        """The replica is at `step`, by default the last, and has its bits."""
        assert replica.extra == (self.steps if step is None else step)
        assert_same_bits(bytes_of(replica), self.history[replica.extra])


def bytes_of(quantized):
    return {name: stored.rows[:].cpu().clone() for name, stored in quantized.stored().items()}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)


class FolderInside:
    """Reads and changes a log by its documented layout. A key is a lane, a version and a part."""

    def __init__(self, location):
        self.location = location

    def messages(self):
        paths = self.location.glob("embank-*/*")
        return {(p.parent.name[7:], *map(int, p.name.split("-"))): p.read_bytes() for p in sorted(paths)}

    def put(self, key, data):
        path = self.location / f"embank-{key[0]}/{key[1]:020}-{key[2]:010}"
        path.parent.mkdir(exist_ok=True)
        path.unlink() if data is None else path.write_bytes(data)

    def head(self):
        return open_log(self.location).pointer()

    def put_head(self, data):
        (self.location / "embank-log.head").write_bytes(data)

    def wipe(self):
        self.location.rename(self.location.with_name(f"gone-{time.monotonic_ns()}"))

    def key(self, version, part=0, lane="deltas"):
        (key,) = (key for key in self.messages() if key[1:] == (version, part) and re.search(f"-{lane}$", key[0]))
        return key


class RedisInside(FolderInside):
    def __init__(self, server):
        self.server, self.location = server, server.url

    def messages(self):
        found = {}
        for lane in map(bytes.decode, self.server.call("SMEMBERS", "embank:log::lanes")):
            for entry, (_, data) in self.server.call("XRANGE", f"embank:log::{lane}", "-", "+"):
                version, part = map(int, entry.split(b"-"))
                found[lane, version, part - 1] = data
        return found

    def put(self, key, data):
        """A stream only grows at its end, so the lane is written anew."""
        messages = {**self.messages(), key: data}
        self.server.call("DEL", stream := f"embank:log::{key[0]}")
        self.server.call("SADD", "embank:log::lanes", key[0])
        for (lane, version, part), own in sorted(messages.items()):
            if lane == key[0] and own is not None:
                self.server.call("XADD", stream, f"{version}-{part + 1}", "message", own)

    def put_head(self, data):
        self.server.call("XADD", "embank:log::head", "MAXLEN", 1, "*", "message", data)

    def wipe(self):
        self.server.call("FLUSHALL")


def zeros(count, dim=8):
    return torch.zeros(count, dim)
