import numpy as np
import pytest

import plait
from tests.frontends.tflite.files import RELU6, options, run_plait
from tests.frontends.tflite.quantised import (
    BYTES,
    Coded,
    assert_exact,
    assert_within,
    every,
    floats,
    integers,
    single,
    zero,
)

# The scales of two inputs and a result, with the places of their zero points.
CODINGS = [
    ((0.021, 100), (0.057, 131), (0.043, 90)),
    ((0.25, 0), (0.125, 255), (0.5, 128)),
    ((0.02, 255), (0.02, 0), (0.013, 200)),
]


def pairs(type_, dtype, codings, table=None, result_type=None):
    """Every pair of bytes, or as many of int16."""
    first, second, result = ((scale, zero(dtype, place)) for scale, place in codings)
    values = integers(256, dtype) if dtype == np.int16 else every(dtype)
    operands = Coded(np.repeat(values[:, None], 256, 1), first), Coded(values[None], second)
    return single(type_, operands, result_type or dtype, None if result_type else result, table)


def unary(type_, dtype, source, result, table=None):
    operand = Coded(every(dtype), (source[0], zero(dtype, source[1])))
    return single(type_, [operand], dtype, (result[0], zero(dtype, result[1])), table)


@pytest.mark.parametrize("codings", CODINGS)
@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
@pytest.mark.parametrize("type_", ["ADD", "SUB", "MUL"])
def test_arithmetic_is_exact(type_, dtype, codings):
    fields = {} if type_ == "MUL" else {"pot_scale_int16": False}
    if (type_, dtype) == ("MUL", np.int16):
        codings = (*codings[:2], (codings[2][0] * 1000, 0))
    assert_exact(*pairs(type_, dtype, codings, options(type_.title(), **fields)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("type_", ["ADD", "MUL"])
def test_arithmetic_with_an_activation_is_exact(type_, backend):
    table = options(type_.title(), fused_activation_function=RELU6)
    assert_exact(*pairs(type_, np.int8, CODINGS[0], table), backends=[backend])


@pytest.mark.parametrize("scales", [(2**-10, 2**-12), (2**-11, 1 / 1023.9)])
@pytest.mark.parametrize("type_", ["ADD", "SUB"])
def test_int16_in_powers_of_two_is_rounded_as_the_options_say(type_, scales):
    operands = [Coded(integers(99, np.int16, i), (scale, 0)) for i, scale in enumerate(scales)]
    for table in (options(type_.title()), None):
        case = single(type_, operands, np.int16, (2**-10, 0), table)
        assert_exact(*case, backends=["reference"])


@pytest.mark.parametrize("codings", CODINGS)
def test_a_squared_difference_is_exact(codings):
    assert_exact(*pairs("SQUARED_DIFFERENCE", np.int8, codings))


@pytest.mark.parametrize("dtype", BYTES)
def test_a_quotient_is_within_a_step(dtype):
    values, origin = every(dtype), zero(dtype, 131)
    # The reference kernel's shift overflows for the smallest numerators, and gives nonsense.
    x = Coded(values[abs(values.astype(int) - origin) > 2, None], (0.05, origin))
    y = Coded(values[values != origin], (0.03, origin))
    assert_within(1, *single("DIV", (x, y), dtype, (0.06, origin), options("Div")))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("type_", ["MINIMUM", "MAXIMUM"])
def test_extremes_are_exact(type_, dtype):
    assert_exact(*pairs(type_, dtype, [(0.1, 50)] * 3))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "type_", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
)
def test_comparisons_are_exact(type_, dtype):
    assert_exact(*pairs(type_, dtype, CODINGS[0], result_type=np.bool_))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("result", [(0.05, 120), (0.1, 0), (0.017, 100)])
@pytest.mark.parametrize("type_", ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"])
def test_rectifiers_are_exact(type_, dtype, result):
    assert_exact(*unary(type_, dtype, (0.05, 120), result))


@pytest.mark.parametrize("scale", [0.002, 0.011, 0.7])
def test_hard_swish_is_exact_at_any_scale(scale):
    assert_exact(*unary("HARD_SWISH", np.int8, (scale, 130), (scale / 2, 60)))


@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
@pytest.mark.parametrize("alpha", [0.2, -0.5, 1.5])
def test_a_leaky_rectifier_is_exact(dtype, alpha):
    table = options("LeakyRelu", alpha=alpha)
    assert_exact(*unary("LEAKY_RELU", dtype, (0.05, 140), (0.03, 70), table))


@pytest.mark.parametrize("dtype", BYTES)
def test_a_parametric_rectifier_is_exact(dtype):
    assert_exact(*pairs("PRELU", dtype, ((0.05, 140), (0.004, 90), (0.03, 70))))


def test_a_parametric_rectifier_of_int16_has_slopes_of_int8():
    x, slopes = integers((9, 64), np.int16), integers(64, np.int8)
    operands = Coded(x, (0.001, 0)), Coded(slopes, (0.004, 3), constant=True)
    assert_exact(*single("PRELU", operands, np.int16, (0.0013, 0)), backends=["reference"])


@pytest.mark.parametrize(
    ("type_", "dtype", "result", "table"),
    [
        *[("LOGISTIC", dtype, (1 / 256, 0), None) for dtype in BYTES],
        *[("TANH", dtype, (1 / 128, 128), None) for dtype in BYTES],
        ("ABS", np.int8, (0.031, 0), None),
        ("ELU", np.int8, (0.031, 40), None),
        ("EXP", np.int8, (0.4, 0), None),
        ("LOG", np.int8, (0.031, 180), None),
        *[("GELU", np.int8, (0.02, 9), options("Gelu", approximate=each)) for each in (0, 1)],
    ],
)
def test_curves_are_exact(type_, dtype, result, table):
    assert_exact(*unary(type_, dtype, (0.047, 133), result, table))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("type_", "curve"), [("SIN", np.sin), ("COS", np.cos)])
def test_waves_give_the_nearest_step(type_, curve, dtype):
    """LiteRT has no kernel for them."""
    content, x = unary(type_, dtype, (0.047, 133), (0.009, 120))
    exact = curve((np.arange(256) - 133) * 0.047) / 0.009 + zero(dtype, 120)
    np.testing.assert_allclose(*run_plait(content, x), exact, rtol=0, atol=0.501)


@pytest.mark.parametrize("type_", ["SQRT", "RSQRT"])
def test_roots_are_within_a_step_and_refuse_negative_numbers(type_):
    content, x = single(type_, [Coded(every(np.int8)[8:], (0.04, -120))], np.int8, (0.02, -128))
    assert_within(1, content, x)
    with pytest.raises(plait.PlaitError, match="out of range"):
        run_plait(content, x - (x == -120))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
@pytest.mark.parametrize(("scale", "place"), [(0.25, 101), (0.1, 0), (0.037, 255)])
def test_floats_are_quantised_exactly(backend, dtype, scale, place):
    ties = (np.arange(-300, 300) + 0.5).astype("f") * np.float32(scale)
    x = np.concatenate([ties, np.nextafter(ties, 0), floats(500) * 9, np.array([1e6, -1e6], "f")])
    case = single("QUANTIZE", [Coded(x)], dtype, (scale, zero(dtype, place)))
    assert_exact(*case, backends=[backend])


def test_floats_beyond_the_range_saturate():
    x = np.array([np.inf, 3e38, -np.inf, np.nan], np.float32)
    (found,) = run_plait(*single("QUANTIZE", [Coded(x)], np.int8, (0.01, 5)))
    assert found.tolist() == [127, 127, -128, -128]


def test_each_channel_may_have_its_own_scale():
    quantised = ([0.01, 0.02, 0.5], [-9, 0, 100], 1)
    assert_exact(*single("QUANTIZE", [Coded(floats((4, 3, 5)))], np.int8, quantised))
    for constant in (False, True):
        stored = Coded(integers((4, 3, 5), np.int8), quantised, constant)
        assert_exact(*single("DEQUANTIZE", [stored], np.float32))


@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
def test_integers_are_dequantised_exactly(dtype):
    assert_exact(*single("DEQUANTIZE", [Coded(every(dtype), (0.037, zero(dtype, 9)))], np.float32))


@pytest.mark.parametrize("scale", [0.1, 0.2, 0.4, 0.073])
@pytest.mark.parametrize(
    ("old", "new"),
    [*[(old, new) for old in BYTES for new in BYTES], (np.int16, np.int8), (np.int8, np.int16)],
)
def test_requantising_is_exact(old, new, scale):
    x = Coded(every(old), (0.1, zero(old, 99)))
    assert_exact(*single("QUANTIZE", [x], new, (scale, zero(new, 140))))


def test_a_concatenation_rescales_exactly():
    codings = [(0.1, 128), (0.05, 3), (0.137, 255), (0.1, 100)]
    parts = [Coded(every(np.uint8)[None], coding) for coding in codings]
    assert_exact(*single("CONCATENATION", parts, np.uint8, codings[0], options("Concatenation")))


@pytest.mark.parametrize("dtype", BYTES)
def test_padding_holds_the_zero_point(dtype):
    coding = 0.1, zero(dtype, 77)
    assert_exact(
        *single("PAD", [Coded(integers((3, 4), dtype), coding), [[1, 2], [0, 3]]], dtype, coding)
    )


@pytest.mark.parametrize("scale", [2**-12, 2**-11, 0.00005, 0.0003, 0.00071, 0.002])
@pytest.mark.parametrize("type_", ["LOGISTIC", "TANH"])
def test_sigmoids_of_int16_are_within_a_step(type_, scale):
    assert_within(1, *unary(type_, np.int16, (scale, 0), (2**-15, 0)))


def test_another_curve_of_int16_is_refused():
    with pytest.raises(plait.UnsupportedError, match="must be int8 or uint8, not int16"):
        run_plait(*unary("EXP", np.int16, (0.001, 0), (0.01, 0)))
