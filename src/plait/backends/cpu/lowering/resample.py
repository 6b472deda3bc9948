"""Lowers resampling. The result keeps its input's layout, so channels stay last."""

from __future__ import annotations

from plait.backends.cpu.kernels.resample import resample_pixels, resample_planes
from plait.backends.cpu.lowering.conv_layout import channels_last
from plait.backends.cpu.lowering.rules import lowers, native_types
from plait.backends.cpu.lowering.shape_fixer import Site
from plait.backends.tensor import Tensor
from plait.ir import F32
from plait.ops.resize import Resample


@lowers(Resample, refusal=native_types, takes_epilogue=True)
def resample(site: Site, op: Resample, x: Tensor, *tables: Tensor) -> Tensor:
    order = channels_last(x.rank) if x.order[-1] == 1 else x.order
    result = site.result(order)
    images = [t.transposed(order) for t in (result.out, x, *result.operands)]
    planar = order[-1] in op.axes
    if (planar and x.dtype != F32) or x.rank == 1:
        # The scratch rows of the planar kernel hold float32, so these get a channel of their own.
        images, planar = [t.split(-1, t.shape[-1], 1) for t in images], False
    site.s.add(
        resample_planes if planar else resample_pixels,
        *images[:2],
        *tables,
        *images[2:],
        pointwise_from=2 + len(tables),
        target=site.s.suiting(*images),
        formula=result.formula,
        axes=tuple(map(order.index, op.axes)),
        weighted=len(tables) > len(op.axes),
    )
    return result.out
