"""A made-up click log, for a first run with no data at hand."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

_ID_COUNTS = {"user": 100_000, "item": 20_000, "site": 1_000, "device": 10}
_TAGS = 200


def write_synthetic_log(path: Path, rows: int = 200_000) -> None:
    """Writes Parquet with Zipf-distributed ids. Each id and the price have a hidden effect on the odds of a click."""
    rng = np.random.default_rng(0)
    price = rng.lognormal(size=rows)
    columns, logit = {"price": price}, -1.5 - 0.5 * np.log(price)
    for name, count in _ID_COUNTS.items():
        columns[name] = ids = _zipf(rng, count, rows)
        logit += rng.normal(0, 0.7, count)[ids]
    lengths = rng.integers(0, 5, rows)
    tags = _zipf(rng, _TAGS, int(lengths.sum()))
    logit += np.bincount(np.repeat(np.arange(rows), lengths), rng.normal(0, 0.4, _TAGS)[tags], rows)
    columns["tags"] = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), tags)
    pa.parquet.write_table(pa.table({"click": rng.logistic(logit) > 0, **columns}), path)


def _zipf(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    weights = 1 / np.arange(1, count + 1)
    return rng.choice(count, size, p=weights / weights.sum())
