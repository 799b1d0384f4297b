"""The wheel. `make install-check` installs it for real."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.reference import ROOT, run_python

LOOKUP = """
    import embank, embank.cli.app
    bags = embank.EmbeddingBags([embank.Table("t", 9, 16, init=embank.init.Constant(1))])
    print(bags(embank.Batch([1, 2], [0, 2])).sum().item())
"""


@pytest.mark.long
def test_the_wheel_is_pure_python_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("embank-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        archive.extractall(tmp_path / "site")
    source = ROOT / "src"
    assert names == {
        "embank/py.typed",
        *(path.relative_to(source).as_posix() for path in source.glob("embank/**/*.py")),
    }
    assert float(run_python(LOOKUP, PYTHONPATH=str(tmp_path / "site"), NUMBA_CACHE_DIR="")) == 32
    assert list((tmp_path / "site").rglob("*.nbi"))  # so it was this copy that ran
