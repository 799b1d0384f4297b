"""The CPU kernels among threads, forks, other processors and other installs."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from embank import EmbeddingBags, Table, optim
from embank.errors import IdError
from tests.support.reference import ROOT, assert_same_bits, random_batch, run_python, train
from tests.support.tables import pooled_tables

STEP = """
    import sys, torch, embank
    torch.set_num_threads(3)
    bags = embank.EmbeddingBags([embank.Table("t", 9, 16, init=embank.init.Constant(1))])
    optimizer = embank.optim.SGD(bags, lr=0.25)
    bags(embank.Batch([1, 1], [0, 2])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(embank.__file__, float(bags.read("t", [1]).mean()), torch.get_num_threads())
    print(sorted({"triton", "torch._dynamo", "pyarrow", "typer"} & sys.modules.keys()))
"""


def test_lookups_and_faults_in_many_threads():
    bags = EmbeddingBags(pooled_tables()).requires_grad_(False)
    batches = [random_batch(bags, 2000 + size) for size in range(8)]
    expected = [bags(batch) for batch in batches]
    batches[3].ids[0] = -1

    def work(index):
        for _ in range(50):
            if index == 3:
                with pytest.raises(IdError):
                    bags(batches[index])
            else:
                assert_same_bits(bags(batches[index]), expected[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_lookups_in_forked_loader_workers():
    bags = EmbeddingBags(pooled_tables())
    batches = [random_batch(bags, 20_000) for _ in range(4)]
    train(bags, optim.SGD(bags, lr=1e-6), batches[0])
    bags.requires_grad_(False)
    loader = DataLoader(batches, None, num_workers=2, collate_fn=bags, multiprocessing_context="fork", timeout=60)
    assert_same_bits(list(loader), [bags(batch) for batch in batches])


def test_a_new_batch_size_compiles_nothing():
    from numba.core import event

    bags = EmbeddingBags(pooled_tables())
    optimizer = optim.Adam(bags)
    train(bags, optimizer, random_batch(bags, 2))
    with event.install_recorder("numba:compile") as compiled:
        for sizes in (1, 30_000, [4, 0, 9]):
            train(bags, optimizer, random_batch(bags, sizes, weighted=True))
    assert not compiled.buffer


@pytest.mark.long
def test_an_install_where_nothing_can_be_written(tmp_path):
    shutil.copytree(ROOT / "src/embank", tmp_path / "embank", ignore=shutil.ignore_patterns("__pycache__"))
    # Files in the way stop root too, as permissions would not.
    for blocked in ("embank/kernels/cpu/__pycache__", "home"):
        (tmp_path / blocked).touch()
    home = str(tmp_path / "home")
    printed = run_python(STEP, PYTHONPATH=str(tmp_path), HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="")
    assert printed.split("\n")[:2] == [f"{tmp_path}/embank/__init__.py 0.5 3", "[]"]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs a processor that can run AVX2")
@pytest.mark.long
def test_avx2():
    environment = {**os.environ, "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi2"}
    chosen = "cpu and (any_dim or half_precision or unbiased or every_length or RowwiseLamb)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-k",
        chosen,
        "tests/modules",
        "tests/optim",
        "tests/kernels/test_rng.py",
    ]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_closing_during_lookups_in_another_thread():
    bags = EmbeddingBags([Table("t", 100_000, 16)]).requires_grad_(False)
    batch = random_batch(bags, 500_000)
    with ThreadPoolExecutor(1) as pool:
        first, rest = pool.submit(bags, batch), pool.submit(lambda: [bags(batch).sum() for _ in range(10_000)])
        first.result()
        time.sleep(0.02)
        bags.close()
        assert "meta" in str(rest.exception())


def test_the_package_loads_numba_at_first_use():
    code = """
import sys
from embank.kernels import cpu
print(cpu.zeros(3).tolist(), hasattr(cpu, "nothing"), "numba" in sys.modules)
names = [*cpu._SUBMODULES, *(name for names in cpu._EXPORTS.values() for name in names)]
print(all(getattr(cpu, name) is vars(cpu)[name] for name in names), cpu.fill.__name__, "numba" in sys.modules)
"""
    assert run_python(code).splitlines() == ["[0, 0, 0] False False", "True fill True"]
