"""The wheel, and the code in the README and the docs."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.reference import ROOT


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


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/batches.md",
        "docs/training.md",
        "docs/optimizers.md",
        "docs/ids.md",
        "docs/large-tables.md",
        "docs/serving.md",
        "docs/streaming.md",
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples build on each other, and on the README's."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for path in dict.fromkeys(["README.md", page]):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(), re.DOTALL)
        assert blocks
        for block in blocks:
            exec(block, names)
