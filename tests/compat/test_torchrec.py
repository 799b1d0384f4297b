"""TorchRec on two ranks, with FBGEMM's kernels and with embank's. One pair of processes runs all of `ranks.py`."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

RANKS = Path(__file__).with_name("ranks.py")

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "torchrec"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            run(folder)
    return folder


def run(folder):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with open(folder / "output", "w") as output:
        commands = [[sys.executable, "-m", "tests.compat.ranks", str(rank), folder] for rank in range(2)]
        ranks = [subprocess.Popen(one, env=environment, stdout=output, stderr=output) for one in commands]
    try:
        for rank in ranks:
            rank.wait(timeout=400)
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", RANKS.read_text(), re.MULTILINE))
def test_on_two_ranks(check, folder):
    """A failure ends both processes, so the checks after it fail too."""
    assert len(list(folder.glob(f"{check}-?"))) == 2, (folder / "output").read_text()[-8000:]
