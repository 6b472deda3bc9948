"""Splits the lines of a CSV or TSV file into cells, so that no quote swallows a row unnoticed."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from plait.support.errors import InputError
from plait.tasks.rows import LONGEST_TEXT, TOO_LONG, Row

NAME_DELIMITER = "if its delimiter is another, name it, as in `delimiter=';'`"
NO_QUOTING = "pass `quoting=none` if quotes are part of the text"


class Quoting(StrEnum):
    CSV = "csv"
    NONE = "none"


def splitter(lines: Iterable[str], delimiter: str, quoting: Quoting | None, strict: bool) -> Any:
    # The csv module's own limit is less than a long article.
    csv.field_size_limit(LONGEST_TEXT)
    if quoting is Quoting.NONE:
        return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE, strict=strict)
    return csv.reader(lines, delimiter=delimiter, strict=strict)


def records(
    path: str, lines: Iterable[str], first_line: int, delimiter: str, quoting: Quoting | None
) -> Iterator[tuple[Row, list[str]]]:
    """Those that are not blank, each numbered by the line on which it starts."""
    taken: list[str] = []

    def noting() -> Iterator[str]:
        for line in lines:
            if len(line) > LONGEST_TEXT:
                raise InputError(f"{row.place} {TOO_LONG}")
            taken.append(line)
            yield line

    # Spreadsheets and pandas quote the cells of a TSV file. Most other programs do not.
    is_in_doubt = quoting is None and delimiter == "\t"
    reader = splitter(noting(), delimiter, quoting, strict=True)
    width = 0
    while True:
        row = Row(path, "line", first_line + reader.line_num)
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f"is not valid CSV ({error}): mend its quotes, {NO_QUOTING}, or {NAME_DELIMITER}"
            )
            row = row.failed(problem)
            # Skipping it would lose the rows that an open quote has swallowed.
            if len(taken) > 1:
                raise InputError(row.error) from None
            yield row, []
            continue
        if is_in_doubt and len(taken) > 1 and _may_be_rows(cells, width or len(cells)):
            raise InputError(
                f"{row.place} has a quote that closes only on line {row.number + len(taken) - 1}: "
                f"{NO_QUOTING}, or `quoting=csv` if these lines are one row"
            )
        # In a lone column, quotes tell an empty cell from a blank line.
        if any(cell.strip() for cell in cells) or (width == 1 and cells == [""]):
            width = width or len(cells)
            yield row, cells


def _may_be_rows(cells: Sequence[str], width: int) -> bool:
    """Whether the lines of one record could as well be rows of a file that knows no quoting."""
    holds_tabs = any("\t" in cell and "\n" in cell for cell in cells)
    return width == 1 or len(cells) != width or holds_tabs
