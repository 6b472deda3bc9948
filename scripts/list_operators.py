"""Writes docs/operators.md from the importer's registry and ONNX's schemas."""

from __future__ import annotations

import inspect
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from plait.formats.onnx import opaque
from plait.formats.onnx.catalogue import OLDEST_OPSET, full_name
from plait.formats.onnx.operators import find_lowering, operator_names

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"

TEMPLATE = """\
# ONNX operators

<!-- Generated: run `python scripts/list_operators.py` after a change to the importer. -->

Plait reads opsets from {oldest} to the newest that the installed `onnx` package knows, with
model-local functions, sequences, optionals and every element type. An older file loads if its
operators had not changed by opset {oldest}. The lists are for onnx {version}.

Unknown operators are one `UnsupportedError` at load, which lists them all. `plait.load` warns of
each node that runs on the reference backend or on `onnx.reference`, or refuses it under `strict`.

## Lowered to the IR

A rare form that a lowering does not cover goes to the operator's function body or to
`onnx.reference`. So does any operator on strings or complex numbers.

{lowered}

| Operator | Notes |
|---|---|
{notes}

Where the specification is silent:

- An index out of range is an `InputError`, unless the result is empty.
- An integer divided by zero is an error.
- A float that the integer type cannot hold is cast to an unspecified number.
- A NaN in a pool's window gives NaN.
- As in ONNX Runtime, `count_include_pad` does not count what `ceil_mode` adds.

A model that magnifies rounding cannot agree closely between any two runtimes. Dynamic quantisation
does, since one rounding that falls the other way changes every later layer. So does a phase taken
from an STFT: Plait's imaginary part of the first and last bins is exactly zero, where ONNX
Runtime's is noise. Kokoro's export turns that zero into -π and not π, and gives other audio.

## Expanded from their function bodies

{expanded}

## Run by `onnx.reference`

{opaque}

## Not supported

{missing}
"""


def note(name: str) -> str:
    """The first paragraph of the docstring of an operator's newest lowering."""
    function = find_lowering(name, sys.maxsize).function
    text = inspect.getdoc(function) if inspect.isfunction(function) else None
    return " ".join((text or "").split("\n\n")[0].split()).replace("|", "\\|")


def render() -> str:
    lowered = operator_names()
    others = defaultdict(set)
    for schema in onnx.defs.get_all_schemas():
        node = onnx.helper.make_node(schema.name, [], ["y"], domain=schema.domain)
        if (name := full_name(node)) in lowered:
            continue
        if schema.has_function or schema.has_context_dependent_function:
            others["expanded"].add(name)
        else:
            known = opaque.is_implemented(node, {"": 1, schema.domain: schema.since_version})
            others["opaque" if known else "missing"].add(name)

    def listed(names: set[str] | list[str]) -> str:
        return textwrap.fill(", ".join(sorted(names)), 100)

    return TEMPLATE.format(
        oldest=OLDEST_OPSET,
        version=".".join(onnx.__version__.split(".")[:2]),
        lowered=listed(lowered),
        notes="\n".join(f"| {name} | {note(name)} |" for name in lowered if note(name)),
        **{kind: listed(others[kind]) for kind in ("expanded", "opaque", "missing")},
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
