"""`embank.json`: what a folder holds, under a checksum of its own."""

import json
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypedDict, cast, get_args, get_origin, get_type_hints, is_typeddict

import xxhash

from embank.errors import CheckpointError

NAME = "embank.json"
SIGNATURE = b'{"format": "embank",'
MAX_BYTES = 64 << 20


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]
    checksum: str


class FileEntry(TypedDict):
    name: str
    tensors: dict[str, TensorEntry]  # in the file's order


class TableEntry(TypedDict):
    name: str
    key: str  # of its weights, in the model's state
    rows: int
    dim: int
    dtype: str
    features: dict[str, str | None]
    optimizer: str | None
    steps: int | None


class ModuleEntry(TypedDict):
    seed: int
    noise: int
    tables: list[TableEntry]


class OptimizerEntry(TypedDict):
    type: str
    parameters: list[str]
    state: Any
    options: Any  # the rest of its state dict


class Manifest(TypedDict):
    """What every kind of folder has."""

    kind: str
    version: int
    files: dict[str, FileEntry]  # by role


class Checkpoint(Manifest):
    modules: dict[str, ModuleEntry]
    model: dict[str, Any]
    optimizers: list[OptimizerEntry]
    extra: Any


# Each kind's newest version, and its fields.
KINDS: dict[str, tuple[int, type]] = {"checkpoint": (1, Checkpoint)}


class DamagedError(CheckpointError):
    """A file is not as embank wrote it."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return "{} is damaged: {}".format(*self.args)


def render(manifest: Manifest) -> bytes:
    """One JSON object with a field per line. The first line has the checksum of all that follows it."""
    lines = (f'"{name}": {json.dumps(value, allow_nan=False)}' for name, value in manifest.items())
    body = (",\n".join(lines) + "}\n").encode()
    text = _first_line(body) + b"\n" + body
    if len(text) > MAX_BYTES:
        raise CheckpointError(f"{NAME} would exceed {MAX_BYTES >> 20} MiB: save long lists as tensors or arrays")
    return text


def parse(text: bytes, path: Path) -> Manifest:
    if not text.startswith(SIGNATURE):
        raise CheckpointError(f"{path} was not written by embank, or its start is damaged")
    if len(text) > MAX_BYTES:
        raise DamagedError(path, f"it exceeds {MAX_BYTES >> 20} MiB")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(path, f"it is not JSON ({error})") from error
    # The version comes first, since a later one may change anything else.
    kind, version = str(fields.get("kind")), fields.get("version")
    newest, schema = KINDS.get(kind, (0, None))
    if schema and isinstance(version, int) and version > newest:
        raise CheckpointError(f"{path} has format version {version}, and this embank reads up to {newest}: upgrade it")
    first_line, _, body = text.partition(b"\n")
    if first_line != _first_line(body):
        raise DamagedError(path, "its checksum is wrong")
    if not schema:
        raise CheckpointError(f"{path} is of kind {kind!r}, which this embank does not know: upgrade it")
    _check(fields, schema, "manifest", path)
    return cast(Manifest, fields)


def _first_line(body: bytes) -> bytes:
    return SIGNATURE + f' "checksum": "{xxhash.xxh3_64_hexdigest(body)}",'.encode()


_fields_of = cache(get_type_hints)


def _check(value: Any, schema: Any, where: str, path: Path) -> None:
    """Raises unless `value` has the type that the annotation `schema` gives."""
    if schema is Any:
        return
    origin = dict if is_typeddict(schema) else get_origin(schema)
    if type(value) not in (get_args(schema) if origin is UnionType else [origin or schema]):
        raise DamagedError(path, f"{where} is missing or has the wrong type")
    if is_typeddict(schema):
        for name, field in _fields_of(schema).items():
            if name not in value:
                raise DamagedError(path, f"{where} has no field {name!r}")
            _check(value[name], field, f"{where}.{name}", path)
    elif origin in (dict, list):
        for key, item in value.items() if origin is dict else enumerate(value):
            _check(item, get_args(schema)[-1], f"{where}[{key!r}]", path)
