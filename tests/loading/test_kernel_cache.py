"""Compiled kernels in the cache: shared between models, under the rules of any other entry."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import plait
from plait.backends.cpu import machine_code
from plait.backends.cpu.target import host_targets
from plait.backends.cpu.thread_pool import shared_pool
from tests.loading.test_permissions import home, modes  # noqa: F401
from tests.loading.test_weight_files import W, check, stored
from tests.models import model, noise


@pytest.fixture
def compiled(monkeypatch):
    """The texts that reach LLVM, but for the pool's, which a process compiles only once."""
    shared_pool()
    texts, compile_ = [], machine_code._compiled
    monkeypatch.setattr(
        machine_code, "_compiled", lambda text, target: texts.append(text) or compile_(text, target)
    )
    return texts


def test_other_weights_and_other_options_skip_llvm(compiled, compilations):
    check()
    count = len(compiled)
    check(weights=2 * W), check(executor="dataflow")
    assert len(compilations) == 3 and len(compiled) == count > 0


def test_clusters_share_kernels_even_without_a_cache(compiled, cache):
    source = model("a = Tanh(x); b = Relu(a); y = Tanh(b)", x="float32[n,64]")
    loaded = plait.load(source, pin={"Relu": "reference"}, cache_dir=False)
    np.testing.assert_allclose(loaded(x := noise(3, 64)), np.tanh(np.tanh(x).clip(0)), atol=1e-6)
    assert len(compiled) == 1 and not list(cache.files())


def test_without_a_cache_none_is_read(compiled):
    check(), check(cache_dir=False)
    assert len(compiled) == 2 * len(set(compiled))


@pytest.mark.skipif(len(host_targets()) < 2, reason="this CPU runs one target")
def test_targets_share_nothing(compiled, cache, monkeypatch):
    for target in host_targets()[:2]:
        monkeypatch.setenv("PLAIT_CPU_TARGET", target.name)
        compiled.clear()
        check()
        assert compiled


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f"),
        lambda path: os.truncate(path, 100),
        pytest.param(lambda path: path.chmod(0o666), marks=pytest.mark.posix),
        pytest.param(lambda path: path.parent.chmod(0o777), marks=pytest.mark.posix),
    ],
)
def test_a_spoilt_kernel_is_compiled_again_and_replaced(compiled, cache, spoil):
    check()
    count = len(compiled)
    for path in stored(cache, "kernels"):
        spoil(path)
    check(weights=2 * W), check(weights=3 * W)
    assert len(compiled) == 2 * count


def test_a_program_outlasts_its_kernels(compiled, cache, compilations):
    check()
    for path in stored(cache, "kernels"):
        path.unlink()
    check()
    assert len(compilations) == 1


def test_kernels_keep_to_the_limit(cache, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_GB", "0")
    check()
    assert not list(cache.files())


@pytest.mark.posix
def test_kernels_are_public_once_a_public_model_has_them(home, compiled):  # noqa: F811
    for number, (own, mode) in enumerate([(0o600, 0o600), (0o644, 0o644), (0o600, 0o644)]):
        path = home / f"{number}.onnx"
        onnx.save(model("y = Relu(x @ W)", x="float32[n,301]", W=(number + 1) * W), path)
        path.chmod(own)
        plait.load(path, cache_dir=home / "cache")
        assert modes(home, "kernels/*") == {mode}


def test_a_model_compiles_while_python_exits():
    script = """if True:
        import atexit
        from tests.loading.test_weight_files import LARGE, check
        atexit.register(lambda: print(bool(check(weights=LARGE))))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
