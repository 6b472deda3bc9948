"""Plain tables. Names are the model's own, so nothing in them may act on a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from plait.errors import InputError


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose heading starts with `>` is aligned to the right."""
    cells = [[heading.lstrip(">") for heading in columns]]
    cells += ([printable(str(cell)) for cell in row] for row in rows)
    forms = [
        f"{'>' if heading.startswith('>') else '<'}{max(map(len, column))}"
        for heading, column in zip(columns, zip(*cells, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in cells)


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def size(count: float | None) -> str:
    if count is None:
        return "?"
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


def shards(facts: Mapping[str, Any]) -> str:
    order = f"{facts['at_once']} at a time" if facts["at_once"] > 1 else "one after another"
    return f"{facts['shards']} of up to {facts['shard_size']} rows, {order}"


def batch(facts: Mapping[str, Any]) -> str:
    if facts["axes"] is None:
        return f"a batch is never split, since {facts['reason']}"
    axes = some([f"{name}[{axis}]" for name, axis in facts["axes"].items() if axis is not None])
    cut = f"\nthe above is one shard, of {shards(facts)}" if facts["shards"] > 1 else ""
    return f"the batch is {axes}: {facts['reason']}{cut}"


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None
