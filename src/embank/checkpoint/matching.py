"""Pairs the tables and dense tensors of a checkpoint with those of a model, by name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from embank.checkpoint.shards import Mismatch
from embank.errors import ConfigError
from embank.modules.base import escape


class Entry(NamedTuple):
    """A table, or one dense value of a state dict.

    Attributes:
        key: In the state dict. A table's is that of its weights.
        name: In messages. A table's is its own, after its module's path.
        table: A table's own name.
    """

    key: str
    name: str
    table: str | None = None

    @classmethod
    def of_table(cls, module: str, table: str, key: str) -> "Entry":
        path = f"{module}." if module else ""
        # A module that stands in for one of torch's has torch's key.
        return cls(key, path + table, table) if key == f"{path}{escape(table)}.weight" else cls(key, key)

    def is_under(self, path: str) -> bool:
        return self.key.startswith(f"{path}.")

    def fits(self, pattern: str) -> bool:
        names = filter(None, self)
        return self.is_under(pattern) or any(name == pattern or fnmatchcase(name, pattern) for name in names)


def checked_names(only: str | Iterable[str] | None, rename: Mapping[str, str] | None) -> list[str] | None:
    """Checks both arguments, and returns `only` as a list."""
    if not isinstance(rename, Mapping | None) or not _are_text([*(rename or {}), *(rename or {}).values()]):
        raise ConfigError(f"rename must be a dict from saved names to the model's, not {rename!r}")
    patterns = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
    if only is not None and not _are_text(patterns):
        raise ConfigError(f"only must be a list of names or patterns, not {only!r}")
    return None if only is None else patterns  # type: ignore[return-value]


def match(
    saved: Sequence[Entry], own: Sequence[Entry], only: Sequence[str] | None, rename: Mapping[str, str]
) -> dict[Entry, Entry]:
    """The saved entry for each of the model's that is to be loaded, in the model's order."""
    pairs: dict[Entry, Entry] = {}
    for old, new in rename.items():
        for target, source in _renamed(saved, own, old, new).items():
            if pairs.setdefault(target, source) != source:
                raise ConfigError(f"rename gives {target.name!r} both {pairs[target].name!r} and {source.name!r}")
    taken = set(pairs.values())
    left = {entry.key: entry for entry in saved if entry not in taken}
    pairs |= {entry: left.pop(entry.key) for entry in own if entry.key in left and entry not in pairs}
    # A table is also found in a module with another path, if its name leaves no doubt.
    counts = Counter(entry.table for entry in saved) | Counter(entry.table for entry in own)
    tables = {entry.table: entry for entry in left.values() if entry.table and counts[entry.table] == 1}
    pairs |= {entry: tables[entry.table] for entry in own if entry.table in tables and entry not in pairs}

    chosen = _chosen(own, pairs, only) if only is not None else own
    if not (pairs := {entry: pairs[entry] for entry in chosen if entry in pairs}):
        raise Mismatch(f"nothing matches. It has {_listed(saved)}, and the model asks for {_listed(chosen)}")
    return pairs


def _chosen(own: Sequence[Entry], pairs: Mapping[Entry, Entry], only: Sequence[str]) -> list[Entry]:
    wanted, excluded = set[Entry](), set[Entry]()
    for given in only:
        is_exclusion = given.startswith("!") and not any(given in entry for entry in own)
        found = [entry for entry in own if entry.fits(given[is_exclusion:])]
        (excluded if is_exclusion else wanted).update(found)
        if not {*"*?["}.intersection(given):
            if not found:
                raise Mismatch(f"the model has no {given[is_exclusion:]!r}. It has {_listed(own)}")
            if not is_exclusion and not any(entry in pairs for entry in found):
                raise Mismatch(f"it has nothing for {given!r}. If that had another name, give it in rename=")
    is_all = bool(only) and not wanted and all(given.startswith("!") for given in only)
    return [entry for entry in own if (is_all or entry in wanted) and entry not in excluded]


def _renamed(saved: Sequence[Entry], own: Sequence[Entry], old: str, new: str) -> dict[Entry, Entry]:
    """A name stands for one entry, or for all that are under a module's path."""
    sources, targets = _named(saved, old, "it"), _named(own, new, "the model")
    if len(sources) == len(targets) == 1:
        return {targets[0]: sources[0]}
    by_key = {new + entry.key.removeprefix(old): entry for entry in sources if entry.is_under(old)}
    if not (pairs := {entry: by_key[entry.key] for entry in targets if entry.key in by_key}):
        raise Mismatch(f"its {old!r} and the model's {new!r} have nothing in common")
    return pairs


def _named(entries: Sequence[Entry], name: str, owner: str) -> list[Entry]:
    found = [entry for entry in entries if name in (entry.key, entry.name)]
    if len(found := found or [entry for entry in entries if entry.table == name]) > 1:
        raise Mismatch(f"{owner} has several tables named {name!r}: name one of {_listed(found)}")
    if not (found := found or [entry for entry in entries if entry.is_under(name)]):
        raise Mismatch(f"{owner} has no {name!r}, but only {_listed(entries)}")
    return found


def _listed(entries: Sequence[Entry]) -> str:
    more = f" and {len(entries) - 8} more" if len(entries) > 8 else ""
    return (", ".join(repr(entry.name) for entry in entries[:8]) or "nothing") + more


def _are_text(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)
