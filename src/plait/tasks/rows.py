"""One line, record or image, on its way from the input to the output."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError

# In characters. Every step holds a text whole, and the output repeats it.
LONGEST_TEXT = 1 << 26
TOO_LONG = f"has more than {LONGEST_TEXT:,} characters: divide it"


@dataclass(frozen=True)
class Row:
    """`unit` and `number` place it in its file or list, unless it is a whole file."""

    path: str
    unit: str = ""
    number: int = 0
    text: str = ""
    text_pair: str = ""
    index: int = 0  # Among the rows of all the inputs.
    tokens: int = 0
    is_cut: bool = False
    error: str | None = None
    is_empty: bool = False  # Its error is only that a cell is empty, which stops no run.

    @property
    def place(self) -> str:
        parts = self.path and repr(self.path), self.unit and f"{self.unit} {self.number}"
        return ", ".join(filter(None, parts))

    @property
    def characters(self) -> int:
        return len(self.text) + len(self.text_pair) + len(self.error or "")

    @property
    def shown_path(self) -> str:
        """No output format can hold the bytes of a name that is not Unicode."""
        return os.fsencode(self.path).decode(errors="backslashreplace")

    def failed(self, problem: str) -> Self:
        return replace(self, error=f"{self.place} {problem}")


class ChatRow(Row):
    """Its cell held a list of messages, and its `text` is their JSON."""


def has_surrogate(text: str) -> bool:
    """Python's texts can hold half of a pair, which no encoding and no tokenizer takes."""
    return not text.isascii() and bool(re.search("[\ud800-\udfff]", text))


# A batch's outputs by name. Rows that differ in length are a list.
Columns = Mapping[str, Array | list[Array]]
# A row with its tokens or pixels, or with None if it has failed.
Example = tuple[Row, Any]
# A row with its part of each output, or with none if it has failed.
Result = tuple[Row, dict[str, Array]]


def listed(items: Any, name: str) -> list[Any]:
    """A table would give its columns' names, and a set its own order."""
    is_wrong = isinstance(items, str | bytes | Mapping | set | frozenset) or hasattr(
        items, "columns"
    )
    if is_wrong or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, found {type(items).__name__}")
    if _is_batch_of_pairs(items):
        return list(zip(*items, strict=True))
    return list(items.to_pylist() if hasattr(items, "to_pylist") else items)


def _is_batch_of_pairs(items: Any) -> bool:
    """`Dataset.batch` turns pairs into two columns, which could pass for two pairs."""
    return (
        isinstance(items, tuple)
        and len(items) == 2
        and all(isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1 for x in items)
        and len(items[0]) == len(items[1])
    )
