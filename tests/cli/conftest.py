"""Runs the command in this process, in an empty folder."""

from dataclasses import dataclass

import pytest

from plait.cli import main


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
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
