"""Resizing, sampling, and the norms of image models."""

import numpy as np

from tests.cases.table import case, f32
from tests.models import noise

IMAGE = (2, 3, 6, 10)


def resizes(inputs, *variants):
    return "; ".join(f"y{i} = Resize(x, {inputs}, {each})" for i, each in enumerate(variants))


def aligned(name):
    return f"coordinate_transformation_mode='{name}'"


# Halving and doubling put coordinates exactly on ties. 10 * 0.7 is 7 only in float32.
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
ties = (f"nearest_mode='{name}', {aligned('asymmetric')}" for name in ROUNDINGS)
case(resizes("None, [1.0, 1, 2, 0.7]", *ties), x=IMAGE)
for name in ("half_pixel", "half_pixel_symmetric", "align_corners"):
    case(resizes("None, [1.0, 1, 0.6, 1.75]", f"mode='linear', {aligned(name)}"), x=IMAGE)
case(
    resizes("None, None, s", f"mode='linear', {aligned('pytorch_half_pixel')}"),
    x=IMAGE,
    s=[2, 3, 1, 13],
)
case(
    resizes("None, s", "mode='cubic', cubic_coeff_a=-0.5, exclude_outside=1"),
    x=IMAGE,
    s=f32(1, 1, 1.5, 0.8),
)
case(
    resizes("None, None, [2, 3, 9, 3]", "mode='linear', antialias=1", "mode='cubic', antialias=1"),
    x=IMAGE,
)
policies = (f"axes=[3, 2], keep_aspect_ratio_policy='not_{side}'" for side in ("larger", "smaller"))
case(resizes("None, None, [7, 8]", *policies), x=IMAGE)
case(
    resizes(
        "r, None, [2, 3, 4, 7]",
        f"mode='linear', extrapolation_value=9.0, {aligned('tf_crop_and_resize')}",
    ),
    x=IMAGE,
    r=f32(0, 0, 0.1, -0.2, 1, 1, 0.8, 1.1),
)
case("y = Resize(x, None, None, Shape(z))", x=noise(2, 3, 5, dtype="uint8"), z=(2, 3, 8))
case("y = Resize(x, None, [1.0, 1, 2, 0.5, 1.5], mode='linear')", x=(1, 2, 3, 4, 2))
case(
    f"y = Resize(x, E, [1.0, 1, 1.5, 0.5], {aligned('tf_half_pixel_for_nn')})",
    x=IMAGE,
    E=f32(),
    opset=11,
)
case("y = Resize(x, [1.0, 1, 1.5, 0.7])", x=IMAGE, opset=10)
case("y = Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode='linear')", x=IMAGE, opset=7)
case("y = Upsample(x, s)", x=IMAGE, s=f32(1, 1, 2, 3), opset=9)
case(
    "y = Resize(x, None, [2.0], mode='linear')",
    x=np.uint8([0, 255, 250]),
    expect=lambda x: np.uint8([0, 64, 191, 254, 251, 250]),
)

for mode, padding, corners in (
    ("linear", "zeros", 0),
    ("linear", "reflection", 1),
    ("nearest", "border", 1),
    ("cubic", "reflection", 0),
):
    attributes = f"mode='{mode}', padding_mode='{padding}', align_corners={corners}"
    case(f"y = GridSample(x, g, {attributes})", x=(2, 3, 4, 5), g=(2, 3, 4, 2))
case("y = GridSample(x, g)", x=(2, 3, 2, 4, 3), g=noise(2, 2, 3, 2, 3) / 2)
case(
    "y = GridSample(x, g, mode='nearest', align_corners=1)",
    x=(1, 1, 5, 5),
    g=f32([[[-0.75, -0.25], [0.25, 0.75], [-1.25, 1.25]]]),
    opset=16,
)
case("y = AffineGrid(t, [1, 2, 3, 1])", t=(1, 2, 3))
case("y = AffineGrid(t, s, align_corners=1)", t=(2, 3, 4), s=[2, 1, 2, 3, 5])

REGIONS = f32([0, 0, 19, 11], [3, 2.5, 4, 9], [-6, -5, 7, 30], [5, 5, 5, 5])
for attributes, opset in (("sampling_ratio=0", 16), ("sampling_ratio=2", 10), ("mode='max'", 16)):
    case(
        f"y = RoiAlign(x, r, i, output_height=2, output_width=3, spatial_scale=0.5, {attributes})",
        x=IMAGE,
        r=REGIONS,
        i=[1, 0, 1, 0],
        opset=opset,
    )
case(
    "y = MaxRoiPool(x, r, pooled_shape=[2, 3], spatial_scale=0.5)",
    x=IMAGE,
    r=np.hstack([f32([1], [0], [1], [0]), REGIONS]),
)
case(
    "y = DeformConv(x, W, o, B, m, group=2, offset_group=2, pads=[1, 0, 0, 1], strides=[1, 2])",
    x=(2, 4, 4, 5),
    W=(6, 2, 2, 3),
    o=(2, 24, 4, 2),
    B=(6,),
    m=(2, 12, 4, 2),
)

case("y = InstanceNormalization(x, S, B, epsilon=0.1)", x=IMAGE, S=(3,), B=(3,))
case("y = GroupNormalization(x, S, B, num_groups=2)", x=(2, 6, 3, 5), S=(6,), B=(6,))
case(
    "y = GroupNormalization(x, S, B, num_groups=2, epsilon=0.0)",
    x=f32([[1], [3], [8], [4]]),
    S=f32(2, 3),
    B=f32(10, 20),
    opset=18,
    expect=lambda *_: f32([[8], [12], [23], [17]]),
)
case("y = LpNormalization(x); y1 = LpNormalization(x, p=1, axis=0)", x=f32([0, 0, 0], [0, -3, 4]))
case("y = LRN(x, size=3, alpha=0.5, beta=0.6, bias=2.0)", x=(2, 5, 3, 2))
case(
    "y = LRN(x, size=2, alpha=2.0, beta=1.0)",
    x=f32([1, 2, 3]),
    expect=lambda x: x / f32(1 + 1 + 4, 1 + 4 + 9, 1 + 9),
)
case("y = RoiAlign(x, r, i, output_width=2)", x=IMAGE, r=(0, 4), i=np.zeros(0, np.int64))

case("y = DepthToSpace(x, blocksize=2); y1 = SpaceToDepth(x, blocksize=2)", x=(2, 8, 4, 6), opset=9)
case(
    "y = DepthToSpace(x, blocksize=3, mode='CRD'); y1 = SpaceToDepth(x, blocksize=3, mode='CRD')",
    x=(1, 18, 3, 6),
    opset=28,
)
