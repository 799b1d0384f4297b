"""The inverse of the hash in `Hashed`: from a row back to an id."""

from typing import Any

import numpy as np

_FIRST_INVERSE, _SECOND_INVERSE = (np.uint64(pow(n, -1, 2**64)) for n in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def ids_hashed_to(rows: np.ndarray, size: int) -> np.ndarray:
    """For each of these rows of a `Hashed` table of `size` rows, one id that reads it. It inverts `spread`."""
    rows = rows.astype(np.uint64)
    if size >> 32:  # a row has 2**17 hashes or more, so a float's rounding does no harm
        whole, rest = divmod(2**64, size)
        mixed = rows * np.uint64(whole) + (rows * (rest / size) + 3).astype(np.uint64)
    else:  # with low bits of 0, row 0 would get id 0, which is often the padding
        mixed = ((rows << np.uint64(32)) + np.uint64(size - 1)) // np.uint64(size) << np.uint64(32) | np.uint64(1)
    return unmix(mixed).view(np.int64)


def unmix(mixed: Any) -> Any:
    """The inverse of the kernels' `mix`, with which a `Hashed` table starts."""
    mixed = mixed * _SECOND_INVERSE
    mixed = (mixed ^ (mixed >> np.uint64(27)) ^ (mixed >> np.uint64(54))) * _FIRST_INVERSE
    return mixed ^ (mixed >> np.uint64(30)) ^ (mixed >> np.uint64(60))
