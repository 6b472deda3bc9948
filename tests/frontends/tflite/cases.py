"""One or more small cases for each operator on floats and plain integers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.frontends.tflite.files import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Graph, options

F, I, L, B = np.float32, np.int32, np.int64, np.bool_  # noqa: E741
RANDOM = np.random.default_rng(0)


class Fixed(NamedTuple):
    data: np.ndarray


class Dynamic(NamedTuple):
    """An input none of whose sizes the file fixes, but those of the last `fixed` axes."""

    data: np.ndarray
    fixed: int = 0


@dataclass
class Case:
    """Arrays are fed to the model. Lists, numbers and what is `Fixed` are constants."""

    type: str
    operands: tuple
    options: object
    results: tuple

    def build(self):
        graph, feeds, inputs = Graph(), [], []
        for x in self.operands:
            if isinstance(x, np.ndarray | Dynamic):
                data, fixed = x if isinstance(x, Dynamic) else (x, x.ndim)
                free = data.ndim - fixed
                inputs.append(graph.input((*[-1] * free, *data.shape[free:]), data.dtype))
                feeds.append(data)
            else:
                inputs.append(x if x is None else graph.constant(x.data if type(x) is Fixed else x))
        outputs = [graph.tensor(dtype=dtype) for dtype in self.results]
        version = 2 if self.type == "BROADCAST_TO" else 1  # LiteRT has no first version of it.
        graph.output(*graph.operator(self.type, inputs, outputs, self.options, version=version))
        return graph.content(), feeds


CASES: list[Case] = []


def case(type_, *operands, table=None, to=F, **fields):
    made = options(table, **fields) if table else None
    CASES.append(Case(type_, operands, made, tuple(to) if isinstance(to, list) else (to,)))


def floats(*shape):
    return np.asarray(RANDOM.normal(0, 2, shape), F)


def weights(*shape):
    return Fixed(floats(*shape) / 4)


def positive(*shape):
    return RANDOM.uniform(0.1, 4, shape).astype(F)


def integers(*shape, low=-9, high=10, dtype=I):
    return RANDOM.integers(low, high, shape).astype(dtype)


def booleans(*shape):
    return RANDOM.random(shape) < 0.5


def fed(values, dtype=I):
    return np.array(values, dtype)


def window(padding, h, w, activation=0, **more):
    strides = {"stride_h": h, "stride_w": w}
    return {"padding": padding, **strides, "fused_activation_function": activation, **more}


# fmt: off
IMAGE = floats(2, 9, 8, 4)
DILATED = {"dilation_h_factor": 2, "dilation_w_factor": 3}
for x, filters, fields in [
    (IMAGE, weights(6, 3, 2, 4), window(SAME, 2, 1, RELU6)),
    (IMAGE, weights(6, 3, 2, 2), window(VALID, 1, 2, RELU_N1_TO_1)),
    (IMAGE, floats(6, 2, 2, 4), window(SAME, 1, 1, **DILATED)),
    (Dynamic(IMAGE, 1), weights(6, 3, 3, 4), window(SAME, 2, 2, RELU)),
]:
    case("CONV_2D", x, filters, weights(6), table="Conv2D", **fields)
case("DEPTHWISE_CONV_2D", IMAGE, weights(1, 3, 3, 4), weights(4), table="DepthwiseConv2D",
     **window(SAME, 2, 2, RELU, depth_multiplier=1))
case("DEPTHWISE_CONV_2D", IMAGE, weights(1, 2, 3, 8), weights(8), table="DepthwiseConv2D",
     **window(VALID, 1, 1, depth_multiplier=2, **DILATED))
for shape, fields in [
    ([2, 18, 16, 3], window(SAME, 2, 2, RELU)), ([2, 17, 22, 3], window(SAME, 2, 3)),
    ([2, 19, 11, 3], window(VALID, 2, 1)), ([2, 20, 19, 3], window(VALID, 2, 2)),
]:
    case("TRANSPOSE_CONV", shape, weights(3, 3, 4, 4), IMAGE, weights(3), table="TransposeConv",
         **fields)
VOLUME = floats(1, 4, 5, 6, 2)
case("CONV_3D", VOLUME, weights(2, 3, 2, 2, 3), weights(3), table="Conv3D",
     **window(SAME, 1, 3, RELU, stride_d=2, dilation_h_factor=2))
case("CONV_3D_TRANSPOSE", [1, 8, 5, 12, 3], weights(3, 2, 3, 3, 2), VOLUME, weights(3),
     table="Conv3D", **window(SAME, 1, 2, stride_d=2))
for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
    for fields in (window(SAME, 2, 3), window(VALID, 1, 2, RELU6)):
        case(name, IMAGE, table="Pool2D", filter_height=3, filter_width=4, **fields)

case("FULLY_CONNECTED", floats(2, 3, 8), weights(5, 12), weights(5), table="FullyConnected",
     fused_activation_function=RELU)
case("FULLY_CONNECTED", Dynamic(floats(2, 3, 8), 1), weights(5, 8), None, table="FullyConnected",
     keep_num_dims=True)
case("FULLY_CONNECTED", floats(8), floats(5, 8), None, table="FullyConnected", keep_num_dims=True)
case("BATCH_MATMUL", floats(2, 1, 4, 3), floats(3, 4, 5), table="BatchMatMul", adj_x=True)
case("BATCH_MATMUL", floats(2, 3, 4), weights(5, 4), table="BatchMatMul", adj_y=True)

for name in (
    "ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX", "NEG",
    "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE",
):
    case(name, floats(3, 19) * 2)
for name in ("LOG", "SQRT", "RSQRT"):
    case(name, positive(3, 7))
case("ROUND", np.arange(-3, 3, 0.25, F))
case("SIGN", integers(9), to=I)
for approximate in (False, True):
    case("GELU", floats(40), table="Gelu", approximate=approximate)
case("LEAKY_RELU", floats(20), table="LeakyRelu", alpha=1.5)
case("PRELU", IMAGE, weights(1, 1, 4))
case("SOFTMAX", floats(2, 3, 7), table="Softmax", beta=0.5)
case("L2_NORMALIZATION", floats(3, 5) * F([[1], [1e-8], [0]]), table="L2Norm")
case("FAKE_QUANT", floats(50), table="FakeQuant", min=-1.1, max=2.5, num_bits=4)
case("DEQUANTIZE", floats(3, 4).astype(np.float16))

for name in ("ADD", "SUB", "MUL", "DIV"):
    case(name, floats(2, 1, 4), floats(3, 1), table=name.title(), fused_activation_function=RELU6)
    case(name, integers(3, 4), integers(4, low=1), table=name.title(), to=I)
for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
    case(name, floats(3, 4), floats(4))
    case(name, integers(5, 4), fed([3, -3, 2, -5]), to=I)
for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(name, np.arange(3, dtype=F)[:, None], np.arange(3, dtype=F), to=B)
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    case(name, fed([[0], [1]], B), fed([0, 1], B), to=B)
case("LOGICAL_NOT", booleans(9), to=B)
case("POW", positive(3, 4), floats(4))
EDGES = fed([-np.inf, -2, -0.0, 0, 1, 2, np.inf], F)
case("ATAN2", np.repeat(EDGES, 7), np.tile(EDGES, 7))
case("ADD_N", floats(5), floats(5), floats(5))
case("BITWISE_XOR", integers(9), integers(9), to=I)
case("RIGHT_SHIFT", integers(4) * 99, fed([0, 1, 3, 31]), to=I)
case("SELECT", fed([1, 0, 1], B), floats(3, 3), floats(3, 3))
case("SELECT_V2", fed([1, 0, 1], B), floats(3, 3), floats(3, 1))
case("CAST", floats(9), to=I)
case("CAST", integers(20, low=-1, high=2), to=B)
case("BITCAST", floats(2, 3), to=I)
case("BITCAST", floats(2, 3), to=np.uint8)
case("BITCAST", integers(3, 2, dtype=np.int16), to=I)

BLOCK = floats(2, 3, 4)
for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
    case(name, BLOCK, [-1, 0, 2], table="Reducer")
    case(name, integers(3, 4), 1, table="Reducer", keep_dims=True, to=I)
case("SUM", BLOCK, Fixed(fed([])), table="Reducer")
case("MEAN", Dynamic(IMAGE, 1), [1, 2], table="Reducer")
for name in ("REDUCE_ANY", "REDUCE_ALL"):
    case(name, fed([[0, 0], [0, 1], [1, 1]], B), [1], table="Reducer", to=B)
case("ARG_MAX", integers(4, 9, low=0, high=3), -1, table="ArgMax", output_type=4, to=L)
case("ARG_MIN", BLOCK, [1], table="ArgMin", output_type=2, to=I)
case("TOPK_V2", integers(3, 9).astype(F), 4, to=[F, I])
case("TOPK_V2", floats(3, 9), fed(2), to=[F, I])
for exclusive, reverse in ((False, False), (True, False), (True, True)):
    case("CUMSUM", BLOCK, -2, table="Cumsum", exclusive=exclusive, reverse=reverse)

case("RESHAPE", Dynamic(BLOCK, 1), [-1, 2])
case("RESHAPE", BLOCK, fed([4, -1]))
case("RESHAPE", BLOCK, table="Reshape", new_shape=[6, -1])
case("SQUEEZE", floats(1, 3, 1), table="Squeeze")
case("SQUEEZE", floats(1, 3, 1), table="Squeeze", squeeze_dims=[-1])
case("EXPAND_DIMS", BLOCK, -2)
case("TRANSPOSE", BLOCK, [2, 0, 1])
case("CONCATENATION", BLOCK, floats(2, 1, 4), table="Concatenation", axis=-2)
case("PACK", BLOCK, -BLOCK, table="Pack", values_count=2, axis=-2)
case("UNPACK", BLOCK, table="Unpack", num=3, axis=1, to=[F] * 3)
case("SPLIT", -1, BLOCK, table="Split", num_splits=2, to=[F] * 2)
case("SPLIT_V", BLOCK, [1, -1, 1], 2, table="SplitV", num_splits=3, to=[F] * 3)
case("SHAPE", Dynamic(BLOCK), table="Shape", out_type=2, to=I)
case("RANK", BLOCK, to=I)
case("BROADCAST_ARGS", fed([3, 1, 2]), fed([4, 1]), to=I)
case("BROADCAST_TO", floats(3, 1), [2, 3, 4])
case("TILE", BLOCK, fed([2, 1, 3]))
case("FILL", fed([2, 3]), floats())
case("RANGE", fed(9), fed(-2), -3, to=I)
case("RANGE", fed(1), fed(9), fed(3), to=I)
case("RANGE", fed(0.5, F), 3.0, 0.75)
case("ONE_HOT", integers(2, 5, low=-1, high=5), 4, 2.0, -1.0, table="OneHot", axis=-1)
case("ONE_HOT", integers(2, 5, low=0, high=3), fed(3), 1, 0, table="OneHot", axis=1, to=I)
case("MATRIX_DIAG", BLOCK)
case("MATRIX_SET_DIAG", floats(2, 4, 3), floats(2, 3))
case("BUCKETIZE", np.arange(-2, 3, 0.5, F), table="Bucketize", boundaries=[-1, 0, 1.2], to=I)

case("SLICE", BLOCK, [1, 0, 1], [1, -1, 2])
case("SLICE", BLOCK, fed([0, 1, 1]), fed([2, -1, 2]))
for begin, end, steps, masks in [
    ([0, -1, 9], [5, 0, -9], [1, -1, -2], {}),
    ([1, 1, 1], [1, 2, 2], [1, 1, -1], {"begin_mask": 5, "end_mask": 6}),
    ([-1, 1], [0, 3], [1, 1], {"shrink_axis_mask": 1}),
    ([0, 0, 1], [0, 0, 3], [1, 1, 1], {"ellipsis_mask": 1, "new_axis_mask": 2}),
    ([0, 0, 2], [0, 0, 3], [1, 1, 1], {"new_axis_mask": 1, "ellipsis_mask": 2,
                                       "shrink_axis_mask": 4}),
    ([0, 1, 1], [1, 2, 2], [1, 1, 1], {"offset": True}),
    ([1, 2, 0], [2, 1, 4], [1, 1, 3], {}),
    (fed([-2, 2, 1]), fed([2, -9, -1]), [1, -1, 1], {}),
]:
    case("STRIDED_SLICE", BLOCK, begin, end, steps, table="StridedSlice", **masks)
case("STRIDED_SLICE", Dynamic(BLOCK), [0, -2, -1], [9, 9, 0], [1, 1, -2], table="StridedSlice")
case("REVERSE_V2", BLOCK, [1, 2])
case("REVERSE_SEQUENCE", BLOCK, fed([3, 0]), table="ReverseSequence", seq_dim=2, batch_dim=0)
case("PAD", BLOCK, [[0, 1], [2, 0], [1, 1]])
case("PADV2", BLOCK, fed([[0, 1], [2, 0], [1, 1]]), 7.0)
for mode in (0, 1):
    case("MIRROR_PAD", BLOCK, [[0, 0], [2, 0], [1, 3]], table="MirrorPad", mode=mode)
case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [2, 2]])
case("SPACE_TO_BATCH_ND", BLOCK, [2], [[0, 1]])
case("BATCH_TO_SPACE_ND", floats(12, 2, 3, 2), [2, 3], [[1, 0], [2, 1]])
case("SPACE_TO_DEPTH", floats(2, 4, 6, 3), table="SpaceToDepth", block_size=2)
case("DEPTH_TO_SPACE", floats(2, 2, 3, 12), table="DepthToSpace", block_size=2)
for corners, centres in ((False, False), (True, False), (False, True)):
    for size in ([17, 3], [1, 20]):
        fields = {"align_corners": corners, "half_pixel_centers": centres}
        case("RESIZE_BILINEAR", IMAGE, size, table="ResizeBilinear", **fields)
        case("RESIZE_NEAREST_NEIGHBOR", IMAGE, size, table="ResizeNearestNeighbor", **fields)
case("RESIZE_BILINEAR", Dynamic(IMAGE, 1), fed([5, 11]), table="ResizeBilinear")
case("RESIZE_NEAREST_NEIGHBOR", Dynamic(IMAGE, 1), fed([5, 11]), table="ResizeNearestNeighbor",
     align_corners=True, half_pixel_centers=True)

case("GATHER", BLOCK, fed([[2, 0], [1, 1]], L), table="Gather", axis=-2)
case("GATHER", BLOCK, integers(2, 5, 2, low=0, high=4), table="Gather", axis=2, batch_dims=1)
case("GATHER", BLOCK, integers(2, 3, 2, low=0, high=4), table="Gather", axis=2, batch_dims=-1)
case("GATHER_ND", BLOCK, fed([[1, 2], [0, 1]]))
case("EMBEDDING_LOOKUP", fed([3, 0, 3]), weights(5, 4))
case("SCATTER_ND", fed([[1], [3], [1]]), floats(3, 2), [4, 2])
case("SPARSE_TO_DENSE", fed([[0, 1], [2, 0]]), [3, 2], floats(2), 9.0, table="SparseToDense")
case("SPARSE_TO_DENSE", fed([1, 3]), [5], floats(), 0.0, table="SparseToDense")
case("DYNAMIC_UPDATE_SLICE", BLOCK, floats(1, 2, 4), fed([-1, 2, 1]))
case("DYNAMIC_UPDATE_SLICE", BLOCK, floats(2, 1, 2), fed([0, 1, 1]))
case("SEGMENT_SUM", floats(4, 2), fed([0, 0, 1, 2]))
for name in ("SUM", "PROD", "MIN", "MAX"):
    case(f"UNSORTED_SEGMENT_{name}", floats(5, 2), fed([2, 0, -1, 2, 0]), 4)
case("WHERE", booleans(2, 3, 4), to=L)
case("WHERE", integers(9, low=-1, high=2).astype(F), to=L)
BOXES, SCORES = positive(30, 4), floats(30)
case("NON_MAX_SUPPRESSION_V4", BOXES, SCORES, 25, 0.2, -1.0, to=[I, I])
case("NON_MAX_SUPPRESSION_V5", BOXES, SCORES, 6, 0.2, -1.0, 0.0, to=[I, F, I])
case("NON_MAX_SUPPRESSION_V4", fed([[0, 0, 2, 2], [0, 0, 1, 2], [5, 5, 6, 6]], F),
     fed([3, 2, 1], F), 3, 0.5, 1.0, to=[I, I])
# fmt: on
