"""Tells from a CSV file's first lines what its delimiter is, and where its header stands."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from plait.support.errors import InputError
from plait.tasks.batch_job.csv_records import Quoting, splitter
from plait.tasks.batch_job.header import (
    HEAD_ROWS,
    Record,
    check_titles,
    find_header,
    heads_a_table,
    likely_header,
)

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 1 << 20
# Excel's own way to name the delimiter. Saving the file again may quote or pad the line.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    header_line: int
    titles: int  # The rows above the header that are not blank.


def first_lines(lines: Iterator[str], header_line: int | None) -> list[str]:
    """Takes enough of them to hold the header."""
    head: list[str] = []
    filled = characters = 0
    for line in lines:
        head.append(line)
        if len(head) >= (header_line or 0):
            filled, characters = (
                filled + bool(line.strip(_DELIMITERS + "\n")),
                characters + len(line),
            )
            if filled >= HEAD_ROWS or characters >= _HEAD_CHARACTERS:
                break
    return head


def find_layout(
    path: str,
    lines: Sequence[str],
    columns: Sequence[str],
    named: str | None,
    quoting: Quoting | None,
    header_line: int | None,
) -> Layout | None:
    """The delimiter is the one that makes cells of the `columns`' names. A blank file has none."""
    stated = _SEP_LINE.fullmatch(lines[0]) if lines else None
    usual = "," if path.lower().endswith(".csv") else "\t"
    delimiters = named or (stated[1] if stated else usual + _DELIMITERS)
    above = header_line - 1 if header_line else int(bool(stated))
    heads = {each: _records(lines, above, each, quoting) for each in delimiters}
    if not (heads := {each: head for each, head in heads.items() if head}):
        return None
    searched = {each: head[:1] if header_line else head for each, head in heads.items()}
    found = {d: header for d, head in searched.items() if (header := find_header(head, columns))}
    if not found:
        # The reader will say that this header lacks the column, and list those that it has.
        likely = {each: likely_header(head) for each, head in searched.items()}
        agreeing = {
            d: (h.filled > 1) * sum(len(r.cells) == len(h.cells) for r in heads[d])
            for d, h in likely.items()
        }
        delimiter = max(agreeing, key=agreeing.__getitem__)
        return Layout(delimiter, likely[delimiter].line, 0)

    delimiter = _chosen(path, heads, found, usual)
    head, header = heads[delimiter], found[delimiter]
    check_titles(path, head, header)
    return Layout(delimiter, header.line, sum(record.line < header.line for record in head))


def _chosen(path: str, heads: dict[str, list[Record]], found: dict[str, Record], usual: str) -> str:
    first = min(header.line for header in found.values())
    # A lone name is a header under any delimiter. If one of them finds more, that was a title.
    wide = [
        delimiter
        for delimiter, header in found.items()
        if len(header.cells) > 1
        and all(r.filled == 1 for r in heads[delimiter] if first <= r.line < header.line)
        and (header.line == first or heads_a_table(heads[delimiter], header))
    ]
    if len(wide) > 1 and usual not in wide:
        raise InputError(
            f"{path!r} has a header that both {wide[0]!r} and {wide[1]!r} divide: "
            "name the delimiter with `delimiter=`"
        )
    # Where semicolons delimit, a spreadsheet does not quote the commas of a lone column.
    lone = [d for d in found if all(len(r.cells) == 1 for r in heads[d] if r.line >= first)]
    return (wide or lone or list(found))[0]


def _records(
    lines: Sequence[str], above: int, delimiter: str, quoting: Quoting | None
) -> list[Record]:
    reader = splitter(lines[above:], delimiter, quoting, strict=False)
    found, line = [], above + 1
    # Faults are reported when the rows are read.
    with suppress(csv.Error):
        for cells in reader:
            found.append(Record(line, cells))
            line = above + reader.line_num + 1
    return [record for record in found if record.filled]
