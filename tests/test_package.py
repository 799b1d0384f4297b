"""The wheel. `make install-check` installs it for real."""

import json
import os
import subprocess
import sys
import zipfile

from tests.support.reference import ROOT


def test_the_wheel_is_pure_python_and_trains_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("embank-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.endswith((".py", "py.typed")) or ".dist-info/" in name for name in archive.namelist())
        archive.extractall(tmp_path / "site")
    command, environment = [sys.executable, "-m", "embank", "train", "--json"], {**os.environ, "PYTHONPATH": "site"}
    environment.pop("NUMBA_CACHE_DIR", None)
    assert json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))["auc"] > 0.7
    assert list((tmp_path / "site").rglob("*.nbi"))  # so it was this copy that ran
