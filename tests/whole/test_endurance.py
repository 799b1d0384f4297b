"""`python -m benchmarks.endurance` is the long run."""

import sys

import numpy as np
import pytest

from benchmarks import endurance


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.long
def test_a_short_run_holds_no_more_threads_or_files_at_its_end(tmp_path, monkeypatch, threads):
    threads(1)
    for name, steps in {"MEASURE_EVERY": 10, "SAVE_EVERY": 20, "LOAD_EVERY": 40}.items():
        monkeypatch.setattr(endurance, name, steps)
    assert not {"threads", "files"} & {*endurance.growing(endurance.run(tmp_path, 120))}


def test_a_slow_leak_is_told_from_warming_up_and_from_cycles():
    readings = np.arange(2000)
    history = (np.minimum(readings, 500) + readings % 100)[:, None].repeat(len(endurance.SLACK), 1).astype(float)
    assert not endurance.growing(history)
    history[:, 0] += readings / 100
    assert endurance.growing(history) == ["own MiB"]
