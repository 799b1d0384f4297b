"""The hash table, against a dict."""

import numpy as np
import pytest

from embank.kernels.cpu.index import MAX_VALUE, MISSING, Index


@pytest.mark.parametrize("stride", [1, 2**20, 2**47 + 1])
def test_it_agrees_with_a_dict(stride):
    rng, index, model = np.random.default_rng(0), Index(), {}
    for size in rng.integers(0, 400, 120):
        keys, values = rng.integers(0, 3000, size) * stride, rng.integers(0, MAX_VALUE, size, endpoint=True)
        if size % 3:
            before = []
            for key, value in zip(keys.tolist(), values.tolist(), strict=True):
                before.append(model.get(key, MISSING))
                model[key] = value
            assert index.put(keys, values).tolist() == before
        else:
            index.remove(keys)
            model = {key: model[key] for key in model.keys() - set(keys.tolist())}
        probes = np.arange(3000) * stride
        assert index.find(probes).tolist() == [model.get(key, MISSING) for key in probes.tolist()]
        assert index.count == len(model)
    assert {k: v for keys, values in index.items() for k, v in zip(keys, values, strict=True)} == model


def test_growing_keeps_every_key_within_the_stated_memory():
    index, keys = Index(), np.arange(3_000_000) * 7
    for part in np.split(keys, 30):
        index.put(part, part)
        assert index.nbytes < 21 * index.count
    assert (index.find(keys) == keys).all()


def test_the_keys_that_one_lists_do_not_crowd_another():
    source, target = Index(), Index()
    source.put(keys := np.arange(200_000), keys)
    target.put(*(array[:20_000] for array in next(source.items())))
    passed_on = target.memory.view(np.uint32)[15::16]
    assert passed_on.max() < 200
