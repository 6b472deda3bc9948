"""Rewrites the last section of docs/tflite.md from the importer's registry."""

from __future__ import annotations

import textwrap
from pathlib import Path

from plait.frontends.tflite.registry import LOWERINGS
from plait.frontends.tflite.schema import OPERATORS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "tflite.md"
MARK = "<!-- Generated from here on: run `python scripts/list_tflite_operators.py`. -->\n"

NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}


def having(*forms: str) -> set[str]:
    return {name for name, lowerings in LOWERINGS.items() if lowerings.keys() & set(forms)}


def render() -> str:
    plain, quantised = having("plain", "stored"), having("quantised", "stored")
    missing = set(OPERATORS.values()) - set(LOWERINGS) - NOT_OPERATORS
    stablehlo = {name for name in missing if name.startswith("STABLEHLO_")}
    groups = {
        "On floats, integers and quantised tensors": plain & quantised,
        "Not on quantised tensors": plain - quantised,
        "Only on quantised tensors": quantised - plain,
        "Also with quantised weights under float activations": having("hybrid"),
        "On complex numbers": having("complex"),
        "Not supported, like the other STABLEHLO operators": missing - stablehlo,
    }
    paragraphs = (
        textwrap.fill(f"**{title}:** {', '.join(sorted(names))}", 100)
        for title, names in groups.items()
    )
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return written + MARK + "".join(f"\n{paragraph}\n" for paragraph in paragraphs)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
