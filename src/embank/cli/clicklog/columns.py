"""The role of each column, and how its cells become numbers, labels or ids.

Text and Parquet's own types give the same values.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embank.cli.clicklog.files import (
    CRITEO_DENSE,
    CRITEO_IDS,
    CellBlock,
    DataError,
    LogFile,
    brief,
    is_unnamed,
    normalize,
)

Role = Literal["label", "dense", "ids", "multi", "ignore"]

_LABELS = ("label", "click", "clicked", "is_click", "target", "y")
_AVAZU = {"id", "click", "hour", "c1", "c14", "c21"}

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
# 1,5 and $1,234.50 and 2.5 kg count too, so that `parse_numbers` refuses them and they do not pass for ids.
_DECIMAL = r"(\d*[.,]|\d{1,3}(,\d{3})+\.|\d{1,3}([.\pZ]\d{3})+,)\d*[1-9]\d*"
_WITH_UNIT = rf"(\p{{Sc}}\pZ?[+-]?)?{_DECIMAL}(\pZ?(\p{{Sc}}|%|°?\pL{{1,3}}))?"
_FRACTION = rf"^[+-]?({_WITH_UNIT}|[\d.]+[eE]-\d+|\d\.\d+[eE]\+\d+)$"  # not the hex id 12e45678
_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", r"\n"]
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"} | dict.fromkeys(_MISSING)


@dataclass(frozen=True)
class ColumnOptions:
    """What the user said about columns. `patterns` holds names or wildcards, alone or joined by commas."""

    label: str | None = None
    label_threshold: float | None = None
    patterns: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    multi_separator: str = "|"

    def mentions(self, name: str) -> bool:
        """Whether an option gives this column a role by its name, and not by a wildcard."""
        texts = [self.label or "", *(text for texts in self.patterns.values() for text in texts)]
        return any(normalize(part) == name for text in texts for part in text.split(","))


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that a model reads, by role. Names are sorted, so their order in a file does not matter."""

    label: str
    label_threshold: float | None
    dense: list[str]
    ids: list[str]
    multi: list[str]
    multi_separator: str

    @property
    def used(self) -> list[str]:
        return [self.label, *self.dense, *self.ids, *self.multi]

    def encode(self) -> dict[str, object]:
        """These keys are in checkpoints and in the JSON result."""
        return {
            "label": self.label,
            "label_threshold": self.label_threshold,
            "dense": self.dense,
            "ids": self.ids,
            "multi": self.multi,
            "multi_separator": self.multi_separator,
        }


def named_roles(file: LogFile, choices: ColumnOptions) -> dict[str, Role]:
    """The roles that need no look at the data: the user's, and those in well-known logs."""
    roles: dict[str, Role] = {}
    for role, patterns in choices.patterns.items():
        for name in (name for pattern in patterns for name in _matches(file, pattern, role)):
            if roles.setdefault(name, role) != role:
                raise DataError(file.path, f"column {name!r} is given to both --{roles[name]} and --{role}")
    return _known_roles(file.names) | roles | {_label(file, choices): "label"}


def choose_columns(roles: Mapping[str, Role], sample: Sequence[CellBlock], choices: ColumnOptions) -> ColumnRoles:
    """Completes `roles` from the values in `sample`."""
    file = sample[0].file
    found: dict[Role, list[str]] = {"label": [], "dense": [], "ids": [], "multi": [], "ignore": []}
    for name in sorted(file.names, key=_natural_order):
        found[roles.get(name) or _guess(sample, name)].append(name)
    if not found["ids"] and not found["multi"]:
        raise DataError(file.path, "no column holds ids: name some with --ids or --multi")
    return ColumnRoles(
        found["label"][0],
        choices.label_threshold,
        found["dense"],
        found["ids"],
        found["multi"],
        choices.multi_separator,
    )


def _label(file: LogFile, choices: ColumnOptions) -> str:
    """Finds the label column. A usual name that the user gave another role is the last resort."""
    label = choices.label
    for name in sorted(_LABELS, key=choices.mentions) if label is None else [normalize(label)]:
        if name in file.names:
            return name
    problem = "no label column: name it with --label" if label is None else f"no column {label!r} for --label"
    raise DataError(file.path, f"{problem}. The header has {brief(file.names)}")


def _matches(file: LogFile, text: str, role: Role) -> list[str]:
    if normalize(text) in file.names:
        return [normalize(text)]
    if "," in text:
        return [name for part in text.split(",") for name in _matches(file, part, role)]
    if found := [name for name in file.names if fnmatchcase(name, normalize(text))]:
        return found
    raise DataError(file.path, f"no column {text!r} for --{role}. The header has {brief(file.names)}")


def _known_roles(names: Sequence[str]) -> dict[str, Role]:
    roles: dict[str, Role] = {name: "ignore" for name in names if is_unnamed(name)}
    is_criteo = {*CRITEO_DENSE, *CRITEO_IDS}.issubset(names)
    if is_criteo:
        roles.update((name, "dense") for name in CRITEO_DENSE)
    if is_criteo or _AVAZU.issubset(names):
        roles["id"] = "ignore"  # it numbers the rows
    return roles


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _guess(sample: Sequence[CellBlock], name: str) -> Role:
    """A column is dense if at least one cell in a hundred is a number that is not whole."""
    if is_list(sample[0], name):
        return "multi"
    text = pa.concat_arrays([parse_ids(block, name) for block in sample])
    fractions = pc.match_substring_regex(pc.ascii_trim_whitespace(text), _FRACTION)
    return "dense" if 100 * fractions.true_count >= len(text) else "ids"


def parse_numbers(
    block: CellBlock, name: str, advice: str = "If the column holds ids, name it with --ids"
) -> np.ndarray:
    """The column as float32, with NaN for a missing value."""
    try:
        values = pc.cast(block.cells[name], pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = _spelled_as_numbers(_text(block, name, block.cells[name]))
        bad = pc.invert(pc.match_substring_regex(text, _NUMBER))
        _refuse(block, name, bad, f"is not a number such as 1234.5. {advice}")
        values = pc.cast(text, pa.float64())
    result = pc.cast(values, pa.float32()).to_numpy(zero_copy_only=False)
    _refuse(block, name, np.isinf(result), "is too large for float32")
    return result


def parse_labels(block: CellBlock, name: str, threshold: float | None) -> np.ndarray:
    """The column as booleans."""
    values = parse_numbers(block, name, "A label can also be true, false, yes or no")
    _refuse(block, name, np.isnan(values), "is no label, and every row needs one")
    if threshold is not None:
        return values >= threshold
    advice = "is not 0 or 1. With --label-threshold X, labels of X or more count as 1"
    _refuse(block, name, (values != 0) & (values != 1), advice)
    return values == 1


def parse_ids(block: CellBlock, name: str) -> pa.StringArray:
    """The column as text. A missing id is the empty string, an id like any other."""
    return _text(block, name, block.cells[name]).fill_null("")


def parse_bags(block: CellBlock, name: str, separator: str) -> tuple[pa.StringArray, np.ndarray]:
    """All ids of a multi-valued column as text, and how many each row has."""
    column = block.cells[name]
    if not is_list(block, name):
        text = pc.utf8_trim_whitespace(parse_ids(block, name))
        column = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return _text(block, name, column.flatten()).fill_null(""), lengths


def is_list(block: CellBlock, name: str) -> bool:
    return isinstance(block.cells[name].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _text(block: CellBlock, name: str, values: pa.Array) -> pa.StringArray:
    if pa.types.is_float64(values.type) and block.file.spelling > 1:
        return _floats_as_text(values)
    try:
        return values.cast(options=pc.CastOptions(pa.string(), allow_invalid_utf8=True))  # raw bytes are ids too
    except pa.ArrowNotImplementedError:
        place = f"{block.file.path}, column {name!r}"
        raise DataError(place, f"{values.type} is not one number or id: see --multi and --ignore") from None


def _floats_as_text(values: pa.DoubleArray) -> pa.StringArray:
    """Writes whole floats without an exponent: pandas makes floats of integer ids that have gaps."""
    is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    return pc.coalesce(
        pc.if_else(is_integer, values, None).cast(pa.int64()).cast(pa.string()), values.cast(pa.string())
    )


def _spelled_as_numbers(text: pa.StringArray) -> pa.StringArray:
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    word = pc.index_in(text, pa.array(list(_WORDS)))
    return pc.if_else(word.is_valid(), pa.array(list(_WORDS.values())).take(word), text)


def _refuse(block: CellBlock, name: str, bad: np.ndarray | pa.BooleanArray, problem: str) -> None:
    """Raises for the first cell that is `bad`, if any."""
    rows = np.flatnonzero(bad if isinstance(bad, np.ndarray) else bad.fill_null(False))
    if len(rows):
        (row,) = block.cells.slice(rows[0], 1).to_pylist()
        if all(normalize(str(cell)) == column for column, cell in row.items()):
            problem = "repeats the header. Name the files one by one, and do not join them"
        shown = "an empty cell" if row[name] is None else repr(row[name])[:60]
        raise block.error(name, rows[0], f"{shown} {problem}")
