"""What two ranks have once saved and published must always open. With damage, it must be refused by name."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import embank
from embank import Batch, EmbeddingBags, Publisher, Replica, Table, optim
from embank.checkpoint import describe, open_tables, verify
from embank.distributed import ShardedBags
from embank.errors import CheckpointError
from embank.ids import Dynamic, Pruned
from embank.init import Constant
from embank.stores import Host
from tests.support import damage
from tests.support.fuzzing import fuzz, restorer
from tests.support.ranks import on_ranks

CHECKPOINT, LOG = Path(__file__).parent / "version_3", Path(__file__).parent / "sharded_log"
IDS, DENSE = [0, 1, 2, 3], torch.arange(6.0).view(3, 2)
TABLES = [
    Table("divided", 4, 16, init=Constant(1)),
    Table("whole", 4, 16, init=Constant(2)),
    Table("stored", 4, 16, init=Constant(3), storage=Host()),
    Table("raw", 8, 16, init=Constant(4), ids=Dynamic()),
    Table("pruned", 4, 16, init=Constant(5), ids=Pruned(6)),
]

TRUE_ROWS = {(table.name, "stored"): torch.full((len(IDS), 16), table.init.value - 0.5) for table in TABLES}


def built(bags):
    model = nn.ModuleDict({"bags": bags, "dense": nn.Linear(2, 3, bias=False)})
    return model, optim.RowwiseAdagrad(model, lr=0.5, eps=0)


def write_fixtures(group):
    """On two ranks, this made the two folders, which must never be made again."""
    bags = ShardedBags(TABLES, group=group, plan={table.name: (0, 1) for table in TABLES} | {"whole": 1})
    model, optimizer = built(bags)
    model.dense.weight.data.copy_(DENSE)
    fully_shard(model.dense, mesh=DeviceMesh.from_group(group, "cpu"))
    with Publisher(bags, LOG, extra=lambda: "dense") as publisher:
        bags(Batch.from_dict(dict.fromkeys(bags.features, torch.tensor(IDS)[group.rank() :: 2]))).sum().backward()
        optimizer.step()
        publisher.flush()
        if group.rank():  # a second snapshot, so that its head has an earlier one
            publisher._writer.log.request_snapshot()
    embank.save(CHECKPOINT, model, optimizer, extra=torch.tensor(group.rank()))


def check_rows(bags):
    for table in TABLES:
        assert bags.read(table.name, IDS).eq(table.init.value - 0.5).all()


def check_checkpoint(bags, path=CHECKPOINT):
    model, optimizer = built(bags)
    extra = embank.load(path, model, optimizer)
    check_rows(bags)
    assert torch.equal(model.dense.weight, DENSE)
    sums = optimizer.state_dict()["state"][0]["sum"]
    assert getattr(sums, "local", sums).eq(0.25).all()
    return int(extra)


def test_version_3_still_opens_in_one_process():
    verify(CHECKPOINT)
    assert (describe(CHECKPOINT)["version"], check_checkpoint(EmbeddingBags(TABLES))) == (3, 0)


@on_ranks(2)
def test_version_3_still_opens_on_ranks(group):
    plan = {table.name: (0, 1) for table in TABLES}
    assert check_checkpoint(ShardedBags(TABLES, group=group, plan=plan)) == group.rank()


def test_chunks_that_overlap_are_refused(tmp_path):
    tree = (manifest := damage.Manifest(shutil.copytree(CHECKPOINT, tmp_path / "run") / "embank.json")).read()
    tree["model"]["dense.weight"]["chunks"][1][1][0][0] = 1  # so that no chunk has the last row
    manifest.write(tree)
    with pytest.raises(CheckpointError, match="chunks"):
        check_checkpoint(EmbeddingBags(TABLES), tmp_path / "run")


def test_a_sharded_log_still_opens(tmp_path):
    with Replica(shutil.copytree(LOG, tmp_path / "log"), timeout=0) as replica:
        assert (replica.extra, replica.error) == ("dense", None)
        check_rows(replica)


def all_rows(bags):
    return {(table.name, "stored"): bags.read(table.name, IDS) for table in TABLES}


def test_nonsense_in_a_manifest_is_refused_by_name(tmp_path):
    shutil.copytree(CHECKPOINT, folder := tmp_path / "folder")

    def loaded():
        model, optimizer = built(EmbeddingBags(TABLES))
        embank.load(folder, model, optimizer)
        return all_rows(model.bags) | {("dense", "stored"): model.dense.weight}

    def without_a_model():
        describe(folder), verify(folder)
        with open_tables(folder) as opened:
            return {(table["key"].split(".")[1], "stored"): opened.weights(table["key"])[:] for table in opened.tables}

    known = [(("model", "bags.divided.weight", "shards", 1), damage.DELETE), (("extras",), [])]
    known += [(("model", "dense.weight", "chunks", 1, 1, 0, 0), 2**70)]
    # Half of "raw" is unused, and of the others every row was trained.
    weights = {key: rows for key, rows in TRUE_ROWS.items() if key[0] != "raw"}
    uses = {loaded: TRUE_ROWS | {("dense", "stored"): DENSE}, without_a_model: weights}
    fuzz([damage.Manifest(folder / "embank.json")], uses, restorer(folder), known)


def test_nonsense_in_a_log_is_refused_by_name(tmp_path):
    shutil.copytree(LOG, folder := tmp_path / "folder")

    def served():
        with Replica(folder, timeout=0) as replica:
            if replica.error:
                raise replica.error
            return all_rows(replica)

    messages = [damage.Message(path) for path in sorted(folder.rglob("*")) if path.is_file()]
    known = [(("header", "stamp", 0), "x"), (("header", "servable", 4, 1), 2**40), (("note", "parts"), 3)]
    fuzz(
        messages,
        {served: TRUE_ROWS},
        restorer(folder),
        known,
        [value for value in damage.NONSENSE if value != 2**31 - 1],
    )
