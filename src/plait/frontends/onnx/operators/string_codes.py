"""Operators that only move or compare strings run on their numbers in a sorted vocabulary.

So one lowering serves numbers and strings. The empty string is number 0, which makes it what
operators pad with, and what `NonZero` skips.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from plait import ops
from plait.frontends.onnx.operators.host_calls import STRING, array_of, call, need_strings
from plait.ir import BOX, I64, Array, Shape, TensorType, Value
from plait.ops import Builder
from plait.ops.host import HostCall
from plait.support.errors import UnsupportedError

_MOVE_THE_FIRST = """
    Compress DepthToSpace Expand Flatten Gather GatherElements GatherND GridSample Reshape Resize
    ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unique Unsqueeze Upsample
    ai.onnx.ml.ArrayFeatureExtractor
"""
_MEASURE_THE_FIRST = ("NonZero", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")
# The inputs that hold strings. All others hold numbers.
_DATA = {
    **dict.fromkeys([*_MOVE_THE_FIRST.split(), *_MEASURE_THE_FIRST], slice(1)),
    **dict.fromkeys(["Pad", "Scatter", "ScatterElements", "ScatterND"], slice(0, 3, 2)),
    **dict.fromkeys(["Concat", "Equal"], slice(None)),
    "OneHot": slice(2, 3),
    "TensorScatter": slice(2),
    "Where": slice(1, 3),
}


def on_codes(
    b: Builder,
    name: str,
    lower: Callable[[Sequence[Value | None]], Sequence[Value]],
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
) -> list[Value]:
    """The results of the operator `name`, whose lowering for numbers is `lower`."""
    places = [i for i in range(len(inputs))[_DATA.get(name, slice(0))] if inputs[i]]
    for place, x in enumerate(inputs):
        misplaced = x is not None and x.dtype == STRING and place not in places
        b.need.that(not misplaced, f"its input {place} cannot hold strings")
    strings = [x for place, x in enumerate(inputs) if x and place in places]
    need_strings(b, *strings)
    _refuse_arithmetic(name, attributes)

    vocabulary, *codes = encoded(b, strings)
    coded = dict(zip(places, codes, strict=True))
    results = list(lower([coded.get(place, x) for place, x in enumerate(inputs)]))
    count = 0 if name in ("Equal", *_MEASURE_THE_FIRST) else len(results) if name == "Split" else 1
    for position, y in enumerate(results[:count]):
        if y is codes[0] or (
            y.node and isinstance(y.op, ops.Reshape) and y.node.inputs[0] is codes[0]
        ):
            results[position] = _reshaped(b, strings[0], y.shape)  # Nothing need be numbered.
        else:
            results[position] = decoded(b, vocabulary, y)
    return results


def _refuse_arithmetic(name: str, attributes: Mapping[str, Any]) -> None:
    if (reduction := attributes.get("reduction", "none")) not in ("none", "min", "max"):
        raise UnsupportedError(f"strings have no reduction {reduction!r}")
    if name in ("GridSample", "Resize", "Upsample"):
        mode = attributes.get("mode", "linear" if name == "GridSample" else "nearest")
        if mode != "nearest" or attributes.get("extrapolation_value"):
            raise UnsupportedError("strings cannot be interpolated or extrapolated")
    if name.startswith("Random") and "dtype" not in attributes:
        raise UnsupportedError("strings cannot be drawn at random")


def encoded(b: Builder, strings: Sequence[Value]) -> Sequence[Value]:
    """The vocabulary, and each tensor's codes. Those that were just decoded keep theirs."""
    made = [x.node.inputs for x in strings if x.node and getattr(x.op, "label", "") == "decode"]
    if len(made) == len(strings) and len({vocabulary for vocabulary, _ in made}) == 1:
        vocabulary = made[0][0]
        if vocabulary.data is None:  # A table of labels is not sorted.
            return [vocabulary, *(codes for _, codes in made)]
    return b.host(_encoder(*(x.shape for x in strings)), *strings)


@lru_cache(64)
def _encoder(*shapes: Shape) -> HostCall:
    """The builder merges host ops only if they are the same object."""
    return HostCall(
        (BOX, *(TensorType(I64, each) for each in shapes)), label="encode", function=_encode
    )


def _encode(*tensors: Array) -> list[Array]:
    words = sorted({""}.union(*(x.flat for x in tensors)))
    code_of = {word: code for code, word in enumerate(words)}.__getitem__
    return [array_of(words, [-1]), *(array_of(map(code_of, x.flat), x.shape, I64) for x in tensors)]


def decoded(b: Builder, vocabulary: Value, codes: Value) -> Value:
    """`vocabulary[codes]`, for codes that are in range."""
    result = TensorType(STRING, codes.shape)
    return call(b, _decode, vocabulary, codes, result=result, is_fresh=True)


def _decode(vocabulary: Array, codes: Array) -> Array:
    return vocabulary.take(codes) if codes.ndim else np.array(vocabulary[codes.item()], STRING)


def _reshaped(b: Builder, x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    # One size follows from the others, which saves a step that would only compute it.
    sizes = [n if isinstance(n, int) else -1 for n in shape]
    target = b.extents(sizes if sizes.count(-1) < 2 and 0 not in sizes else shape)
    return call(b, _reshape, x, target, result=TensorType(STRING, shape))


def _reshape(x: Array, shape: Array) -> Array:
    return np.reshape(x, shape.tolist())
