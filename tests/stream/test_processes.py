"""Real processes. `python -m benchmarks.soak` kills them for longer."""

import subprocess
import sys

from tests.reference import ROOT, run_python


def test_the_trainer_the_replica_and_redis_are_killed():
    folder, redis = run_python("from benchmarks.soak import main; main()", "--kills", 3).splitlines()
    assert "'trainer'" in folder and "'replica'" in folder
    assert "{'trainer': 1, 'replica': 1, 'redis': 1}" in redis


def test_in_the_example_a_replica_follows_the_trainer():
    output = subprocess.check_output([sys.executable, ROOT / "examples/online_learning.py"], text=True)
    _, _, trainer, replica, export = map(float, output.splitlines()[-1].split())
    assert replica > 0.7 and abs(replica - trainer) < 0.02 and export < 0.6
