import json
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("typer", reason="needs the cli extra")

from embank.cli.app import run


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
def save(tmp_path, monkeypatch):
    """Writes a file in a new working directory, and returns its short path."""
    monkeypatch.chdir(tmp_path)

    def save(content, name="log.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Path(name)

    return save
