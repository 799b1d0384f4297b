"""One column of a block, as numbers, labels or ids. Text and Parquet's own types give the same values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embank.cli.clicklog.errors import DataError
from embank.cli.clicklog.files import Block, normalize

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
# 1,5 and $1,234.50 and 2.5 kg count too, so that `numbers` refuses them and they do not pass for ids.
_DECIMAL = r"(\d*[.,]|\d{1,3}(,\d{3})+\.|\d{1,3}([.\pZ]\d{3})+,)\d*[1-9]\d*"
_WITH_UNIT = rf"(\p{{Sc}}\pZ?[+-]?)?{_DECIMAL}(\pZ?(\p{{Sc}}|%|°?\pL{{1,3}}))?"
_FRACTION = rf"^[+-]?({_WITH_UNIT}|[\d.]+[eE]-\d+|\d\.\d+[eE]\+\d+)$"  # not the hex id 12e45678
_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", r"\n"]
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"} | dict.fromkeys(_MISSING)


def numbers(block: Block, name: str, advice: str = "If the column holds ids, name it with --ids") -> np.ndarray:
    """The column as float32, with NaN for a missing value."""
    try:
        values = pc.cast(block.cells[name], pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = _spelled_as_numbers(_text(block, name, block.cells[name]))
        faulty = pc.invert(pc.match_substring_regex(text, _NUMBER))
        _refuse(block, name, faulty, f"is not a number such as 1234.5. {advice}")
        values = pc.cast(text, pa.float64())
    result = pc.cast(values, pa.float32()).to_numpy(zero_copy_only=False)
    _refuse(block, name, np.isinf(result), "is too large for float32")
    return result


def labels(block: Block, name: str, threshold: float | None) -> np.ndarray:
    """The column as booleans."""
    values = numbers(block, name, "A label can also be true, false, yes or no")
    _refuse(block, name, np.isnan(values), "is no label, and every row needs one")
    if threshold is not None:
        return values >= threshold
    advice = "is not 0 or 1. With --label-threshold X, labels of X or more count as 1"
    _refuse(block, name, (values != 0) & (values != 1), advice)
    return values == 1


def ids(block: Block, name: str) -> pa.StringArray:
    """The column as text. A missing id is the empty string, an id like any other."""
    return _text(block, name, block.cells[name]).fill_null("")


def bags(block: Block, name: str, separator: str) -> tuple[pa.StringArray, np.ndarray]:
    """All ids of a multi-valued column as text, and how many each row has."""
    column = block.cells[name]
    if not is_list(block, name):
        text = pc.utf8_trim_whitespace(ids(block, name))
        column = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return _text(block, name, column.flatten()).fill_null(""), lengths


def is_list(block: Block, name: str) -> bool:
    return isinstance(block.cells[name].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def has_fractions(blocks: Sequence[Block], name: str) -> bool:
    """Whether at least one cell in a hundred is a number that is not whole."""
    text = pa.concat_arrays([ids(block, name) for block in blocks])
    found = pc.match_substring_regex(pc.ascii_trim_whitespace(text), _FRACTION)
    return 100 * found.true_count >= len(found)


def _text(block: Block, name: str, values: pa.Array) -> pa.StringArray:
    if pa.types.is_float64(values.type) and block.file.spelling > 1:
        return _floats_as_text(values)
    try:
        return values.cast(options=pc.CastOptions(pa.string(), allow_invalid_utf8=True))  # raw bytes are ids too
    except pa.ArrowNotImplementedError:
        place = f"{block.file.path}, column {name!r}"
        raise DataError(place, f"{values.type} is not one number or id: see --multi and --ignore") from None


def _floats_as_text(values: pa.DoubleArray) -> pa.StringArray:
    """pandas makes floats of integer ids that have gaps, and Arrow would write the large ones with an exponent."""
    is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    return pc.coalesce(
        pc.if_else(is_integer, values, None).cast(pa.int64()).cast(pa.string()), values.cast(pa.string())
    )


def _spelled_as_numbers(text: pa.StringArray) -> pa.StringArray:
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    word = pc.index_in(text, pa.array(list(_WORDS)))
    return pc.if_else(word.is_valid(), pa.array(list(_WORDS.values())).take(word), text)


def _refuse(block: Block, name: str, faulty: np.ndarray | pa.BooleanArray, problem: str) -> None:
    rows = np.flatnonzero(faulty if isinstance(faulty, np.ndarray) else faulty.fill_null(False))
    if len(rows):
        (row,) = block.cells.slice(rows[0], 1).to_pylist()
        if all(normalize(str(cell)) == column for column, cell in row.items()):
            problem = "repeats the header. Name the files one by one, and do not join them"
        shown = "an empty cell" if row[name] is None else repr(row[name])[:60]
        raise block.error(name, rows[0], f"{shown} {problem}")
