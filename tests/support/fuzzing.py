"""Puts nonsense into a stored format under a right checksum, and judges its readers.

A reader must raise one of embank's errors or else give the trainer's rows, and soon, and in little memory. Only a field
that defines rows may change any, and then only those that it defines: `BELIEVED` lists these.
"""

import contextlib
import itertools
import os
import random
import re
import resource
import shutil
import sys
import time
from pathlib import Path

import torch

from embank.errors import EmbankError
from tests.support.damage import DELETE, NONSENSE, change, lookalikes, places, value_at

CASES = int(os.environ.get("EMBANK_EXAMPLES", 20))

# The fields that no reader can check, as patterns of their paths, and the rows that each decides. A table's own
# field decides only that table's.
ALL_ROWS, AFTER_A_STEP = ("stored", "trained"), ("trained",)
BELIEVED = {
    r".*/(recipe|start)(/[02](/\d)?)?": ALL_ROWS,  # the random key and the init's values
    r".*/start/4": ALL_ROWS,  # the trainer's dtype, which a log has nowhere else
    r"(stores/0/)?segments(/\d)?|note(/tables)?": ALL_ROWS,  # what is not listed was never written
    r"\d/0": ALL_ROWS,  # the key of a record in Redis, as docs/redis.md says
    r"modules(/(/tables)?)?|(modules//)?tables/\d": ALL_ROWS,  # a table that is not listed
    r"\w+/(owners|stamps|entries)(/\d+)?": ALL_ROWS,  # which id has which row
    r"header/blocks(/\d(/[15])?)?": ALL_ROWS,  # counts of rows, which padding leaves open
    r"header/servable/3": ALL_ROWS,  # the newest version
    r"\w+/(uses|counters)(/\d+)?": AFTER_A_STEP,
    r"modules//seed": AFTER_A_STEP,  # for the rows that a map gives to new ids
    r"optimizers/0/options/.*": AFTER_A_STEP,
    r".*note/tables/\w+/(optimizer|layouts/\d/1(/[02])?)": AFTER_A_STEP,  # the state's class, name and first value
}


@contextlib.contextmanager
def bounded(gibibytes):
    """On Linux, more new memory than that is refused. The time allows for compiling a kernel."""
    start, before = time.thread_time(), resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        size = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (size + (gibibytes << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.thread_time() - start < 10


def could_be_true(path, old, new, names):
    """Whether `new` has a type that the field can have.

    An optimizer's options are the user's own. A module, a table, counts or a list's item may be absent.
    """
    if new is DELETE:
        return isinstance(path[-1], int) or path[-1].partition("\0")[0] in ("", *names, "uses")
    numbers = isinstance(old, int | float) and isinstance(new, int | float)
    return numbers or None in (old, new) or type(old) is type(new) or "options" in path


def tables_at(tree, path, names):
    """The table that a field belongs to, or else all."""
    if path[:2] == ("header", "blocks") and len(path) > 2:
        return [names[value_at(tree, path[:3])[0]]]
    if isinstance(tree, list):  # of Redis's keys and layouts
        return [names[tree[path[0]][0] >> 47]]
    for key in path:
        tree = tree[key]
        name = tree.get("name", key) if isinstance(tree, dict) else key
        if name in names:
            return [name]
    return names


def may_differ(tree, path, new, expected):
    names = list(dict.fromkeys(name for name, _ in expected))
    if could_be_true(path, value_at(tree, path), new, names):
        for pattern, times in BELIEVED.items():
            if re.fullmatch(pattern, "/".join(map(str, path))):
                return set(itertools.product(tables_at(tree, path, names), times))
    return set()


def wrong_rows(found, expected):
    return {key for key in expected if key not in found or not torch.equal(found[key], expected[key])}


def fuzz(documents, uses, restore, known=(), values=NONSENSE, gibibytes=1):
    """`uses` maps each reader to the rows that it must give, and `restore` undoes what it and the damage changed.

    Rows are a dict by a table's name and "stored" or "trained", with the tables in their order.
    The `known` cases are always tried: they were once mishandled, or would give wrong rows but for one check.
    """
    trees = {one: one.read() for one in documents}
    spots = [(one, path) for one in documents for path in places(trees[one])]
    nonsense = [(one, path, value) for one, path in spots for value in values]
    subtle = [(one, path, value) for one, path in spots for value in lookalikes(value_at(trees[one], path))]
    cases = [case for kind in (nonsense, subtle) for case in random.Random(0).sample(kind, min(CASES, len(kind)))]
    cases += [(next(one for one in documents if (one, path) in spots), path, value) for path, value in known]
    for use, expected in uses.items():
        restore()
        assert not wrong_rows(use(), expected), f"{use.__name__}: wrong rows without any damage"
    refused, faults = 0, []
    for (document, path, value), use in itertools.product(cases, uses):
        restore()
        change(tree := document.read(), path, value)
        document.write(tree)
        try:
            with bounded(gibibytes):
                found = use()
            wrong = wrong_rows(found, uses[use]) - may_differ(trees[document], path, value, uses[use])
            assert not wrong, f"wrong rows: {sorted(wrong)}"
        except EmbankError:
            refused += 1
        except Exception as error:
            if path[-1] == "rows" and "GiB for embedding tables" in str(error):  # a real table can be so large
                continue
            faults.append(f"{use.__name__}: {path} = {'nothing' if value is DELETE else repr(value)}: {error!r}")
    assert refused and not faults, "\n".join(faults)


def restorer(folder):
    original = shutil.copytree(folder, folder.with_name("original"))

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(original, folder)

    return restore
