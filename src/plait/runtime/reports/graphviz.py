"""An explanation as a Graphviz graph: a box for each cluster, coloured by its backend."""

from __future__ import annotations

from itertools import cycle
from typing import Any

from plait.runtime.reports import text
from plait.support import text_tables

_COLOURS = "lightblue", "palegreen", "khaki", "lightpink", "plum", "lightgrey"


def graphviz(report: dict[str, Any]) -> str:
    clusters = report["clusters"]
    backends = dict.fromkeys(cluster["backend"] for cluster in clusters)
    colours = dict(zip(backends, cycle(_COLOURS), strict=False))
    lines = ["digraph plan {", "  node [shape=box, style=filled];"]
    for cluster in clusters:
        name, backend = cluster["name"], cluster["backend"]
        label = _label(
            f"{name}: {backend}, {cluster['share']:.1%} of the arithmetic",
            text.some(cluster["nodes"]),
            *(each["reason"] for each in cluster["reasons"]),
        )
        lines.append(f'  "{name}" [label={label}, fillcolor={colours[backend]}];')
        lines += (f'  "{earlier}" -> "{name}";' for earlier in cluster["after"])
        # The clusters of region 1 of the loop 3 are 3.1.1, 3.1.2 and so on.
        if "." in name and not cluster["after"]:
            lines.append(f'  "{name.rsplit(".", 2)[0]}" -> "{name}" [style=dashed];')
    if transfers := report["transfers"]:
        label = _label(*(f"{t['from']} to {t['to']}: {t['tensor']}" for t in transfers))
        lines.append(f"  transfers [label={label}, shape=note, fillcolor=white];")
    return "\n".join([*lines, "}"])


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and HTML's entities even within quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    escaped = "".join(f"{text_tables.printable(line).translate(escapes)}\\l" for line in lines)
    return f'"{escaped}"'
