"""Quantisation, and the products of quantised tensors."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.cases.table import SPECIAL, case, f32
from tests.models import model, noise


def codes(dtype, *shape):
    """From the type's whole range."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.asarray(abs(noise(*shape)) / 50 + 0.01, np.float32)


TIES = np.append(SPECIAL[1:], f32(-1.5, -0.5, 1.5, 2.5))
ROUND_TRIP = "y = QuantizeLinear(x, {0}); y1 = DequantizeLinear(y, {0})"
case(ROUND_TRIP.format("1.0, z"), x=TIES, z=np.int8(3))
case(ROUND_TRIP.format("0.01"), x=(3, 37))
case(ROUND_TRIP.format("s, z, axis=-2"), x=(2, 3, 5), s=scales(3), z=codes("uint16", 3))
for length in (8, 7):
    blocked = ROUND_TRIP.format("s, z, axis=0, block_size=4")
    case(blocked, x=(length, 3), s=scales(2, 3), z=codes("int8", 2, 3))
case(
    "q = QuantizeLinear(x, 0.5, output_dtype=INT4); y = DequantizeLinear(q, 0.5)",
    x=TIES,
    expect=lambda x: np.clip(np.rint(x * 2), -8, 7) / 2,
)
case(
    "q = QuantizeLinear(x, 0.125, output_dtype=FLOAT8E4M3FN); y = DequantizeLinear(q, 0.125)",
    x=f32(np.nan, np.inf, -100, 1.0625, 1.1875),
    expect=lambda x: f32(np.nan, 56, -56, 1, 1.25),
)
case("y = DequantizeLinear(x, s)", x=codes("int32", 19), s=scales())

# Sums far beyond what float32 holds exactly.
LARGE = codes("uint8", 2, 3, 1031) | 0xE0
case("y = MatMulInteger(a, B)", a=LARGE, B=LARGE[0].T.copy())
case(
    "y = MatMulInteger(a, b, p, q)",
    a=codes("int8", 3, 300),
    b=codes("uint8", 2, 300, 3),
    p=codes("int8", 3),
    q=codes("uint8", 3),
    expect=lambda a, b, p, q: (a.astype("i4") - p[:, None]) @ (b.astype("i4") - q),
)
case(
    "y = QLinearMatMul(a, 0.02, P, B, S, Q, 0.5, P)",
    a=codes("uint8", 2, 3, 19),
    P=np.uint8(121),
    B=codes("uint8", 19, 5),
    S=scales(5),
    Q=codes("uint8", 5),
)
case(
    "y = ConvInteger(x, W, P, group=2, pads=[1, 0, 1, 1])",
    x=codes("uint8", 1, 120, 4, 5) | 0xE0,
    W=codes("uint8", 6, 60, 3, 3) | 0xE0,
    P=np.uint8(3),
)
case(
    "y = QLinearConv(x, 0.02, P, W, S, Q, 0.5, P, B, strides=[2, 1], pads=[1, 1, 1, 1])",
    x=codes("uint8", 2, 3, 5, 6),
    P=np.uint8(121),
    W=codes("uint8", 4, 3, 3, 3),
    S=scales(4),
    Q=np.full(4, 130, np.uint8),
    B=noise(4, dtype="int32") * 999,
)

BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
for name, size in {**BLOCK_BYTES, "iq4_nl": 18, "mxfp4": 17}.items():
    text = f"y = DequantizePacked(x, format='gguf:{name}', shape=[3, 64])"
    oracle = model(text, opset=29, x="uint8[n]")
    expect = lambda x, m=oracle: ReferenceEvaluator(m).run(None, {"x": x})[0]  # noqa: E731
    case(text, x=codes("uint8", 6 * size), opset=29, expect=expect)
