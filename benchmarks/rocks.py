"""A baseline: RocksDB, which FBGEMM keeps its SSD tables in, behind the `Store` protocol."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np
import rocksdict

NOTE = b"\xff"  # it sorts after all keys, which are big-endian and not negative


@dataclass(frozen=True)
class Rocks:
    """`readers` threads share a large read. Each waits for the disk by itself, so they deepen its queue."""

    path: Path
    block_cache: int = 512 << 20
    readers: int = 16

    def open(self):
        return RocksRecords(self)


def tuned(block_cache):
    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(rocksdict.Cache.new_hyper_clock_cache(block_cache, 4096))
    table.set_bloom_filter(10, False)
    table.set_data_block_index_type(rocksdict.DataBlockIndexType.binary_and_hash())
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(64 << 20)
    options.set_max_write_buffer_number(4)
    options.set_max_background_jobs(4)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    return options


def as_bytes(rows):
    """Each row of a matrix as `bytes`, without a Python loop."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()


def in_order(keys):
    """RocksDB reads and inserts faster in key order."""
    order = np.argsort(keys)
    return order, as_bytes(keys[order].astype(">i8")[:, None])


class RocksRecords:
    """It writes no log, and so it does less than `Disk`: after a crash it opens at its last flush, not at a commit."""

    def __init__(self, store):
        self.db = rocksdict.Rdict(str(store.path), tuned(store.block_cache))
        self.readers, self.pool = store.readers, ThreadPoolExecutor(store.readers)
        self.reading, self.writing = rocksdict.ReadOptions(), rocksdict.WriteOptions()
        self.reading.set_async_io(True)
        self.writing.disable_wal = True
        self.db.set_read_options(self.reading)
        self.db.set_write_options(self.writing)

    def read(self, keys, out):
        order, names = in_order(keys)
        share = max(256, -(-len(names) // self.readers))
        shares = [names[first : first + share] for first in range(0, len(names), share)]
        values = list(chain.from_iterable((self.pool.map if len(shares) > 1 else map)(self.db.get, shares)))
        widths = np.fromiter((len(value) if value else 0 for value in values), np.int64, len(values))
        for width in np.flatnonzero(np.bincount(widths)[1:]) + 1:
            chosen = widths == width
            rows = np.frombuffer(b"".join(compress(values, chosen.tolist())), np.uint8).reshape(-1, width)
            out[order[chosen], :width] = rows[:, : out.shape[1]]
        found = np.empty(len(keys), bool)
        found[order] = widths > 0
        return found

    def write(self, keys, records):
        order, names = in_order(keys)
        batch = rocksdict.WriteBatch(raw_mode=True)
        any(map(batch.put, names, as_bytes(records[order])))
        self.db.write(batch, self.writing)

    def keys(self):
        names = filter(NOTE.__ne__, self.db.keys())
        while some := b"".join(islice(names, 1 << 18)):
            yield np.frombuffer(some, ">i8").astype(np.int64)

    def commit(self, note):
        self.db[NOTE] = note
        self.db.flush()

    def note(self):
        return self.db.get(NOTE)

    def clear(self):
        self.db.delete_range(b"", NOTE)

    def close(self):
        self.pool.shutdown()
        self.db.close()
