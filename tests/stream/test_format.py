"""The bytes of a message, as docs/formats.md gives them."""

import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

from embank import EmbeddingBags, Publisher, Replica, Table
from embank.errors import EmbankError, StreamError
from embank.init import Constant
from embank.stores import Disk
from embank.stream.message import BlockShape, DamagedMessageError, Label, Message, MessageKind
from tests.support.reference import assert_same_bits
from tests.support.streams import FolderInside

VERSION_1 = Path(__file__).parent / "version_1"
EXTRA = {"step": 2**70, 3: (float("inf"), b"\0"), "dense": torch.arange(6.0).view(2, 3).T, "none": torch.ones(0, 2)}


def write_fixture(folder, store):
    """This made `version_1`, which must never be made again."""
    tables = [Table("a", 4, 2, init=Constant(1)), Table("b", 9, 2, init=Constant(3), storage=Disk(store))]
    bags = EmbeddingBags(tables)
    bags.write("b", [8], [[5, 6]])
    with Publisher(bags, folder, precision={"a": "fp32", "b": "fp16"}, extra=lambda: EXTRA) as publisher:
        bags.write("a", [3, 1], [[0, 0], [7, 8]])
        publisher.publish()
        bags.write("b", [2], [[-1, 2]])


def parse(data):
    return Message.decode(np.frombuffer(data, np.uint8))


def resealed(data):
    return data[:16] + struct.pack("<Q", xxhash.xxh3_64_intdigest(data[24:])) + data[24:]


@pytest.fixture
def copy(tmp_path):
    return FolderInside(shutil.copytree(VERSION_1, tmp_path / "log"))


@pytest.mark.parametrize("written", ["by version 1", "now"])
def test_format_1_is_read(tmp_path, written):
    if written == "now":
        write_fixture(tmp_path / "log", tmp_path / "store")
    replica = Replica(tmp_path / "log" if written == "now" else VERSION_1, timeout=0)
    assert replica.version == 2
    assert replica.read("a", range(4)).tolist() == [[1, 1], [7, 8], [1, 1], [0, 0]]
    assert replica.read("b", [0, 2, 8]).tolist() == [[3, 3], [-1, 2], [5, 6]]
    assert [replica.extra[key] for key in ("step", 3)] == [2**70, (float("inf"), b"\0")]
    assert_same_bits([replica.extra[key] for key in ("dense", "none")], [EXTRA["dense"], EXTRA["none"]])


def test_a_delta_can_be_read_from_the_documentation_alone(tmp_path):
    write_fixture(tmp_path / "log", tmp_path / "store")
    inside = FolderInside(tmp_path / "log")
    data = inside.messages()[key := inside.key(1)]
    magic, form, checksum, run, version, _, part, kind, last, size = struct.unpack_from("<8sQQ16sQdIBB2xI", data)
    assert (magic, form, checksum) == (b"embankS\n", 1, xxhash.xxh3_64_intdigest(data[24:]))
    assert (f"{run.hex()}-deltas", version, part, kind, last) == (*key, 0, 1)
    header = json.loads(data[68 : 68 + size])
    assert header["blocks"] == [[0, 2, 8, None, False, 0]]
    rows = 68 + size + -(-header["note"] // 64) * 64
    assert data[rows:] == struct.pack("<2q48x4f48x", 1, 3, 7, 8, 0, 0)


def test_owners_and_deletes_travel_beside_the_rows():
    label = Label(MessageKind.DELTA, "ab" * 16, 7, 1.5)
    draft = Message.allocate(label, 2, False, 0, [BlockShape(1, 2, 3, None, True, 1)])
    (block,) = draft.blocks
    block.rows[:], block.values[:], block.row_ids[:], block.deletes[:] = [4, 9], 0, [-5, 2**62], [6]
    found = parse(draft.encode().tobytes())
    assert found[:3] == (label, 2, False)
    assert [array.tolist() for array in found.blocks[0][1:]] == [[4, 9], [[0] * 3] * 2, [-5, 2**62], [6]]


def test_every_flipped_byte_and_every_cut_is_found(copy):
    data = copy.messages()[copy.key(1)]
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(DamagedMessageError):
                parse(damaged)


def test_a_newer_format_asks_for_an_upgrade(copy):
    copy.put_head(copy.head()[:8] + b"\2" + copy.head()[9:])
    with pytest.raises(StreamError, match=r"format 2.*upgrade"):
        Replica(copy.location, timeout=0)


@pytest.mark.parametrize("rows", [(1, 4), (-1, 3), (3, 1), (1, 1)])
def test_rows_outside_the_table_or_out_of_order_change_nothing(copy, rows):
    data = copy.messages()[key := copy.key(1)]
    copy.put(key, resealed(data[:-128] + struct.pack("<2q", *rows) + data[-112:]))
    replica = Replica(copy.location)
    assert replica.version == 0 and "outside table 'a'" in str(replica.error)
    assert replica.read("a", range(4)).eq(1).all()


def test_nonsense_under_a_right_checksum_is_served_or_refused(copy):
    """Whatever it says, it raises no error but embank's own."""
    rng, messages, outcomes = random.Random(0), {**copy.messages(), "head": copy.head()}, set()
    words = [b"-1", b"0", b"9", b"1e9", b"null", b"true", b"[]", b"{}", b'""', b"99999999999999999999", b"0.5"]
    for _ in range(500):
        key, data = rng.choice(list(messages.items()))
        at = rng.choice([at for at in range(24, len(data)) if at < 68 or data[at] in b'0123456789[{"tfn'])
        if at < 68 or rng.random() < 0.3:
            changed = data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :]
        else:  # one value for another, at the cost of the padding or of the next space
            end, word = next((n for n in range(at + 1, len(data)) if data[n] in b",]}"), at), rng.choice(words)
            changed = data[:at] + word.ljust(end - at) + data[end:].replace(b" ", b"", max(0, len(word) - end + at))
        put = copy.put_head if key == "head" else lambda content, key=key: copy.put(key, content)
        put(resealed(changed))
        try:
            replica = Replica(copy.location, timeout=0)
            outcomes.add("behind" if replica.error else "served")
            assert replica.lag.versions >= 0
        except EmbankError:
            outcomes.add("refused")
        put(data)
    assert outcomes == {"served", "behind", "refused"}
