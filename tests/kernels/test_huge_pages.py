"""Tables stay on huge pages through the forks of a `DataLoader`."""

import os
import platform
import re
from pathlib import Path

import pytest
import torch

from embank import Batch, EmbeddingBags, Table, optim
from embank._util.memory import memory_limits
from embank.kernels import huge_pages

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="only Linux has these files")

ROWS = 1 << 18


def huge_bytes(tensor):
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(number, 16) for number in mapping.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return 1024 * int(re.search(r"AnonHugePages: +(\d+)", mapping)[1])


class FirstRow(torch.utils.data.Dataset):
    def __init__(self, bags):
        self.bags = bags

    def __len__(self):
        return 6

    def __getitem__(self, _):
        return self.bags.read("t", [0])


@pytest.mark.parametrize("has_room", [True, False])
def test_training_beside_a_worker_keeps_huge_pages_if_memory_allows(monkeypatch, has_room):
    bags = EmbeddingBags([Table("t", ROWS, 16)])
    weight, optimizer = bags.state_dict()["t.weight"], optim.SGD(bags, lr=1)
    before, at_fork = huge_bytes(weight), bags.read("t", [0])
    if before < weight.nbytes or tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 1):
        pytest.skip("this kernel gives no huge pages, or cannot join them")
    monkeypatch.setattr(huge_pages, "memory_limits", lambda: (1 << 40, (1 << 40) if has_room else (1 << 38)))
    for seen in torch.utils.data.DataLoader(FirstRow(bags), None, num_workers=1, multiprocessing_context="fork"):
        bags(Batch.from_dict({"t": torch.arange(0, ROWS, 4096)})).sum().backward()
        optimizer.step()
        assert torch.equal(seen, at_fork)
        lost = before - huge_bytes(weight)
    assert (lost < weight.nbytes / 10) == has_room


def test_memory_limits_lie_within_the_machines():
    total, available = memory_limits()
    assert 0 < available <= total <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
