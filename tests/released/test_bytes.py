"""Today's code writes the release's bytes, and computes its bits.

Only what is random by design is masked. A checksum over such bytes is first checked as docs/formats.md defines it.
"""

import base64
import json
import re
import struct

import numpy as np
import pytest
import xxhash

from embank.stores import Disk
from tests.released import write
from tests.released.fixtures import RELEASED, recorded
from tests.support.ranks import run

QUOTE = rb'\\?"'  # a checkpoint holds a store's note as a JSON string
HEX_16, HEX_32 = rb"[0-9a-f]{16}", rb"[0-9a-f]{32}"
RANDOM_IN_NAMES = [
    rb"embank-(%s)-(?:model|optimizer|extra|rows|remaps|digests)\.safetensors" % HEX_16,
    rb"embank-(%s)\.rows" % HEX_32,
    rb"embank-part-(%s)-\d" % HEX_16,
    rb"(%s)-(?:deltas|\d)" % HEX_32,  # a run
]
RANDOM_IN_NOTES = [
    rb"parts%s: \{%sname%s: %s(%s)" % (QUOTE, QUOTE, QUOTE, QUOTE, HEX_16),
    rb"served%s: \[%s\w+%s, false, %s(%s)" % (QUOTE, QUOTE, QUOTE, QUOTE, HEX_16),  # with true, it is a checksum
]
RANDOM_IN_HEADERS = [rb'"servable":\["(%s)"' % HEX_32, rb'\["(%s)",\d' % HEX_16]  # a run, and a sharded job


def masked(data, patterns):
    """Overwrites each pattern's group with as many question marks."""
    result = bytearray(data)
    for pattern in patterns:
        for match in re.finditer(pattern, data):
            result[match.start(1) : match.end(1)] = b"?" * len(match[1])
    return bytes(result)


def masked_note(note):
    """The release gave no stamps to commits that stores make together. It skips them when it reads."""
    note = re.sub(rb", %sjoint%s: \{.*?\}" % (QUOTE, QUOTE), b"", note)
    note = re.sub(rb"marks%s: \{.*?\}" % QUOTE, lambda marks: masked(marks[0], [rb'"(%s)' % HEX_16]), note)
    return masked(note, RANDOM_IN_NOTES)


def masked_manifest(path):
    data = path.read_bytes()
    manifest = json.loads(data)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(data.partition(b"\n")[2])
    is_store = manifest["format"] == "embank-store"
    for store in [manifest] if is_store else manifest.get("stores", []):
        for entry in store["segments"]:
            segment = (path.parent / ("embank-segments" if is_store else "") / entry["name"]).read_bytes()
            rows = int.from_bytes(segment[-24:-16], "little")
            assert entry["checksum"] == xxhash.xxh3_64_hexdigest(entry["name"].encode() + segment[-32 - 8 * rows :])
            data = data.replace(entry["checksum"].encode(), b"?")
    if is_store and manifest["note"]:
        data = data.replace(manifest["note"].encode(), base64.b64decode(manifest["note"]))
    return masked(masked_note(data.replace(manifest["checksum"].encode(), b"?")), RANDOM_IN_NAMES)


def mix(words):
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16


def masked_segment(path):
    """Each entry's checksum is salted with the file's name. The order of entries is that of the cache's slots."""
    data = bytearray(path.read_bytes())
    width, rows = struct.unpack("<2Q", data[-32:-16])
    entries = np.frombuffer(data, "<u4", rows * (-(-width // 4) + 1)).reshape(rows, -1)
    keys = np.frombuffer(data[entries.nbytes : -32], "<i8")
    low, high = np.where(keys < 0, ~keys, keys).view("<u4").reshape(rows, 2).T
    seeds = mix(mix(low ^ np.uint32(int(path.stem[-8:], 16))) ^ high)
    steps = np.arange(entries.shape[1] - 1, dtype="<u4") * np.uint32(0x9E3779B9)
    assert (mix(entries[:, :-1] ^ (seeds[:, None] + steps)).sum(1, dtype="<u4") == entries[:, -1]).all()
    return sorted(zip(keys.tolist(), map(bytes, entries[:, :-1]), strict=True)), bytes(data[-32:])


def masked_message(data):
    """Bytes 16 to 40 are the checksum and the run, and 48 to 56 the time."""
    checksum, run, _, time = struct.unpack_from("<Q16sQd", data, 16)
    assert checksum == xxhash.xxh3_64_intdigest(data[24:])
    assert any(run) and 1e9 < time < 1e10
    body = 68 + int.from_bytes(data[64:68], "little")
    return data[:16] + data[40:48] + data[56:68] + masked(data[68:body], RANDOM_IN_HEADERS) + data[body:]


def masked_redis_key(key, content):
    if "set" in content:
        return [masked(member.encode(), RANDOM_IN_NAMES) for member in content["set"]]
    if "stream" in content:  # the server numbers the head's entry by its clock
        return [
            (key.endswith(":head") or entry, field, masked_message(base64.b64decode(value)))
            for entry, field, value in content["stream"]
        ]
    fields = {bytes.fromhex(field): base64.b64decode(value) for field, value in content["hash"]}
    if b"note" in fields:
        assert int(fields.pop(b"checksum")) == xxhash.xxh3_64_intdigest(fields[b"note"])
        fields[b"note"] = masked_note(fields[b"note"])
    for counter in fields.keys() & {b"beat", b"version"}:  # of heartbeats, and of requests
        fields[counter] = fields[counter].isdigit()
    if b"writer" in fields:
        fields[b"writer"] = bool(re.fullmatch(rb".+-\d+-%s" % HEX_16, fields[b"writer"]))
    return list(fields.items())


def masked_file(path):
    if path.name in ("embank.json", "embank-store.json"):
        return masked_manifest(path)
    if path.suffix == ".rows":
        return masked_segment(path)
    data = path.read_bytes()
    return masked_message(data) if data.startswith(b"embankS\n") else data


def contents(folder):
    """Each file or Redis key as (name, content), in an order that does not depend on the random names."""
    if (folder / "redis.json").exists():
        keys = json.loads((folder / "redis.json").read_text())
        found = [(key, masked_redis_key(key, content)) for key, content in keys.items()]
    else:
        found = [(str(path.relative_to(folder)), masked_file(path)) for path in folder.rglob("*") if path.is_file()]
    return sorted((masked(name.encode(), RANDOM_IN_NAMES), content) for name, content in found)


def assert_same_bytes(folder, name):
    found, expected = contents(folder), contents(RELEASED / name)
    assert [path for path, _ in found] == [path for path, _ in expected]
    for (path, content), (_, released) in zip(found, expected, strict=True):
        assert content == released, path


@pytest.mark.parametrize("case", write.IN_FOLDERS)
def test_a_folder(tmp_path, case):
    assert case(tmp_path / "new") == recorded(case.__name__)
    assert_same_bytes(tmp_path / "new", case.__name__)


@pytest.mark.parametrize("case", write.IN_REDIS)
def test_the_keys_in_redis(tmp_path, redis_server, case):
    assert case(tmp_path / "new", redis_server.url) == recorded(case.__name__)
    assert_same_bytes(tmp_path / "new", case.__name__)


def test_what_two_ranks_write(tmp_path):
    assert run(2, write.sharded, folder=tmp_path / "new") == [recorded("sharded_0"), recorded("sharded_1")]
    assert_same_bytes(tmp_path / "new", "sharded")


def test_the_commands_owner_file_and_manifest(tmp_path):
    """The tensors are left out: torch's dense layers give other bits on other CPUs."""

    def own_part(folder):
        manifest = json.loads((folder / "run" / "embank.json").read_text())
        extra = re.sub(r'(?<="seconds", )[\d.e-]+', "?", json.dumps(manifest["extra"]))
        owner = (folder / "store" / "embank-train.owner").read_bytes()
        return owner, extra, json.dumps([manifest["modules"], manifest["model"]])

    write.command(tmp_path / "new")
    assert own_part(tmp_path / "new") == own_part(RELEASED / "command")


def test_the_calls_in_exported_programs():
    """The second version only adds to the first."""
    added = json.dumps('"version": 2, "padding_ids": {}')[1:-1]
    calls = json.dumps(write.exported()).replace(added, json.dumps('"version": 1')[1:-1])
    assert json.loads(calls) == recorded("exported")


def test_random_numbers():
    assert write.random_numbers() == recorded("random_numbers")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("pooling", write.POOLINGS)
@pytest.mark.parametrize("rule", write.RULES)
def test_training_bits(tmp_path, rule, pooling, stored):
    found = write.training_bits(rule, pooling, Disk(tmp_path) if stored else None)
    assert found == recorded("training_bits")[f"{rule} {pooling}"]
