"""`--ids`, which names columns or chooses the tables' id map."""

from collections.abc import Sequence
from pathlib import Path

from embank.cli.clicklog.columns import Choices
from embank.cli.clicklog.errors import DataError
from embank.cli.clicklog.files import open_file
from embank.errors import ConfigError
from embank.ids import Dynamic, Hashed, IdMap, Pruned

DEFAULT = Hashed.kind
_KINDS = (Hashed.kind, Dynamic.kind, Pruned.kind)


def split_ids(values: Sequence[str]) -> tuple[str | None, list[str]]:
    """The map that `values` choose, if any, and the columns that they name."""
    if len(kinds := sorted({*values} & {*_KINDS})) > 1:
        raise ConfigError(f"--ids can choose one map, not {' and '.join(kinds)}")
    return next(iter(kinds), None), [value for value in values if value not in _KINDS]


def check_unambiguous(kind: str, path: Path, choices: Choices) -> None:
    """If the log has a column of the map's name, the word may mean either, unless the column is named elsewhere."""
    if kind in open_file(path).names and not choices.mentions(kind):
        raise DataError(
            path,
            f"--ids {kind} could mean the id map or the column. For the column, write --ids {kind.upper()}. "
            "For the map, also give the column its role, in that way or with --dense, --multi or --ignore",
        )


def id_map(kind: str, id_space: int | None) -> IdMap:
    if kind == Pruned.kind:
        assert id_space
        return Pruned(id_space)
    return Dynamic() if kind == Dynamic.kind else Hashed()
