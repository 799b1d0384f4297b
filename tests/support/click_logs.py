"""Small click logs with a planted signal, and ways to save them."""

import csv
import io

import numpy as np
import pyarrow as pa


def shop_log(rows=400, seed=0):
    """Users are past 2^63, items are negative, and each kind of column has gaps."""
    rng = np.random.default_rng(seed)
    user, item, price = rng.integers(0, 10, rows), rng.integers(0, 8, rows), rng.lognormal(size=rows).round(2)
    tags = [rng.choice(["red", "new", "sale"], length).tolist() for length in rng.integers(0, 4, rows)]
    return pa.table(
        {
            "user": user.astype(np.uint64) + 2**63,
            "item": pa.array(-item - 2**60, mask=item == 0),
            "city": rng.choice(["São Paulo", "NA", 'the "Bay"', "Rome, NY"], rows),
            "price": pa.array(price, mask=rng.random(rows) < 0.1),
            "tags": tags,
            "click": (rng.logistic(4 * (user % 2) - 2 - np.log(price)) > 0).astype(int),
        }
    )


def criteo_rows(rows=300):
    rng = np.random.default_rng(0)
    cells = np.hstack([rng.integers(0, 2, (rows, 1)), rng.integers(-1, 99, (rows, 13)), rng.integers(0, 9, (rows, 26))])
    # Hex ids can look like numbers.
    return [[str(v) if c < 14 else f"12e4567{v}" if v else "" for c, v in enumerate(row)] for row in cells]


def rows_of(table):
    """The header and the rows, with lists joined by bars."""
    rows = (row.values() for row in table.to_pylist())
    return [table.column_names, *(["|".join(v) if isinstance(v, list) else v for v in row] for row in rows)]


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()
