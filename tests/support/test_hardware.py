"""What macOS says of its machines, as `sysctl` prints it there, and its kind of shared memory."""

import os
import sys

import pytest

import plait
from plait.support import hardware
from plait.support.processes import shared
from tests.models import assert_agree, model, noise


def level(l2, sharing, cores, threads):
    names = "l2cachesize", "cpusperl2", "physicalcpu", "logicalcpu"
    return {
        f"hw.perflevel0.{k}": v for k, v in zip(names, (l2, sharing, cores, threads), strict=True)
    }


@pytest.mark.parametrize(
    ("known", "size"),
    [
        pytest.param(level(12 << 20, 4, 8, 8) | {"hw.l2cachesize": 4 << 20}, 3 << 20, id="M1 Pro"),
        pytest.param(level(256 << 10, 2, 6, 12), 256 << 10, id="hyper-threads"),
        pytest.param({"hw.l2cachesize": 4 << 20, "hw.optional.arm64": 1}, 1 << 20, id="macOS 11"),
        pytest.param({"hw.l2cachesize": 256 << 10}, 256 << 10, id="Intel"),
        pytest.param({}, None, id="nothing"),
    ],
)
def test_a_macs_cache_is_one_fast_cores_share(monkeypatch, known, size):
    values = {name: number.to_bytes(4, sys.byteorder) for name, number in known.items()}
    monkeypatch.setattr(hardware, "_sysctl", lambda name: values.get(name, b""))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert hardware.l2_bytes.__wrapped__() == size


def test_a_macs_name(monkeypatch):
    monkeypatch.setattr(hardware, "_sysctl", {"machdep.cpu.brand_string": b"Apple M2\0"}.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert hardware.cpu_name() == "Apple M2"


@pytest.mark.posix
def test_workers_share_memory_as_they_would_on_a_mac(monkeypatch):
    monkeypatch.setattr(shared, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with plait.load(model("y = Neg(x)", x="float32[n]"), workers=1) as loaded:
        memory = loaded._workers._memory
        assert memory.bytes.size == shared.WINDOW and not os.fstat(memory.handle).st_nlink
        (x := loaded.buffer(5, "float32"))[:] = noise(5)
        assert_agree([loaded(x)], [-x])
        assert memory.bytes[: x.nbytes].tobytes() == (-x).tobytes()
