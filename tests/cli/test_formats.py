"""The same data gives the same result however it is saved, and a bad file gets one line."""

import csv
import gzip
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.logs import as_text, criteo_rows, rows_of, shop_log

TABLE = shop_log()
HEADER, *BODY = ROWS = rows_of(TABLE)
TEXT = as_text(ROWS)
MULTI = ("--multi", "tags")


def with_cell(line, column, value):
    rows = [list(row) for row in ROWS]
    rows[line - 1][HEADER.index(column)] = value
    return as_text(rows)


SPELLINGS = {
    "tabs": as_text(ROWS, delimiter="\t"),
    "semicolons": as_text(ROWS, delimiter=";"),
    "bom, crlf and quotes": "\ufeff" + as_text(ROWS, lineterminator="\r\n", quoting=csv.QUOTE_ALL),
    "capitals": as_text([[f" {name.upper()}" for name in HEADER], *BODY]),
    "title": "Clicks, January\n\nExport,,,,,\n" + TEXT,
    "empty rows": as_text(ROWS[:9]) + "\n,,,,,\n  \n" + as_text(ROWS[9:]) + "\n\n",
    "no last newline": TEXT.rstrip(),
    "other column order": as_text(row[::-1] for row in ROWS),
    "index column": as_text([number or "", *row] for number, row in enumerate(ROWS)),
    "padding": as_text([f" {'' if cell is None else cell} " for cell in row] for row in ROWS),
    "words": as_text([HEADER, *([*row[:3], row[3] or "NA", row[4], bool(row[5])] for row in BODY)]),
    "integers as floats": as_text([HEADER, *([f"{row[0]}.0", *row[1:5], float(row[5])] for row in BODY)]),
}


@pytest.fixture
def clean(train, save):
    return train(save(TEXT, "clean.csv"), *MULTI).result


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_as_people_save_it(train, save, clean, spelling):
    assert train(save(SPELLINGS[spelling]), *MULTI).result == clean


def test_gzip(train, save, clean):
    assert train(save(gzip.compress(TEXT.encode()), "log.csv.gz"), *MULTI).result == clean


@pytest.mark.parametrize(
    "types",
    [
        {},
        {"city": pa.dictionary(pa.int32(), pa.string()), "click": pa.bool_(), "price": pa.float32()},
        {"city": pa.large_binary(), "tags": pa.large_list(pa.large_string())},
    ],
)
def test_parquet(train, clean, types):
    table = pa.table({name: TABLE[name].cast(types.get(name, TABLE[name].type)) for name in HEADER})
    pq.write_table(table, "part-0", row_group_size=37)
    assert train("part-0").result == clean


def test_files_of_several_formats_are_one_log(train, save, clean):
    pq.write_table(TABLE[123:], "b.parquet")
    assert train(save(as_text(ROWS[:124])), "b.parquet", *MULTI).result == clean


def test_criteo_raw_and_as_csv(train, save):
    rows, dense, ids = criteo_rows(), [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
    raw = train(save(as_text(rows, delimiter="\t"), "day_0")).result
    assert [raw["columns"]["dense"], raw["columns"]["ids"]] == [[name.lower() for name in x] for x in (dense, ids)]
    numbered = [["Id", "Label", *dense, *ids], *([number, *row] for number, row in enumerate(rows))]
    assert train(save(as_text(numbered, lineterminator="\r\n"))).result == raw
    assert train(save(as_text(rows, delimiter="\t", lineterminator="\t\n"))).result == raw


FAULTS = {
    "log.csv: the file is empty": "",
    "log.csv: there are no rows below the header": as_text([HEADER]),
    "log.csv: 2 rows are too few": as_text(ROWS[:3]),
    "log.csv: found no columns": "just\nwords\n",
    "log.csv: not Parquet, UTF-8 text": TEXT.encode("utf-16"),
    "log.csv: 2 columns are named 'user'": with_cell(1, "item", "User"),
    "log.csv: no label column: name it with --label": with_cell(1, "click", "bought"),
    "log.csv, line 1: 39 cells and no label": as_text((row[1:] for row in criteo_rows()), delimiter="\t"),
    "log.csv, line 402: not UTF-8 text": TEXT.encode() + b"1,2,\xff,3,a,1\n",
    "log.csv, line 404: expected 6 cells, found 2": TEXT + "\n \n1,2\n",
    "log.csv, line 404, column 'click': an empty cell is no label": TEXT + " \n\n1,2,a,3,a,\n",
    "log.csv, line 390, column 'price': '[b]ig' is not a number": with_cell(390, "price", "[b]ig"),
    "log.csv, line 7, column 'price': '1,5' is not a number": with_cell(7, "price", "1,5"),
    "log.csv, line 7, column 'price': '1e99' is too large": with_cell(7, "price", "1e99"),
    "log.csv, line 9, column 'click': '4' is not 0 or 1": with_cell(9, "click", 4),
    "log.csv, line 3, column 'b': a quote opens this cell": 'y,b\n0,a\n1,"b\n' + "0,c\n1,d\n" * 50,
    "log.csv, rows 9 to 10: every held-out label is 0": "y,b\n1,a\n" + "0,b\n" * 9,
    "log.csv, rows 1 to 8: every training label is 1": "y,b\n" + "1,b\n" * 9 + "0,a\n",
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_text(train, save, message):
    assert train(save(FAULTS[message])).refusal.startswith(f"embank: {message}")


def test_truncated_files(train, save):
    pq.write_table(TABLE, whole := pa.BufferOutputStream())
    assert "a.gz: Truncated" in train(save(gzip.compress(TEXT.encode() * 9)[:-99], "a.gz")).refusal
    assert "a.parquet: Parquet magic bytes" in train(save(whole.getvalue().to_pybytes()[:-99], "a.parquet")).refusal


def test_paths_that_are_not_files(train, save):
    assert train("[red]absent.csv").refusal == "embank: [red]absent.csv: No such file or directory"
    assert "not a regular file" in train(".").refusal


def test_files_with_different_columns(train, save):
    refusal = train(save(TEXT), save(with_cell(1, "city", "town"), "b.csv")).refusal
    assert refusal == "embank: b.csv: its columns differ from those of log.csv: it lacks city; it adds town"


def test_bad_parquet_names_the_place(train, save):
    pq.write_table(pa.table({"y": [0, 1, None] * 9, "id": range(27), "meta": [{"a": 1}] * 27}), "a.parquet")
    assert "a.parquet, column 'meta': struct" in train("a.parquet").refusal
    assert "a.parquet, row 3, column 'y'" in train("a.parquet", "--ignore", "meta").refusal


def test_garbage_gets_one_line_from_a_real_process(save):
    path = save(TEXT.encode() + b"\xff,\xfe\n")
    done = subprocess.run([sys.executable, "-m", "embank", "train", path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "embank: log.csv, line 402: expected 6 cells, found 2\n")
