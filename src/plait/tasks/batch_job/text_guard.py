"""The apostrophe that keeps a spreadsheet from running a text, or from making a number of it."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Apostrophes that a text has of its own are passed over, so that taking one away is exact.
_AT_RISK = re.compile(
    r"""'*(?:
        (?!-\d{1,11}(?:[.,]\d+)?\Z) \s*[-=+@\uff0d\uff1d\uff0b\uff20]  # A formula, unless a number.
      | [\t\r]
      | \s*(?:
            0\d+                    # It would lose its zeros,
          | \d{12,}                 # be rounded,
          | \d+[eE]\d+              # become a power of ten,
          | \d{1,2}[-/]\d{1,2}      # or become a date in this year.
        )\s*\Z
    )""",
    re.VERBOSE,
)


def guarded(text: str) -> str:
    return f"'{text}" if _AT_RISK.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _AT_RISK.match(cell) else cell


def is_plaits_header(names: Sequence[str]) -> bool:
    return "text" in names and ("line" in names or "row" in names)
