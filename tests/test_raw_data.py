"""`embank.ids.hash` against its definition in plain Python, and batches from lengths and from columns."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from embank import Batch, EmbeddingBags, Table
from embank.errors import BatchError, ConfigError
from embank.ids import hash
from tests.support.reference import run_python

TEXTS = ["", "a", " a ", "São Paulo", "東京\U0001f600", "a\0b", "7.0", ".0", "-12", "x" * 300]
NUMBERS = [0, 7, -12, 10, 99, 2**53 + 1, -(2**63), 2**63 - 1]


def defined(value):
    """As docs/formats.md says."""
    text = (b"" if value is None else value if isinstance(value, bytes) else str(value).encode()).strip(b" ")
    state = 0xCBF29CE484222325
    for byte in text[:-2] if len(text) > 2 and text.endswith(b".0") else text:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    word = (state ^ state >> 32) * 0x9E3779B97F4A7C15
    for factor, shift in (0x94D049BB133111EB, 27), (0xBF58476D1CE4E5B9, 30):
        word = word * pow(factor, -1, 2**64) % 2**64
        word ^= word >> shift ^ word >> 2 * shift
    return word - (word >> 63 << 64)


def assert_hashes(given, values):
    assert hash(given).tolist() == list(map(defined, values))


def test_the_released_values():
    assert hash(["", "São Paulo", 42]).tolist() == [3206743217632151937, -5275718273427987474, -1672397468952597873]


def test_lists_numpy_and_arrow_agree():
    encoded = [text.encode() for text in TEXTS]
    for kind in list, tuple, np.array, pa.array, lambda values: pa.chunked_array([values[:3], values[3:]]):
        for values in TEXTS, encoded, NUMBERS:
            assert_hashes(kind(values), values)
    for kind in pa.string(), pa.large_string(), pa.string_view(), pa.binary():
        assert_hashes(pa.array(TEXTS, kind)[2:7], TEXTS[2:7])
        assert_hashes(pa.array([*TEXTS, None], kind)[2:], [*TEXTS[2:], None])
        assert_hashes(pa.array([], kind), [])
    assert_hashes(np.array(TEXTS, np.dtypes.StringDType()), TEXTS)
    assert_hashes(pa.array(["b", None, "b"]).dictionary_encode(), ["b", None, "b"])
    assert_hashes(pa.array([*NUMBERS, None]), [*NUMBERS, None])
    assert_hashes(pa.nulls(2), [None, None])
    assert_hashes(np.array([2**64 - 1, 5], np.uint64), [2**64 - 1, 5])
    assert_hashes(np.array([-3, 1, 9], ">i2")[::2], [-3, 9])
    assert_hashes(np.ma.array([1, 2], mask=[0, 1]), [1, None])
    assert_hashes([1, "b", None, b"\xff", 2**70, np.nan, 3.0, np.int8(-4)], [1, "b", None, b"\xff", 2**70, None, 3, -4])
    assert_hashes([], [])


def test_the_shape_is_kept_and_ids_can_be_limited():
    for given in [[1, 2], [3, 4]], np.array([["1", "3"], ["2", "4"]]).T, torch.tensor([[1, 2], [3, 4]]).int():
        assert hash(given).tolist() == [[defined(1), defined(2)], [defined(3), defined(4)]]
    assert hash("abc").tolist() == defined("abc")
    assert hash(TEXTS, 1000).tolist() == [defined(text) % 2**64 % 1000 for text in TEXTS]
    with pytest.raises(ConfigError, match="id_space"):
        hash(TEXTS, 0)


def test_what_is_no_id_is_refused():
    floats = [[0.5], [np.inf], np.array([2.0**53]), np.float32([2**24])]
    others = [[True], [[1], [2, 3]], {"a"}, ["\ud800"], pa.array([[1]]), pa.array([True]), np.array([1], "M8[s]")]
    for given in floats + others:
        with pytest.raises(BatchError):
            hash(given)


@pytest.mark.long
def test_lists_and_numpy_need_no_pyarrow():
    code = "import sys; sys.modules['pyarrow'] = None; import embank; print(embank.ids.hash(['a', 1]).tolist())"
    assert run_python(code).strip() == str([defined("a"), defined(1)])


def bags_in(batch):
    """Each bag as a list of ids, or of (id, weight)."""
    entries = batch.ids.tolist()
    if batch.weights is not None:
        entries = list(zip(entries, batch.weights.tolist(), strict=True))
    return [entries[start:end] for start, end in zip(batch.offsets[:-1], batch.offsets[1:], strict=True)]


def test_from_lengths(device):
    bags = EmbeddingBags([Table("a", 9, 16), Table("b", 9, 16)], device=device)
    expected = bags(Batch.from_dict({"a": [[1, 2, 5], []], "b": [3, 7]}).to(device))
    ids = torch.tensor([3, 7, 1, 2, 5], device=device)
    for lengths in [1, 1, 3, 0], torch.tensor([[1, 3], [1, 0]], device=device).int().T:
        assert torch.equal(bags(Batch.from_lengths(ids, lengths, features=["b", "a"])), expected)
    batch = Batch.from_lengths([4, 5], [0, 2, 0], [0.5, 2], batch_sizes=[1, 2])
    assert (bags_in(batch), batch.batch_sizes) == ([[], [(4, 0.5), (5, 2)], []], ((1,), (2,)))
    for lengths in [1, 1, 3, 1], [1, 1, 4, -1], [[1], [1], [3], [0]], [1.0, 1, 3, 0], [[[5]]]:
        with pytest.raises(BatchError, match="lengths"):
            Batch.from_lengths(ids, lengths, features=["b", "a"])


COLUMNS = {
    "user": [2**60 + 1, None, 5],
    "history": [[1, None, 2], None, []],
    "stars": [[0.5, None, 2], None, []],
    "tags": [["a"], ["b", None, "a"], None],
}


def check_columns(data):
    a, b = defined("a"), defined("b")
    batch = Batch.from_arrow(data, ["user", "history", "tags"], hashed=["tags"])
    assert bags_in(batch) == [[2**60 + 1], [], [5], [1, 2], [], [], [a], [b, a], []]
    assert (batch.features, batch.id_counts) == (("user", "history", "tags"), (2, 2, 3))
    batch = Batch.from_arrow(data[1:], {"who": "user", "tags": "tags"}, hashed=["who", "tags"])
    assert (batch.features, bags_in(batch)) == (("who", "tags"), [[], [defined(5)], [b, a], []])
    batch = Batch.from_arrow(data, weights={"history": "stars"}, hashed=["tags"])
    assert bags_in(batch)[2:7] == [[(5, 1)], [(1, 0.5), (2, 2)], [], [], [(a, 1)]]
    assert bags_in(Batch.from_arrow(data[:0], ["user", "history"])) == []


def test_from_arrow():
    table = pa.table(COLUMNS)
    for data in table, table.to_batches()[0], pa.concat_tables([table[:1], table[1:]]):
        check_columns(data)
    lists = [[9, 9], [1, 2], None, [None, 3]]
    for kind in pa.large_list(pa.int8()), pa.list_(pa.uint32(), 2), pa.list_view(pa.int64()), pa.list_(pa.float64()):
        assert bags_in(Batch.from_arrow(pa.table({"a": pa.array(lists, kind)[1:]}))) == [[1, 2], [], [3]]
    odd = {"a": [None, None], "b": [[], []], "c": [np.nan, 4], "d": pa.array([2**64 - 1, 6], pa.uint64())}
    for views in (text := pa.array(["a", None], pa.string_view())), text.dictionary_encode():
        assert bags_in(Batch.from_arrow(pa.table({"a": views}), hashed=["a"])) == [[defined("a")], []]
    odd["e"] = pa.array([8, None]).dictionary_encode()
    assert bags_in(Batch.from_arrow(pa.table(odd))) == [[]] * 5 + [[4], [-1], [6], [8], []]


def test_pandas():
    import pandas as pd

    frame = pd.DataFrame(COLUMNS | {"user": pd.array(COLUMNS["user"], "Int64")}, index=[7, 3, 5])
    for data in frame, pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype):
        check_columns(data)
    assert bags_in(Batch.from_arrow(pd.DataFrame({"a": [1, None]}))) == [[1], []]
    with pytest.raises(BatchError, match="kept its digits"):
        Batch.from_arrow(pd.DataFrame(COLUMNS), ["user"])
    for dtype in object, "str", "string[python]", "category":
        assert_hashes(pd.Series([*TEXTS, None], dtype=dtype), [*TEXTS, None])
    assert_hashes(pd.Series([*NUMBERS, None], dtype="Int64"), [*NUMBERS, None])
    assert_hashes(pd.array([*NUMBERS, None], "Int64"), [*NUMBERS, None])
    assert_hashes(pd.Series([1, None]), [1, None])
    assert_hashes(pd.Series([1, "b", pd.NA]), [1, "b", None])
    assert_hashes(pd.Index(["a", "b"]), "ab")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(features=["tags"]), "name it in hashed"),
        (dict(features=["stars"]), "0.5 in feature 'stars' is no integer"),
        (dict(features=["item"]), "one column named 'item'"),
        (dict(features="user"), "not the string"),
        (dict(features=[]), "at least one"),
        (dict(features=["user"], hashed=["tags"]), "only the features"),
        (dict(hashed="tags"), "must be a list"),
        (dict(features=["user"], weights={"user": "stars"}), "one number for each"),
        (dict(features=["tags"], weights={"tags": "tags"}), "one number for each"),
        (dict(data=pa.table({"a": [1], "w": pa.nulls(1, pa.float32())}), weights={"a": "w"}), "one number for each"),
        (dict(data=COLUMNS), "not dict"),
    ],
)
def test_bad_columns_are_refused(options, message):
    with pytest.raises(BatchError, match=message):
        Batch.from_arrow(**{"data": pa.table(COLUMNS), **options})
