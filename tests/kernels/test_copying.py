import numpy as np
import pytest

from embank.kernels.cpu.lookup import copy_rows
from tests.support.stores import ids, noise


@pytest.mark.parametrize("to", [None, ids(9, 0, 4, 7, 2, 1)[::2]])
@pytest.mark.parametrize("of", [None, ids(2, 2, 0)])
@pytest.mark.parametrize("width", [1, 70, 900])
def test_rows_of_column_slices_are_copied_as_numpy_would(to, of, width):
    target, source = noise(10, 1000, 1), noise(3, 800, 2)
    expected, size = target.copy(), min(width, 795)
    expected[slice(3) if to is None else to, 3 : 3 + size] = source[slice(3) if of is None else of, 5 : 5 + size]
    copy_rows(target[:, 3 : 3 + width], to, source[:, 5:], of)
    assert np.array_equal(target, expected)


def test_negative_rows_are_skipped_and_rows_past_the_end_refused():
    target, source = np.zeros((3, 1), np.uint8), np.array([[1], [2], [3]], np.uint8)
    copy_rows(target, ids(0, -1, 2), source, ids(-1, 0, 1))
    assert target.ravel().tolist() == [0, 0, 2]
    for to, of in [(ids(3), None), (None, ids(3)), (ids(0, 1), ids(0))]:
        with pytest.raises(IndexError):
            copy_rows(target, to, source, of)
