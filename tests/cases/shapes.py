"""Operators that make, measure and rearrange tensors."""

import numpy as np

from tests.cases.table import END, TYPES, case
from tests.models import noise

# Moving elements.
for dtype in TYPES:
    case(
        "t = Transpose(Concat(x, Slice(x, [-1], [0], [1], [-2]), axis=1)); "
        "y = Expand(Gather(t, i), [2, 1, 1])",
        x=noise(3, 19, dtype=dtype),
        i=np.array([3, -1, 20]),
    )
for order in ([0, 1, 2, 3], [0, 2, 1, 3], [0, 2, 3, 1], [3, 2, 1, 0]):
    case(f"y = Transpose(x, perm={order})", x=(2, 17, 3, 19))
for target in ([-1], [0, -1], [4, 0, 2], [1, 2, 3, 4, 1]):
    case(f"y = Reshape(x, {target})", x=(2, 3, 4))
case("y = Reshape(x, [])", x=(1, 1))
case("y = Reshape(x, [3, 0], allowzero=1); y1 = Reshape(x, [-1, 2])", x=(0, 4))
case(
    "y = Flatten(x); y1 = Flatten(x, axis=0); y2 = Flatten(x, axis=3); y3 = Flatten(x, axis=-1)",
    x=(2, 3, 4),
)
case("y = Squeeze(x, [-1, 0]); y1 = Unsqueeze(x, [-1, 0, 2])", x=(1, 3, 1, 1))
case("y = Squeeze(x, axes=[1]); y1 = Unsqueeze(x, axes=[3])", x=(2, 1, 3), opset=11)
case("y = Squeeze(Unsqueeze(x, [1]))", x=(2, 3))
for shape, target in [((3, 1), [2, 1, 19]), ((3, 4), [1]), ((), [2, 2]), ((1, 3), [0, 1])]:
    case(f"y = Expand(x, {target})", x=shape)
case("y = Expand(x, Shape(like))", x=(1, 3, 1), like=(2, 1, 5))
case("y = Concat(a, b, a, axis=-1); y1 = Concat(a, axis=0)", a=(2, 19), b=(2, 0))
case("y = Concat(Relu(a), B, axis=0)", a=(2, 19), B=(3, 19))
case("y, y1, y2 = Split(x, [2, 0, 5], axis=-1)", x=(3, 7))
case("y, y1, y2 = Split(x, num_outputs=3)", x=(7, 2))
case("y, y1 = Split(x, axis=1)", x=(3, 6), opset=13)
case("y, y1 = Split(x, split=[1, 2])", x=(3, 6), opset=11)
for start, end, step in [
    *((1, 4, 1), (-3, END, 1), (0, -1, 2), (-100, 100, 3), (4, 2, 1), (100, 200, 1)),
    *((-1, -END - 1, -1), (100, 1, -2), (2, 4, -1), (1, 2**31 - 1, 1), (1, 5, END)),
]:
    case(f"y = Slice(x, [{start}], [{end}], [1], [{step}])", x=(2, 7, 3))
case(f"y = Slice(x, [-1], [{-END}], [0], [-1])", x=(0, 3))
case("y = Slice(x, [1, -2], [3, 100])", x=(4, 5, 2))
case("y = Slice(x, starts=[1, 0], ends=[3, -1], axes=[2, 0])", x=(3, 2, 5), opset=9)
case("y = Slice(X, [0], Shape(like))", X=(9, 2), like=(4,))
case("y = Slice(x, Neg(Shape(like)), [100])", x=(9,), like=(4,))
case("y = Pad(x, [1, 0, 2, 19]); y1 = Pad(x, [-1, 2, 1, -3], -inf)", x=(3, 5))
case("y = Pad(x, [1, 2], fill, [-1], mode='constant')", x=noise(3, 5, dtype="int64"), fill=7)
case("y = Pad(x, pads=[0, 1, 1, 0], value=1.5)", x=(3, 5), opset=10)
case("y = Pad(x, [1, 0, 1, 0], 2.0)", x=(0, 3))
for axis in (0, 1, -1):
    case(f"y = Gather(x, i, axis={axis})", x=(3, 4, 19), i=np.array([[0, -3], [2, 2]], np.int32))
    case(f"y = Gather(x, -1, axis={axis}); y1 = Gather(x, [1], axis={axis})", x=(3, 4, 19))
case("y = Gather(X, i)", X=(5, 19), i=4)
case("y = Gather(X, i)", X=(5, 19), i=np.zeros((2, 0), np.int64))
case("y = GatherND(x, i)", x=(3, 4, 5), i=[[[0, -1]], [[2, 1]]])
case("y = GatherND(x, i)", x=noise(3, 4, dtype="bool"), i=[2, -4], fixed="i")
case("y = GatherND(x, i, batch_dims=1)", x=(2, 4, 5), i=[[[3], [0]], [[-1], [1]]], fixed="i")
case("y = GatherND(x, i)", x=(3, 4), i=np.zeros((0, 1), np.int64), fixed="i")

# Constants, and arithmetic on shapes.
case("y = Constant(value_int=3); y1 = Constant(value_ints=[1, 2]); y2 = Constant(value_float=0.5)")
case("y = Constant(value_floats=[0.5, 2.0]); y1 = Constant(value=array([[1, 2]], 'uint8'))")
case(
    "y = Shape(x); y1 = Shape(x, start=-2); y2 = Shape(x, start=1, end=-9); y3 = Size(x)",
    x=(2, 3, 4),
)
case("y = Shape(x); y1 = Size(x)", x=())
for shape in [(2, 3), (0, 3)]:
    case("y = ConstantOfShape(Shape(x)); y1 = ConstantOfShape(Shape(x), value=array([7]))", x=shape)
case("y = ConstantOfShape([])")
case("n = Size(x); y = Range(0, n, 1); y1 = Range(n, -2, -3); y2 = Range(n, 2, 1)", x=(19,))
case("y = Range(array(1, 'int32'), Cast(Size(x), to=INT32), array(2, 'int32'))", x=(8,))
case("y = Range(0.5, 3.0, 0.75); y1 = Range(1.0, -1.0, -0.5)")
case(
    "s = Shape(x); y = (s - 5) / 2; y1 = Max(s * s, [9]); y2 = Less(s, 3); y3 = Abs(1 - s)",
    x=(2, 7),
)
case("y = x / Sqrt(Cast(Shape(x, start=-1), to=FLOAT))", x=(2, 7))
case("y = Reshape(x, Concat(Shape(x, end=1) * 2, [-1], axis=0))", x=(3, 4, 5))
case("s = Concat(Shape(x), [-1], axis=0); y = Expand(x, Where(Equal(s, -1), 1, s))", x=(3,))
case("y = Pad(Shape(x), [1, 1], 5); y1 = Gather([4, 5, 6, 7], Shape(x))", x=(2, 3))
case(f"y = Cast(Concat(Shape(x), [{END}], axis=0), to=INT32)", x=(2, 3))
