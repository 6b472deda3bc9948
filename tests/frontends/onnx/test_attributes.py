"""Operators whose sizes come from intricate formulas, with random attributes."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import plait
from tests.models import assert_agree, model, noise, run_onnxruntime

positions = st.integers(-9, 9) | st.sampled_from([2**63 - 1, -(2**63), 2**31 - 1, -(2**31)])


def run(text, x, symbolic, **weights):
    proto = model(text, x=f"float32[1, 2, {'n' if symbolic else x.shape[2]}]", **weights)
    return proto, plait.load(proto, backends=["reference"]).run({"x": x}).values()


@settings(max_examples=300)
@given(st.integers(0, 7), positions, positions, positions.filter(bool), st.booleans())
def test_slice(size, start, end, step, symbolic):
    x = noise(1, 2, size)
    _, found = run(f"y = Slice(x, [{start}], [{end}], [2], [{step}])", x, symbolic)
    # Going backwards, ONNX starts at the first element at the earliest, where Python finds none.
    assert_agree(found, [x[..., max(start, -size) : end : step]])


@settings(max_examples=300)
@given(
    st.integers(1, 12),
    st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 2)),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.integers(0, 1),
    st.booleans(),
)
def test_windows(size, window, pads, ceil_mode, symbolic):
    kernel, stride, dilation = window
    span = (kernel - 1) * dilation + 1
    assume(max(pads) < kernel and dilation <= size and span <= size + sum(pads))
    shared = f"kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}], pads={[*pads]}"
    text = f"""
        y = Conv(x, W, {shared})
        y1 = MaxPool(x, {shared}, ceil_mode={ceil_mode})
        y2 = AveragePool(x, {shared}, ceil_mode={ceil_mode})
        y3 = AveragePool(x, {shared}, ceil_mode={ceil_mode}, count_include_pad=1)
    """
    x = noise(1, 2, size)
    proto, found = run(text, x, symbolic, W=noise(3, 2, kernel))
    assert_agree(found, run_onnxruntime(proto, {"x": x}))
