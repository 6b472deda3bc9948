"""Operators that trade blocks of pixels for channels, which have no body before opset 28."""

from __future__ import annotations

from plait.frontends.onnx.operators.operands import one_of, quotient, shaped
from plait.frontends.onnx.operators.registry import lowers
from plait.ir import Shape, Value
from plait.ops import Builder


@lowers("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_shape(b, x, blocksize, mode)
    depth, block = quotient(b, channels, blocksize**2, "pixels of a block"), (blocksize,) * 2
    if mode == "DCR":
        y = b.transpose(b.reshape(x, (batch, *block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = b.transpose(b.reshape(x, (batch, depth, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(y, (batch, depth, height * blocksize, width * blocksize))


@lowers("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, *space = _image_shape(b, x, blocksize, mode)
    height, width = (quotient(b, size, blocksize, "equal parts") for size in space)
    y = b.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    y = b.transpose(y, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(y, (batch, channels * blocksize**2, height, width))


def _image_shape(b: Builder, x: Value, blocksize: int, mode: str) -> Shape:
    b.need.that(blocksize > 0, f"the block size must be positive, found {blocksize}")
    one_of(b, "mode", mode, ("DCR", "CRD"))
    return shaped(b, "an input", x, None, None, None, None).shape
