import pytest

from plait.compiler import pipeline


@pytest.fixture
def compilations(monkeypatch):
    made, compile_module = [], pipeline.compile_module
    monkeypatch.setattr(
        pipeline, "compile_module", lambda *all: made.append(1) or compile_module(*all)
    )
    return made
