"""Each stored format as a tree of values, which can be changed and put back under a right checksum."""

import base64
import json
import struct

import numpy as np
import torch
import xxhash

DELETE = object()
INTEGERS = [-1, 0, 3, 2**31 - 1, 2**40, 2**62, 2**70]
NONSENSE = [*INTEGERS, DELETE, None, True, 1.5, 1e308, float("inf"), "", "x", "\0", [], [[]], [2**40] * 2, {}, {"x": 1}]


def places(tree, path=()):
    """The path to every value."""
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else []:
        yield (*path, key)
        yield from places(item, (*path, key))


def value_at(tree, path):
    for key in path:
        tree = tree[key]
    return tree


def lookalikes(value):
    """Other values of the same type, which no check of types or of sizes refuses."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value - 1]
    if isinstance(value, list) and value != value[::-1]:
        return [value[::-1]]
    return [value + "0"] if isinstance(value, str) else []


def change(tree, path, value):
    if value is DELETE:
        del value_at(tree, path[:-1])[path[-1]]
    else:
        value_at(tree, path[:-1])[path[-1]] = value


class Manifest:
    """That of a checkpoint or of a quantized folder."""

    def __init__(self, path):
        self.path = path

    def read(self):
        tree = json.loads(self.path.read_bytes())
        self.format, _ = tree.pop("format"), tree.pop("checksum")
        for holder in self.holders(tree):
            holder["note"] = self.decode(holder["note"])
        return tree

    def write(self, tree):
        for holder in self.holders(tree):
            holder["note"] = self.encode(holder["note"]) if isinstance(holder["note"], dict) else holder["note"]
        body = json.dumps(tree)[1:].encode() + b"\n"
        first = f'{{"format": "{self.format}", "checksum": "{xxhash.xxh3_64_hexdigest(body)}",\n'
        self.path.write_bytes(first.encode() + body)

    def holders(self, tree):
        stores = tree["stores"] if isinstance(tree.get("stores"), list) else []
        return [store for store in stores if isinstance(store, dict) and "note" in store]

    decode, encode = staticmethod(json.loads), staticmethod(json.dumps)


class DiskManifest(Manifest):
    def holders(self, tree):
        return [tree] if "note" in tree else []

    def decode(self, note):
        return json.loads(base64.b64decode(note))

    def encode(self, note):
        return base64.b64encode(json.dumps(note).encode()).decode()


class Segment:
    """The trailer and the first keys of a disk store's newest segment."""

    def __init__(self, folder):
        self.manifest = DiskManifest(folder / "embank-store.json")

    def read(self):
        self.path = self.manifest.path.parent / "embank-segments" / self.manifest.read()["segments"][-1]["name"]
        data = self.path.read_bytes()
        trailer = struct.unpack("<3Q", data[-32:-8])
        self.entries, self.keys = data[: -32 - 8 * trailer[1]], data[-32 - 8 * trailer[1] : -32]
        return {"trailer": list(trailer), "keys": list(struct.unpack("<2q", self.keys[:16]))}

    def write(self, tree):
        end = words(tree.get("keys")) + self.keys[16:] + words(tree.get("trailer")) + b"embankrs"
        self.path.write_bytes(self.entries + end)
        manifest, checksum = self.manifest.read(), xxhash.xxh3_64_hexdigest(self.path.name.encode() + end)
        manifest["segments"][-1].update(size=len(self.entries + end), checksum=checksum)
        self.manifest.write(manifest)


def words(value):
    if isinstance(value, list):
        return b"".join(map(words, value))
    return (value % 2**64).to_bytes(8, "little") if isinstance(value, int) else str(value).encode()


class RedisState:
    def __init__(self, server, namespace):
        self.call, self.key = server.call, f"embank:named:{namespace}:state"

    def read(self):
        items = iter(map(bytes.decode, self.call("HGETALL", self.key)))
        fields = sorted(zip(items, items, strict=True))  # each server has its own order
        tree = {name: text if name == "writer" else json.loads(text) for name, text in fields}
        self.checksum = tree["checksum"]
        return tree

    def write(self, tree):
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in tree.items()}
        if "note" in tree and tree.get("checksum") == self.checksum:
            texts["checksum"] = xxhash.xxh3_64_intdigest(texts["note"].encode())
        self.call("DEL", self.key)
        for name, text in texts.items():
            self.call("HSET", self.key, name, text)


class RedisRows:
    """The keys of two records, and the layouts that they name."""

    def __init__(self, server, namespace):
        self.call, self.key = server.call, f"embank:named:{namespace}:rows"

    def read(self):
        self.records = {key: self.call("HGET", self.key, key) for key in sorted(self.call("HKEYS", self.key))[:2]}
        return [[int.from_bytes(key, "little"), record[0]] for key, record in self.records.items()]

    def write(self, tree):
        self.call("HDEL", self.key, *self.records)
        for row, record in zip(tree, self.records.values(), strict=True):
            if isinstance(row, list):
                self.call("HSET", self.key, words(row[0]), words(row[1])[:4] + record[4:])


class Maps:
    """The arrays of a module's id maps, by table. `keep` is given the changed ones, to put them away."""

    def __init__(self, bags, keep):
        self.keep, self.states = keep, {}
        for key, array in bags.state_dict().items():
            if not key.endswith(".weight"):
                table, _, name = key.split(".")
                self.states.setdefault(table, {})[name] = array.clone()

    def read(self):
        return {table: {name: array.tolist() for name, array in one.items()} for table, one in self.states.items()}

    def write(self, tree):
        changed = {}
        for table, state in self.states.items():
            arrays = tree[table] if isinstance(tree.get(table), dict) else {}
            changed[table] = {name: array_of(one, state.get(name, torch.zeros(0))) for name, one in arrays.items()}
        self.keep(changed)


def put_in_state_dict(state, maps):
    for table, arrays in maps.items():
        keys = [key for key in state if key.startswith(f"{table}.") and not key.endswith(".weight")]
        for key in keys:
            del state[key]
        state.update({f"{keys[0].rpartition('.')[0]}.{name}": array for name, array in arrays.items()})


def put_in_store(records, maps):
    """Each array here is small enough for one record."""
    note = json.loads(records.note())
    for table, arrays in maps.items():
        if entry := note["tables"].get(f"{table}\0ids"):
            entry["ids"] = {name: array.nbytes for name, array in arrays.items()}
            for row, array in enumerate(array for array in arrays.values() if len(array)):
                record = np.zeros((1, 4 + 1024), np.uint8)
                record[0, 4 : 4 + array.nbytes] = array.view(torch.uint8).numpy()
                records.write(np.array([(entry["number"] << 47) + row]), record)
    records.commit(json.dumps(note).encode())


def array_of(values, original):
    """With the original's dtype, if they are integers."""
    values = values if isinstance(values, list) else [values]
    if all(isinstance(value, int) for value in values):
        return torch.tensor([min(value, 2**63 - 1) for value in values], dtype=torch.int64).to(original.dtype)
    return torch.zeros(len(values))


class Message:
    """One file of a log: its header and, if it has one, the JSON in its note."""

    def __init__(self, path):
        self.path = path

    def read(self):
        data = self.path.read_bytes()
        body = 68 + int.from_bytes(data[64:68], "little")
        header = json.loads(data[68:body])
        self.fields, note = data[24:64], data[body : body + header["note"]]
        self.note_size, self.blocks, self.is_delta = len(note), data[body + len(padded(note)) :], data[60] == 0
        if note and self.is_delta:
            end = 8 + int.from_bytes(note[:8], "little")
            note, self.tensors = note[8:end], note[len(padded(note[:end])) :]
        return {"header": header, **({"note": json.loads(note)} if note else {})}

    def write(self, tree):
        header, note = tree.get("header"), json.dumps(tree["note"]).encode() if "note" in tree else b""
        if note and self.is_delta:
            note = padded(len(note).to_bytes(8, "little") + note) + self.tensors
        if isinstance(header, dict) and repr(header.get("note")) == repr(self.note_size):
            header["note"] = len(note)
        text = json.dumps(header).encode()
        text += b" " * (-(68 + len(text)) % 64)
        sealed = self.fields + len(text).to_bytes(4, "little") + text + padded(note) + self.blocks
        self.path.write_bytes(b"embankS\n" + words([1, xxhash.xxh3_64_intdigest(sealed)]) + sealed)


def padded(data):
    return data + bytes(-len(data) % 64)
