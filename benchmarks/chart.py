"""Draws the README's chart from the first table that `benchmarks.table` has printed."""

from __future__ import annotations

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def speedups(markdown: str) -> dict[str, float]:
    lines = dropwhile(lambda line: not line.startswith("|"), markdown.splitlines())
    _, _, *rows = (line.strip("| ").split("|") for line in takewhile(str.strip, lines))
    return {row[0].strip(): float(row[-1].strip(" ×")) for row in rows}


def draw(ratios: dict[str, float]) -> Figure:
    """The last one is the mean."""
    figure = Figure(figsize=(7.5, 0.9 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#4c78a8"] * (len(ratios) - 1) + ["#1b3a5c"]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.2f×")
    axes.axvline(1, color="#e45756")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the faster of ONNX Runtime and OpenVINO")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the benchmark's output, or a page that holds it")
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    # The same table then gives the same small file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plait"})
    figure = draw(speedups(arguments.table.read_text("utf-8")))
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
