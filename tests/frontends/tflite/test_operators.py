import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import plait
from tests.frontends.tflite.agreement import assert_agrees, assert_same
from tests.frontends.tflite.cases import CASES, Case, floats
from tests.frontends.tflite.files import Graph, Reference, load, options, run_plait


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.type)
def test_an_operator_agrees_with_litert(case):
    assert_agrees(*case.build())


def assert_agrees_in_numpy(content, *inputs):
    assert_same(run_plait(content, *inputs, backends=["reference"]), Reference(content)(*inputs))


@pytest.mark.parametrize(
    ("type_", "operands", "dtype"),
    [
        ("FLOOR_DIV", (np.int32([-(2**31), 2**31 - 1]), [3, -3]), np.int32),
        ("SIGN", (np.float32([np.nan, -np.inf, 0]),), np.float32),
        ("SCATTER_ND", ([[1], [1], [0]], np.array([True, False, False]), [3]), np.bool_),
    ],
)
def test_edges_agree_with_litert(type_, operands, dtype):
    content, inputs = Case(type_, operands, None, (dtype,)).build()
    assert_agrees_in_numpy(content, *inputs)


@pytest.mark.parametrize("type_", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_an_integer_divided_by_zero_is_an_error_as_in_litert(type_):
    g, x = Graph(), np.int32([3, 0])
    g.output(g.apply(type_, [g.input((2,), np.int32)] * 2, dtype=np.int32))
    with pytest.raises(RuntimeError):
        Reference(g.content())(x)
    with pytest.raises(plait.InputError, match="divided by zero"):
        run_plait(g.content(), x)


@pytest.mark.parametrize("element", ["int4", "uint4", "int2"])
def test_a_cast_to_less_than_a_byte_saturates(element):
    g, x = Graph(), np.float32([-300, -9, -1.7, -0.5, 0.7, 1.5, 7.5, 16, 300])
    g.output(g.apply("CAST", [g.apply("CAST", [g.input(x.shape)], dtype=element)]))
    assert_agrees_in_numpy(g.content(), x)


@pytest.mark.parametrize("lengths", [[1, 16], [4, 8]])
def test_a_spectrum_can_be_moved_and_taken_apart(lengths):
    g = Graph()
    spectrum = g.apply("RFFT2D", [g.input((2, 3, 12)), g.constant(lengths)], dtype=np.complex64)
    rows = g.apply("RESHAPE", [spectrum, g.constant([2, -1])], dtype=np.complex64)
    g.output(*(g.apply(part, [rows]) for part in ("REAL", "IMAG", "COMPLEX_ABS")))
    assert_agrees(g.content(), [x := floats(2, 3, 12)])
    seen = {}
    with load(g.content()) as model:
        model.profile({model.inputs[0].name: x}, on_tensor=seen.__setitem__)
    assert [tensor.dtype for tensor in seen.values()] == [np.float32] * 3


@pytest.mark.filterwarnings("ignore:.*cannot compute in bf16")
def test_a_spectrum_keeps_its_precision():
    g, x = Graph(), floats(2, 1, 12)
    spectrum = g.apply("RFFT2D", [g.input(x.shape), g.constant([1, 16])], dtype=np.complex64)
    content = g.output(g.apply("COMPLEX_ABS", [spectrum])).content()
    assert_same(run_plait(content, x, precision="bf16"), Reference(content)(x))


def test_casts_from_and_to_complex_numbers():
    g = Graph()
    x = g.input((2, 3, 12))
    spectrum = g.apply("RFFT2D", [x, g.constant([1, 16])], dtype=np.complex64)
    same, raised = (g.apply("CAST", [each], dtype=np.complex64) for each in (spectrum, x))
    g.output(g.apply("CAST", [spectrum]), g.apply("CAST", [spectrum], dtype=np.int32))
    g.output(*(g.apply(part, [z]) for part in ("REAL", "IMAG") for z in (same, raised)))
    assert_agrees(g.content(), [floats(2, 3, 12)])


def test_local_response_normalization_has_the_window_of_the_default_kernel():
    g, x = Graph(), floats(1, 2, 2, 9)
    table = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
    content = g.output(g.apply("LOCAL_RESPONSE_NORMALIZATION", [g.input(x.shape)], table)).content()
    default = Reference(content, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    assert_same(run_plait(content, x), default(x))


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 12)), (2, (11, 13))])
def test_the_transposed_convolution_of_mediapipe(padding, size):
    """Of LiteRT's kernels, only XNNPACK has it."""
    g, x = Graph(), floats(1, 4, 4, 3)
    inputs = [g.input(x.shape), g.constant(floats(2, 5, 4, 3)), g.constant(floats(2))]
    table = np.int32([padding, 3, 2]).tobytes()
    g.output(g.apply("Convolution2DTransposeBias", inputs, table, shape=(1, *size, 2)))
    assert_same(run_plait(g.content(), x), Reference(g.content(), OpResolverType.AUTO)(x))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_the_axis_is_an_error(index):
    g = Graph()
    g.output(g.apply("GATHER", [g.constant(floats(3)), g.input((1,), np.int32)], options("Gather")))
    with pytest.raises(plait.PlaitError, match=r"GATHER.*out of range"):
        run_plait(g.content(), np.int32([index]))


def test_moving_quantised_elements_pads_with_the_zero_point():
    g, quantised = Graph(), (0.5, -7)
    x = g.input((2, 3), np.int8, quantised)
    padded = g.apply("PAD", [x, g.constant([[1, 0], [0, 2]])], None, np.int8, quantised)
    g.output(g.apply("TRANSPOSE", [padded, g.constant([1, 0])], None, np.int8, quantised))
    assert_agrees(g.content(), [np.arange(6, dtype=np.int8).reshape(2, 3)])
