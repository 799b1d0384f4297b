"""Fixtures that run the `embank` command in this process."""

import json
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("typer", reason="needs the cli extra")

from embank.cli.app import run
from embank.cli.trainer import ClickTrainer


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def result(self):
        """The JSON object, without the one value that varies from run to run."""
        assert self.code == 0, self.stderr
        result = json.loads(self.stdout, parse_constant=pytest.fail)
        assert result.pop("samples_per_second") > 0
        return result

    @property
    def refusal(self):
        assert (self.code, self.stdout) == (1, "")
        (line,) = self.stderr.splitlines()
        return line


@pytest.fixture
def command(capsys, threads):
    threads(1)

    def command(*arguments):
        with pytest.raises(SystemExit) as exit:
            run([str(argument) for argument in arguments])
        return Outcome(exit.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def train(command):
    return lambda *arguments: command("train", "--json", *arguments)


@pytest.fixture
def signalled(train, monkeypatch):
    """Trains, and sends this process some signals in the middle of the third step."""

    def signalled(names, *arguments):
        steps, real = iter(range(1, 10**9)), ClickTrainer._step

        def step(self, samples):
            for number in (signal.Signals[name] for name in names.split()) if next(steps) == 3 else ():
                assert signal.getsignal(number) != signal.SIG_DFL
                signal.raise_signal(number)
            return real(self, samples)

        with monkeypatch.context() as patch:
            patch.setattr(ClickTrainer, "_step", step)
            return train(*arguments)

    return signalled


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a file in a new working directory, and returns its short path."""
    monkeypatch.chdir(tmp_path)

    def save(content, name="log.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Path(name)

    return save
