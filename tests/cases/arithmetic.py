"""Element-wise operators, reductions, products and norms."""

import math

import numpy as np

from tests.cases.table import INTEGERS, OTHER_FLOATS, SPECIAL, TYPES, case, extremes, f32
from tests.models import noise

# Element-wise operators of one input.
for name in (
    *("Neg", "Abs", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid"),
    *("Reciprocal", "IsNaN", "Identity", "LeakyRelu", "Relu", "HardSigmoid", "HardSwish", "Gelu"),
):
    case(f"y = {name}(x * 3.0)", x=(3, 37))
    case(f"y = {name}(x)", x=SPECIAL)
case("y = Erfc(x)", x=(3, 37), expect=np.vectorize(math.erfc, [np.float32]))
case("y = Gelu(x * 3.0, approximate='tanh')", x=(3, 37))
case("y = Gelu(x, approximate='tanh')", x=SPECIAL)
case("y = LeakyRelu(x, alpha=-1.5)", x=(19,))
case("y = HardSigmoid(x, alpha=0.7, beta=0.1)", x=(19,))
case("y = Tanh(Exp(x))", x=())
case("y = Tanh(Exp(x))", x=(2, 0, 3))
case("y = Not(x)", x=noise(3, 37, dtype="bool"))
for dtype in OTHER_FLOATS:
    case("y = Sigmoid(Sqrt(Abs(x)) + Tanh(x))", x=noise(19, dtype=dtype))
    case("y = Softmax(x @ x)", x=noise(4, 4, dtype=dtype), falls_back=dtype == "float64")
for dtype in ("int8", "int32", "int64"):
    expect = lambda x: (-x, abs(x), np.maximum(x, 0))  # noqa: E731
    case("y = Neg(x); y1 = Abs(x); y2 = Relu(x)", x=extremes(dtype), expect=expect)
case("y = Abs(x)", x=extremes("uint8"))
case("y = Clip(x, -0.5, 1.0); y1 = Clip(x, None, 0.2); y2 = Clip(x, 0.1); y3 = Clip(x)", x=(37,))
case("y = Clip(x, low, high)", x=(37,), low=np.float32(1), high=np.float32(-1))
case("y = Clip(x, 0.0, 6.0)", x=SPECIAL)
case("y = Clip(x, -2, 3)", x=noise(37, dtype="int64"))
case("y = Clip(x, min=-0.5, max=0.25)", x=(37,), opset=9)
case("y = Clip(x, min=0.0, max=3e38)", x=noise(9, dtype="float16"), opset=9)
case("y, y1 = Dropout(x, 0.5, False, seed=1)", x=(2, 3))
case("y = Dropout(x, 0.0, training)", x=(2, 3), training=True)
case("y = Dropout(x, ratio=0.5)", x=(2, 3), opset=10)
case("y, y1 = Dropout(x)", x=(2, 3), opset=7, expect=lambda x: (x, np.ones_like(x)))
for dtype in ("float32", "float64"):
    x = np.append(SPECIAL, noise(19)).astype(dtype)
    for names in ("Tan Asin Acos Atan Expm1 Log1p", "Sinh Cosh Asinh Acosh Atanh Round Log Sin"):
        case(
            "; ".join(f"y{name} = {name}(x)" for name in names.split()),
            x=x,
            opset=29,
            expect=lambda x, names=names: tuple(getattr(np, n)(x) for n in names.lower().split()),
        )
case("y = IsInf(x); y1 = IsInf(x, detect_negative=0); y2 = IsInf(x, detect_positive=0)", x=SPECIAL)
case(
    "y = Elu(x, alpha=2.0); y1 = Selu(x); y2 = Celu(x, alpha=0.5); y3 = Softplus(x); y4 = Mish(x)",
    x=np.append(SPECIAL[3:], noise(19)),
)

# Casts.
case(
    "y = BitCast(x, to=INT32); y1 = BitCast(Less(x, 0.0), to=INT8)",
    x=SPECIAL,
    opset=26,
    expect=lambda x: (x.view("int32"), (x < 0).view("int8")),
)
for source in TYPES:
    targets = [target.upper() for target in ("bool", *INTEGERS, "float")]
    text = "; ".join(f"y{i} = Cast(x, to={target})" for i, target in enumerate(targets))
    x = extremes(source) if source in INTEGERS else f32(0, 0.9, 1, 2.5, 127).astype(source)
    case(text, x=x)
case("y = Cast(x, to=INT32); y1 = Cast(x, to=INT64)", x=f32(-2.9, -0.5, 0.5, 2.9, 2**30))
case("y = Cast(x, to=BOOL)", x=SPECIAL)
case("y = Cast(x, to=FLOAT16, saturate=1); y1 = Cast(x, to=DOUBLE)", x=SPECIAL)
case("y = CastLike(x, like)", x=noise(5, dtype="int64"), like=(2,))

# Element-wise operators of several inputs.
for a, b in [
    *(((3, 37), (3, 37)), ((3, 37), (37,)), ((3, 1), (1, 37)), ((), (5,)), ((), ())),
    *(((2, 1, 5, 1), (3, 1, 17)), ((1,), (1,)), ((1, 1), (4, 33)), ((33, 4), (33, 1))),
    *(((0, 3), (1, 3)), ((2, 1), (0,)), ((2, 3, 1, 2, 1, 3), (1, 2, 2, 3, 1))),
]:
    case("y = a - b; y1 = b / (Abs(a) + 1.0); y2 = Where(Less(a, b), a, b * 2.0)", a=a, b=b)
    case("y = a * B + B", a=a, B=b)
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
for dtype in (*INTEGERS, "float32", *OTHER_FLOATS):
    with np.errstate(over="ignore"):
        x = extremes(dtype) if dtype in INTEGERS else SPECIAL.astype(dtype)
    case(
        "; ".join(f"y{name} = {name}(a, b)" for name in BINARY),
        a=x[:, None],
        b=x,
        expect=lambda a, b: tuple(function(a, b) for function in BINARY.values()),
    )
case("y = a / b", a=SPECIAL[:, None], b=SPECIAL)
for dtype in ("int32", "int64"):
    case("y = a / b", a=noise(19, 1, dtype=dtype), b=np.array([-4, -1, 1, 3], dtype))
    # The lowest of these traps as a machine instruction.
    x = extremes(dtype)
    case("y = a / b", a=x, b=np.array([[1], [-1]], dtype), expect=lambda a, b: a * b)
case("y = a / b", a=extremes("uint32")[:, None], b=extremes("uint32")[3:])
case(
    "y = And(a, b); y1 = Or(a, b); y2 = Xor(a, b); y3 = Equal(a, b)",
    a=noise(3, 1, 19, dtype="bool"),
    b=noise(2, 19, dtype="bool"),
)
case("y = Sum(a, b, c); y1 = Min(a, b, c); y2 = Max(a, b, c); y3 = Sum(a)", a=(3, 5), b=(5,), c=())
for dtype in ("bool", "uint8", "int16", "int64", "float32"):
    a, b = noise(19, dtype=dtype), noise(2, 1, 1, dtype=dtype)
    case("y = Where(c, a, b)", c=noise(3, 19, dtype="bool"), a=a, b=b, expect=np.where)
case("y = Pow(x, 2.0); y1 = Pow(x, 2)", x=SPECIAL)
case("y = Pow(x, 3.0); y1 = Pow(x, 0.5); y2 = Pow(x, -1.0)", x=(19,))
case("y = Pow(a, b)", a=SPECIAL[:, None], b=SPECIAL)
case("y = Pow(a, b)", a=noise(9, 1, dtype="int64"), b=np.arange(5))
case("y = Pow(a, b)", a=f32(-1, 1), b=np.array([[2**24 + 1]]))
case(
    "y = Pow(a, b)",
    a=np.float16([-1, 1]),
    b=np.array([2049]),
    expect=lambda a, b: a,
)
case(
    "y = Pow(a, b); y1 = Pow(a, -3)",
    a=np.array([[3], [-1], [1], [0], [-3]]),
    b=np.array([39, 0]),
    expect=lambda a, b: (a**b, a * (abs(a) == 1)),
)
case("y = Mean(a, b, c); y1 = PRelu(a, b)", a=(3, 5), b=(5,), c=())
for dtype in ("int8", "int64", "uint16", "float32"):
    x = SPECIAL if dtype == "float32" else np.append(extremes(dtype), np.array(-1).astype(dtype))
    expect = lambda a, b: (np.mod(a, b), np.fmod(a, b), np.sign(a))  # noqa: E731
    b = x if dtype == "float32" else x[x != 0]
    case("y = Mod(a, b); y1 = Mod(a, b, fmod=1); y2 = Sign(a)", a=x[:, None], b=b, expect=expect)
    if dtype != "float32":
        case(
            "y = BitShift(a, b, direction='LEFT'); y1 = BitShift(a, b, direction='RIGHT');"
            "y2 = BitwiseAnd(a, b); y3 = BitwiseOr(a, b); y4 = BitwiseXor(a, b);"
            "y5 = BitwiseNot(a)",
            a=x[:, None],
            b=x,
            opset=28,
            expect=lambda a, b: (a << b, a >> b, a & b, a | b, a ^ b, ~a),
        )
case("y = BitwiseAnd(x, 1)", x=noise(9, dtype="int64"))
case("y = Reshape(x, Mod(Shape(x), 7)); y1 = Reshape(x, ReduceProd(Shape(x)))", x=(2, 3))

# Reductions, softmax and norms.
REDUCTIONS = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}
for name, function in REDUCTIONS.items():
    for axes in ([-1], [0], [1], [2, 0], [1, 2]):
        case(f"y = {name}(x, {axes}); y1 = {name}(x, {axes}, keepdims=0)", x=(3, 5, 37))
    case(f"y = {name}(x); y1 = {name}(x, [], keepdims=0)", x=(3, 1, 5))
    case(f"y = {name}(x, [], noop_with_empty_axes=1)", x=(3, 5))
    case(f"y = {name}(x)", x=())
    case(f"y = {name}(x, axes=[-2], keepdims=0)", x=(3, 5, 2), opset=11)
    case(f"y = {name}(x, [1])", x=(0, 5))
    case(f"y = {name}(x, [1])", x=noise(3, 37, dtype="int32"))
    x = noise(5, 37)
    x[0, 3], x[1, 36], x[2, 0], x[3] = np.nan, np.nan, np.inf, -np.inf
    case(f"y = {name}(x, [1], keepdims=0)", x=x, expect=lambda x, f=function: f(x, 1))
case("y = ReduceSum(x, [1]); y1 = ReduceMax(x, [1]); y2 = ReduceMin(x, [1])", x=(2, 0))
OTHERS = (
    "ReduceProd",
    "ReduceL1",
    "ReduceL2",
    "ReduceSumSquare",
    "ReduceLogSum",
    "ReduceLogSumExp",
)
for axes, shape in [([0], (3, 37)), ([1], (3, 37)), ([1], (2, 0))]:
    case("; ".join(f"y{name} = {name}(x, {axes})" for name in OTHERS), x=noise(*shape) + 1)
case("y = ReduceProd(x, axes=[1]); y1 = ReduceL2(x)", x=noise(3, 5, dtype="int32"), opset=11)
case("y = ReduceL1(x, noop_with_empty_axes=1)", x=(3, 5), expect=abs)
case(
    "y = ReduceLogSumExp(x, [1], keepdims=0)",
    x=f32([1e4, 1e4], [np.inf, np.inf], [-np.inf, -np.inf], [np.nan, 0], [-np.inf, 1]),
    expect=lambda x: np.logaddexp(*x.T),
)
case("y = LogSoftmax(x * 30.0); y1 = LogSoftmax(x, axis=0)", x=(3, 5, 37))
case("y = LogSoftmax(x)", x=(3, 5, 7), opset=11)
case(
    "y = LogSoftmax(x)",
    x=f32([0, -np.inf], [-np.inf, -np.inf], [np.nan, 0], [7, 7]),
    expect=lambda x: f32([0, -np.inf], [np.nan] * 2, [np.nan] * 2, [np.log(0.5)] * 2),
)
case("y = ReduceMean(x, [1])", x=(1, 0), expect=lambda x: f32([np.nan]))
case("y = ReduceMax(x, [1]); y1 = ReduceMin(x, [0])", x=noise(5, 2, dtype="bool"))
case("y = ReduceSum(x)", x=np.array([2**60, 1, 2]), expect=lambda x: x.sum(keepdims=True))
case("y = GlobalAveragePool(x); y1 = GlobalMaxPool(x)", x=(2, 19, 5, 3))
case("y = GlobalAveragePool(x); y1 = GlobalMaxPool(x)", x=(2, 3, 37))
for axis in (0, 1, -1):
    case(f"y = Softmax(x * 30.0, axis={axis})", x=(3, 5, 37))
    case(f"y = Softmax(x, axis={axis})", x=(3, 5, 7), opset=11)
    scale = (3, 5, 37)[axis:]
    case(f"y = LayerNormalization(x, S, B, axis={axis})", x=(3, 5, 37), S=scale, B=scale)
    case(f"y = RMSNormalization(x, S, axis={axis}, epsilon=0.1)", x=(3, 5, 37), S=scale, opset=23)
for shape in [(0, 5), (3, 0), (3, 1)]:
    case("y = Softmax(x)", x=shape)
case(
    "y = Softmax(x)",
    x=f32([0, -np.inf], [-np.inf, -np.inf], [np.nan, 0], [np.inf, 0], [-3e38, -3e38]),
    expect=lambda x: f32([1, 0], [np.nan] * 2, [np.nan] * 2, [np.nan] * 2, [0.5, 0.5]),
)
case("y, y1, y2 = LayerNormalization(x, s, epsilon=0.1, stash_type=1)", x=(3, 37), s=(37,))
case("y = LayerNormalization(x, S)", x=(0, 5), S=(5,))
# A variance computed as a difference of two means would cancel to nothing here.
case("y = LayerNormalization(x, [1.0, 1.0])", x=f32([8191, 8193]), expect=lambda x: f32([-1, 1]))
case(
    "y = LayerNormalization(x, S)",
    x=noise(3, 8, dtype="float16") * np.float16(300),
    S=noise(8, dtype="float16"),
)
STATISTICS = {"S": (6,), "B": (6,), "M": (6,), "V": abs(noise(6)) + 0.5}
for shape in [(3, 6), (2, 6, 5), (2, 6, 5, 3), (0, 6, 2, 2)]:
    case("y = BatchNormalization(x, S, B, M, V, epsilon=0.1, momentum=0.5)", x=shape, **STATISTICS)
case("y = BatchNormalization(x, s, s, s, s * s, spatial=1)", x=(2, 3, 4), s=(3,), opset=7)
case("y = BatchNormalization(x, s, s, s, s * s, spatial=0)", x=(2, 3, 4), s=(3, 4), opset=7)
case("y = BatchNormalization(x, s, s, s, s * s)", x=(4,), s=(1,))
case("y = MeanVarianceNormalization(x)", x=(2, 3, 4, 5), opset=9)
case(
    "y = MeanVarianceNormalization(x, axes=[-1])",
    x=np.array([[1e9 - 1, 1e9 + 1], [3, 3]]),
    expect=lambda x: np.array([[-1, 1], [0, 0]]) / (1 + 1e-9),
)
case("y, y1, y2 = BatchNormalization(x, S, B, M, V, training_mode=1)", x=(2, 6, 5), **STATISTICS)

# Matrix products.
for a, b in [
    *(((7, 19), (19, 67)), ((1, 1), (1, 1)), ((2, 3, 5), (5, 17)), ((3, 5), (2, 5, 17))),
    *(((2, 1, 3, 5), (3, 5, 4)), ((1, 3, 5), (4, 5, 2)), ((5,), (5,)), ((5,), (2, 5, 3))),
    *(((2, 3, 5), (5,)), ((0, 5), (5, 3)), ((3, 5), (5, 0)), ((0, 2, 5), (1, 5, 3))),
]:
    case("y = a @ b", a=a, b=b)
    case("y = Relu(a @ B + 0.5)", a=a, B=b)
case("y = a @ b + 1.0", a=(3, 0), b=(0, 4), expect=lambda a, b: a @ b + 1)
case("y = A @ b", A=(7, 5), b=(2, 5, 3))
case("y = a @ B + c", a=(1, 5), B=(5, 1), c=(3, 4))
case("y = a @ B", a=f32([np.inf, 1], [np.nan, 0], [1, 2]), B=f32([0, 1], [1, -1]))
case("y = a @ Expand(B, [9, 17])", a=(3, 9), B=(17,))
case("y = a @ b", a=noise(3, 5, dtype="int32"), b=noise(5, 2, dtype="int32"), falls_back=True)
for bias in [(), (4,), (3, 1), (3, 4)]:
    case("y = Gemm(a, B, c, alpha=0.5, beta=-2.0, transB=1)", a=(3, 19), B=(4, 19), c=bias)
case("y = Gemm(a, b, transA=1); y1 = Gemm(b, Transpose(a), transA=1, transB=1)", a=(5, 3), b=(5, 4))
for a in [(5,), (2, 5, 3)]:
    expect = lambda a, b: (a.swapaxes(-1, -2) if a.ndim > 1 else a) @ b  # noqa: E731
    case("y = Gemm(a, B, transA=1)", a=a, B=(5, 4), expect=expect)
case("y = Gemm(a, b, [nan], beta=0.0)", a=(3, 5), b=(5, 4))

# Attention, whose masks broadcast against the scores in either direction.
SCORES = "s = q @ Transpose(k, perm=[0, 2, 1]) * 0.25; "
for q, k, v, mask in [
    ((2, 7, 8), (2, 19, 8), (2, 19, 5), (2, 1, 19)),
    ((2, 7, 8), (1, 19, 8), (1, 19, 5), (7, 19)),
    ((1, 7, 8), (1, 19, 8), (3, 19, 5), (3, 7, 1)),
    ((2, 1, 8), (2, 19, 8), (2, 19, 5), (7, 19)),
    ((2, 7, 8), (2, 1, 8), (2, 19, 5), (7, 19)),
    ((0, 7, 8), (0, 19, 8), (0, 19, 5), (19,)),
]:
    case(SCORES + "y = Softmax(s + m) @ v", q=q, k=k, v=v, m=mask)
QKV = {"q": (2, 3, 8), "k": (2, 3, 8), "v": (2, 3, 5)}
KEEP = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]], bool)
CLEANED = "w = Softmax(s + Where(m, 0.0, -inf)); y = Where(IsNaN(w), 0.0, w) @ v"
case(SCORES + "y = Softmax(s) @ v", **QKV)
case(SCORES + "y = Softmax(s + Where(m, 0.0, -3.4028235e38)) @ v", **QKV, m=KEEP)
case(SCORES + "y = Softmax(Where(m, s, -inf)) @ v", **QKV, m=KEEP)
case(SCORES + "y = Softmax(Where(m, -1e9, s) + b) @ v", **QKV, m=KEEP, b=(3,))
case(SCORES + CLEANED, **QKV, m=KEEP)
