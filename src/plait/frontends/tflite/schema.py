"""The numbers by which the TFLite schema knows operators, element types and options."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from plait.ir import DType
from plait.support.errors import UnsupportedError

# In the order of their codes.
_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM
EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND
TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX
MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV
SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT
REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU
REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM
MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = dict(enumerate(_OPERATORS.split()))

_ELEMENT_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
ELEMENT_TYPES = dict(enumerate(_ELEMENT_TYPES.split()))

# The integers that share bytes, lowest bits first, and their widths.
PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}

# A handle is a variable's number. A complex number is its two floats' bits, so that the operators
# that only move elements need not know of it.
_HELD_AS = {
    "int4": "int8",
    "uint4": "uint8",
    "int2": "int8",
    "resource": "int32",
    "complex64": "uint64",
}


def held_as(element: str) -> DType:
    """The IR's type for one of `ELEMENT_TYPES`."""
    if element in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        import ml_dtypes  # Slow to import, and seldom needed.

        return cast(DType, np.dtype(getattr(ml_dtypes, element)))
    if element in ("string", "variant", "complex128") or element not in ELEMENT_TYPES.values():
        raise UnsupportedError(f"tensors of type {element} are not supported")
    return np.dtype(_HELD_AS.get(element, element))


class OptionsLayout(NamedTuple):
    """A table of options.

    Its fields are in the order of their slots, each as name:type or name:type:default. A type is a
    letter of the `struct` module, that letter after * for a vector, or "text".
    """

    tag: int  # Its number in the union.
    fields: str
    union: int = 1


_FUSED = "fused_activation_function:b"
_STRIDES = "padding:b stride_w:i stride_h:i"
_DILATIONS = "dilation_w_factor:i:1 dilation_h_factor:i:1"
_ASYMMETRIC = "asymmetric_quantize_inputs:?"
_CLIPS = f"{_FUSED} cell_clip:f proj_clip:f"
_LAYOUTS = {
    "CONV_2D": OptionsLayout(1, f"{_STRIDES} {_FUSED} {_DILATIONS} quantized_bias_type:b"),
    "DEPTHWISE_CONV_2D": OptionsLayout(2, f"{_STRIDES} depth_multiplier:i {_FUSED} {_DILATIONS}"),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": OptionsLayout(
        5, f"{_STRIDES} filter_width:i filter_height:i {_FUSED}"
    ),
    "SVDF": OptionsLayout(6, f"rank:i {_FUSED} {_ASYMMETRIC}"),
    "RNN": OptionsLayout(7, f"{_FUSED} {_ASYMMETRIC}"),
    "FULLY_CONNECTED": OptionsLayout(
        8,
        f"{_FUSED} weights_format:b keep_num_dims:? {_ASYMMETRIC} quantized_bias_type:b "
        "quant_spec:*B",
    ),
    "SOFTMAX": OptionsLayout(9, "beta:f"),
    "CONCATENATION": OptionsLayout(10, f"axis:i {_FUSED}"),
    "ADD": OptionsLayout(11, f"{_FUSED} pot_scale_int16:?:1"),
    "L2_NORMALIZATION": OptionsLayout(12, _FUSED),
    "LOCAL_RESPONSE_NORMALIZATION": OptionsLayout(13, "radius:i bias:f alpha:f beta:f"),
    "LSTM": OptionsLayout(14, f"{_CLIPS} kernel_type:b {_ASYMMETRIC}"),
    "RESIZE_BILINEAR": OptionsLayout(
        15, "new_height:i new_width:i align_corners:? half_pixel_centers:?"
    ),
    "RESHAPE": OptionsLayout(17, "new_shape:*i"),
    "SPACE_TO_DEPTH": OptionsLayout(19, "block_size:i"),
    "MUL": OptionsLayout(21, _FUSED),
    "GATHER": OptionsLayout(23, "axis:i batch_dims:i"),
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": OptionsLayout(
        27, "keep_dims:?"
    ),
    "SUB": OptionsLayout(28, f"{_FUSED} pot_scale_int16:?:1"),
    "DIV": OptionsLayout(29, _FUSED),
    "SQUEEZE": OptionsLayout(30, "squeeze_dims:*i"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": OptionsLayout(31, f"time_major:? {_FUSED} {_ASYMMETRIC}"),
    "STRIDED_SLICE": OptionsLayout(
        32, "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"
    ),
    "SPLIT": OptionsLayout(35, "num_splits:i"),
    "TRANSPOSE_CONV": OptionsLayout(49, f"{_STRIDES} {_FUSED} quantized_bias_type:b"),
    "FAKE_QUANT": OptionsLayout(58, "min:f max:f num_bits:i narrow_range:?"),
    "PACK": OptionsLayout(59, "values_count:i axis:i"),
    "ONE_HOT": OptionsLayout(61, "axis:i"),
    "UNPACK": OptionsLayout(64, "num:i axis:i"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": OptionsLayout(
        69, f"{_CLIPS} merge_outputs:? time_major:?:1 {_ASYMMETRIC}"
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": OptionsLayout(
        70, f"time_major:? {_FUSED} merge_outputs:? {_ASYMMETRIC}"
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": OptionsLayout(
        71, f"{_CLIPS} time_major:? {_ASYMMETRIC} diagonal_recurrent_tensors:?"
    ),
    "RESIZE_NEAREST_NEIGHBOR": OptionsLayout(74, "align_corners:? half_pixel_centers:?"),
    "LEAKY_RELU": OptionsLayout(75, "alpha:f"),
    "MIRROR_PAD": OptionsLayout(77, "mode:b"),
    "SPLIT_V": OptionsLayout(79, "num_splits:i"),
    "REVERSE_SEQUENCE": OptionsLayout(87, "seq_dim:i batch_dim:i"),
    "IF": OptionsLayout(92, "then_subgraph_index:i else_subgraph_index:i"),
    "WHILE": OptionsLayout(93, "cond_subgraph_index:i body_subgraph_index:i"),
    "DEPTH_TO_SPACE": OptionsLayout(94, "block_size:i"),
    "BATCH_MATMUL": OptionsLayout(101, f"adj_x:? adj_y:? {_ASYMMETRIC}"),
    "CUMSUM": OptionsLayout(102, "exclusive:? reverse:?"),
    "CALL_ONCE": OptionsLayout(103, "init_subgraph_index:i"),
    "CONV_3D CONV_3D_TRANSPOSE": OptionsLayout(
        106,
        f"padding:b stride_d:i stride_w:i stride_h:i {_FUSED} dilation_d_factor:i:1 {_DILATIONS}",
    ),
    "VAR_HANDLE": OptionsLayout(111, "container:text shared_name:text"),
    "BUCKETIZE": OptionsLayout(115, "boundaries:*f"),
    "GELU": OptionsLayout(116, "approximate:?"),
    "STABLEHLO_COMPOSITE": OptionsLayout(21, "name:text decomposition_subgraph_index:i", union=2),
}
LAYOUTS = {name: layout for names, layout in _LAYOUTS.items() for name in names.split()}
