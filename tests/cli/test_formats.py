"""The same data gives the same result however it is saved, and a bad file gets one line."""

import csv
import gzip
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embank
from embank.cli.clicklog.files import LogFile
from tests.support.click_logs import as_text, criteo_rows, rows_of, shop_log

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
    "title with separators": "Clicks, by user, by item, January 2\n" + TEXT,
    "empty rows": as_text(ROWS[:9]) + "\n,,,,,\n  \n,,\n , , , , , \n" + as_text(ROWS[9:]) + "\n\n",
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


@pytest.mark.parametrize(("separator", "within"), [(",", "|"), ("\t", ","), (";", ",")])
@pytest.mark.parametrize("lengths", [[9], [3, 8, 9, 12]])
def test_cells_can_have_more_separators_than_lines_have(train, save, separator, within, lengths):
    seen = [[str(n % 7)] * lengths[n % len(lengths)] for n in range(60)]
    pq.write_table(table := pa.table({"seen": seen, "y": [0, 1] * 30}), "a.parquet")
    text = as_text(rows_of(table), delimiter=separator).replace("|", within)
    options = "--multi", "seen", "--multi-separator", within
    assert train(save(text), *options).result == train("a.parquet", *options).result


def test_a_long_line_among_the_first(train, save):
    assert train(save(with_cell(2, "city", "x" * 200_000))).result["train_rows"] == 320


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


def test_only_some_files_have_an_index(train, save, clean):
    pq.write_table(TABLE[:123].append_column("__index_level_0__", pa.array(range(123))), "a.parquet")
    second = save(as_text([number or "", *row] for number, row in enumerate([HEADER, *BODY[123:]])))
    assert train("a.parquet", second, *MULTI).result == clean
    assert "it lacks __index_level_0__" in train("a.parquet", second, "--ids", "__index_level_0__").refusal


def test_large_ids_that_pandas_has_made_floats(train, save):
    users = pa.array([12_345_678_901 + n % 7 if n % 5 else None for n in range(60)])
    for name, column in ("integers", users), ("floats", users.cast(pa.float64())):
        pq.write_table(pa.table({"user": column, "y": [0, 1] * 30}), name)
    assert train("floats", "integers").result == train("integers", "integers").result


def test_a_run_from_before_floats_were_respelled_keeps_its_ids(train, save, monkeypatch):
    pq.write_table(pa.table({"user": [1e11 + n % 2 for n in range(60)], "y": [0, 1] * 30}), "log")
    real_save, options = embank.save, ["log", "--ids", "user", "--epochs", 2]
    with monkeypatch.context() as patch:
        patch.setattr(LogFile, "spelling", 1)
        patch.setattr(embank, "save", lambda *args: (args[-1].pop("spelling"), real_save(*args)))
        expected = train(*options).result
        assert train("log", "--ids", "user", "--checkpoint", "run").code == 0
    assert train(*options).result != expected
    for _ in range(2):  # the second loads what the first has saved
        assert train(*options, "--checkpoint", "run").result == expected


@pytest.mark.parametrize("cell", ["2.5 kg", "2.5%", "$2.50", "2,50\xa0€", "-$1,234.50", "1.234,5", "21.5°C"])
def test_numbers_with_units_do_not_pass_for_ids(train, save, cell):
    path = save(as_text([["y", "user", "size"], *([n % 2, n % 3, cell] for n in range(60))]))
    assert f"line 2, column 'size': {cell!r} is not a number" in train(path).refusal
    assert train(path, "--ids", "size").result["columns"]["dense"] == []


def test_ids_that_resemble_numbers_stay_ids(train, save):
    cells = ["10.0.0.1", "31.01.2024", "v1.5", "iOS 12.1", "12e45678", "007", "4K", "1.5 stars"]
    path = save(as_text([["y", *"abcdefgh"], *([n % 2, *cells] for n in range(60))]))
    assert train(path).result["columns"]["ids"] == list("abcdefgh")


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
    "log.csv, line 2: expected 5 cells, found 6": as_text([HEADER[1:], *BODY]),
    "log.csv, line 402, column 'price': 'price' repeats the header": TEXT * 2,
    "log.csv: a line is longer than 2 MiB, or a quote": TEXT + '1,2,"' + "x" * 5_000_000,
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


@pytest.mark.long
def test_garbage_gets_one_line_from_a_real_process(save):
    path = save(TEXT.encode() + b"\xff,\xfe\n")
    done = subprocess.run([sys.executable, "-m", "embank", "train", path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "embank: log.csv, line 402: expected 6 cells, found 2\n")
