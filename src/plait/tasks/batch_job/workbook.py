"""Reads one sheet of an Excel workbook a row at a time, with its cells as text."""

from __future__ import annotations

import datetime
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

from plait.support.errors import InputError, PlaitError
from plait.support.limits import require_memory
from plait.tasks.batch_job.header import HEAD_ROWS, Record, find_header

_MOST_ROWS = 1 << 20
# What the shared texts take as Python's objects, in two open copies, for each byte of their XML.
_TEXT_COPIES = 4
# How the format spells a control character, which openpyxl leaves as it is.
_ESCAPED = re.compile("_x(00[01][0-9A-F])_")
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[[^]]*]|[_*].|(.)')


class Workbook:
    """openpyxl gives either the formulas or their saved values, so it may be opened twice."""

    def __init__(self, path: str, opened: ExitStack) -> None:
        self._path, self._opened = path, opened
        with zipfile.ZipFile(path) as archive:
            shared = sum(m.file_size for m in archive.infolist() if "sharedStrings" in m.filename)
        require_memory(_TEXT_COPIES * shared, f"the texts of {path!r}")
        self._values = self._load(data_only=True)
        self._title = ""

    def choose_sheet(
        self, named: str | None, columns: Sequence[str], header_line: int | None
    ) -> list[Record]:
        """The first rows of the sheet that is named, or else of the one that has the columns."""
        sheets = self._values.worksheets
        if named is None:
            chosen = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        elif not (chosen := [s for s in sheets if s.title.casefold() == named.casefold()]):
            titles = [sheet.title for sheet in sheets]
            raise InputError(f"{self._path!r} has no sheet {named!r} among {titles}")
        heads = {s.title: head for s in chosen if (head := _head(s, header_line))}
        fitting = [title for title, head in heads.items() if find_header(head, columns)]
        if len(titles := fitting or list(heads)) > 1:
            problem = "the column in each of" if fitting else "no such column in any of"
            raise InputError(
                f"{self._path!r} has {problem if columns else 'data in'} the sheets {titles}: "
                "choose one with `sheet=`"
            )
        self._title = titles[0] if titles else ""
        return heads.get(self._title, [])

    def rows(self, below: int) -> Iterator[tuple[int, Sequence[Any]]]:
        return _rows(self._values[self._title], below + 1)

    def lacks_value(self, cell: Any) -> bool:
        """Whether it is a formula that was never calculated. Ask in the order of the rows."""
        # A formula whose value is the empty text has the type "str".
        if cell.value is not None or cell.data_type == "str" or not hasattr(cell, "row"):
            return False
        while self._formula_row[0] < cell.row:
            self._formula_row = next(self._formulas)
        return bool(self._formula_row[1][cell.column - 1].data_type == "f")

    _formula_row: tuple[int, Sequence[Any]] = 0, ()

    @cached_property
    def _formulas(self) -> Iterator[tuple[int, Sequence[Any]]]:
        return _rows(self._load(data_only=False)[self._title], 1)

    def _load(self, data_only: bool) -> Any:
        from openpyxl import load_workbook

        file = self._opened.enter_context(open(self._path, "rb"))  # noqa: SIM115
        return load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


@contextmanager
def open_workbook(path: str) -> Iterator[Workbook]:
    # It warns of the styles and extensions that it drops, and Plait reads none of them.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with ExitStack() as opened:
            yield Workbook(path, opened)
    except (PlaitError, MemoryError):
        raise
    # A damaged file makes openpyxl raise errors of many types.
    except Exception as error:
        is_archive = zipfile.is_zipfile(path) or not os.access(path, os.R_OK)
        advice = "" if is_archive else ". It is cut short, has a password, or has another format"
        raise InputError(f"cannot read {path!r} as an Excel workbook: {error}{advice}") from None


def shown(cell: Any) -> str:
    """As the spreadsheet shows it, but never rounded, and the same in every locale."""
    match value := cell.value:
        case None:
            return ""
        case str():
            return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format or "")
        case datetime.datetime() if value.time() == datetime.time():
            has_time = "h" in re.sub(r'"[^"]*"|\[[^]]*]', "", cell.number_format.lower())
            return str(value if has_time else value.date())
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _number(value: float, number_format: str) -> str:
    # A spreadsheet shows 15 digits, which hides the error of sums such as 0.1 + 0.2.
    is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < 2**53)
    plain = str(int(value)) if is_whole else format(Decimal(f"{value:.15g}"), "f")
    if fixed := re.fullmatch(r"0\.(0+)", number_format):
        whole, _, fraction = plain.partition(".")
        return f"{whole}.{fraction.ljust(len(fixed[1]), '0')}"
    # An id, a postcode or a phone number: places for digits, between literal characters.
    parts = _FORMAT_PART.findall(number_format)
    codes = "".join(code for *_, code in parts)
    if not plain.isdecimal() or "00" not in codes or not re.fullmatch(r"[-0#()+ A-DF-Z]*", codes):
        return plain
    digits, pieces = list(plain), []
    places = codes.count("0") + codes.count("#")
    for quoted, escaped, code in reversed(parts):
        if code in ("0", "#"):
            places -= 1
            # The first place takes all the digits that are left.
            taken = -1 if places else 0
            pieces.append("".join(digits[taken:]) or code.strip("#"))
            del digits[taken:]
        else:
            pieces.append(quoted + escaped + code)
    return "".join(reversed(pieces))


def _rows(sheet: Any, first: int) -> Iterator[tuple[int, Sequence[Any]]]:
    # The size that a file states may be too small, or pad every row to 16,384 cells.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(min_row=first), first):
        if number > _MOST_ROWS:
            raise ValueError(f"it has a row past {_MOST_ROWS:,}")
        if cells:
            yield number, cells


def _head(sheet: Any, header_line: int | None) -> list[Record]:
    records = (Record(n, list(map(shown, cells))) for n, cells in _rows(sheet, header_line or 1))
    return list(islice((r for r in records if r.filled), 1 if header_line else HEAD_ROWS))
