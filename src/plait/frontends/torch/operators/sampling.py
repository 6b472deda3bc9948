"""Upsampling, and sampling at the points of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch.fx.experimental.symbolic_shapes import statically_known_true

from plait import ops
from plait.frontends.torch.operators.operands import decline_if, is_float, working
from plait.frontends.torch.registry import AtenCall, Lowering, lowers
from plait.ir import F32, F64, I64, Dim, DType, Poly, Value, dims, elements
from plait.ops import Builder
from plait.ops.resize import Resample, as_real, counting
from plait.ops.sampling import sample_grid, taps_around

Scales = Sequence[float | None] | None


def _axes(c: AtenCall, x: Value, scales: Scales) -> list[tuple[int, Dim, Dim, float | None]]:
    """Each axis of space, with its old size, its new size and any scale that was given."""
    given = [*(scales or ()), *[None] * x.rank]
    axes = [(axis, x.shape[axis], c.shape[axis], given[axis - 2]) for axis in range(2, x.rank)]
    for _, old, new, scale in axes:
        # Some of PyTorch's kernels ignore the scale where a size is kept or doubled.
        may_ignore = isinstance(old, Poly) or new in (old, 2 * old)
        is_ratio = not scale or (scale == int(scale) and new == old * int(scale))
        decline_if(may_ignore and not is_ratio, "its scale is not the ratio of its sizes")
    return axes


def _ratio(b: Builder, old: Dim, new: Dim, dtype: DType) -> Value:
    return as_real(b, old, dtype) / as_real(b, new, dtype)


def _points(
    b: Builder, old: Dim, new: Dim, scale: float | None, offset: float, dtype: DType
) -> Value:
    """A column of coordinates, computed in `dtype`."""
    places = b.reshape(counting(b, new, dtype) + offset, (new, 1))
    return places * (1 / scale if scale else _ratio(b, old, new, dtype))


def nearest(offset: float, c: AtenCall, x: Value, size: object, scales: Scales) -> Value:
    """PyTorch's two kernels round differently, and so decide some ties differently."""
    b, tables, is_vectorised = c.b, [], _takes_vectorised_kernel(c, x)
    for _, old, new, scale in _axes(c, x, scales):
        # The other kernel fuses a multiplication and a subtraction, which doubles imitate.
        dtype = F64 if x.dtype == F64 else F32
        step = b.constant(1 / scale, dtype) if scale else _ratio(b, old, new, dtype)
        places = b.reshape(counting(b, new, F64) + offset, (new, 1))
        centres = b.cast(places * b.cast(step, F64) - offset, dtype)
        general = b.cast(b.maximum(centres, 0) + offset, F32)
        points = b.where(is_vectorised, _points(b, old, new, scale, offset, F32), general)
        tables.append(b.cast(points, I64))
    return b.apply(Resample(tuple(range(2, x.rank))), x, *tables)


def _takes_vectorised_kernel(c: AtenCall, x: Value) -> Value:
    """That is for over three channels that lie last, and for small images."""
    b, example = c.b, c.node.all_input_nodes[0].meta["val"]
    is_last = x.rank > 3 and statically_known_true(example.stride(1) == 1)
    many = b.extents(x.shape[1] if is_last else 0) > 3
    if x.rank != 4:
        return many
    return many | (b.extents(sum(c.shape[2:])) <= 128)


def interpolated(
    mode: str, c: AtenCall, x: Value, size: object, align_corners: bool, scales: Scales
) -> Value:
    decline_if(not is_float(x), "PyTorch interpolates integers in fixed point")
    b, x = c.b, working(c, x)
    taps = []
    for _, old, new, scale in _axes(c, x, None if align_corners else scales):
        if align_corners:
            step = _ratio(b, old - 1, dims.maximum(new - 1, 1), x.dtype)
            points = b.reshape(counting(b, new, x.dtype), (new, 1)) * step
        else:
            points = _points(b, old, new, scale, 0.5, x.dtype) - 0.5
        taps.append(taps_around(b, points, mode))
    # Taps multiply across the axes of one pass, so only short filters share one.
    together = 2 if mode == "linear" else 1
    for stop in range(len(taps), 0, -together):
        start = max(stop - together, 0)
        places, weights = zip(*taps[start:stop], strict=True)
        indices = (b.cast(each, I64) for each in places)
        x = b.apply(Resample(tuple(range(2 + start, 2 + stop))), x, *indices, *weights)
    return c.operand(x)


def _with_scales_apart(lowering: Lowering, leading: int, c: AtenCall, *arguments: object) -> object:
    return lowering(c, *arguments[:leading], arguments[leading:])


def _register(name: str, lowering: Lowering, leading: int) -> None:
    """One overload has a list of scales after its `leading` arguments, and one has each apart."""
    lowers(f"{name}.vec")(lowering)
    lowers(f"{name}.default")(partial(_with_scales_apart, lowering, leading))


@lowers("grid_sampler_2d.default", "grid_sampler_3d.default")
def grid_sampler(
    c: AtenCall, x: Value, grid: Value, interpolation: int, padding: int, align_corners: bool
) -> Value:
    mode = ("linear", "nearest", "cubic")[interpolation]
    border = ("zeros", "border", "reflection")[padding]
    rounds_mirrored = (mode, border) == ("nearest", "reflection") and not align_corners
    decline_if(rounds_mirrored, "PyTorch breaks its ties after reflecting")
    is_coarse = mode == "nearest" and elements.is_half(grid.dtype)
    decline_if(is_coarse, "PyTorch rounds its coordinates to 16 bits")
    b = c.b
    if x.rank == 4 and (mode == "cubic" or (mode, border) == ("linear", "zeros")):
        # These kernels give NaN at a point that is not finite.
        spoiler = b.transpose(b.apply(ops.ReduceSum((3,)), grid - grid), (0, 3, 1, 2))
        return sample_grid(b, x, grid, mode, border, align_corners) + spoiler
    if border != "zeros":  # PyTorch's documentation reads NaN as -1.
        grid = b.where(b.apply(ops.IsNaN(), grid), -1, grid)
    return sample_grid(b, x, grid, mode, border, align_corners)


for _rank in (1, 2, 3):
    _register(f"upsample_nearest{_rank}d", partial(nearest, 0), 2)
    _register(f"_upsample_nearest_exact{_rank}d", partial(nearest, 0.5), 2)
for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    _register(f"upsample_{_name}", partial(interpolated, "linear"), 3)
_register("upsample_bicubic2d", partial(interpolated, "cubic"), 3)
