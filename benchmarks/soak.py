"""Kills a trainer, a replica and Redis at random instants, and checks every lookup that the replica serves.

python -m benchmarks.soak [--kills 120] [--logs folder redis]    # that many kills for each kind of log

The trainer restarts from its last checkpoint, and Redis from what it last saved. Before a version is published, the
trainer writes down the digest of a fresh `quantize`. A lookup must have one of those digests, and a pinned one that of
its own version. After most kills, the replica must reach a version that was made since.
"""

import argparse
import contextlib
import logging
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import xxhash

import embank
from embank import Batch, Cache, EmbeddingBags, Table
from embank.errors import StreamError
from embank.stores import Disk
from embank.stores.redis import namespace as namespaces
from embank.stream import message
from tests.support.servers import RedisServer

ROWS, PRECISION = 2000, {"own": "int8", "stored": "fp32"}
PATIENCE = 120  # seconds


def digest(quantized):
    output = quantized(Batch.from_dict({name: torch.arange(ROWS) for name in PRECISION}))
    return xxhash.xxh3_64_hexdigest(output.numpy().tobytes())


def run_trainer(folder, log, shared):
    torch.set_num_threads(1)
    message.PART_BYTES, namespaces.BEAT_SECONDS = 8192, 0.1  # so that kills fall between parts, and a takeover is quick
    tables = [Table("own", ROWS, 16), Table("stored", ROWS, 16, storage=Disk(folder / "training"))]
    bags, checkpoint = EmbeddingBags(tables, cache=Cache("32KiB"), seed=0), folder / "checkpoint"
    optimizer, ledger = embank.optim.Adagrad(bags, lr=0.1), (folder / "ledger").open("ab", buffering=0)
    if (checkpoint / "embank.json").exists():
        embank.load(checkpoint, bags, optimizer)

    def extra():
        ledger.write(f"\n{(own := digest(embank.quantize(bags, PRECISION)))}\n".encode())
        return own, time.time()

    publisher, steps = None, 0
    while not publisher:
        with contextlib.suppress(StreamError):  # Redis may be down
            options = dict(extra=extra, blocking_copy=random.random() < 0.3, snapshot_after=500_000)
            publisher = embank.Publisher(bags, log, precision=PRECISION, every=random.randint(1, 3), **options)
    torch.seed()
    with publisher:
        while not shared["finish"].value:
            bags(Batch.from_dict({name: torch.randint(ROWS, (200,)) for name in PRECISION})).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) % 40 == 10:
                embank.save(checkpoint, bags, optimizer)
        shared["ended"].value = time.time()
        publisher.publish()
    (folder / "last").write_text(digest(embank.quantize(bags, PRECISION)))


def run_replica(folder, log, shared):
    torch.set_num_threads(1)
    logging.disable()
    prefetcher = embank.Prefetcher(Disk(folder / "serving"), Cache("32KiB")) if random.random() < 0.5 else None
    replica = embank.Replica(log, timeout=None, prefetcher=prefetcher, offload=["stored"]).follow()
    ledger, published = (folder / "ledger").open(), set()
    while True:
        seen = digest(replica)
        if seen not in published:
            ledger.seek(max(0, ledger.tell() - 32))  # the last read may have ended within a line
            published.update(ledger.read().split())
        assert seen in published, "a lookup saw rows that were never published together"
        with replica.pinned() as held:
            assert digest(held) == held.extra[0], "a pinned lookup differs from its version"
            shared["reached"].value = held.extra[1]
        assert replica.error is None or isinstance(replica.error, StreamError), replica.error
        shared["lookups"].value += 2
        time.sleep(0.002)


class Soak:
    def __init__(self, folder, server):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["embank.kernels.cpu.backend", "tests.support.servers", "torch._dynamo"])
        self.folder, self.server, self.log = folder, server, server.url if server else folder / "log"
        self.shared = {name: self.context.RawValue("d") for name in ("finish", "ended", "reached", "lookups")}
        self.processes = {}

    def start(self, role):
        work = {"trainer": run_trainer, "replica": run_replica}[role]
        self.processes[role] = self.context.Process(target=work, args=(self.folder, self.log, self.shared))
        self.processes[role].start()

    def kill(self, role):
        self.check_alive()
        if role == "redis":
            self.server.kill()
        else:
            self.processes[role].kill()
            self.processes[role].join()
        time.sleep(random.uniform(0, 0.1))
        self.server.start() if role == "redis" else self.start(role)

    def check_alive(self):
        for role, process in self.processes.items():
            assert process.is_alive(), f"the {role} ended with {process.exitcode}"

    def await_version_from(self, instant):
        while self.shared["reached"].value < instant:
            self.check_alive()
            assert time.time() < instant + PATIENCE, "the replica does not catch up"
            time.sleep(0.01)

    def run(self, kills):
        roles, tally = ["trainer", "replica"] + ["redis"] * bool(self.server), Counter()
        self.start("trainer")
        self.start("replica")
        for kill in range(kills):
            if kill < len(roles) or random.random() < 0.7:  # or else this kill falls into the recovery from the last
                self.await_version_from(time.time())
            if self.server and random.random() < 0.5:
                self.server.call("SAVE")
            time.sleep(random.uniform(0, 0.4))
            self.kill(role := roles[kill] if kill < len(roles) else random.choice(roles))
            tally[role] += 1
        self.await_version_from(time.time())
        self.shared["finish"].value = 1
        self.processes["trainer"].join(PATIENCE)
        assert self.processes["trainer"].exitcode == 0, "the trainer did not end well"
        del self.processes["trainer"]
        self.await_version_from(self.shared["ended"].value)
        with embank.Replica(self.log) as late:
            assert digest(late) == (self.folder / "last").read_text(), "the last version differs from the trainer"
        return f"kills: {dict(tally)}; {self.shared['lookups'].value:,.0f} lookups checked; last version {late.version}"

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()
        if self.server:
            self.server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=120)
    parser.add_argument("--logs", nargs="+", choices=["folder", "redis"], default=["folder", "redis"])
    options = parser.parse_args()
    for kind in options.logs:
        with tempfile.TemporaryDirectory() as name:
            server = RedisServer(Path(name)) if kind == "redis" else None
            with contextlib.closing(Soak(Path(name), server)) as soak:
                print(f"{kind}: {soak.run(options.kills)}", flush=True)


if __name__ == "__main__":
    main()
