"""Regular expressions. ONNX specifies RE2's, which also take linear time on any text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from plait.support.errors import ModelError

# RE2's binding takes microseconds for each match, so the commonest patterns go without it. Python
# reads runs of some ASCII characters as RE2 does, and finds them in linear time too.
_RUN = re.compile(
    r"(\\w|\[(\\[wd]|[a-z]-[a-z]|[A-Z]-[A-Z]|\d-\d|[\w'])+\])\+|\\b(\\w){1,2}\+\\b", re.ASCII
)
_CHARACTER = re.compile(r"([^][\\^$.|?*+(){}])|\\([!-/:-@[-`{-~])|\[([^][\\^])\]")


class Pattern:
    """Of the matches that start first, it finds the longest."""

    def __init__(self, text: str) -> None:
        import re2  # Imported here, because few models need it.

        options = re2.Options()
        options.longest_match, options.never_capture, options.log_errors = True, True, False
        try:
            self._text, self._compiled = text, re2.compile(text.encode(), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ModelError(f"{text!r} is not a regular expression: {reason!r}") from None
        # If it matches a run of characters, a function that gives all the matches in a text.
        self.find_runs = re.compile(text, re.ASCII).findall if _RUN.fullmatch(text) else None
        # The only text that it matches, if that is one character.
        sole = _CHARACTER.fullmatch(text)
        self.character = "".join(sole.groups("")) if sole else None

    def matches_all_of(self, text: str) -> bool:
        return self._compiled.fullmatch(text.encode()) is not None

    def search(self, text: bytes, start: int) -> tuple[int, int] | None:
        """The span of the first match from `start` on, in bytes of UTF-8."""
        match = self._compiled.search(text, start) if start <= len(text) else None
        return match.span() if match else None

    def recipe(self) -> Sequence[object]:
        return Pattern, self._text
