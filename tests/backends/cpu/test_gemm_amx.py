"""Products on AMX, at every edge of its squares. Whole numbers make bfloat16 exact too."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait.backends import cpu
from plait.backends.cpu.target import TARGETS, host_targets
from tests.backends.cpu.guards import load_guarded, run_guarded
from tests.backends.cpu.inspection import assembly, kernels
from tests.backends.cpu.test_int8 import convolved
from tests.backends.cpu.xeon import host_or_emulated
from tests.cases.quantisation import codes
from tests.models import model, noise

on_the_unit = pytest.mark.usefixtures("_on_the_unit")
ELEMENTS = pytest.mark.parametrize("element", ["uint8", "int8", "float32"])


@pytest.fixture
def _on_the_unit(monkeypatch):
    with host_or_emulated(lambda host: host.has_matrix_unit) as target:
        monkeypatch.setattr(cpu, "chosen_target", lambda: target)
        yield


def numbers(element, *shape):
    return (
        noise(*shape, dtype="int8").astype(element)
        if element == "float32"
        else codes(element, *shape)
    )


def assert_exact(text, declared, w, expect, inputs):
    assert "gemm_amx" in kernels(text, precision="bf16", x=declared, W=w)
    loaded = load_guarded(model(text, x=declared, W=w), precision="bf16")
    for x in inputs:
        for at_end in (True, False):
            found = run_guarded(loaded, {"x": x}, at_end)["y"]
            np.testing.assert_array_equal(found, expect(x.astype(float), w.astype(float)))


@on_the_unit
@ELEMENTS
@pytest.mark.parametrize(
    ("depth", "columns"), [(64, 32), (65, 16), (127, 33), (130, 100), (4099, 47), (1100, 2000)]
)
def test_matrix_products(element, depth, columns):
    text = "y = x @ W" if element == "float32" else "y = MatMulInteger(x, W)"
    w = numbers(element.lstrip("u"), depth, columns)
    inputs = (numbers(element, rows, depth) for rows in (0, 1, 16, 17, 32, 49, 300))
    assert_exact(text, f"{element}[n, {depth}]", w, np.matmul, inputs)


@on_the_unit
@pytest.mark.parametrize("element", ["uint8", "float32"])
def test_a_matrix_for_each_batch(element):
    text = "y = x @ W" if element == "float32" else "y = MatMulInteger(x, W)"
    w, inputs = numbers(element.lstrip("u"), 3, 70, 40), [numbers(element, 2, 3, 19, 70)]
    assert_exact(text, f"{element}[2, 3, n, 70]", w, np.matmul, inputs)


@on_the_unit
@ELEMENTS
@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((48, 37, 3, 3), {"pads": [1, 2, 0, 1]}),
        ((34, 15, 2, 3), {"group": 2, "dilations": [2, 1]}),
        ((64, 66, 1, 1), {"strides": [2, 3]}),
    ],
)
def test_convolutions(element, filters, attributes):
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    text = f"y = {'Conv' if element == 'float32' else 'ConvInteger'}(x, W, {listed})"
    channels, w = filters[1] * attributes.get("group", 1), numbers(element.lstrip("u"), *filters)
    inputs = (numbers(element, n, channels, *space) for n, *space in [(1, 3, 3), (3, 13, 18)])
    declared = f"{element}[n, {channels}, h, w]"
    assert_exact(text, declared, w, lambda x, w: convolved(x, w, **attributes), inputs)


@on_the_unit
def test_nan_and_infinity_stay_in_their_rows_and_columns():
    x, w = abs(numbers("float32", 40, 35)) + 1, abs(numbers("float32", 35, 40)) + 1
    x[1, 0], x[18, 34], x[39, 7], w[0, 32] = np.nan, np.inf, -np.inf, np.nan
    assert_exact("y = x @ W", "float32[n, 35]", w, np.matmul, [x])


@pytest.mark.skipif(not host_targets()[0].has_matrix_unit, reason="this CPU has no AMX")
def test_a_start_from_the_cache_asks_for_the_registers(tmp_path):
    source = model("y = x @ W", x="float32[1, 64]", W=np.ones((64, 32), np.float32))
    (path := tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    plait.load(path, precision="bf16")
    code = f"import plait; print(plait.load({str(path)!r}, precision='bf16')([[1.0] * 64]).sum())"
    assert float(subprocess.check_output([sys.executable, "-c", code])) == 64 * 32


@pytest.mark.parametrize(
    ("text", "element", "instruction"),
    [("y = x @ W", "float32", "tdpbf16ps"), ("y = MatMulInteger(x, W)", "int8", "tdpbusd")],
)
def test_the_instructions_are_used(monkeypatch, text, element, instruction):
    monkeypatch.setitem(TARGETS, "avx512", replace(TARGETS["avx512"], has_matrix_unit=True))
    tensors = {"x": f"{element}[m, 256]", "W": numbers(element, 256, 64)}
    assert instruction in assembly(monkeypatch, "avx512", text, precision="bf16", **tensors)
