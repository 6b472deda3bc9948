"""Plain tables. Names are the user's own, so nothing in them may act on a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose heading starts with `>` is aligned to the right."""
    cells = [[heading.lstrip(">") for heading in columns]]
    cells += ([printable(str(cell)) for cell in row] for row in rows)
    forms = [
        f"{'>' if heading.startswith('>') else '<'}{max(map(len, column))}"
        for heading, column in zip(columns, zip(*cells, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in cells)


def size(count: float | None) -> str:
    if count is None:
        return "?"
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"
