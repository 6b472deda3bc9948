"""The smallest case of each fault that a random run has found."""

import numpy as np
import pytest

import plait
from plait.compiler.pipeline import compile_module
from plait.frontends import import_model
from plait.support.options import Options
from tests.backends.cpu.guards import check, grid
from tests.backends.cpu.inspection import schedule
from tests.models import model, noise

WIDE = "pads=[1, 30, 0, 9], strides=[1, 3], dilations=[1, 2]"


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        (f"y = MaxPool(x, kernel_shape=[2, 70], {WIDE})", "float32"),
        (f"y = MaxPool(x, kernel_shape=[2, 70], {WIDE})", "int8"),
        (f"y = AveragePool(x, kernel_shape=[2, 70], {WIDE})", "float32"),
        (f"y = Conv(x, W, group=19, {WIDE})", "float32"),
        (f"y = ConvInteger(x, W, array(3, 'int8'), group=19, {WIDE})", "int8"),
    ],
)
def test_wide_windows(text, dtype):
    weights = noise(19, 1, 2, 70, dtype=dtype)
    check(text, grid(w=[100, 107, 160]), x=f"{dtype}[2, 19, 3, w]", W=weights)


@pytest.mark.parametrize("text", ["y = MaxPool(x, kernel_shape=[{}])", "y = Conv(x, W, group=4)"])
def test_code_does_not_grow_with_the_window(text):
    def code_size(width):
        steps = schedule(text.format(width), x="float32[1, 4, w]", W=noise(4, 1, width)).steps
        return sum(len(step.routine.trace().code.text) for step in steps)

    assert code_size(2000) < 1.1 * code_size(100)


def test_a_huge_stride_does_not_become_as_many_steps():
    text, weights = f"y = ConvTranspose(x, W, strides=[{2**28}])", np.float32([[[2, 3]]])
    with pytest.warns(UserWarning, match="strides multiply"):
        loaded = plait.load(model(text, x="float32[1, 1, 1]", W=weights))
    np.testing.assert_array_equal(loaded(np.float32([[[2]]])), 2 * weights)


@pytest.mark.parametrize(
    "text", ["y = CumSum(x, 0)", "y = ScatterElements(x - x, [2, 2, 2], x, reduction='add')"]
)
def test_sums_of_float16_are_rounded_once(backend, text):
    loaded = plait.load(model(text, x="float16[3]"), backends=[backend], strict=True)
    assert loaded(np.float16([2048, 1, 1]))[2] == 2050


def test_an_infinite_transposed_filter_reaches_only_its_own_results():
    source = model("y = ConvTranspose(x, W)", x="float32[1, 1, 1]", W=np.float32([[[np.inf, 3]]]))
    found = plait.load(source, strict=True)(np.float32([[[2]]]))
    np.testing.assert_array_equal(found, [[[np.inf, 6]]])


def test_the_reference_rounds_a_composite_on_halves_once():
    x, source = np.float16([-12, 0.3]), model("y = Sigmoid(x)", x="float16[2]")
    plain = compile_module(import_model(source), Options(backends=("reference",)), optimise=False)
    (found,) = plain.program.run({"x": x})
    assert found.tolist() == np.float16(1 / (1 + np.exp(-np.float64(x)))).tolist()
