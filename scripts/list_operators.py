"""Writes docs/operators.md from the importer's registry."""

from __future__ import annotations

from pathlib import Path

import onnx

from plait.formats.onnx.catalogue import OLDEST_OPSET
from plait.formats.onnx.operators import find_lowering, operator_names

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"

INTRODUCTION = """\
# ONNX operators

<!-- Generated: run `python scripts/list_operators.py` after a change to the importer. -->

Plait imports the {count} operators below, in opsets from {oldest} to the newest that the
installed `onnx` package knows. Any other operator, attribute or element type is an
`UnsupportedError` at load.

The element types are bool, integers of 8 to 64 bits (signed or not), float16, float32 and float64.
Every operator runs on the `reference` backend. `plait.load` warns of each node that the backends
you named leave to it, or refuses the model under `strict=True`.

In the table, *from shapes* marks an input that must be computed from constants and the shapes of
tensors, not from their data.

| Operator | Attributes | Limits and notes |
|---|---|---|
"""

_CONSTANT_AXES = "Constant axes."
NOTES = {
    "AveragePool": "As in ONNX Runtime, `count_include_pad` does not count what `ceil_mode` adds.",
    "BatchNormalization": "Inference mode, with `spatial=1`.",
    "Cast": "A float that the integer type cannot hold gives an unspecified number.",
    "ConstantOfShape": "Shape from shapes.",
    "Conv": "Filters of a fixed size.",
    "Div": "Integer data divided by zero gives zero. A size divided by zero is an error.",
    "Dropout": "Inference mode.",
    "Expand": "Shape from shapes.",
    "Gather": "An index out of range is an error.",
    "GatherND": "An index out of range is an error. The last size of the indices is fixed.",
    "Gemm": "On integers, `alpha` and `beta` are 1.",
    "MaxPool": "No `Indices` output. A NaN in the window gives NaN.",
    "Pad": "The mode `constant`. Pads from shapes; constant axes.",
    "Pow": "Powers of integers are computed in float64.",
    "Range": "A constant step. Integer ends from shapes; constant ends for floats.",
    "Reshape": "Shape from shapes.",
    "Slice": "Starts and ends from shapes; constant axes and steps.",
    "Split": "Sizes from shapes.",
    "Squeeze": "Constant axes. Without axes, a symbolic size must not turn out to be 1.",
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _CONSTANT_AXES),
    "Unsqueeze": _CONSTANT_AXES,
}


def attributes(name: str) -> list[str]:
    """The attributes that ONNX defines and the importer takes, in any opset."""
    found: set[str] = set()
    for opset in range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(name, opset) and (lowering := find_lowering(name, opset)):
            found |= lowering.parameters & onnx.defs.get_schema(name, opset).attributes.keys()
    return sorted(found)


def render() -> str:
    def row(name: str) -> str:
        listed = ", ".join(f"`{attribute}`" for attribute in attributes(name))
        return f"| {name} | {listed} | {NOTES.get(name, '')} |\n"

    names = operator_names()
    return INTRODUCTION.format(count=len(names), oldest=OLDEST_OPSET) + "".join(map(row, names))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
