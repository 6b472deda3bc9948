"""Phrases that both reports use, and their files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plait.support.errors import InputError
from plait.support.text_tables import printable


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shards(facts: Mapping[str, Any]) -> str:
    order = f"{facts['at_once']} at a time" if facts["at_once"] > 1 else "one after another"
    return f"{facts['shards']} of up to {facts['shard_size']} rows, {order}"


def batch(facts: Mapping[str, Any]) -> str:
    if facts["axes"] is None:
        return f"a batch is never split, since {printable(facts['reason'])}"
    axes = some([f"{name}[{axis}]" for name, axis in facts["axes"].items() if axis is not None])
    cut = f"\nthe above is one shard, of {shards(facts)}" if facts["shards"] > 1 else ""
    return f"the batch is {printable(axes)}: {printable(facts['reason'])}{cut}"


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None
