"""`embank.metrics`, through a real server."""

import gc
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import embank
from embank import Batch, Cache, EmbeddingBags, Prefetcher, Publisher, Replica, Table
from embank.errors import ConfigError
from embank.ids import Dynamic
from embank.metrics import METRICS, PREFIX, Collector
from embank.stores import Disk, Host, Redis
from tests.support.reference import ROOT, run_python
from tests.support.scraping import scrape, text_at

prometheus_client = pytest.importorskip("prometheus_client", reason="needs the metrics extra")


@pytest.fixture
def serve():
    servers = []

    def serve(collector):
        registry = prometheus_client.CollectorRegistry()
        registry.register(collector)
        servers.append(prometheus_client.start_http_server(0, "127.0.0.1", registry)[0])
        return f"http://127.0.0.1:{servers[-1].server_port}/metrics"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def step(bags, optimizer, **ids):
    bags(Batch.from_dict({name: torch.as_tensor(own) for name, own in ids.items()}).to(bags.device)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", ["disk", "host", "redis"])
def test_cache_and_store(serve, tmp_path, request, kind):
    store = {"disk": Disk(tmp_path), "host": Host()}.get(kind) or Redis(request.getfixturevalue("redis_server").url)
    bags = EmbeddingBags([Table("item", 1000, 16, storage=store)], cache=Cache(10 * 64))
    optimizer, url = embank.optim.SGD(bags, lr=1), serve(Collector(bags))
    assert scrape(url)["embank_cache_ids_total"] == {("bags",): 0}
    for ids in (range(10), [0, 0, 1], range(10, 20), range(20, 30)):
        step(bags, optimizer, item=ids)
    bags.read("item", [0])
    found = {name.removeprefix(PREFIX): value for name, values in scrape(url).items() for value in values.values()}
    assert found.pop("cache_stall_seconds_total") == bags.cache_stats().total.stalled > 0
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.rows"))
    assert found.pop("store_size_bytes", None) == {"disk": on_disk, "host": 20 * 68, "redis": None}[kind]
    assert found == {
        **dict(cache_prefetches_total=4, cache_ids_total=33, cache_hits_total=2, cache_misses_total=30),
        **dict(cache_conflict_misses_total=0, cache_evictions_total=20),
        **dict(cache_read_bytes_total=30 * 64, cache_written_bytes_total=20 * 64),
        **dict(store_read_rows_total=31, store_written_rows_total=20, store_rows=20),
    }
    assert list(scrape(url)["embank_store_rows"]) == [("bags", kind)]
    bags.close()
    assert scrape(url) == {}


def test_a_cache_on_the_device(serve, device):
    bags = EmbeddingBags([Table("item", 1000, 16, storage=Host())], cache=Cache("1MiB"), device=device)
    for ids in ([1, 2, 3], [3, 3, 4]):
        bags(Batch.from_dict({"item": torch.tensor(ids)}).to(device))
    bags.check()
    found = scrape(serve(Collector(bags)))
    assert [found[f"embank_cache_{name}_total"]["bags",] for name in ("ids", "hits", "misses")] == [6, 1, 4]


def test_id_maps_and_skipped_ids_in_a_model(serve):
    odd = 'a "b"\n\\c'
    mapped = EmbeddingBags([Table(odd, 4, 16, ids=Dynamic(interval=100))])
    model = torch.nn.ModuleDict({"user": mapped, "item": EmbeddingBags([Table("item", 4, 16)], out_of_range="skip")})
    step(mapped, embank.optim.SGD(mapped, lr=1), **{odd: [7, 7, 8, 9, 10, 11]})
    model["item"](Batch.from_dict({"item": [[1, 4, 5]]}))
    found = scrape(serve(Collector(model)))
    for name, value in dict(
        capacity_rows=4, used_rows=4, seen_ids_total=6, found_ids_total=5, refused_ids_total=1
    ).items():
        assert found[f"embank_id_map_{name}"] == {("user", odd): value}
    assert found["embank_skipped_ids_total"] == {("item", "item"): 2}
    assert "embank_cache_ids_total" not in found


def test_a_stream_through_an_outage(serve, redis_server, tmp_path):
    bags = EmbeddingBags([Table("item", 100, 16)])
    optimizer, log, started = embank.optim.SGD(bags, lr=1), Redis(redis_server.url, timeout=1), time.time()
    with Publisher(bags, log, blocking_copy=True) as publisher, Replica(log) as replica:
        url = serve(collector := Collector(bags, publisher))

        def now(*names):
            found = scrape(url)
            return [next(iter(found[PREFIX + name].values())) for name in names]

        with redis_server.paused():
            for row in range(3):
                step(bags, optimizer, item=[row])
            assert now("publisher_version", "publisher_queued_versions") == [0, 3]
        publisher.flush()
        collector.add(replica)
        assert now("publisher_version", "publisher_queued_versions", "replica_lag_versions") == [3, 0, 3]
        new, old, lag = now(
            "publisher_version_timestamp_seconds", "replica_version_timestamp_seconds", "replica_lag_seconds"
        )
        assert started < old < new < time.time() and lag == pytest.approx(new - old)
        assert now("publisher_snapshot_size_bytes")[0] > 100 * 64
        replica.poll()
        replica.register_prefetcher(Prefetcher(Disk(tmp_path)))
        assert now("replica_version", "replica_lag_versions", "replica_applied_rows_total") == [3, 0, 103]
        assert scrape(url)["embank_store_rows"] == {("replica", "disk"): 100}
        publisher.close()
        assert now("replica_failing") == [0]
        redis_server.kill()
        replica.poll()
        assert now("replica_failing") == [1]
    assert scrape(url) == {}


def test_scrapes_change_no_bit_and_counters_never_fall(serve, tmp_path):
    def train(name, watch):
        bags = EmbeddingBags(
            [Table("item", 300, 16, ids=Dynamic(), storage=Disk(tmp_path / name))], cache=Cache("8KiB"), seed=0
        )
        optimizer, draws = embank.optim.SGD(bags, lr=1), torch.Generator().manual_seed(0)
        watch(bags)
        for _ in range(200):
            step(bags, optimizer, item=torch.randint(1000, (50,), generator=draws))
        rows = bags.read("item", torch.arange(1000))
        bags.close()
        return rows

    def scrape_until_done():
        last = {}
        while not done.is_set():
            totals = {name: sum(values.values()) for name, values in scrape(url).items() if name.endswith("_total")}
            assert all(value >= last.get(name, 0) for name, value in totals.items())
            last |= totals
        return last

    url, done = serve(collector := Collector()), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(scrape_until_done)
        try:
            watched = train("watched", collector.add)
        finally:
            done.set()
        assert scraper.result()["embank_id_map_evictions_total"] > 0
    assert torch.equal(watched, train("alone", lambda bags: None))


def test_a_module_that_closes_during_a_scrape_reports_no_zeros(monkeypatch):
    bags = EmbeddingBags([Table("item", 300, 16, ids=Dynamic())])
    step(bags, embank.optim.SGD(bags, lr=1), item=torch.arange(50))
    collector = Collector(bags)
    assert collector.collect()
    monkeypatch.setattr("embank.metrics._store_stats", lambda module: module.close() or ())
    assert not collector.collect()


def test_a_scrape_does_not_wait_for_a_store(serve, redis_server):
    bags = EmbeddingBags([Table("item", 1000, 16, storage=Redis(redis_server.url, timeout=100))])
    url, batch = serve(Collector(bags)), Batch.from_dict({"item": [[1]]})
    with redis_server.paused():
        bags.prefetch(batch)
        assert scrape(url)["embank_cache_misses_total"] == {("bags",): 0}
    bags(batch)
    assert scrape(url)["embank_cache_misses_total"] == {("bags",): 1}
    bags.close()


def test_it_keeps_nothing_alive(serve, tmp_path):
    bags = EmbeddingBags([Table("item", 10, 16, storage=Disk(tmp_path))])
    url, engine = serve(collector := Collector(bags)), weakref.ref(bags.engine)
    assert scrape(url)
    del bags
    gc.collect()
    assert engine() is None and scrape(url) == {}
    collector.add(successor := EmbeddingBags([Table("item", 10, 16, storage=Disk(tmp_path))]))
    assert scrape(url)
    successor.close()


def test_no_series_comes_twice(serve, tmp_path):
    first, second = (
        EmbeddingBags([Table(name, 10, 16, storage=Disk(tmp_path / f"secret{name}{n}")) for name in "ab"]) for n in "12"
    )
    with pytest.raises(ConfigError, match="a source 'bags' already"):
        Collector(first, second)
    with pytest.raises(ConfigError, match="not Linear"):
        Collector(torch.nn.Linear(1, 1))
    url = serve(collector := Collector(first))
    collector.add(second, name="other")
    stores = set(scrape(url)["embank_store_read_rows_total"])
    assert stores == {(source, store) for source in ("bags", "other") for store in ("disk", "disk-2")}
    assert "secret" not in text_at(url)
    (registry := prometheus_client.CollectorRegistry()).register(collector)
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(Collector())


def test_the_manual_lists_every_metric():
    listed = re.findall(rf"^\| `{PREFIX}(\w+)` \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert listed == [metric.name for metric in METRICS]


def test_importing_embank_leaves_the_extras_alone():
    code = "import sys, embank.cli.app; print({'prometheus_client', 'matplotlib'} & set(sys.modules))"
    assert run_python(code) == "set()\n"
