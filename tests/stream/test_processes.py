"""Real processes. `python -m benchmarks.soak` kills them for longer."""

from tests.support.reference import run_python


def test_the_trainer_the_replica_and_redis_are_killed():
    folder, redis = run_python("from benchmarks.soak import main; main()", "--kills", 3).splitlines()
    assert "'trainer'" in folder and "'replica'" in folder
    assert "{'trainer': 1, 'replica': 1, 'redis': 1}" in redis
