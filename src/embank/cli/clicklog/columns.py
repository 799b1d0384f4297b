"""Which column plays which role: as the user says, or else by default."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from embank.cli.clicklog import cells
from embank.cli.clicklog.errors import DataError, brief
from embank.cli.clicklog.files import Block, LogFile, is_unnamed, normalize
from embank.cli.clicklog.layout import CRITEO_DENSE, CRITEO_IDS

Role = Literal["label", "dense", "ids", "multi", "ignore"]

_LABELS = ("label", "click", "clicked", "is_click", "target", "y")
_AVAZU = {"id", "click", "hour", "c1", "c14", "c21"}


@dataclass(frozen=True)
class Choices:
    """What the user said. `patterns` holds names or wildcards, alone or joined by commas."""

    label: str | None = None
    label_threshold: float | None = None
    patterns: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    multi_separator: str = "|"

    def mentions(self, name: str) -> bool:
        """Whether an option gives this column a role by its name, and not by a wildcard."""
        texts = [self.label or "", *(text for texts in self.patterns.values() for text in texts)]
        return any(normalize(part) == name for text in texts for part in text.split(","))


@dataclass(frozen=True)
class Columns:
    """Names are sorted, so the order of a file's columns does not change the model."""

    label: str
    label_threshold: float | None
    dense: list[str]
    ids: list[str]
    multi: list[str]
    multi_separator: str

    @property
    def used(self) -> list[str]:
        return [self.label, *self.dense, *self.ids, *self.multi]


def named_roles(file: LogFile, choices: Choices) -> dict[str, Role]:
    """The roles that need no look at the data: the user's, and those in well-known logs."""
    roles: dict[str, Role] = {}
    for role, patterns in choices.patterns.items():
        for name in (name for pattern in patterns for name in _matches(file, pattern, role)):
            if roles.setdefault(name, role) != role:
                raise DataError(file.path, f"column {name!r} is given to both --{roles[name]} and --{role}")
    return _known_roles(file.names) | roles | {_label(file, choices): "label"}


def choose_columns(roles: Mapping[str, Role], sample: Sequence[Block], choices: Choices) -> Columns:
    """Completes `roles` from the values in `sample`."""
    file = sample[0].file
    found: dict[Role, list[str]] = {"label": [], "dense": [], "ids": [], "multi": [], "ignore": []}
    for name in sorted(file.names, key=_natural_order):
        found[roles.get(name) or _guess(sample, name)].append(name)
    if not found["ids"] and not found["multi"]:
        raise DataError(file.path, "no column holds ids: name some with --ids or --multi")
    return Columns(
        found["label"][0],
        choices.label_threshold,
        found["dense"],
        found["ids"],
        found["multi"],
        choices.multi_separator,
    )


def _label(file: LogFile, choices: Choices) -> str:
    """A usual name that the user gave another role is the last resort."""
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


def _guess(sample: Sequence[Block], name: str) -> Role:
    if cells.is_list(sample[0], name):
        return "multi"
    return "dense" if cells.has_fractions(sample, name) else "ids"
