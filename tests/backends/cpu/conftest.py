import pytest

from plait.backends.cpu.target import host_targets


@pytest.fixture(params=host_targets(), ids=lambda target: target.name)
def target(request, monkeypatch):
    """Each instruction set that this CPU can execute."""
    monkeypatch.setenv("PLAIT_CPU_TARGET", request.param.name)
    return request.param
