"""Finds the columns that were asked for by name, and the row of a sheet that names them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plait.support.errors import InputError

# A header is looked for among so many rows that are not blank.
HEAD_ROWS = 50


class NoColumn(InputError):
    """Its message goes on from the name of a file or a row."""


class Record(NamedTuple):
    line: int
    cells: Sequence[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def matches(column: str, names: Sequence[str]) -> list[int]:
    """The names that are spelt as asked, or else those that differ only in case or spaces."""
    wanted = column.strip().casefold()
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [i for i, name in enumerate(names) if name.strip().casefold() == wanted]


def position(column: str, names: Sequence[str]) -> int:
    if len(found := matches(column, names)) != 1:
        problem = "more than one column" if found else "no column"
        raise NoColumn(f"has {problem} {column!r} among {_shown(names)}")
    return found[0]


def positions(columns: Sequence[str], names: Sequence[str]) -> list[int]:
    if not columns:
        raise NoColumn(f"has the columns {_shown(names)}: choose one with `column=`")
    return [position(column, names) for column in columns]


def find_header(head: Sequence[Record], columns: Sequence[str]) -> Record | None:
    """The first record that names all the columns, unless that is a title which looks like one."""
    naming = [r for r in head if columns and all(matches(column, r.cells) for column in columns)]
    if naming and naming[0].filled == 1 and naming[0].cells[0].strip():
        first_wide = next((record for record in head if record.filled > 1), None)
        if first_wide and first_wide in naming and heads_a_table(head, first_wide):
            return first_wide
    return naming[0] if naming else None


def heads_a_table(head: Sequence[Record], header: Record) -> bool:
    """Rather than being a text of a lone column, which happens to hold that column's name."""
    below = [len(record.cells) > 1 for record in head if record.line > header.line]
    return 2 * sum(below) > len(below)


def likely_header(head: Sequence[Record]) -> Record:
    """The one whose names a message lists, where none holds the columns."""
    return max(head, key=lambda record: record.filled)


def check_titles(path: str, head: Sequence[Record], header: Record) -> None:
    """Had a wrong name matched a cell among the data, the rows above it would be lost."""
    for record in head:
        if record.line < header.line and record.filled >= max(header.filled, 2):
            raise InputError(
                f"{path!r} names the column on line {header.line}, but line {record.line} may as "
                f"well be its header, with {_shown(record.cells)}: correct `column=`, or pass "
                f"`header_line={header.line}`"
            )


def _shown(names: Sequence[str]) -> str:
    """A file without a header may start with a long text."""
    return str([name[:80] for name in names[:50]]) + " and more" * (len(names) > 50)
