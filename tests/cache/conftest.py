import pytest

from plait import compiler


@pytest.fixture
def compilations(monkeypatch):
    made, compile_module = [], compiler.compile_module
    monkeypatch.setattr(
        compiler, "compile_module", lambda *all: made.append(1) or compile_module(*all)
    )
    return made
