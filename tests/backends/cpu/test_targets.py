"""One source serves every instruction set, whether or not this CPU can run it."""

import re
import sys

import pytest

import plait
from plait.backends.cpu import CpuBackend, dispatch, machine_code
from plait.backends.cpu.dsl import module_text
from plait.backends.cpu.target import TARGETS, chosen_target, host_architecture
from plait.support.options import Options
from tests.backends.cpu.inspection import assembly
from tests.models import model, noise

# The multiply, and how many of them a full tile has.
INNER_LOOPS = {
    "avx512": (r"vfmadd\d+ps.*%zmm", 24),
    "avx2": (r"vfmadd\d+ps.*%ymm", 12),
    "sse2": (r"mulps.*%xmm", 12),
    "neon": (r"fmla\s+v\d+\.4s", 24),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_tile_stays_in_registers(monkeypatch, name):
    text = assembly(monkeypatch, name, "y = x @ W", x="float32[m, 256]", W=noise(256, 256))
    pattern, count = INNER_LOOPS[name]
    inner = max(
        re.split(r"\n\.LBB\w+:|\n\s+(?:j\w+|b\.\w+)\s", text),
        key=lambda block: len(re.findall(pattern, block)),
    )
    assert len(re.findall(pattern, inner)) % count == 0 < len(re.findall(pattern, inner))
    assert not re.search(r"(\(%rsp\).*mm|mm.*\(%rsp\)|q\d+, \[sp)", inner)


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles(monkeypatch, name):
    text = assembly(
        monkeypatch,
        name,
        """
        c = Conv(Conv(x, W, pads=[1, 1, 1, 1]), D, group=10)
        e = LayerNormalization(Gather(T, i), G)
        y1 = Gelu(Softmax(e @ Transpose(e)) @ e)
        y2 = Softmax(ReduceMean(c, [2]) + ReduceMax(c))
        y4 = e @ V
        y3 = Range(0, Size(x), 1) * Size(i)
        """,
        x="float32[1, 9, h, 20]",
        i="int64[n]",
        W=noise(10, 9, 3, 3),
        D=noise(10, 1, 3, 3),
        T=noise(4, 21),
        G=noise(21),
        V=noise(21, 5),
    )
    assert set(re.findall(r"^([a-z_]+)\d+:", text, re.MULTILINE)) == {
        *("attention", "elementwise", "extents", "gather", "iota", "layer_norm", "gemm"),
        *("reduce_across", "reduce_along", "sliding_window", "softmax", "transpose", "winograd"),
    }


@pytest.mark.parametrize(("name", "hint"), [("sse2", "pause"), ("neon", "yield")])
def test_the_pool_compiles(name, hint):
    assert hint in machine_code.assembly(
        module_text(dispatch.functions(TARGETS[name])), TARGETS[name]
    )


def test_the_variable_chooses_the_target(target):
    assert chosen_target() == target


def test_a_target_that_cannot_run_here_is_an_error(monkeypatch):
    monkeypatch.setenv("PLAIT_CPU_TARGET", "sparc")
    with pytest.raises(plait.BackendError, match="PLAIT_CPU_TARGET is 'sparc', but this CPU runs"):
        plait.load(model("y = Neg(x)", x="float32[1]"))


@pytest.mark.parametrize(
    ("triple", "name"), [("x86_64-pc-windows-msvc", "x86_64"), ("arm64-apple-darwin24", "aarch64")]
)
def test_the_architecture_is_that_of_the_process(monkeypatch, triple, name):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    assert host_architecture.__wrapped__() == name


def test_another_system_does_not_share_cached_code(monkeypatch):
    here = CpuBackend(Options()).version
    monkeypatch.setattr(sys, "platform", "another")
    assert CpuBackend(Options()).version != here
