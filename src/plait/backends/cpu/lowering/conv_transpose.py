"""Lowers transposed convolution, as ordinary convolutions that multiply no inserted zeros.

The results whose positions are equal modulo the stride form a phase. All of a phase meets the same
few taps, so it is a convolution of stride one, written through strides.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from plait import ops
from plait.backends.cpu.formula import Formula
from plait.backends.cpu.kernels.conv_transpose import mend_transposed
from plait.backends.cpu.lowering.conv_layout import channels_last, is_depthwise
from plait.backends.cpu.lowering.matmul_conv import conv, readable_by_conv, slide
from plait.backends.cpu.lowering.rules import float32_only, lowers
from plait.backends.cpu.lowering.schedule import Schedule
from plait.backends.cpu.lowering.shape_fixer import Result, Site
from plait.backends.tensor import Tensor, coalesce
from plait.ir import F32, Node, dims
from plait.ops import Sweep
from plait.ops.window import ConvTranspose

# Each phase is a step, which takes time to compile.
_MOST_PHASES = 4096


def _refusal(node: Node) -> str | None:
    assert isinstance(node.op, ConvTranspose)
    if math.prod(sweep.stride for sweep in node.op.window) > _MOST_PHASES:
        return f"its strides multiply to more than {_MOST_PHASES}"
    return float32_only(node)


@lowers(ConvTranspose, refusal=_refusal, takes_epilogue=True)
def conv_transpose(site: Site, op: ConvTranspose, x: Tensor, filters: Tensor) -> Tensor:
    s, result = site.s, site.result(channels_last(x.rank))
    depthwise = is_depthwise(op, filters.shape)
    narrow = dims.typical(filters.shape[0] // op.groups) <= s.target.lanes // 2
    if narrow and not depthwise and all(map(_phases_are_alike, op.window)):
        _phases_as_channels(s, result, op, x, filters)
    else:
        frame = ops.Conv(tuple(map(_frame, op.window)))
        padded = readable_by_conv(s, frame, s.with_innermost(x, 1) if depthwise else x)
        for phases in itertools.product(*(range(sweep.stride) for sweep in op.window)):
            _one_phase(s, result, op, phases, padded, filters, depthwise)
    if (weights := filters.array()) is None or not np.isfinite(weights).all():
        _mend(s, result, op, x, filters)
    return result.out


def _mend(s: Schedule, result: Result, op: ConvTranspose, x: Tensor, filters: Tensor) -> None:
    """A step that only reads the filters, if they are finite."""
    by_memory = filters.transposed([0, *(axis for axis in filters.order if axis != 0)])
    (flat,) = coalesce([by_memory], 1, x.rank)
    tensors = result.out, x, filters, *result.operands
    out, x, filters, *operands = (t.transposed(channels_last(x.rank)) for t in tensors)
    s.add(mend_transposed, out, x, filters, flat, *operands, formula=result.formula, op=op)


def _frame(sweep: Sweep) -> Sweep:
    """The zeros that the input needs around it, if every phase is to read all its taps."""
    cuts = sweep.before, sweep.after
    before, after = (dims.maximum((sweep.span - 1 - cut) // sweep.stride, 0) for cut in cuts)
    return Sweep(1, before=before, after=after)


def _one_phase(
    s: Schedule,
    result: Result,
    op: ConvTranspose,
    phases: tuple[int, ...],
    padded: Tensor,
    filters: Tensor,
    depthwise: bool,
) -> None:
    tensors, window = result.tensors, []
    for axis, (sweep, phase) in enumerate(zip(op.window, phases, strict=True), start=2):
        stride, dilation = sweep.stride, sweep.dilation
        first = (phase - sweep.before) % stride
        count = dims.ceil_div(result.out.shape[axis] - first, stride)
        tensors = [t.sliced(axis, first, count, stride) for t in tensors]
        taps = [tap for tap in range(sweep.size) if tap * dilation % stride == phase]
        if taps:
            # Later taps come from earlier inputs, so the filters are read backwards.
            shared = math.gcd(stride, dilation)
            window.append(own := Sweep(len(taps), dilation=dilation // shared))
            filters = filters.sliced(axis, taps[-1], len(taps), -stride // shared)
            start = (first + sweep.before - taps[-1] * dilation) // stride + _frame(sweep).before
            padded = padded.sliced(axis, start, own.reach(count))
    out, *operands = tensors
    if 0 in out.shape:
        return
    part, plain = Result(out, operands, result.formula), ops.Conv(tuple(window), op.groups)
    if len(window) < len(op.window):  # No tap falls on this phase.
        s.map(out, [s.constant(np.zeros((), F32)), *operands], result.formula)
    elif depthwise:
        slide(s, part, plain, padded, filters)
    else:
        conv(s, part, plain, padded, filters)


def _phases_are_alike(sweep: Sweep) -> bool:
    inside = dims.at_most(0, sweep.before) and dims.at_most(0, sweep.after)
    return bool(inside) and sweep.dilation == 1 and sweep.size % sweep.stride == 0


def _phases_as_channels(
    s: Schedule, result: Result, op: ConvTranspose, x: Tensor, filters: Tensor
) -> None:
    """One convolution for all phases, which fills the vectors that few channels would not."""
    rank, (batch, outputs, *_) = x.rank, result.out.shape
    strides = [sweep.stride for sweep in op.window]
    taps = [sweep.size // sweep.stride for sweep in op.window]
    plain = ops.Conv(tuple(Sweep(n, before=n - 1, after=n - 1) for n in taps), op.groups)
    space = [sweep.positions(n) for sweep, n in zip(plain.window, x.shape[2:], strict=True)]
    channels, inputs = outputs * math.prod(strides), filters.shape[1]

    # The filters become [outputs, *phases, inputs, *taps], with the taps backwards.
    for axis, n, stride in reversed(list(zip(range(2, rank), taps, strides, strict=True))):
        filters = filters.split(axis, n, stride).sliced(axis, n - 1, n, -1)
    filters = filters.transposed([0, *range(3, filters.rank, 2), 1, *range(2, filters.rank, 2)])
    filters = s.reshaped(filters, (channels, inputs, *taps))
    stacked = s.new(F32, (batch, channels, *space), channels_last(rank))
    conv(s, Result(stacked, (), Formula()), plain, readable_by_conv(s, plain, x), filters)

    pairs = (axis for i in range(len(space)) for axis in (rank + i, 2 + i))
    woven = stacked.split(1, outputs, *strides).transposed([0, 1, *pairs])
    sizes = (n * stride for n, stride in zip(space, strides, strict=True))
    whole = s.reshaped(woven, (batch, outputs, *sizes))
    for axis, sweep in enumerate(op.window, start=2):
        whole = whole.sliced(axis, sweep.before, result.out.shape[axis])
    s.map(result.out, [whole, *result.operands], result.formula)
