"""Real processes. `python -m benchmarks.soak` kills them for longer."""

from contextlib import closing
from unittest.mock import patch

import pytest

from benchmarks.soak import Soak


@pytest.mark.long
@pytest.mark.parametrize("log", ["folder", "redis"])
def test_the_trainer_the_replica_and_redis_are_killed(tmp_path, request, log):
    """The soak itself checks each lookup, and the last version."""
    server = request.getfixturevalue("redis_server") if log == "redis" else None
    with closing(Soak(tmp_path, server)) as soak, patch.object(soak, "kill", wraps=soak.kill) as kill:
        soak.run(kills=3)
    killed = {call.args[0] for call in kill.call_args_list}
    assert killed == ({"trainer", "replica", "redis"} if server else {"trainer", "replica"})
    assert soak.shared["lookups"].value > 0
