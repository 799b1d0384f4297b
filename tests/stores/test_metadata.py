import json

import numpy as np
import pytest
import torch

from embank import EmbeddingBags, Table
from embank.errors import StoreError
from embank.init import Constant
from embank.stores import metadata
from embank.stores.metadata import WEIGHT, Field, InitSpec, StoredTable


def test_an_init_spec_gives_the_rows_of_a_new_table():
    table, ids = Table("t", 50, 6), np.array([49, 0, 7, 7])
    spec, expected = InitSpec.of(table, 3), EmbeddingBags([table], seed=3).read("t", ids)
    assert torch.equal(torch.from_numpy(spec.weights(ids)).view(torch.float32), expected)
    assert spec.weights(ids[:0]).shape == (0, 24)
    assert InitSpec.decode(json.loads(json.dumps(spec.encode()))) == spec


def test_the_two_zeros_do_not_share_an_initializer():
    specs = [InitSpec.of(Table("t", 1, 1, init=Constant(zero)), 0) for zero in (0.0, -0.0)]
    assert [np.signbit(spec.weights(np.array([0])).view(np.float32)).item() for spec in specs] == [False, True]


def test_an_unknown_field_of_a_table_is_refused():
    text = metadata.encode({"t": StoredTable(0, 5, InitSpec.zeros(4), [(Field(WEIGHT, 16),)])})
    assert metadata.encode(metadata.decode(text, "a store")) == text
    with pytest.raises(StoreError, match="damaged"):
        metadata.decode(text.replace(b'"step"', b'"new": 1, "step"'), "a store")
