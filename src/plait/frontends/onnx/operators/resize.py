"""Resize, and Upsample before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from plait import ops
from plait.frontends.onnx.operators import registry
from plait.frontends.onnx.operators.operands import one_of
from plait.frontends.onnx.operators.registry import axes_of, lowers
from plait.frontends.onnx.operators.unschemed import lowers_unschemed
from plait.ir import F32, I64, Dim, Value, dims
from plait.ops import Builder
from plait.ops.resize import ALIGNMENTS, RADII, ROUNDINGS, Resize, as_real, working_type

_EITHER = "expected either scales or sizes"
_POLICIES = ("stretch", "not_larger", "not_smaller")


@lowers("Upsample")
@lowers_unschemed("Upsample", since=10)
@lowers("Resize")
def upsample(
    b: Builder, x: Value, scales: Value | Sequence[float], *, mode: str = "nearest"
) -> Value:
    return resize(
        b,
        x,
        None,
        scales if isinstance(scales, Value) else b.constant(scales, F32),
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil_if_shrinking",  # The specification is silent. ONNX Runtime does this.
    )


@lowers("Resize", since=11)
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
) -> Value:
    """Sizes and coordinates are rounded in float32. Interpolated integers round to the nearest.
    As in ONNX Runtime, the size that `scales` gives does not depend on `roi`.
    """
    op = Resize(
        axes_of(b, axes or range(x.rank), x.rank),
        (),
        one_of(b, "mode", mode, RADII),
        one_of(b, "coordinate_transformation_mode", coordinate_transformation_mode, ALIGNMENTS),
        one_of(b, "nearest_mode", nearest_mode, ROUNDINGS),
        bool(antialias),
        bool(exclude_outside),
        cubic_coeff_a,
        extrapolation_value,
    )
    b.need.kind("biuf" if mode == "nearest" else "iuf", x.type)
    old = [x.shape[axis] for axis in op.axes]
    if sizes and sizes.type.size != 0:
        b.need.that(not scales or scales.type.size == 0 or scales.data is None, _EITHER)
        policy = one_of(b, "keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES)
        wanted = registry.sizes(b, _vector(b, sizes, len(old), "sizes"))
        new, factors = _to_sizes(b, old, wanted, policy)
    else:
        b.need.that(scales is not None, _EITHER)
        assert scales
        new, factors = _by_scales(b, old, _elements(b, scales, len(old), "scales"))
    ends: list[Value] = []
    if op.alignment == "tf_crop_and_resize":
        b.need.that(roi is not None, "tf_crop_and_resize needs a roi")
        assert roi
        ends = _elements(b, roi, 2 * len(old), "ends in roi")

    def is_idle(i: int) -> bool:
        whole = [end.scalar for end in ends[i :: len(old)]] in ([], [0, 1])
        shifted = op.alignment == "tf_half_pixel_for_nn" and op.axes[i] > 1
        return whole and not shifted and new[i] == old[i] and factors[i].scalar == 1

    def joined(parts: Sequence[Value]) -> Value:
        return b.cast(b.apply(ops.Concat(0), *parts), working_type(x.dtype))

    busy = sorted((i for i in range(len(old)) if not is_idle(i)), key=op.axes.__getitem__)
    if not busy:
        return x
    crop = [joined([ends[side + i] for side in (0, len(old)) for i in busy])] if ends else []
    op = replace(op, axes=tuple(op.axes[i] for i in busy), sizes=tuple(new[i] for i in busy))
    return b.apply(op, x, joined([factors[i] for i in busy]), *crop)


def _vector(b: Builder, given: Value, count: int, what: str) -> Value:
    b.need.equal(count, given.type.size, f"expected {{}} {what}, found {{}}")
    return b.reshape(given, (count,))


def _elements(b: Builder, given: Value, count: int, what: str) -> list[Value]:
    vector = b.cast(_vector(b, given, count, what), F32)
    return [b.apply(ops.Slice(0, i, 1), vector) for i in range(count)]


def _to_sizes(
    b: Builder, old: Sequence[Dim], new: list[Dim], policy: str
) -> tuple[list[Dim], list[Value]]:
    def ratio(n: Dim, d: Dim) -> Value:
        if n == d:
            return b.constant([1], F32)
        return b.reshape(as_real(b, n, F32) / as_real(b, d, F32), (1,))

    factors = list(map(ratio, new, old))
    if policy == "stretch":
        return new, factors
    shared = reduce(b.minimum if policy == "not_larger" else b.maximum, factors)
    kept = [dims.call(_fitted, n, int(policy == "not_larger"), *new, *old) for n in old]
    return [dims.maximum(n, 0) for n in kept], [shared] * len(old)


def _fitted(size: int, within: int, *sizes: int) -> int:
    """`size` times the least or greatest ratio of the first half of `sizes` to the second."""
    new, old = np.array(sizes, F32).reshape(2, -1)
    ratios = new / np.maximum(old, 1)
    return math.floor(float(np.float32(size) * (ratios.min() if within else ratios.max())) + 0.5)


def _by_scales(
    b: Builder, old: Sequence[Dim], factors: list[Value]
) -> tuple[list[Dim], list[Value]]:
    if any(factor.scalar is None for factor in factors):
        scales = b.apply(ops.Concat(0), *factors)
        exact = b.cast(b.extents(old), F32) * scales
        # A scale that is not positive gives a size that is refused, and so does a huge one.
        exact = b.where(scales > 0, b.minimum(exact, 2.0**62), -1)
        return b.read_sizes(b.cast(b.apply(ops.Floor(), exact), I64)), factors
    new = []
    for size, factor in zip(old, factors, strict=True):
        scale = factor.scalar
        assert scale is not None
        b.need.that(0 < scale < 2**63, f"a scale must be positive and finite, found {scale}")
        numerator, denominator = float(scale).as_integer_ratio()
        # The usual scales are exact, and keep the size a formula that other sizes can equal.
        if denominator == 1 or numerator * denominator <= 256:
            new.append(size * numerator // denominator)
        else:
            new.append(dims.maximum(dims.call(_scaled, size, numerator, denominator), 0))
    return new, factors


def _scaled(size: int, numerator: int, denominator: int) -> int:
    return int(np.float32(size) * np.float32(numerator / denominator))
