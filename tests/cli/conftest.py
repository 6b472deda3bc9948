"""Runs the command in this process, in an empty folder."""

from dataclasses import dataclass

import pytest

from plait.cli import main
from plait.tools.bench import rounds


@dataclass
class Command:
    capsys: pytest.CaptureFixture

    def __call__(self, line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        printed = self.capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    def error(self, line, *more):
        printed = self(line, *more, status=1)
        assert printed.out == ""
        assert printed.err.startswith("error: ")
        return printed.err


@pytest.fixture
def plait(capsys, tmp_path, monkeypatch):
    for name, value in {"ROUNDS": 3, "TURN": 0.002, "PAUSE": 0}.items():
        monkeypatch.setattr(rounds, name, value)
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
