"""Operators that index, mask, extend and sum along axes."""

import numpy as np

from tests.cases.table import END, case, extremes, f32
from tests.models import noise

# Borders.
for mode in ("reflect", "edge", "wrap"):
    case(f"y = Pad(x, [0, 2, 1, 0, 1, 3], mode='{mode}')", x=(2, 3, 19))
    case(
        f"y = Pad(x, [7, 9], None, [0], mode='{mode}')",
        x=(3, 2),
        expect=lambda x, mode=mode: np.pad(x, [(7, 9), (0, 0)], mode),
    )
case("y = Pad(x, pads, mode='reflect')", x=(4, 6), pads=[-1, 2, 1, -2])
case("y = Tile(x, Shape(a)); y1 = Tile(x, Shape(b))", x=(2, 3, 5), a=(2, 1, 3), b=(1, 0, 1))
case("y = Tile(x, repeats)", x=noise(2, 3, dtype="bool"), repeats=[1, 4])

# Masks.
case(f"y = Trilu(x); y1 = Trilu(x, -1, upper=0); y2 = Trilu(x, {END // 2})", x=(2, 3, 19))
case("y = Trilu(x, k)", x=f32([np.nan, np.inf], [np.inf, np.nan]), k=1)
case("y = EyeLike(x); y1 = EyeLike(x, k=-1, dtype=INT64); y2 = EyeLike(x, k=9)", x=(3, 4))
case("y = OneHot(i, n, [-1.0, 5.0]); y1 = OneHot(i, n, [0, 1], axis=0)", i=[[0, -1], [3, -4]], n=3)
case("y = OneHot(i, depth, values, axis=1)", i=f32([0, 2]), depth=f32(3), values=f32(0.5, 2))

# Running totals.
case("y = CumSum(x, 0); y1 = CumSum(x, -1, exclusive=1, reverse=1)", x=(3, 19))
case("y = CumSum(x, axis, reverse=1)", x=noise(2, 5, 3, dtype="int32"), axis=1)
case("y = CumSum(x, 1, exclusive=1, reverse=1)", x=(2, 0))
case(
    "y = CumProd(x, 1); y1 = CumProd(x, 0, exclusive=1)",
    x=(2, 19),
    opset=26,
    expect=lambda x: (x.cumprod(1), np.stack([np.ones_like(x[0]), x[0]])),
)

# Gathers and scatters.
PICKS = np.array([[[0, -1], [2, 2]], [[-3, 1], [2, -1]]])
for axis in (0, 1, -1):
    case(f"y = GatherElements(x, i, axis={axis})", x=(3, 4, 5), i=PICKS)
    case(f"y = ScatterElements(x, i, u, axis={axis})", x=(3, 4, 5), i=PICKS, u=(2, 2, 2))
case("y = Scatter(x, i, u, axis=1)", x=(2, 3), i=np.array([[2], [0]], "int32"), u=(2, 1), opset=10)
for reduction in ("none", "add", "mul", "min", "max"):
    case(
        f"y = ScatterND(x, i, u, reduction='{reduction}'); "
        f"y1 = ScatterElements(x, i, Slice(u, [0], [1], [1]), reduction='{reduction}')",
        x=(3, 19),
        i=[[0], [2], [-1]],
        u=(3, 19),
    )
case("y = ScatterND(x, i, u)", x=(3, 4), i=[2, -1], u=())
case("y = ScatterND(x, i, u)", x=(3, 4), i=np.zeros((0, 1), np.int64), u=(0, 4))
case(
    "y = ScatterND(x, i, u, reduction='add'); y1 = ScatterND(x, i, u, reduction='mul')",
    x=[False, True, True],
    i=[[0], [1], [2]],
    u=[True, False, True],
)
case(
    "y = ScatterElements(x, i, u, reduction='mean')",
    x=extremes("int64")[[0, 3, 6]],
    i=[0, 2, 2],
    u=extremes("int64")[[1, 6, 5]],
    opset=29,
    expect=lambda x, i, u: np.array([-END - 1, 1, END - 1]),
)
case(
    "y = TensorScatter(x, u); y1 = TensorScatter(x, u, i)",
    x=(2, 3, 5, 4),
    u=(2, 3, 2, 4),
    i=[3, 1],
    opset=24,
)
case("y = TensorScatter(x, u, i, mode='circular', axis=1)", x=(2, 5), u=(2, 3), i=[4, 11], opset=24)
case("y = ReverseSequence(x, n)", x=(4, 3, 2), n=[4, 1, 2])
case("y = ReverseSequence(x, n, batch_axis=0, time_axis=1)", x=(2, 5), n=[3, 5])

# Einstein summation.
for equation, *shapes in [
    ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij, ...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
    ("bA,c", (2, 3), (4,)),
    ("iji->j", (3, 2, 3)),
    ("iii", (3, 3, 3)),
    ("ijx,jk,kl->li", (2, 3, 6), (3, 4), (4, 5)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("ij,jk->ik", (2, 0), (0, 4)),
    ("i,i,->", (5,), (5,), ()),
]:
    case(
        f"y = Einsum({', '.join('abc'[: len(shapes)])}, equation='{equation}')",
        expect=lambda *operands, equation=equation: np.einsum(equation, *operands),
        **dict(zip("abc", shapes, strict=False)),
    )
