import numpy as np
import pytest

from tests.frontends.tflite.files import RELU6, SAME, VALID, Graph, options
from tests.frontends.tflite.quantised import (
    BYTES,
    Coded,
    assert_exact,
    assert_within,
    integers,
    single,
    zero,
)

TYPES = [*BYTES, np.int16]


def pool(type_, x, size, stride, padding, activation=0):
    coding = 0.05 if x.itemsize == 1 else 0.0002, zero(x.dtype, 100)
    table = options(
        "Pool2D",
        filter_width=size,
        filter_height=size,
        stride_w=stride,
        stride_h=stride,
        padding=padding,
        fused_activation_function=activation,
    )
    return single(type_, [Coded(x, coding)], x.dtype, coding, table)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("type_", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("window", [(2, 2, VALID), (3, 2, SAME, RELU6), (6, 1, SAME)])
def test_pools_are_exact(type_, dtype, window):
    assert_exact(*pool(type_, integers((2, 11, 12, 19), dtype), *window))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("size", [14, 66, 130])
@pytest.mark.parametrize(("dtype", "low"), [(np.uint8, 250), (np.int8, -128)])
def test_a_large_average_is_exact_beside_a_tie(backend, size, dtype, low):
    raised = np.arange(size * size)[:, None] < size * size // 2 + np.tile([-1, 0, 1], 4)
    x = (low + np.repeat(range(4), 3) + raised).astype(dtype).reshape(1, size, size, 12)
    assert_exact(*pool("AVERAGE_POOL_2D", x, size, 1, VALID), backends=[backend])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("axes", "keep"), [([1, 2], True), ([-1], False)])
@pytest.mark.parametrize(
    ("type_", "result"),
    [("MEAN", (0.05, 120)), ("MEAN", (0.013, 90)), ("SUM", (0.6, 30)), ("REDUCE_MAX", (0.05, 120))],
)
def test_reductions_are_exact(type_, dtype, axes, keep, result):
    x = Coded(integers((5, 6, 7, 40), dtype), (0.05, zero(dtype, 120)))
    table = options("Reducer", keep_dims=keep)
    assert_exact(*single(type_, (x, axes), dtype, (result[0], zero(dtype, result[1])), table))


def test_a_mean_over_any_size_is_within_a_step():
    g = Graph()
    x = g.input((-1, -1, 30), np.int8, (0.05, -7))
    g.output(g.apply("MEAN", [x, g.constant([1])], options("Reducer"), np.int8, (0.02, 4)))
    assert_within(1, g.content(), integers((3, 11, 30), np.int8))


@pytest.mark.parametrize("dtype", BYTES)
def test_the_first_of_the_greatest_is_found(dtype):
    x = Coded(integers((50, 21), dtype) // 32, (0.1, 0))
    table = options("ArgMax", output_type=2)
    assert_exact(*single("ARG_MAX", (x, [1]), np.int32, None, table))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("length", "scale", "beta"), [(2, 0.02, 1), (13, 0.1, 0.5), (300, 0.9, 1)])
def test_softmax_is_within_a_step(dtype, length, scale, beta):
    x, table = Coded(integers((60, length), dtype), (scale, 3)), options("Softmax", beta=beta)
    assert_within(1, *single("SOFTMAX", [x], dtype, (1 / 256, zero(dtype, 0)), table))


@pytest.mark.parametrize(("length", "scale"), [(2, 0.00003), (11, 0.0001), (300, 0.001)])
def test_softmax_of_int16_is_exact(length, scale):
    x, table = Coded(integers((60, length), np.int16), (scale, 0)), options("Softmax", beta=0.7)
    assert_exact(*single("SOFTMAX", [x], np.int16, (2**-15, 0), table))


def test_softmax_may_give_int16():
    x, table = Coded(integers((60, 13), np.int8), (0.05, 3)), options("Softmax", beta=1)
    assert_within(1, *single("SOFTMAX", [x], np.int16, (2**-16, -(2**15)), table))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("scale", [0.02, 0.2])
def test_log_softmax_is_within_a_step(dtype, scale):
    x = Coded(integers((60, 17), dtype), (scale, 3))
    assert_within(1, *single("LOG_SOFTMAX", [x], dtype, (1 / 16, zero(dtype, 255))))


@pytest.mark.parametrize("dtype", BYTES)
def test_a_normalisation_is_within_a_step(dtype):
    x, origin = integers((60, 9), dtype), zero(dtype, 110)
    x[0], x[1, 1:] = origin, origin
    operands, result = [Coded(x, (0.1, origin))], (1 / 128, zero(dtype, 128))
    assert_within(1, *single("L2_NORMALIZATION", operands, dtype, result, options("L2Norm")))


def resize(type_, dtype, new, mode, old=(9, 5)):
    x, name = Coded(integers((2, *old, 21), dtype), (0.1, 0)), type_.title().replace("_", "")
    return single(type_, (x, new), dtype, x.quantised, options(name, **dict.fromkeys(mode, True)))


MODES = [[], ["align_corners"], ["half_pixel_centers"]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("new", [[18, 20], [65, 33], [23, 7], [4, 1]])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_bilinear_resize(dtype, new, mode):
    """Only the kernel for uint8 has roundings in its coordinates that Plait does not follow."""
    assert_within(int(dtype == np.uint8), *resize("RESIZE_BILINEAR", dtype, new, mode))


@pytest.mark.parametrize(
    ("old", "new", "mode"),
    [((9, 5), [65, 33], MODES[1]), ((9, 5), [18, 20], MODES[2]), ((1, 1), [33, 33], MODES[1])],
)
def test_a_resize_of_uint8_by_a_power_of_two_is_exact(old, new, mode):
    assert_exact(*resize("RESIZE_BILINEAR", np.uint8, new, mode, old))


def test_an_image_of_any_size_is_resized_exactly():
    g, table = Graph(), options("ResizeBilinear", half_pixel_centers=True)
    x = g.input((1, -1, -1, 3), np.int8, (0.1, 0))
    g.output(g.apply("RESIZE_BILINEAR", [x, g.constant([13, 8])], table, np.int8, (0.1, 0)))
    assert_exact(g.content(), integers((1, 7, 11, 3), np.int8))


@pytest.mark.parametrize("mode", MODES)
def test_a_nearest_resize_is_exact(mode):
    assert_exact(*resize("RESIZE_NEAREST_NEIGHBOR", np.int8, [23, 7], mode))
