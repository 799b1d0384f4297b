"""TorchRec on two ranks, with FBGEMM's kernels and with embank's.

One pair of processes runs all the checks in `ranks.py`. A failure ends the pair, and a new pair runs the rest.
"""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

import pytest
from filelock import FileLock

CHECKS = re.findall(r"^def (check_\w+)", Path(__file__).with_name("ranks.py").read_text(), re.MULTILINE)

pytestmark = [pytest.mark.long, pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """What the ranks printed, for each check that failed. The first xdist worker to ask runs the checks for all."""
    base = tmp_path_factory.getbasetemp()
    file = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "torchrec.json"
    with FileLock(f"{file}.lock"):
        if not file.exists():
            found, left = {}, CHECKS
            while left:
                folder = tmp_path_factory.mktemp("torchrec")
                left = run_until_failure(left, folder)
                if left:
                    found[left.pop(0)] = (folder / "output").read_text()[-8000:]
            file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def run_until_failure(checks, folder):
    """Returns the first check that did not pass on both ranks, and those after it."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with open(folder / "output", "w") as output:
        commands = [[sys.executable, "-m", "tests.compat.ranks", str(rank), folder, *checks] for rank in range(2)]
        ranks = [subprocess.Popen(one, env=environment, stdout=output, stderr=output) for one in commands]
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):  # which fails the check that hangs
            for rank in ranks:
                rank.wait(timeout=400)
    finally:
        for rank in ranks:
            rank.kill()
    return list(dropwhile(lambda check: len(list(folder.glob(f"{check}-?"))) == 2, checks))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, failures):
    if check in failures:
        pytest.fail(failures[check], pytrace=False)
