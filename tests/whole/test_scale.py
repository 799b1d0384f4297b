"""Tables past 2^31 elements, and past the memory that training may use."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import xxhash

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, Replica, Table, checkpoint, optim
from embank.stores import Disk, Host, metadata
from embank.tables.table_set import TableSet
from tests.support.reference import assert_near, assert_same_bits, train

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def roomy(tmp_path):
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("needs 6 GiB of disk")
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep it


@pytest.mark.parametrize(("rows", "stored"), [(2**31 // 64 + 5, False), (2**31, True)], ids=["memory", "disk"])
@pytest.mark.long
def test_the_last_row_past_2_to_the_31_elements_is_trained_quantized_streamed_and_saved(
    roomy, monkeypatch, threads, rows, stored
):
    threads(1)
    monkeypatch.setattr(TableSet, "initialize", lambda self: None)  # untouched pages take no memory
    bags = EmbeddingBags(
        [Table("t", rows, 64, dtype=torch.float16, storage=Disk(roomy / "store") if stored else None)], seed=0
    )
    last, values = rows - 1, torch.arange(64.0)[None] % 4  # which int2 holds exactly
    batch = Batch(torch.tensor([last], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32))
    bags.write("t", [last], values)
    assert_same_bits(bags(batch), values)

    def away():
        return Prefetcher(Host(), Cache("1MiB")) if stored else None

    optimizer = optim.RowwiseAdagrad(bags, lr=1)
    with Publisher(bags, roomy / "log", precision="int2") as publisher:
        publisher.flush()
        with Replica(roomy / "log", prefetcher=away()) as replica:
            assert_same_bits(replica(batch), values)
            train(bags, optimizer, batch, torch.ones(1, 64))
            publisher.flush()
            replica.poll()
            assert_same_bits(replica(batch), values - 1)
    shutil.rmtree(roomy / "log")
    assert_same_bits(embank.quantize(bags, "int2", prefetcher=away())(batch), values - 1)
    embank.save(roomy / "saved", bags)
    with checkpoint.open_tables(roomy / "saved") as saved:
        assert_near(saved.weights("t.weight")[[last]], values - 1)


BUDGET, DIM, BATCH = 24 << 20, 1024, 128
ROWS = 10 * BUDGET // (4 * DIM)


def run(rows, folder=None):
    """Trains every row and serves some. Returns the module, its optimizer, and a digest of all outputs."""
    cache, digest = folder and Cache(BUDGET // 8), xxhash.xxh3_64()
    bags = EmbeddingBags([Table("t", rows, DIM, storage=folder and Disk(f"{folder}/store"))], cache=cache, seed=0)
    optimizer = optim.RowwiseAdagrad(bags, lr=0.1)

    def batches(count):
        for start in range(0, count, BATCH):
            yield Batch.from_dict({"t": (torch.arange(start, start + BATCH) * 1009 % rows).view(-1, 8)})

    for batch in embank.prefetching(batches(rows + rows // 8), bags):
        (output := bags(batch)).square().sum().backward()
        optimizer.step()
        digest.update(output.detach().numpy().data)
    served = embank.quantize(bags, "int8", prefetcher=folder and Prefetcher(Disk(f"{folder}/served"), cache))
    for batch in batches(rows // 8):
        digest.update(served(batch).numpy().data)
    return bags, optimizer, digest.hexdigest()


def train_until_killed(folder):
    def watch():
        while not done.wait(0.005):
            peaks.append(measure_memory())

    metadata._CHUNK_BYTES //= 16  # to the scale of the budget
    torch.set_num_threads(1)
    run(BATCH, f"{folder}/warm-up")
    peaks, done = [measure_memory()], threading.Event()
    threading.Thread(target=watch).start()
    bags, optimizer, digest = run(ROWS, folder)
    done.set()
    embank.save(f"{folder}/saved", bags, optimizer)
    for ids in torch.arange(16 * BATCH).view(16, -1):  # more than the cache holds
        train(bags, optimizer, Batch.from_dict({"t": ids}))
    print(json.dumps([digest, max(peaks) - peaks[0]]), flush=True)
    time.sleep(600)


def measure_memory():
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


@on_linux
@pytest.mark.long
def test_ten_times_the_memory_budget_is_trained_served_and_reopened_after_a_kill(roomy, threads):
    threads(1)
    code = "import sys; from tests.whole.test_scale import train_until_killed as f; f(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, roomy], stdout=subprocess.PIPE) as child:
        try:
            digest, growth = json.loads(child.stdout.readline())
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL and growth < BUDGET
    in_memory, _, expected = run(ROWS)
    assert digest == expected
    reopened, ids = EmbeddingBags([Table("t", ROWS, DIM, storage=Disk(roomy / "store"))], seed=0), range(0, ROWS, 97)
    assert_same_bits(reopened.read("t", ids), in_memory.read("t", ids))
