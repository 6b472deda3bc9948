import numpy as np
import pytest

import plait
from tests.frontends.tflite.files import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    Graph,
    options,
    run_litert,
    run_plait,
)
from tests.frontends.tflite.quantised import (
    BYTES,
    Coded,
    assert_exact,
    assert_within,
    floats,
    integers,
    single,
    zero,
)

KINDS = ["uint8", "int8", "channels", "int16"]


def layer(kind, shape, filter_shape, axis=0, place=77, scale=0.002):
    """An input, weights and a bias, and the input's type."""
    dtype = np.dtype("int8" if kind == "channels" else kind)
    count, unsigned = filter_shape[axis], kind == "uint8"
    scales = scale * (np.geomspace(0.3, 3, count) if kind in ("channels", "int16") else 1)
    source_scale = 0.001 if kind == "int16" else 0.031
    filters = integers(filter_shape, np.uint8 if unsigned else np.int8, 1)
    filters = filters if unsigned else np.maximum(filters, -127)
    bias = integers(count, np.int16, 2).astype(np.int64 if kind == "int16" else np.int32) // 4
    return (
        Coded(integers(shape, dtype), (source_scale, zero(dtype, place))),
        Coded(filters, (scales, 131 * unsigned, axis), constant=True),
        Coded(bias, (scales * source_scale, 0), constant=True),
    ), dtype


def conv(table="Conv2D", stride=1, **fields):
    return options(table, stride_w=stride, stride_h=stride, **fields)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("filter_shape", "fields"),
    [
        ((19, 3, 3, 34), {"stride": 2, "padding": SAME}),
        ((19, 1, 1, 34), {"padding": VALID, "fused_activation_function": RELU6}),
        ((6, 2, 3, 17), {"dilation_w_factor": 2, "fused_activation_function": RELU_N1_TO_1}),
    ],
)
def test_a_convolution_is_exact(kind, filter_shape, fields):
    operands, dtype = layer(kind, (2, 9, 10, 34), filter_shape)
    assert_exact(*single("CONV_2D", operands, dtype, (0.09, zero(dtype, 100)), conv(**fields)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("multiplier", "stride"), [(1, 2), (3, 1)])
def test_a_depthwise_convolution_is_exact(kind, multiplier, stride):
    operands, dtype = layer(kind, (2, 9, 10, 7), (1, 3, 3, 7 * multiplier), axis=3)
    table = conv("DepthwiseConv2D", stride, depth_multiplier=multiplier)
    assert_exact(*single("DEPTHWISE_CONV_2D", operands, dtype, (0.03, zero(dtype, 140)), table))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("source", "result"), [(0, 255), (255, 0)])
def test_zero_points_may_be_at_the_ends(backend, dtype, source, result):
    operands, _ = layer(np.dtype(dtype).name, (1, 6, 6, 5), (8, 3, 3, 5), place=source)
    case = single("CONV_2D", operands, dtype, (0.09, zero(dtype, result)), conv())
    assert_exact(*case, backends=[backend])


@pytest.mark.parametrize("type_", ["CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("activation", [0, RELU])
def test_ties_and_multipliers_above_one(type_, activation):
    scales = np.array([2.5, 1, 0.75, 0.5, 0.375, 0.25, 0.125, 1 / 64])
    inner = (1, 1, 1) if type_ == "CONV_2D" else (1,)
    operands = (
        Coded(np.arange(-128, 128).astype(np.int8).reshape(-1, *inner), (1, 0)),
        Coded(np.ones((8, *inner), np.int8), (scales, 0), constant=True),
        Coded(np.zeros(8, np.int32), (scales, 0), constant=True),
    )
    fused = {"fused_activation_function": activation}
    table = conv(**fused) if type_ == "CONV_2D" else options("FullyConnected", **fused)
    assert_exact(*single(type_, operands, np.int8, (1, 3), table))


def test_the_multiplier_is_worked_out_in_float64():
    """With these scales, a product in float32 would move a few of all the possible sums."""
    x = np.stack(np.indices((256, 256), np.uint8), -1)[None]
    filters = Coded(np.array([[[[1, 127]]]], np.uint8), (0.0053, 0), constant=True)
    bias = Coded(np.zeros(1, np.int32), (0.02 * 0.0053, 0), constant=True)
    operands = Coded(x, (0.02, 0)), filters, bias
    assert_exact(*single("CONV_2D", operands, np.uint8, (0.02, 0), conv()))


def test_a_dead_channel_may_have_a_huge_bias():
    scales = np.array([0.9 * 2**-30, 0.9 * 2**-31, 1e-12, 0.5])
    operands = (
        Coded(integers((1, 4, 4, 1), np.int8), (1, 0)),
        Coded(np.ones((4, 1, 1, 1), np.int8), (scales, 0), constant=True),
        Coded(np.array([2**31 - 200] * 3 + [0], np.int32), (scales, 0), constant=True),
    )
    assert_exact(*single("CONV_2D", operands, np.int8, (1, 0), conv()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "stride", "padding", "new"),
    [(3, 2, SAME, (8, 9)), (4, 2, SAME, (8, 10)), (3, 2, VALID, (10, 11)), (2, 3, VALID, (13, 14))],
)
def test_a_transposed_convolution_is_exact(kind, size, stride, padding, new):
    (x, filters, bias), dtype = layer(kind, (2, 4, 5, 6), (5, size, size, 6))
    operands, table = (
        ([2, *new, 5], filters, x, bias),
        conv("TransposeConv", stride, padding=padding),
    )
    assert_exact(*single("TRANSPOSE_CONV", operands, dtype, (0.03, zero(dtype, 99)), table))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("keep", "backend"), [(False, "cpu"), (True, "cpu"), (True, "reference")])
def test_a_dense_layer_is_exact(kind, keep, backend):
    (x, weights, bias), dtype = layer(kind, (4, 25, 300), (70, 300))
    table = options("FullyConnected", keep_num_dims=keep)
    operands = x, weights, bias if keep else None
    case = single("FULLY_CONNECTED", operands, dtype, (0.2, zero(dtype, 120)), table)
    assert_exact(*case, backends=[backend])


def test_weights_may_have_four_bits():
    g, weights = Graph(), (integers((6, 1, 1, 8), np.int8) >> 4).reshape(-1, 2).view(np.uint8)
    packed, scales = weights[:, 0] & 15 | weights[:, 1] << 4, np.linspace(0.01, 0.02, 6)
    filters = g.constant(packed, (scales, 0), "int4", (6, 1, 1, 8))
    x, bias = g.input((1, 5, 5, 8), np.int8, (1, 4)), g.constant([7] * 6, (scales, 0))
    g.output(g.apply("CONV_2D", [x, filters, bias], conv(), np.int8, (0.3, -2)))
    assert_exact(g.content(), integers((1, 5, 5, 8), np.int8))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
def test_a_batch_of_products_is_exact(constant, adjoint):
    x = Coded(integers((2, 3, 20, 20), np.int8), (0.02, 9))
    y = Coded(integers((3, 20, 20), np.int8, 1), (0.01, -14), constant)
    table = options("BatchMatMul", adj_x=adjoint, adj_y=adjoint)
    assert_exact(*single("BATCH_MATMUL", (x, y), np.int8, (0.1, 5), table))


def under_floats(shape, filter_shape, axis, per_channel):
    """Rows of very different ranges, of which one is all zeros and one has no negative number."""
    x = floats(shape) * np.geomspace(0.1, 3, shape[0], dtype="f").reshape(
        -1, *[1] * (len(shape) - 1)
    )
    x[0], x[1] = 0, abs(x[1])
    (_, weights, _), _ = layer("channels" if per_channel else "int8", (1,), filter_shape, axis)
    return Coded(x), weights, floats(filter_shape[axis], 3)


# One step of one activation would move a result by about 1e-3.
HYBRID_TOLERANCE = 1e-5


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_hybrid_dense_layer(per_channel, asymmetric):
    operands = under_floats((6, 37), (11, 37), 0, per_channel)
    table = options("FullyConnected", asymmetric_quantize_inputs=asymmetric)
    assert_within(HYBRID_TOLERANCE, *single("FULLY_CONNECTED", operands, np.float32, None, table))


@pytest.mark.parametrize(
    ("dtype", "origin", "spec", "complaint"),
    [(np.uint8, 128, None, "zero points of 0"), (np.int8, 0, [1], "quant_spec")],
)
def test_other_hybrid_schemes_are_refused(dtype, origin, spec, complaint):
    operands = Coded(floats((2, 4))), Coded(integers((3, 4), dtype), (0.1, origin), True), None
    table = options("FullyConnected", quant_spec=spec)
    with pytest.raises(plait.UnsupportedError, match=complaint):
        run_plait(*single("FULLY_CONNECTED", operands, np.float32, None, table))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_hybrid_batch_of_products(asymmetric):
    x, weights, _ = under_floats((4, 5, 37), (37, 11), 1, per_channel=False)
    table = options("BatchMatMul", asymmetric_quantize_inputs=asymmetric)
    assert_within(HYBRID_TOLERANCE, *single("BATCH_MATMUL", (x, weights), np.float32, None, table))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_hybrid_convolution(per_channel):
    operands = under_floats((4, 6, 7, 5), (9, 3, 3, 5), 0, per_channel)
    table = conv(stride=2, fused_activation_function=RELU)
    assert_within(HYBRID_TOLERANCE, *single("CONV_2D", operands, np.float32, None, table))


def test_a_hybrid_depthwise_convolution():
    operands = under_floats((4, 6, 7, 5), (1, 3, 3, 10), 3, per_channel=True)
    table = conv("DepthwiseConv2D", depth_multiplier=2)
    assert_within(HYBRID_TOLERANCE, *single("DEPTHWISE_CONV_2D", operands, np.float32, None, table))


def test_a_hybrid_transposed_convolution():
    x, filters, bias = under_floats((4, 3, 4, 5), (6, 3, 3, 5), 0, per_channel=True)
    operands, table = ([4, 6, 8, 6], filters, x, bias), conv("TransposeConv", 2)
    assert_within(HYBRID_TOLERANCE, *single("TRANSPOSE_CONV", operands, np.float32, None, table))


@pytest.mark.parametrize("scales", [0.1, np.linspace(0.1, 2, 9)])
def test_an_embedding_is_dequantised(scales):
    table = Coded(integers((9, 5), np.int8), (scales, 0), constant=True)
    rows = Coded(np.array([8, 0, 3, 3], np.int32))
    assert_exact(*single("EMBEDDING_LOOKUP", (rows, table), np.float32))


def test_the_batch_and_the_image_may_have_any_size():
    g, ((x, filters, bias), _) = Graph(), layer("channels", (3, 7, 9, 4), (6, 3, 3, 4))
    image = g.input((-1, -1, -1, 4), np.int8, x.quantised)
    constants = [g.constant(each.data, each.quantised) for each in (filters, bias)]
    g.output(g.apply("CONV_2D", [image, *constants], conv(stride=2), np.int8, (0.05, 0)))
    np.testing.assert_array_equal(run_plait(g.content(), x.data), run_litert(g.content(), x.data))


@pytest.mark.parametrize(
    ("index", "quantised", "error", "complaint"),
    [
        (0, (0.1, 128), plait.ModelError, "zero point of 't0', 128, is no int8"),
        (0, (0.0, 0), plait.ModelError, "to have a positive scale"),
        (0, (np.nan, 0), plait.ModelError, "impossible scale"),
        (0, (3e38, 0), plait.ModelError, "impossible ratio"),
        (0, ([0.1] * 4, 0, 3), plait.UnsupportedError, "must have one scale"),
        (1, ([0.1] * 4, 0, 3), plait.ModelError, "scales on axis 3, not on 0"),
        (1, (0.1, 5), plait.UnsupportedError, "zero points of 0"),
    ],
)
def test_parameters_are_checked(index, quantised, error, complaint):
    operands = list(layer("int8", (1, 3, 3, 4), (4, 1, 1, 4))[0])
    operands[index] = operands[index]._replace(quantised=quantised)
    with pytest.raises(error, match=complaint):
        run_plait(*single("CONV_2D", operands, np.int8, (0.1, 0), conv()))
