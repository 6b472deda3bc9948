"""Convolutions, and the windows that they share with pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait import ops
from plait.frontends.common.movement import zeros
from plait.frontends.onnx.operators.layers import along_channels
from plait.frontends.onnx.operators.registry import NotYetKnown, integers, lowers, passes_on, sizes
from plait.ir import I64, Dim, Poly, Value, dims
from plait.ops import Builder, Sweep
from plait.ops.indexing import ScatterElements
from plait.ops.window import ConvTranspose, filters_by_output

Attribute = Sequence[int] | None
_AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def window_of(
    b: Builder,
    x: Value,
    kernel_shape: Sequence[int],
    *,
    strides: Attribute = None,
    dilations: Attribute = None,
    pads: Attribute = None,
    auto_pad: str = "NOTSET",
) -> tuple[Sweep, ...]:
    rank = len(kernel_shape)
    b.need.that(x.rank == rank + 2 > 2, f"a window of {rank} axes does not fit {x.type}")
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    counts_fit = len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    b.need.that(counts_fit, f"the strides, dilations or pads do not have {rank} axes")
    b.need.that(min(strides) > 0, f"the strides must be positive, found {list(strides)}")
    window = tuple(map(Sweep, kernel_shape, strides, dilations, pads[:rank], pads[rank:]))
    if auto_pad in ("NOTSET", ""):
        return window
    b.need.that(auto_pad in _AUTO_PADS, f"unknown auto_pad {auto_pad!r}")
    return tuple(_auto_padded(s, n, auto_pad) for s, n in zip(window, x.shape[2:], strict=True))


def _auto_padded(sweep: Sweep, extent: Dim, auto_pad: str) -> Sweep:
    reach = sweep.reach(dims.ceil_div(extent, sweep.stride))
    total = 0 if auto_pad == "VALID" else reach - extent
    if sweep.span < sweep.stride:  # Only then can the last window end inside the input.
        total = dims.maximum(total, 0)
    before = (total + (auto_pad == "SAME_LOWER")) // 2
    return replace(sweep, before=before, after=total - before)


@passes_on(window_of)
def convolution(
    b: Builder,
    x: Value,
    filters: Value,
    *,
    kernel_shape: Attribute = None,
    group: int = 1,
    **attributes: Any,
) -> ops.Conv:
    if not kernel_shape and any(isinstance(size, Poly) for size in filters.shape[2:]):
        raise NotYetKnown(filters, "shape")
    kernel_shape = kernel_shape or dims.known(filters.shape[2:])
    return ops.Conv(window_of(b, x, kernel_shape, **attributes), group)


@lowers("Conv")
@passes_on(convolution)
def conv(
    b: Builder, x: Value, filters: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    y = b.apply(convolution(b, x, filters, **attributes), x, filters)
    return y + along_channels(b, bias, y) if bias else y


@lowers("ConvTranspose")
@passes_on(convolution)
def conv_transpose(
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    pads: Attribute = None,
    output_padding: Attribute = None,
    output_shape: Attribute = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    **attributes: Any,
) -> Value:
    """An `output_shape` that leaves odd padding splits it as opset 11 says, in every opset."""
    declared = convolution(b, x, filters, pads=pads, **attributes).window
    b.need.that(auto_pad in _AUTO_PADS, f"unknown auto_pad {auto_pad!r}")
    rank = len(declared)
    extras, wanted = output_padding or [0] * rank, (output_shape or [])[-rank:]
    counts_fit = len(extras) == rank and len(wanted) in (0, rank)
    b.need.that(counts_fit, f"the output_padding or output_shape does not have {rank} axes")
    b.need.that(min(*extras, *pads or [0]) >= 0, "the pads and output_padding must not be negative")
    window = []
    for i, (sweep, extent) in enumerate(zip(declared, x.shape[2:], strict=True)):
        before, after = (0, 0) if auto_pad == "VALID" else (sweep.before, sweep.after)
        if wanted or auto_pad.startswith("SAME"):
            total = (
                sweep.reach(extent) + extras[i] - (wanted[i] if wanted else extent * sweep.stride)
            )
            # A result that is longer than the windows reach grows at its end.
            before = (dims.maximum(total, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = total - before
        window.append(replace(sweep, before=before, after=after - extras[i]))
    y = b.apply(ConvTranspose(tuple(window), group), x, filters_by_output(b, filters, group))
    return y + along_channels(b, bias, y) if bias else y


@lowers("Col2Im")
@passes_on(window_of)
def col2im(
    b: Builder, x: Value, image_shape: Value, block_shape: Value, **attributes: Any
) -> Value:
    b.need.that(x.rank == 3, f"expected an input of rank 3, found {x.type}")
    space, block = sizes(b, image_shape), integers(b, block_shape)
    b.need.that(min(block, default=0) > 0, f"expected a block of positive sizes, found {block}")
    batch, channels, rank = x.shape[0], x.shape[1] // math.prod(block), len(block)
    blank = zeros(b, x, batch, channels, *space)
    window = window_of(b, blank, block, **attributes)
    counts = ops.Conv(window).output_space(b.need, blank.type)
    b.need.equal(dims.product(counts), x.shape[2], "expected {} blocks, found {}")
    padded = [s.before + n + s.after for s, n in zip(window, space, strict=True)]
    places = flat_places(b, window, counts, padded)
    columns = b.reshape(x, (batch, channels, places.type.size))
    places = b.apply(ops.Expand(columns.shape), b.reshape(places, columns.shape[-1:]))
    blank = zeros(b, x, batch, channels, dims.product(padded))
    add = ScatterElements(axis=2, combine=ops.Max() if x.dtype.kind == "b" else ops.Add())
    y = b.reshape(b.apply(add, blank, places, columns), (batch, channels, *padded))
    for i in range(rank):
        y = b.apply(ops.Slice(2 + i, window[i].before, space[i]), y)
    return y


def tap_places(b: Builder, window: Sequence[Sweep], counts: Sequence[Dim]) -> list[Value]:
    """For each axis, where the taps lie in the padded input. They broadcast to [*taps, *counts]."""

    def steps(count: Dim, step: int, axis: int) -> Value:
        shape = (count if i == axis else 1 for i in range(2 * len(window)))
        return b.reshape(b.apply(ops.Iota(count)) * step, shape)

    return [
        steps(sweep.size, sweep.dilation, i) + steps(count, sweep.stride, len(window) + i)
        for i, (sweep, count) in enumerate(zip(window, counts, strict=True))
    ]


def flat_places(
    b: Builder, window: Sequence[Sweep], counts: Sequence[Dim], padded: Sequence[Dim]
) -> Value:
    """[*taps, *counts]: the taps' row-major positions in a padded input of these sizes."""
    places = b.constant(0, I64)
    for extent, along in zip(padded, tap_places(b, window, counts), strict=True):
        places = places * b.extents(extent) + along
    return places
