"""A store's note, which lists its entries. Kernels will address memory by its sizes, so `parse` checks every field."""

import json
from dataclasses import astuple
from typing import Any

from embank.errors import StoreError
from embank.kernels import noise
from embank.kernels.precisions import PRECISIONS, row_bytes
from embank.stores.entries import MAP_RECORD, WEIGHT, Entry, Field, Recipe, Served, map_name
from embank.table import MAX_DIM, MAX_STORED_ROWS

VERSION = 1
PARTS = "parts"  # in the note of a store whose rows are in parts, one for each rank
_MAX_STEP, _MAX_RANK = 2**62, 2**31
_OPTIONAL_TEXT = str, type(None)


def parse(note: bytes | None, store: object) -> dict[str, Entry]:
    if note is None:
        return {}
    try:
        contents = json.loads(note)
        if contents["version"] > VERSION or contents["noise"] > noise.VERSION:
            raise StoreError(f"{store} was written by a newer embank: upgrade it")
        marks = contents.get("marks", {})
        entries = {name: _entry(name, marks.get(name), **fields) for name, fields in contents["tables"].items()}
        _require(sorted(entry.number for entry in entries.values()) == list(range(len(entries))), "numbering")
        if PARTS in contents:
            _check_parts(**contents[PARTS])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise StoreError(f"{store} does not hold embank's tables, or its note is damaged ({error!r})") from error
    return entries


def recipe_of(listed: Any) -> Recipe:
    """The inverse of `Recipe.listed`. It raises ValueError, TypeError, LookupError or OverflowError for nonsense."""
    key, init, values, *rest = listed
    recipe = Recipe(key, init, tuple(map(float, values)), *rest)
    sound = _within(key, -(2**63), 2**63 - 1) and _within(recipe.dim, 1, MAX_DIM) and _within(recipe.dtype, 0, 2)
    sound = sound and _within(recipe.first_id, 0, MAX_STORED_ROWS) and _within(recipe.id_step, 1, MAX_STORED_ROWS)
    _require(sound and astuple(recipe.initializer()) == recipe.values, "recipe")
    return recipe


def _entry(
    name: str,
    mark: Any,
    /,
    number: Any,
    rows: Any,
    recipe: Any,
    layouts: Any,
    optimizer: Any,
    step: Any,
    served: Any = None,
    ids: Any = None,
) -> Entry:
    served, layouts = None if served is None else Served(*served), [tuple(map(_field, one)) for one in layouts]
    entry = Entry(number, rows, recipe_of(recipe), layouts, optimizer, step, served, ids, mark)
    _require(type(number) is int and _within(rows, 0, MAX_STORED_ROWS) and _within(step, 0, _MAX_STEP), "count")
    _require(isinstance(optimizer, _OPTIONAL_TEXT) and isinstance(mark, _OPTIONAL_TEXT), "name")
    _require(not served or (type(served.complete) is bool and isinstance(served.content, _OPTIONAL_TEXT)), "content")
    _check_layouts(entry)
    if name.endswith(map_name("")):
        sound = entry.recipe == Recipe.zeros(MAP_RECORD // 4) and len(entry.fields) == 1 and not served
        _require(sound and all(_within(size, 0, rows * MAP_RECORD) for size in ids.values()), "id map")
    else:
        _require(ids is None or isinstance(ids["kind"], str), "id map")
    return entry


def _field(listed: Any) -> Field:
    name, size, initial = listed
    sound = isinstance(name, _OPTIONAL_TEXT) and _within(size, 1, 4 * MAX_DIM) and isinstance(initial, int | float)
    _require(sound, "field")
    return Field(name, size, float(initial))


def _check_layouts(entry: Entry) -> None:
    """The weights come first, state has a float32 for each row or element, and earlier layouts name no other field."""
    dim, (weight, *state) = entry.recipe.dim, entry.fields
    precision = PRECISIONS.index(entry.served.precision) if entry.served else entry.recipe.dtype
    _require(weight[:2] == (WEIGHT, row_bytes(dim, precision)) and not (entry.served and state), "layout")
    sizes = {field.name: field.size for field in entry.fields if field.name}
    _require(len(sizes) == len(entry.fields) and all(field.size in (4, 4 * dim) for field in state), "layout")
    _require(all(f.name is None or sizes[f.name] == f.size for layout in entry.layouts for f in layout), "layout")


def _check_parts(name: Any, tables: Any) -> None:
    """Their name and ranks become paths."""
    ranks = [rank for holders, _ in tables.values() for rank in holders]
    _require(name.isalnum() and all(_within(rank, 0, _MAX_RANK) for rank in ranks), "part")


def _within(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"an impossible {what}")


def render(entries: dict[str, Entry]) -> bytes:
    tables = {
        name: {
            "number": entry.number,
            "rows": entry.rows,
            "recipe": entry.recipe.listed(),
            "layouts": [[[field.name, field.size, field.initial] for field in fields] for fields in entry.layouts],
            "optimizer": entry.optimizer,
            "step": entry.step,
            "served": entry.served and [entry.served.precision, entry.served.complete, entry.served.content],
            "ids": entry.ids,
        }
        for name, entry in entries.items()
    }
    marks = {name: entry.mark for name, entry in entries.items()}  # apart, where older releases pass over them
    return json.dumps({"version": VERSION, "noise": noise.VERSION, "tables": tables, "marks": marks}).encode()
