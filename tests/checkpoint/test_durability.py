"""Real processes that are killed, race each other or run out of room."""

import errno
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from embank.errors import CheckpointError
from tests.support.checkpoints import file_of
from tests.support.forks import build, child, forkable, watch_file_calls  # noqa: F401 (a fixture)

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

WHOLE = 5  # the manifest, the lock and three files


def save(folder, number):
    """A checkpoint that has `number` in the manifest, in a table and in a dense tensor."""
    model = build()
    for tensor in model.state_dict().values():
        tensor.fill_(number)
    embank.save(folder, model, extra=number)


def load(folder):
    number = embank.load(folder, model := build())
    assert all((tensor == number).all() for tensor in model.state_dict().values())
    return number


def test_a_kill_before_each_file_call_leaves_one_whole_checkpoint(tmp_path):
    def killed_save():
        calls = itertools.count()
        watch_file_calls(lambda name: next(calls) == fatal and os.kill(os.getpid(), signal.SIGKILL))
        save(tmp_path, 2)

    found = []
    for fatal in itertools.count():  # noqa: B007
        save(tmp_path, 1)
        assert len(os.listdir(tmp_path)) == WHOLE
        with child(killed_save) as process:
            pass
        if process.exitcode != -signal.SIGKILL:
            break
        found.append(load(tmp_path))
    assert process.exitcode == 0
    assert found == sorted(found) and found.count(1) > 10 and found.count(2) > 3


def test_everything_is_on_disk_before_the_rename_and_deleted_only_after_it(tmp_path):
    save(tmp_path, 1)
    calls = []
    watch_file_calls(calls.append)
    try:
        save(tmp_path, 2)
    finally:
        sys.setprofile(None)
    commit = calls.index("replace")
    assert calls[:commit].count("fsync") == 5 and "unlink" not in calls[:commit]  # four files and the folder
    assert calls[commit - 3 : commit + 2] == ["write", "fsync", "fsync", "replace", "fsync"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_failed_write_leaves_the_previous_checkpoint_and_no_debris(tmp_path, threads, count):
    save(tmp_path, 1)
    threads(count)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_200_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="cannot save") as raised:
            save(tmp_path, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.__cause__.errno == errno.EFBIG
    assert sorted(os.listdir(tmp_path)) == before
    assert load(tmp_path) == 1


def test_two_savers_and_a_loader_at_once(tmp_path):
    def saver(numbers):
        return child(lambda: [save(tmp_path, number) for number in numbers])

    save(tmp_path, 0)
    with saver(range(1, 41)) as first, saver(range(41, 81)) as second:
        while first.is_alive() or second.is_alive():
            load(tmp_path)
    assert (first.exitcode, second.exitcode) == (0, 0)
    assert load(tmp_path) in (40, 80)
    assert len(os.listdir(tmp_path)) == WHOLE


@pytest.mark.parametrize(("moment", "expected"), [("_check_kind", 2), ("verify", 1)])
def test_a_save_in_the_middle_of_a_load(tmp_path, moment, expected):
    """Before the load has opened its files, it starts again. After that, it keeps them."""

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == moment:
            sys.setprofile(None)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(save, tmp_path, 2).result()

    save(tmp_path, 1)
    sys.setprofile(interrupt)
    try:
        assert load(tmp_path) == expected
    finally:
        sys.setprofile(None)
    assert load(tmp_path) == 2


def test_a_read_only_folder(tmp_path):
    def load_without_rights():
        os.chdir(tmp_path)
        if os.geteuid() == 0:
            os.setuid(65534)  # root ignores permissions
        assert not os.access(".", os.W_OK)
        assert embank.load(".", model) == 1

    save(tmp_path, 1)
    model = build()
    (tmp_path / "embank.lock").unlink(missing_ok=True)
    for path in (*tmp_path.iterdir(), tmp_path):
        path.chmod(0o555)
    with child(load_without_rights) as process:
        pass
    tmp_path.chmod(0o755)
    assert process.exitcode == 0


def test_other_files_are_left_alone(tmp_path):
    save(tmp_path, 1)
    names = ["model.safetensors", "embank-notes.tmp", "embank.json.bak", f"{file_of(tmp_path, 'model').name}.bak"]
    for name in names:
        (tmp_path / name).write_text("mine")
    save(tmp_path, 2)
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)
    (tmp_path / "embank.json").write_text('{"lr": 0.1}')
    with pytest.raises(CheckpointError, match=r"will not overwrite.*not written by embank"):
        save(tmp_path, 3)
    assert (tmp_path / "embank.json").read_text() == '{"lr": 0.1}'


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    save(folder := tmp_path / "a" / "b", 1)
    os.truncate(folder / "embank.json", 100)
    save(folder, 2)
    assert load(folder) == 2
    assert len(os.listdir(folder)) == WHOLE
