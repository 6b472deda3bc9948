"""The environment in which Ray is started, seen by a stand-in for it."""

import os
import sys
from unittest.mock import Mock

import pytest

from plait.tasks.batch_job.ray_connection import CLUSTER_SWITCH, connected


@pytest.mark.parametrize(
    ("address", "switches"),
    [
        (None, ["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"]),
        ("auto", ["RAY_USAGE_STATS_ENABLED"]),
        ("local", ["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"]),
    ],
)
def test_what_would_reach_other_hosts_is_switched_off(address, switches, monkeypatch):
    seen = {}
    ray = Mock(is_initialized=lambda: False, init=lambda *_, **__: seen.update(os.environ))
    for name in ("ray", "ray.data"):
        monkeypatch.setitem(sys.modules, name, ray)
    monkeypatch.setenv(CLUSTER_SWITCH, "0")
    for name in switches:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("RAY_ADDRESS", address or "")
    with connected(address and "auto"):
        assert {seen[name] for name in switches} == {os.environ[name] for name in switches} == {"0"}
    assert {os.environ[name] for name in switches} == {"1"}
