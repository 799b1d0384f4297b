"""What messages carry beside rows: a snapshot's `Description` of the tables, and a delta's `Extra` dense state."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank._util.communicator import MAX_RANKS
from embank.checkpoint.values import MALFORMED, Encoder, rebuild
from embank.errors import CheckpointError, ConfigError, RangeError
from embank.formats.manifest import padding_entry
from embank.formats.tensor_file import DTYPES, TABLE_DTYPES, dtype_name
from embank.ids import Hashed
from embank.ids.declarations import declaration_of
from embank.kernels import rng
from embank.serving.codec import width_of
from embank.stores.metadata import InitSpec
from embank.stream.message import DamagedMessageError, RowBlock, is_count, padded
from embank.table import Table
from embank.tables.storage import Settings


class StreamedTable(NamedTuple):
    """What a replica needs to know of one table.

    Attributes:
        start: For a table in a store, how to initialize the rows that were never written. A snapshot leaves those out.
        ids: Its id map's description, if it has one.
    """

    name: str
    rows: int
    dim: int
    features: dict[str, Any]
    precision: str
    start: InitSpec | None = None
    ids: dict[str, Any] | None = None
    padding_id: int | None = None

    @property
    def has_row_ids(self) -> bool:
        """Whether its rows pass from id to id, as with `Pruned` and `Dynamic`. Then each is sent with its id."""
        return self.ids is not None and self.ids.get("kind") != Hashed.kind

    @property
    def is_sent_whole(self) -> bool:
        """Whether a snapshot has every one of its rows."""
        return self.start is None and not self.has_row_ids

    @property
    def declared(self) -> Table:
        ids = None if self.ids is None else declaration_of(self.ids)
        return Table(self.name, self.rows, self.dim, features=dict(self.features), ids=ids, padding_id=self.padding_id)

    @property
    def width(self) -> int:
        """The bytes of one quantized row."""
        return width_of(self.dim, self.precision)

    def encode(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rows": self.rows,
            "dim": self.dim,
            "features": self.features,
            "precision": self.precision,
            "start": self.start.encode() if self.start else None,
            "ids": self.ids,
            **padding_entry(self.declared),
        }

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "StreamedTable":
        if unknown := fields.keys() - {"name", "rows", "dim", "features", "precision", "start", "ids", "padding_id"}:
            raise ValueError(f"a table has the unknown field {min(unknown)!r}")
        name, rows, dim = fields["name"], fields["rows"], fields["dim"]
        start = None if fields.get("start") is None else InitSpec.decode(fields["start"])
        optional = start, fields.get("ids"), fields.get("padding_id")
        table = cls(name, rows, dim, fields["features"], fields["precision"], *optional)
        id_map = table.declared.ids
        if not table.width or table.ids != (id_map and id_map.describe(rows)) or (table.has_row_ids and start):
            raise ValueError(f"table {name!r} is impossible")
        if start and start.dim != dim:
            raise ValueError(f"table {name!r} has an impossible start")
        return table


class Description(NamedTuple):
    """A run's tables, at their full size. Each of a trainer's `ranks` publishes its own rows of them to its own log."""

    tables: list[StreamedTable]
    settings: Settings
    ranks: int = 1

    def merged(self, other: "Description") -> "Description":
        """Adds what another rank's description says. A rank knows `start` only for the tables that it holds."""
        if [t._replace(start=None) for t in self.tables] != [t._replace(start=None) for t in other.tables]:
            raise DamagedMessageError("the log's parts describe different tables")
        pairs = zip(self.tables, other.tables, strict=True)
        return self._replace(tables=[own._replace(start=own.start or its.start) for own, its in pairs])

    def encode(self) -> np.ndarray:
        contents = {
            "tables": [table.encode() for table in self.tables],
            "noise": rng.VERSION,
            "strict": self.settings.strict,
            "output_dtype": dtype_name(self.settings.output_dtype),
            "joined": self.settings.sequence_output,
        }
        if self.ranks > 1:
            contents["parts"] = self.ranks
        return np.frombuffer(json.dumps(contents).encode(), np.uint8)

    @classmethod
    def decode(cls, data: np.ndarray) -> "Description":
        try:
            contents = json.loads(data.tobytes())
            tables = [StreamedTable.decode(fields) for fields in contents["tables"]]
            if not tables:
                raise ValueError("no tables")
            output_dtype = TABLE_DTYPES[contents["output_dtype"]]
            settings = Settings(bool(contents["strict"]), output_dtype, bool(contents["joined"]))
            rng_version = contents["noise"]
            ranks = contents.get("parts", 1)
            if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
                raise ValueError("an impossible number of parts")
        except (*MALFORMED, AttributeError, ConfigError) as error:
            raise DamagedMessageError(f"its description is malformed ({error!r})") from error
        if rng_version != rng.VERSION and any(table.start for table in tables):
            raise DamagedMessageError("its unwritten rows need another version of embank's random numbers")
        return cls(tables, settings, ranks)

    def check(self, blocks: list[RowBlock]) -> None:
        """Refuses blocks that do not fit their tables."""
        floors: dict[int, int] = {}  # by table: its rows ascend from block to block too
        for number, rows, values, row_ids, deletes in blocks:
            if number >= len(self.tables):
                raise DamagedMessageError(f"it changes table {number}, and there are {len(self.tables)}")
            table = self.tables[number]
            mapped = row_ids is not None
            if values.shape[1] != table.width or mapped != table.has_row_ids or (len(deletes) and not mapped):
                raise DamagedMessageError(f"its rows are not those of table {table.name!r}")
            id_space = table.ids and table.ids["id_space"]
            if id_space and row_ids is not None and ((row_ids < 0) | (row_ids >= id_space)).any():
                raise DamagedMessageError(f"it gives a row to an id outside table {table.name!r}")
            if len(deletes) and np.isin(deletes, rows, assume_unique=True).any():
                raise DamagedMessageError(f"it both changes and deletes a row of table {table.name!r}")
            floor = floors.get(number, 0)
            for listed in filter(len, (rows, deletes)):
                if not (listed[0] >= floor and listed[-1] < table.rows and (listed[1:] > listed[:-1]).all()):
                    raise DamagedMessageError(f"its rows are out of order, or outside table {table.name!r}")
                floors[number] = max(floors.get(number, 0), int(listed[-1]) + 1)


class _ExtraEncoder(Encoder):
    """Also keeps the maximum of each floating-point value, by its keys. That is NaN if any element is."""

    def __init__(self) -> None:
        super().__init__("extra")
        self.maxima: dict[tuple[Any, ...], Any] = {}

    def encode(self, value: Any, *keys: Any) -> Any:
        tree = super().encode(value, *keys)
        if isinstance(value, torch.Tensor):
            if value.is_floating_point() and value.numel():
                self.maxima[keys] = (value.float() if value.itemsize == 1 else value).detach().amax()
        elif isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            self.maxima[keys] = np.max(value, initial=0)
        return tree


class Extra:
    """A copy of the dense state that travels with a version: any value that a checkpoint's `extra` takes.

    Tensors are copied on their own device, so the constructor does not wait for a GPU.
    """

    def __init__(self, value: Any) -> None:
        encoder = _ExtraEncoder()
        self._maxima = encoder.maxima
        try:
            self._tree = encoder.encode(value)
        except CheckpointError as error:
            raise ConfigError(str(error).replace("cannot save", "cannot publish", 1)) from None
        self.tensors = {name: _contiguous_copy(tensor) for name, tensor in encoder.tensors.items()}
        devices = {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}
        self._copied = [torch.cuda.current_stream(device).record_event() for device in devices]

    def encode(self) -> np.ndarray:
        """Its bytes. On a GPU, this waits for the copies. Raises `RangeError` if a value has NaN."""
        if self._tree is None:
            return np.empty(0, np.uint8)
        for event in self._copied:
            event.synchronize()
        for keys, maximum in self._maxima.items():
            if math.isnan(maximum):
                raise RangeError(f"cannot publish extra{''.join(f'[{key!r}]' for key in keys)}: it has NaN")
        shapes = {name: [dtype_name(tensor.dtype), list(tensor.shape)] for name, tensor in self.tensors.items()}
        text = json.dumps({"value": self._tree, "tensors": shapes}).encode()
        pieces = [np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)]
        pieces += [one.view(-1).view(torch.uint8).cpu().numpy() for one in self.tensors.values() if one.numel()]
        return np.concatenate([run for one in pieces for run in (one, np.zeros(padded(len(one)) - len(one), np.uint8))])

    @staticmethod
    def decode(data: np.ndarray) -> Any:
        """The value that was copied. Its tensors are on the CPU, and are views of `data`."""
        if not len(data):
            return None
        end = 8 + int.from_bytes(data[:8].tobytes(), "little")
        tensors = {}
        try:
            contents = json.loads(data[8:end].tobytes())
            for name, (kind, shape) in contents["tensors"].items():
                if kind not in DTYPES or not all(map(is_count, shape)):
                    raise ValueError(f"{name!r} has an impossible dtype or shape")
                dtype = getattr(torch, kind)
                start = padded(end)
                end = start + math.prod(shape) * dtype.itemsize
                if end > start:
                    tensors[name] = torch.from_numpy(data[start:end]).view(dtype).view(shape)
                else:
                    tensors[name] = torch.empty(0, dtype=dtype, device="cpu").view(shape)
            return rebuild(contents["value"], lambda name, _: tensors[name])
        except (*MALFORMED, RuntimeError, AttributeError) as error:
            raise DamagedMessageError(f"its extra is malformed ({error!r})") from error


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
