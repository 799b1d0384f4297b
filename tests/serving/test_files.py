"""`save` and `open`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import embank
from embank import Batch, Embeddings, QuantizedBags, Table, checkpoint, quantize
from embank.errors import CheckpointError, IdError
from embank.formats import manifest
from tests.support.checkpoints import file_of
from tests.support.reference import assert_same_bits, random_batch, run_python
from tests.support.serving import check_lookup, flip, float_bags, holding, served

VERSION_1 = Path(__file__).parent / "version_1"
MIB = 1 << 20


def one_id(bags, id):
    return bags(Batch.from_dict({"t": [[id]]}))


@pytest.fixture
def large(tmp_path):
    """The module saved in `tmp_path`: 68-byte rows over five blocks."""
    bags = quantize(holding(torch.randn(70_000, 64)), "int8")
    bags.save(tmp_path)
    return bags


def test_round_trip(device, tmp_path):
    bags = served(device, pruned=True, out_of_range="skip", output_dtype=torch.float16)
    bags.save(tmp_path)
    opened, batch = QuantizedBags.open(tmp_path, device=device), random_batch(bags)
    batch.ids[0] = 10**9
    assert_same_bits(opened(batch), bags(batch))
    assert opened.tables == bags.tables
    assert_same_bits(opened.state_dict(), bags.state_dict())
    assert_same_bits(load_file(file_of(tmp_path, "rows"))["item.int4"], bags.stored()["item"].rows.cpu())
    strict = QuantizedBags.open(tmp_path, device=device, out_of_range="raise", output_dtype=torch.float32)
    assert strict(random_batch(bags))[0].dtype == torch.float32
    with pytest.raises(IdError):
        strict(batch)
        strict.check()


def test_odd_names_empty_tables_and_joined_output(tmp_path):
    names = ["../a.b", "__metadata__", "é\n\ud7ff"]
    bags = quantize(Embeddings([Table(name, 5, 3) for name in names]), "int8", keep={"../a.b": []})
    bags.save(tmp_path)
    batch = random_batch(bags)
    assert_same_bits(QuantizedBags.open(tmp_path)(batch), bags(batch))


def test_version_1_still_opens():
    bags = QuantizedBags.open(VERSION_1)
    pooled, unpooled = bags(Batch.from_dict({"user": [[0, 1]], "item": [[2, 1]], "history": [[0]]}))
    assert pooled.tolist() == [[15, 21, 15, 0.75, -1]]
    assert unpooled["history"].tolist() == [[0.25, 4]]


@pytest.mark.parametrize(
    "use",
    [
        lambda bags, id: one_id(bags, id),
        lambda bags, id: bags.read("t", [id]),
        lambda bags, id: bags.write("t", [id], torch.zeros(1, 64)),
        lambda bags, id: bags.verify(),
        lambda bags, id: bags.state_dict(),
        lambda bags, id: bags.save(Path(bags.folder, "copy")),
    ],
)
def test_damage_is_never_served(large, tmp_path, use):
    flip(file_of(tmp_path, "rows"), 4 * MIB + 1)
    bags = QuantizedBags.open(tmp_path)
    bags.folder = tmp_path
    assert_same_bits(one_id(bags, 40_000), one_id(large, 40_000))
    with pytest.raises(CheckpointError, match=r"damaged: the checksum of 't\.int8' is wrong, in its MiB 4"):
        use(bags, 4 * MIB // 68)  # this row starts in a sound block
    with pytest.raises(CheckpointError):
        one_id(bags, 40_000)


def test_lookups_come_to_verify_rows_that_they_never_read(large, tmp_path):
    sound = QuantizedBags.open(tmp_path)
    for _ in range(5):
        one_id(sound, 0)
    assert sound.engine.tables.files is None
    flip(file_of(tmp_path, "rows"), 4 * MIB)
    damaged = QuantizedBags.open(tmp_path)
    with pytest.raises(CheckpointError):
        for _ in range(5):
            one_id(damaged, 0)


@pytest.mark.parametrize("role", ["remaps", "digests"])
def test_damage_to_other_files(tmp_path, role):
    quantize(holding(torch.randn(9, 64)), "int8", keep={"t": [0, 1]}).save(tmp_path)
    flip(file_of(tmp_path, role), 0)
    with pytest.raises(CheckpointError, match="damaged"):
        one_id(QuantizedBags.open(tmp_path), 0)
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint.verify(tmp_path)


@pytest.mark.parametrize(
    ("field", "value"),
    [("dim", 5), ("joined", True), ("rows", 10**6), ("precision", "int3"), ("key", "x"), ("remap", "item.remap")],
)
def test_a_manifest_that_does_not_fit(tmp_path, field, value):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    fields = json.loads((tmp_path / manifest.NAME).read_text())
    (fields if field in fields else fields["tables"][0])[field] = value
    del fields["format"], fields["checksum"]
    (tmp_path / manifest.NAME).write_bytes(manifest.render(fields))
    with pytest.raises(CheckpointError, match="do not fit"):
        QuantizedBags.open(tmp_path)


def test_kinds_do_not_mix(tmp_path):
    embank.save(tmp_path, float_bags())
    with pytest.raises(CheckpointError, match="of kind 'checkpoint'"):
        QuantizedBags.open(tmp_path)
    with pytest.raises(CheckpointError, match="will not overwrite"):
        served().save(tmp_path)


def test_writes_stay_private_and_an_open_module_outlives_its_folder(large, tmp_path):
    first, second = QuantizedBags.open(tmp_path), QuantizedBags.open(tmp_path)
    first.write("t", [69_999], torch.ones(1, 64))
    checkpoint.verify(tmp_path)
    first.save(tmp_path)
    assert one_id(QuantizedBags.open(tmp_path), 69_999).tolist() == [[1] * 64]
    assert_same_bits(one_id(second, 69_999), one_id(large, 69_999))
    check_lookup(first, random_batch(first))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_opening_reads_no_row_and_pages_are_shared(large, tmp_path):
    code = """
        import re, sys, embank
        def kibibytes(field):
            part = open("/proc/self/smaps").read().partition("-rows.safetensors")[2]
            return int(re.search(field + r": *(\\d+)", part)[1])
        bags = embank.QuantizedBags.open(sys.argv[1])
        print(kibibytes("Rss"))
        other = embank.QuantizedBags.open(sys.argv[1])  # now, as the OS may reclaim pages that have long been idle
        bags.verify(), other.verify()
        print(kibibytes("Shared_Clean"), kibibytes("Anonymous"))
    """
    at_first, shared, private = map(int, run_python(code, tmp_path).split())
    assert (at_first, private) == (0, 0)
    assert shared >= 70_000 * 68 // 1024


@pytest.mark.skipif(sys.platform != "linux", reason="protects a page through libc")
@pytest.mark.long
def test_no_kernel_reads_past_the_last_row():
    code = """
        import ctypes, mmap, torch
        from embank import Batch, QuantizedBags, Table
        from embank.serving import codec
        from embank.serving.bags import Placed
        from embank.serving.placement import serve_in_place
        from embank.serving.table import QuantizedTable
        from embank.tables.storage import Settings
        page = mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, 2 * page), dtype=torch.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), page, 0) == 0
        for precision, dim in [("fp8", 31), ("int8", 3), ("int8", 147), ("int4", 63), ("int2", 7), ("fp16", 3)]:
            last = memory[page - codec.width_of(dim, precision) : page][None]
            tables = [QuantizedTable(Table("t", 1, dim), precision, last)]
            bags = QuantizedBags(Placed(serve_in_place(tables, torch.device("cpu"), Settings())))
            print(int(bags(Batch([0], [0, 1])).sum()))
    """
    assert run_python(code).split() == ["0"] * 6
