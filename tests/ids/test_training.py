"""When maps learn and change, inside PyTorch's training loop."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from embank import Batch, Cache, EmbeddingBags, Embeddings, Table, optim
from embank.cache.stored import StoreCache
from embank.errors import BatchError, ConfigError, IdError, UsageError
from embank.ids import Dynamic, Hashed, Pruned
from embank.init import Normal
from embank.stores import Disk, Host
from embank.tables.table_set import TableSet
from tests.support.id_maps import EXTREMES, draw, everything, first_values, mixed_tables, step
from tests.support.reference import assert_near, assert_same_bits, tensors_of

OPTIMIZERS = ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW", "RowwiseAdam", "Lamb", "RowwiseLamb", "Lars", "Ftrl"]


def single(ids, rows=4, device="cpu", cache=None, **options):
    return Embeddings([Table("t", rows, 4, ids=ids, init=Normal(), **options)], device=device, cache=cache, seed=0)


def of(ids, device="cpu"):
    return Batch.from_dict({"t": [[key] for key in ids]}).to(device)


def test_any_int64_starts_as_in_a_plain_table(device):
    bags = single(Dynamic(), 10, device, dtype=torch.float16)
    plain = single(None, 50, device, dtype=torch.float16)
    out = bags(of([*EXTREMES, 41, 7], device))
    assert len(out.unique(dim=0)) == 10
    assert_same_bits(out[[0, 2, 8, 9]], plain(of([0, 1, 41, 7], device)))
    assert bags.ids_of("t").tolist() == [*EXTREMES, 41, 7]


def test_a_batch_with_more_new_ids_than_room_serves_the_first(device):
    bags = single(Dynamic(evict="lru", interval=1, spare=0.5), 4, device)
    optimizer = optim.SGD(bags, lr=0.1)
    (out,) = step(bags, optimizer, of([9, 8, 9, 7, 6, 5, 6, 4, 5]))
    assert out.any(1).tolist() == [True] * 5 + [False, True, False, False]
    assert (bags.id_stats()["t"].refused, bags.id_stats()["t"].coverage) == (3, 6 / 9)
    step(bags, optimizer, of([5, 4]))
    assert set(bags.ids_of("t").tolist()) == {7, 6, 5, 4}


def test_a_table_that_just_fits_its_ids_evicts_none():
    bags = single(Dynamic(interval=1))
    optimizer = optim.SGD(bags, lr=0.1)
    for _ in range(3):
        step(bags, optimizer, of([5, 6, 7, 8]))
    assert bags.id_stats()["t"].moved == 0


@pytest.mark.native
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_reused_row_has_fresh_state(device, kind, tmp_path):
    tables = [
        Table("d", 1, 4, ids=Dynamic(max_age=1, interval=1)),
        Table("p", 1, 4, ids=Pruned(9, interval=2)),
        Table("stored", 1, 4, ids=Dynamic(max_age=1, interval=1), storage=Disk(tmp_path)),
    ]
    used, new = (
        EmbeddingBags(tables, device=device, seed=0),
        EmbeddingBags([Table(t.name, 9, 4) for t in tables], device=device, seed=0),
    )
    options = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.3}}.get(kind, {})
    optimizer, unused = (getattr(optim, kind)(bags, lr=0.1, **options) for bags in (used, new))
    for ids, pruned in ([0], [0]), ([0], [5, 5, 5]):
        step(used, optimizer, Batch.from_dict({"d": [ids], "p": [pruned], "stored": [ids]}))
    used(Batch.from_dict({table.name: [[5]] for table in tables}).to(device))
    for table, state, fresh in zip(tables, optimizer.state.values(), unused.state.values(), strict=True):
        assert_same_bits(used.read(table.name, [5]), new.read(table.name, [5]))
        for name in state.keys() - {"step"}:
            assert_same_bits(state[name][:1].cpu(), fresh[name][:1].cpu())


def test_state_that_is_switched_off_starts_afresh_too():
    bags = single(Pruned(9, interval=2), 1)
    optimizer = optim.SGD(bags, lr=0.1, momentum=0.9)
    step(bags, optimizer, of([0]))
    (state,) = optimizer.state.values()
    assert state["momentum_buffer"].all()
    optimizer.param_groups[0]["momentum"] = 0
    step(bags, optimizer, of([5, 5]))
    assert not state["momentum_buffer"].any()


@pytest.mark.native
def test_state_that_is_switched_off_starts_afresh_in_a_row_that_a_batch_takes(device):
    bags = single(Dynamic(), 1, device)
    optimizer = optim.SGD(bags, lr=0.1, momentum=0.9)
    step(bags, optimizer, of([0]))
    (state,) = optimizer.state.values()
    optimizer.param_groups[0]["momentum"] = 0
    step(bags, optimizer, of([0]))
    assert state["momentum_buffer"].all()
    step(bags, optimizer, of([5]))
    assert not state["momentum_buffer"].any()


def test_only_training_changes_a_map():
    bags = EmbeddingBags(mixed_tables(storage=Host()), cache=Cache(999))
    before, batch = everything(bags), draw(bags, 0)
    bags.prefetch(batch)
    bags.read("lru", [3])
    for context in torch.no_grad, torch.inference_mode:
        with context():
            bags(batch)
    bags.eval()(batch)
    for name in "lru", "pruned", "lfu":
        bags.freeze(name)
    bags.train()(batch)
    assert_same_bits(everything(bags), before)


@pytest.mark.parametrize("fault", ["id", "offset", "inverse"])
def test_a_bad_batch_changes_no_map(device, fault):
    tables = [Table("d", 4, 4, ids=Dynamic()), Table("p", 2, 4, ids=Pruned(9))]
    bags = EmbeddingBags(tables, device=device, out_of_range="raise" if fault == "id" else "skip")
    before = everything(bags)
    ids, offsets = [5, 6, 7, 9 if fault == "id" else 8], [0, 1, 2, 1 if fault == "offset" else 3, 4]
    inverse = torch.tensor([[0, 1], [0, 2]]) if fault == "inverse" else None
    with pytest.raises(BatchError, match={"id": "'p', which has 9 ids", "offset": "offset 1"}.get(fault, "inverse")):
        bags(Batch(ids, offsets, inverse=inverse).to(device))
        bags.check()
    assert_same_bits(everything(bags), before)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kinds", [[False], [True], [True, True], [True, False], [False, True]], ids=str)
def test_activation_checkpointing_changes_no_result(kinds, compiled):
    results = []
    for nested in [], kinds:
        bags, scale = single(Dynamic()), torch.ones(1, requires_grad=True)
        module = torch.compile(bags, backend="aot_eager") if compiled and nested else bags

        def run(x, module=module):
            return (module(of([3, 4, 3])) * x).sin()

        for reentrant in nested:
            run = partial(checkpoint, run, use_reentrant=reentrant)
        with torch.no_grad():
            assert not run(scale).any()
        (loss := run(scale).square().sum()).backward()
        optim.SGD(bags, lr=0.1).step()
        results.append((loss.detach(), scale.grad, everything(bags)))
    assert_same_bits(*results)


@pytest.mark.parametrize("ids", [Dynamic(), Pruned(9)], ids=["dynamic", "pruned"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_after_a_lookup_in_eval_mode_is_refused(ids, compiled):
    bags = EmbeddingBags([Table("t", 4, 4, ids=ids), Table("plain", 4, 4)]).eval()
    module = torch.compile(bags, backend="aot_eager") if compiled else bags
    optimizer, before, batch = (
        optim.SGD(bags, lr=0.1),
        everything(bags),
        Batch.from_dict({"t": [1, 7], "plain": [0, 1]}),
    )
    module(batch).sum().backward()  # as for a saliency map
    bags.train()
    with pytest.raises(UsageError, match=r"'t' was looked up in eval mode.*train\(\)"):
        optimizer.step()
    assert_same_bits(everything(bags), before)
    (module(batch) + module.eval()(batch)).sum().backward()  # the map has learned from one of the two
    optimizer.step()
    bags.freeze("t")
    step(module, optimizer, batch)


@pytest.mark.native
def test_compiled_training_gives_the_same_bits(device):
    results = []
    for compiled in False, True:
        bags = EmbeddingBags(mixed_tables(), device=device, seed=0)
        optimizer = optim.Adagrad(bags, lr=0.1)
        module = torch.compile(bags, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else bags
        for number in range(4):
            # The second lookup admits ids that the first has read as zeros.
            outputs = [out for _ in range(2) for out in tensors_of(module(draw(bags, number).to(device)))]
            outputs[0].sum().backward()
            optimizer.step()
        bags.eval()
        module(draw(bags, 9).to(device))
        results.append(everything(bags, optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("ids", [Dynamic(interval=10), Pruned(9, interval=1)], ids=["dynamic", "pruned"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pass_waits_for_a_backward_pass_and_a_very_late_one_trains_no_other_id(ids, compiled):
    bags = single(ids, 1)
    optimizer = optim.SGD(bags, lr=0.1)
    late = (torch.compile(bags, backend="aot_eager") if compiled else bags)(of([0]))
    for number in range(19):
        step(bags, optimizer, of([5]))
        assert bags.ids_of("t").tolist() == [0] or number >= 8 or isinstance(ids, Dynamic)
    before = bags.read("t", [5])
    late.sum().backward()
    optimizer.step()
    assert before.all()
    assert_same_bits(bags.read("t", [5]), before)


def test_a_table_with_a_pending_gradient_keeps_its_rows():
    bags = EmbeddingBags([Table(name, 1, 4, ids=Pruned(9, interval=1)) for name in "ab"])
    first, second = (optim.SGD(bags, lr=0.1, tables=[name]) for name in "ab")
    bags(Batch.from_dict({"a": [[0, 5, 5]], "b": [[0, 5, 5]]})).sum().backward()
    first.step()
    assert [bags.ids_of(name).item() for name in "ab"] == [5, 0]
    second.step()
    assert bags.ids_of("b").item() == 5


def test_gradients_are_by_id(device):
    tables = [Table("d", 2, 4, ids=Dynamic()), Table("p", 2, 4, ids=Pruned(9)), Table("h", 99, 4, ids=Hashed())]
    bags = EmbeddingBags(tables, device=device)
    ids = {"d": [[2**63 - 1, -1, -1, 7]], "p": [[1, 8, 1]], "h": [[-5]]}
    batch = Batch.from_dict(ids).to(device)
    batch.weights = torch.ones(8, device=device, requires_grad=True)
    bags(batch).sum().backward()
    found = {name: (g.indices()[0].tolist(), g.values()[:, 0].tolist()) for name, g in bags.gradients().items()}
    assert found == {"d": ([-1, 2**63 - 1], [2, 1]), "p": ([1], [2]), "h": (bags.rows_of("h", [-5]).tolist(), [1])}
    assert_near(batch.weights.grad, torch.cat([bags.read(name, bag).sum(1) for name, (bag,) in ids.items()]))
    assert (batch.weights.grad == 0).nonzero()[:, 0].tolist() == [3, 5]


def test_many_accumulated_gradients_are_folded():
    bags = single(Dynamic(), 2)
    for _ in range(70):
        bags(of([-7, 3, 4])).sum().backward()
    gradient = bags.gradients()["t"]
    assert (gradient.indices().tolist(), gradient.values().unique().tolist()) == ([[-7, 3]], [70])


@pytest.mark.long_in_interpreter
def test_read_and_write_go_by_id(device):
    tables = [
        Table("d", 3, 2, ids=Dynamic(admit_after=5)),
        Table("p", 2, 2, ids=Pruned(9)),
        Table("h", 9, 2, ids=Hashed()),
    ]
    bags, values = EmbeddingBags(tables, device=device), torch.arange(1.0, 7).view(3, 2)
    bags.write("d", [-1, 2**40, -1], values)
    bags.write("h", [-3], values[:1])
    assert bags.read("d", [2**40, 8, -1]).tolist() == [[3, 4], [0, 0], [5, 6]]
    assert (bags.read("h", [-3]).tolist(), bags.read("p", [8]).tolist()) == ([[1, 2]], [[0, 0]])
    before = everything(bags)
    with pytest.raises(UsageError, match="1 free rows, too few for 2"):
        bags.write("d", [-1, 4, 5], values)
    with pytest.raises(BatchError, match="values of shape"):
        bags.write("d", [4], values)
    with pytest.raises(IdError, match="id 8 at position 2 has no row"):
        bags.write("p", [0, 1, 8], values)
    with pytest.raises(IdError, match="which has 9 ids"):
        bags.read("p", [9])
    assert_same_bits(everything(bags), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pruned(0), "id_space"),
        (lambda: Pruned(2**31), "id_space"),
        (lambda: Pruned(9, decay=0), "decay"),
        (lambda: Pruned(9, counting="often"), "counting"),
        (lambda: Dynamic(evict="age"), "max_age"),
        (lambda: Dynamic(spare=1.5), "spare"),
        (lambda: Dynamic(interval=0.5), "interval"),
        (lambda: Dynamic(sightings=99), "admit_after"),
        (lambda: Table("t", 9, 4, ids=Dynamic), "ids must be"),
        (lambda: Table("t", 2**31, 4, ids=Dynamic()), "rows must be"),
    ],
)
def test_bad_declarations(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_lookup_beside_training_reads_its_own_row_or_zeros(monkeypatch):
    """A pause between id and slot gives a step the time to hand the row to another id."""
    bags = EmbeddingBags([Table("t", 8, 4, ids=Dynamic(), storage=Host())], cache=Cache("1KiB"), seed=0)
    optimizer, acquire, wrong, done = optim.SGD(bags, lr=0), TableSet.acquire, [], threading.Event()
    first = first_values(bags.tables[0], range(400))

    def slowly(*arguments):
        time.sleep(0 if torch.is_grad_enabled() else 0.002)
        return acquire(*arguments)

    def look():
        while not done.is_set():
            if len(ids := bags.ids_of("t")):
                with torch.no_grad():
                    rows = bags(Batch.from_dict({"t": ids}))
                wrong.append(bool(((rows != first[ids]).any(1) & rows.any(1)).any()))
            time.sleep(0.0005)

    monkeypatch.setattr(TableSet, "acquire", slowly)
    (reader := threading.Thread(target=look)).start()
    for number in range(100):
        step(bags, optimizer, Batch.from_dict({"t": range(4 * number, 4 * number + 4)}))
        time.sleep(0.0005)
    done.set(), reader.join()
    assert len(wrong) > 10 and not any(wrong) and bags.id_stats()["t"].moved > 50


@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_that_is_forked_beside_a_lookup_can_look_up():
    bags, inside = EmbeddingBags([Table("t", 8, 4, ids=Dynamic())]), threading.Event()
    expected = bags(batch := Batch.from_dict({"t": [5]})).detach()

    def hold():
        with bags.engine.lookup_lock:
            inside.set(), time.sleep(0.2)

    threading.Thread(target=hold).start()
    inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(10), torch.set_num_threads(1)
        os._exit(not torch.equal(bags.eval()(batch), expected))
    assert os.waitpid(child, 0)[1] == 0


def test_a_prefetch_does_not_outlive_an_admission_that_failed(monkeypatch):
    bags = EmbeddingBags([Table("t", 100, 4, storage=Host(), ids=Dynamic())], cache=Cache("1KiB"), seed=0)
    bags.prefetch(batch := Batch.from_dict({"t": [7]}))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(StoreCache, "write", lambda *_: 1 / 0)
        bags(Batch.from_dict({"t": [7]}))
    assert_same_bits(bags.eval()(batch).detach(), first_values(bags.tables[0], [7]))


def test_by_default_a_new_hot_id_has_a_row_within_250_steps_and_a_near_tie_waits():
    bags = single(Pruned(9, counting=1), 3)
    optimizer, state = optim.SGD(bags, lr=0.1), everything(bags)
    state["t.pruned_v1.counters"][0] = 1248
    bags.load_state_dict(state)
    for ids in [0, 1, 2, 2, 5, 5, 5], [7] * 4:
        step(bags, optimizer, of(ids))
    assert bags.ids_of("t").tolist() == [0, 7, 2]
