"""Operators that choose elements by their values."""

import numpy as np

from tests.cases.table import END, SPECIAL, case, extremes, f32
from tests.models import noise

TIES = noise(3, 37, dtype="int32")

for axis in (0, -1):
    case(
        f"y = ArgMax(x, axis={axis}); y1 = ArgMin(x, axis={axis}, keepdims=0, select_last_index=1)",
        x=TIES,
    )
    case(
        f"y, y1 = TopK(x, [2], axis={axis}); y2, y3 = TopK(x, [3], axis={axis}, largest=0)", x=TIES
    )
case(
    "y = ArgMax(x, axis=1, keepdims=0); y1 = ArgMin(x, axis=0, keepdims=0, select_last_index=1)",
    x=f32([1, np.nan, np.nan], [np.inf, np.nan, 0]),
    expect=lambda x: (np.array([1, 1]), np.array([0, 1, 0])),
)
case("y = Hardmax(x); y1 = Hardmax(x, axis=0)", x=TIES.astype(np.float32))
case("y = Hardmax(x)", x=(2, 3, 4), opset=11)

case("y, y1 = TopK(x, k=2)", x=(2, 5), opset=9)
for k in (0, 4):
    case("y, y1 = TopK(x, k)", x=(2, 4), k=[k])
for x in (SPECIAL, extremes("uint64"), extremes("int8")):
    case(
        "y, y1 = TopK(x, Shape(x), largest=0)",
        x=x,
        expect=lambda x: (np.sort(x), x.argsort(kind="stable")),
    )

case("y = NonZero(x)", x=noise(3, 2, 19, dtype="bool"))
case("y = NonZero(x)", x=SPECIAL)
case("y = NonZero(x)", x=np.zeros((2, 3), np.int64))
case("y = NonZero(x)", x=(2, 0))
case("y = Compress(x, c); y1 = Compress(x, c, axis=-1)", x=(2, 3), c=[True, False, True, True])
case("y = Compress(x, c, axis=0)", x=(3, 2), c=[False, False])

case("y, y1, y2, y3 = Unique(x); y4, y5, y6, y7 = Unique(x, sorted=0)", x=TIES.astype(np.int64))
case("y, y1, y2, y3 = Unique(x, axis=1)", x=noise(2, 9, 1, dtype="bool").astype(np.float32))
case("y, y1, y2, y3 = Unique(x)", x=(0,))
case("y = Unique(x)", x=f32(np.nan, 0, 1, np.nan, -0.0), expect=np.unique)

BOXES, SCORES = noise(2, 40, 4), noise(2, 3, 40).round(1)
case("y = NonMaxSuppression(b, s, [5], [0.2], [0.1])", b=BOXES, s=SCORES)
case(f"y = NonMaxSuppression(b, s, [{END}], [0.4], center_point_box=1)", b=abs(BOXES), s=SCORES)
case(
    "y = NonMaxSuppression(b, s, n, t); y1 = NonMaxSuppression(b, s)",
    b=BOXES,
    s=SCORES,
    n=[9],
    t=f32(0),
)
case("y = NonMaxSuppression(b, s, [5])", b=(1, 0, 4), s=(1, 2, 0))
