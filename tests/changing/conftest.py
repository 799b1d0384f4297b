import pytest

from embank.stores import Disk, Host, Redis


@pytest.fixture(params=[None, "host", "disk", pytest.param("redis", marks=pytest.mark.long)])
def new_storage(request, tmp_path):
    """Gives a separate store of one kind for each name."""
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
        return lambda name: Redis(url, namespace=name)
    return lambda name: {None: None, "host": Host(), "disk": Disk(tmp_path / name)}[request.param]
