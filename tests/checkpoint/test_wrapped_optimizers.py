"""Saving and loading an optimizer that a framework has wrapped."""

import pytest
import torch
from torch import nn

import embank
from embank import optim
from embank.errors import ConfigError
from embank.stores import Disk
from tests.support.checkpoints import rewrite_manifest
from tests.support.stored_runs import Run


class Wrapper(torch.optim.Optimizer):
    """It passes everything on, as Accelerate's `AcceleratedOptimizer` does."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    defaults = property(lambda self: self.optimizer.defaults)
    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class Counting(Wrapper):
    count = 0

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]
        super().load_state_dict(state_dict)


WAYS = {
    "alone": lambda wrap, tables, dense: wrap(tables),
    "around Combined": lambda wrap, tables, dense: wrap(optim.Combined(tables, dense)),
    "inside Combined": lambda wrap, tables, dense: optim.Combined(wrap(tables), wrap(dense)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stored", [False, True])
def test_a_checkpoint_is_the_same_with_and_without_a_wrapper(tmp_path, way, stored):
    def both(run, wrap):
        model = nn.ModuleList([run.bags, nn.Linear(2, 2)])
        return model, WAYS[way](wrap, run.optimizer, torch.optim.Adam(model[1].parameters()))

    source, *targets = (Run(Disk(tmp_path / name) if stored else None) for name in "abc")
    embank.save(tmp_path / "saved", *both(source.train(0, 3), Wrapper))
    for run, wrap in zip(targets, [Wrapper, lambda optimizer: optimizer], strict=True):
        embank.load(tmp_path / "saved", *both(run, wrap))
        run.train(3, 5).check(Run().train(0, 5))


def test_a_checkpoint_that_names_the_wrapper_still_loads(tmp_path):
    embank.save(tmp_path, *Run(Disk(tmp_path / "a")).train(0, 3).both)
    rewrite_manifest(tmp_path, lambda fields: fields["optimizers"][0].update(type="Wrapper"))
    embank.load(tmp_path, (run := Run()).bags, Wrapper(run.optimizer))
    run.train(3, 5).check(Run().train(0, 5))


def test_a_wrappers_own_state_is_kept_or_the_save_is_refused(tmp_path):
    run, other, stored = Run().train(0, 3), Run(), Run(Disk(tmp_path / "store"))
    (wrapper := Counting(run.optimizer)).count = 3
    embank.save(tmp_path, run.bags, wrapper)
    with pytest.raises(ConfigError, match="Pass the optimizer that it wraps"):
        embank.save(tmp_path, stored.bags, Counting(stored.optimizer))
    embank.load(tmp_path, other.bags, wrapper := Counting(other.optimizer))
    other.check(run)
    assert wrapper.count == 3
