import pytest
import torch

from embank import Batch, Cache, EmbeddingBags, Publisher, Replica, Table, optim
from embank.errors import StoreError
from embank.stores import Disk, Redis


def trained(store, cache):
    bags = EmbeddingBags([Table("t", 100, 4, storage=store)], cache=Cache(cache))
    optimizer = optim.SGD(bags, lr=1.0)
    for row in range(20):
        bags(Batch.from_dict({"t": [row]})).sum().backward()
        optimizer.step()
    return bags


@pytest.mark.parametrize("cache", [64, "1MiB"])
def test_closing_without_a_commit_keeps_the_last_one(tmp_path, cache):
    store, ids = Disk(tmp_path / "store"), torch.arange(100)
    bags = trained(store, cache)
    committed = bags.read("t", ids)
    bags.close()

    bags = trained(store, cache)
    later, publisher = bags.read("t", ids), Publisher(bags, tmp_path / "log", every=None)
    bags.write("t", [0], later[:1].add_(1))
    bags.close(commit=False)
    bags.close()
    assert not torch.equal(later, committed)
    assert torch.equal(EmbeddingBags([Table("t", 100, 4, storage=store)]).read("t", ids), committed)
    with Replica(tmp_path / "log") as replica:
        assert replica.version == publisher.version
        assert torch.equal(replica.read("t", ids), later)


def test_closing_without_a_commit_needs_no_server(redis_server):
    bags = trained(Redis(redis_server.url, retries=0), "1MiB")
    redis_server.kill()
    bags.close(commit=False)
    assert bags.device.type == "meta"


def test_a_store_in_use_names_the_remedy(tmp_path):
    bags = trained(Disk(tmp_path), "1MiB")
    with pytest.raises(StoreError, match=r"in use .* close\(\) the other module"):
        trained(Disk(tmp_path), "1MiB")
    bags.close()
    trained(Disk(tmp_path), "1MiB").close()
