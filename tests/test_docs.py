"""Runs the code in the README, docs/ and examples/, and checks links. New pages and examples are found by themselves.

A page's Python blocks run from top to bottom, after the README's first. One that names the device "cuda" runs only in
the page's GPU test. One whose first line is `# torchrun OPTIONS FILE` is a program of its own, and is started that way.
Every Redis URL is replaced by that of a server of the test's own.
"""

import gc
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
import textwrap
from itertools import groupby, pairwise
from typing import NamedTuple

import pytest
import torch

from tests.support.movielens import write_ratings, write_tastes
from tests.support.reference import ROOT

FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
REDIS_URL = re.compile(r"(rediss?|unix)://[^\s\"']*")
PEERS = ("fbgemm_gpu", "torchrec")  # which not every platform has


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    @property
    def is_python(self):
        return self.language.startswith("py")

    @property
    def torchrun(self):
        """The arguments, if it is to be started so."""
        return shlex.split(self.code.partition("\n")[0])[2:] if self.code.startswith("# torchrun ") else None

    @property
    def needs_gpu(self):
        return bool(re.search(r"""["'](cuda|nccl)\b|\.cuda\(""", self.code)) and "is_available()" not in self.code


def blocks_of(path):
    text, page = path.read_text(), path.relative_to(ROOT).as_posix()
    found = list(FENCE.finditer(text))
    assert 2 * len(found) == text.count("```"), f"{page} has a fence that this test cannot read"
    return [Block(page, text.count("\n", 0, m.start(3)) + 1, m[2].lower(), textwrap.dedent(m[3])) for m in found]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [block for path in PAGES for block in blocks_of(path)]
PYTHON = [block for block in BLOCKS if block.is_python]


def pages():
    for page, blocks in groupby((block for block in PYTHON if not block.torchrun), lambda block: block.page):
        blocks = list(blocks)
        if on_cpu := [block for block in blocks if not block.needs_gpu]:
            yield pytest.param(on_cpu, id=page)
        if on_cpu != blocks:
            yield pytest.param(blocks, id=f"{page}-gpu", marks=pytest.mark.cuda)


def programs():
    examples = [
        Block(f"examples/{path.name}", 1, "python", path.read_text()) for path in sorted(ROOT.glob("examples/*.py"))
    ]
    for block in [*(block for block in PYTHON if block.torchrun), *examples]:
        yield pytest.param(block, id=f"{block.page}:{block.line}", marks=[pytest.mark.cuda] * block.needs_gpu)


def commands():
    """The arguments of each `embank` command in a shell block, however it is started."""
    for block in BLOCKS:
        for line in block.code.replace("\\\n", " ").splitlines() if block.language in ("sh", "bash", "console") else ():
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            for part in (list(part) for _, part in groupby(words, lambda word: set(word) <= set("&|;<>"))):
                for place, (before, word) in enumerate(pairwise(["$", *part]), 1):
                    if word == "embank" and (before in ("$", "-m", "--no-python") or "=" in before):
                        yield pytest.param(part[place:], id=f"{block.page}: {shlex.join(part[place:])}")


@pytest.fixture
def prepared(tmp_path, monkeypatch, request):
    """Gives a block's code as it is run, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda block: REDIS_URL.sub(lambda _: request.getfixturevalue("redis_server").url, block.code)


@pytest.mark.parametrize("blocks", list(pages()))
def test_page(blocks, prepared):
    names = {"__name__": "__main__"}
    try:
        for block in dict.fromkeys([PYTHON[0], *blocks]):
            exec(compile("\n" * (block.line - 1) + prepared(block), ROOT / block.page, "exec"), names)
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"needs {error.name}")
    finally:
        names.clear()
        gc.collect()  # lets go of stores and logs while their servers still run


def write_model(folder):
    """A made-up language model whose only usable tokens are letters."""
    from safetensors.torch import save_file

    folder.mkdir()
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    (folder / "vocab.txt").write_text("\n".join([*(f"[unused{n}]" for n in range(500 - len(letters))), *letters]))
    rows = 0.05 * torch.randn(500, 16, generator=torch.Generator().manual_seed(0))
    save_file({"embeddings.word_embeddings.weight": rows.half()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("block", list(programs()))
@pytest.mark.long
def test_program(block, prepared, tmp_path):
    command = block.torchrun or [block.page.removeprefix("examples/")]
    (tmp_path / next(word for word in command if word.endswith(".py"))).write_text(prepared(block))
    if block.torchrun:
        if block.needs_gpu and torch.cuda.device_count() < 2:
            pytest.skip("needs several GPUs")
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = ["-m", "torch.distributed.run", *loopback, *command]
    if block.page == "examples/sasrec.py":  # each user buys five of 300 items in a row
        lines = (f"{user} {' '.join(str((user + n) % 300) for n in range(5))}\n" for user in range(3000))
        (tmp_path / "purchases.txt").write_text("".join(lines))
        command += [tmp_path / "purchases.txt", "--length=4", "--epochs=6"]
    if block.page == "examples/movielens.py":
        command.append(write_ratings(tmp_path / "ratings.csv"))
    if block.page == "examples/pretrained.py":
        command += [write_model(tmp_path / "model"), "--dim=16", "--epochs=1"]
    if block.page == "examples/two_tower.py":
        shutil.copy(ROOT / "examples/movielens.py", tmp_path)
        command += [write_tastes(tmp_path / "ratings.csv"), "-k", "20"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen([sys.executable, *command], env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            process.terminate()  # on which torchrun ends its workers
    assert process.returncode == 0
    if block.page in ("examples/movielens.py", "examples/sasrec.py"):
        assert float(output.split()[-1]) > 0.75
    if block.page == "examples/pretrained.py":
        before, after = map(float, output.split()[-2:])
        assert after > before and "52 of 500 rows" in output
    if block.page == "examples/two_tower.py":
        trained, served, popular = map(float, output.split()[-3:])
        assert min(trained, served) > 0.9 and popular < 0.2
    if block.page == "examples/online_learning.py":
        trainer, replica, export = map(float, output.split()[-3:])
        assert replica > 0.7 and abs(replica - trainer) < 0.02 and export < 0.6


@pytest.mark.parametrize("arguments", list(commands()))
def test_command_line(arguments):
    typer = pytest.importorskip("typer", reason="needs the cli extra")
    from embank.cli.app import app

    group, called = typer.main.get_command(app), []
    for command in group.commands.values():
        command.callback = lambda **options: called.append(options)
    group.main(arguments, "embank", standalone_mode=False)
    assert called or "--help" in arguments


def anchors_of(path):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if (n := names[:place].count(name)) else name for place, name in enumerate(names)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{link} leads nowhere"
        assert not anchor or anchor in anchors_of(target), f"{link} names no heading"


def test_the_pages_that_the_code_names_exist():
    for path in (path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")):
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
            assert (ROOT / page).exists(), f"{path} names {page}"
