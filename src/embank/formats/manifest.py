"""The manifest `embank.json`, which says what a saved folder holds. The TypedDicts here are its stored schema."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast, get_args, get_origin, get_type_hints, is_typeddict

from embank.errors import CheckpointError
from embank.formats.atomic_dir import has_checksum, with_checksum
from embank.table import IdMap, Table

NAME = "embank.json"
SIGNATURE = b'{"format": "embank",'
MAX_BYTES = 64 << 20
_FORMAT = "embank"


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
    init_key: NotRequired[int]  # if the module's seed does not decide its first values
    padding_id: NotRequired[int]
    pretrained: NotRequired[Any]  # if it starts from a file, its encoded `InitSpec`


class ModuleEntry(TypedDict):
    seed: int
    noise: int
    tables: list[TableEntry]


class OptimizerEntry(TypedDict):
    type: str
    parameters: list[str]
    state: Any
    options: Any  # the rest of its state dict


class SegmentEntry(TypedDict):
    """What a manifest, of a disk store or of a checkpoint, says of a segment file."""

    name: str
    size: int
    checksum: str


class StoreEntry(TypedDict):
    type: str
    note: str
    segments: list[SegmentEntry]  # oldest first


class Manifest(TypedDict):
    """The fields that the manifest of every kind of folder has."""

    kind: str
    version: int
    files: dict[str, FileEntry]  # by role
    stores: NotRequired[list[StoreEntry]]


class Checkpoint(Manifest):
    modules: dict[str, ModuleEntry]
    model: dict[str, Any]
    optimizers: list[OptimizerEntry]
    extra: Any
    extras: NotRequired[list[Any]]  # those of the ranks after the first


class QuantizedEntry(TypedDict):
    name: str
    rows: int  # ids, pruned ones included
    dim: int
    precision: str
    features: dict[str, str | None]
    key: str  # of its rows
    remap: str | None  # the key of its remap
    ids: NotRequired[Any]  # the description of a hashed or dynamic id map, or None
    owners: NotRequired[str | None]  # the keys of a dynamic map's arrays
    used: NotRequired[str | None]
    padding_id: NotRequired[int]


def padding_entry(table: Table) -> Any:
    """The field that only the entry of a table with padding has. An older reader would pass it over."""
    return {} if table.padding_id is None else {"padding_id": table.padding_id}


def table_of(entry: TableEntry | QuantizedEntry, ids: IdMap | None) -> Table:
    """The declaration that a saved table is looked up by."""
    features, padding_id = cast(dict, entry["features"]), entry.get("padding_id")
    return Table(entry["name"], entry["rows"], entry["dim"], features=features, ids=ids, padding_id=padding_id)


def map_keys(entry: QuantizedEntry) -> dict[str, str]:
    """The keys of a table's tensors in the file of remaps."""
    keys = {"remap": entry["remap"], "owners": entry.get("owners"), "used": entry.get("used")}
    return {part: key for part, key in keys.items() if key is not None}


class Quantized(Manifest):
    tables: list[QuantizedEntry]
    strict: bool
    output_dtype: str
    joined: bool


class FolderKind(NamedTuple):
    version: int  # the newest that is written or read
    schema: type
    roles: tuple[str, ...]


KINDS = {
    "checkpoint": FolderKind(4, Checkpoint, ("model", "optimizer", "extra")),
    "quantized": FolderKind(2, Quantized, ("rows", "remaps", "digests")),
}


class DamagedError(CheckpointError):
    """A file is not as embank wrote it."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return "{} is damaged: {}".format(*self.args)


def role_of(role: str, rank: int) -> str:
    """The key of a rank's file in a manifest's `files`."""
    return f"{role}@{rank}" if rank else role


def writer_of(key: str) -> tuple[str, int]:
    """The inverse of `role_of`: a file's role and rank."""
    role, _, rank = key.partition("@")
    return role, int(rank or 0)


def render(manifest: Manifest) -> bytes:
    """Encodes a manifest as JSON, a field per line. The first line has the checksum of all that follows it."""
    lines = (f'"{name}": {json.dumps(value, allow_nan=False)}' for name, value in manifest.items())
    body = (",\n".join(lines) + "}\n").encode()
    text = with_checksum(_FORMAT, body)
    if len(text) > MAX_BYTES:
        raise CheckpointError(f"{NAME} would exceed {MAX_BYTES >> 20} MiB: save long lists as tensors or arrays")
    return text


def parse(text: bytes, path: Path) -> Manifest:
    """The inverse of `render`. It checks the version, the checksum and every field's type."""
    if not text.startswith(SIGNATURE):
        raise CheckpointError(f"{path} was not written by embank, or its start is damaged")
    if len(text) > MAX_BYTES:
        raise DamagedError(path, f"it exceeds {MAX_BYTES >> 20} MiB")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(path, f"it is not JSON ({error})") from error
    # The version comes first, since a later one may change anything else.
    kind, version = KINDS.get(str(fields.get("kind"))), fields.get("version")
    if kind and isinstance(version, int) and version > kind.version:
        raise CheckpointError(f"{path} has format version {version}, and this embank reads {kind.version}: upgrade it")
    if not has_checksum(_FORMAT, text):
        raise DamagedError(path, "its checksum is wrong")
    if not kind:
        raise CheckpointError(f"{path} is of kind {fields.get('kind')!r}, which this embank does not know: upgrade it")
    _check(fields, kind.schema, "manifest", path)
    ranks = range(1 + len(fields.get("extras", ())) if kind.schema is Checkpoint else 1)
    if fields["files"].keys() != {role_of(role, rank) for role in kind.roles for rank in ranks}:
        raise DamagedError(path, f"it must name one file for each of {kind.roles}")
    return cast(Manifest, fields)


def _check(value: Any, schema: Any, where: str, path: Path) -> None:
    """Raises unless `value` has the type that the annotation `schema` gives."""
    types, fields, items = _meaning(schema)
    if types and type(value) not in types:
        raise DamagedError(path, f"{where} has the wrong type")
    for name, field in fields.items():
        if name in value:
            _check(value[name], field, f"{where}.{name}", path)
        elif name in schema.__required_keys__:
            raise DamagedError(path, f"{where} has no field {name!r}")
    if items is not Any:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check(item, items, f"{where}[{key!r}]", path)


@cache
def _meaning(schema: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """The types that an annotation allows, the fields that it requires, and the annotation of its items."""
    if is_typeddict(schema):
        return (dict,), get_type_hints(schema), Any
    if get_origin(schema) in (dict, list):
        return (get_origin(schema),), {}, get_args(schema)[-1]
    return () if schema is Any else get_args(schema) or (schema,), {}, Any
