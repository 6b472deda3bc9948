"""Regular expressions. ONNX specifies RE2's, which also take linear time on any text."""

from __future__ import annotations

from collections.abc import Sequence

from plait.support.errors import ModelError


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

    def matches_all_of(self, text: str) -> bool:
        return self._compiled.fullmatch(text.encode()) is not None

    def search(self, text: bytes, start: int) -> tuple[int, int] | None:
        """The span of the first match from `start` on, in bytes of UTF-8."""
        match = self._compiled.search(text, start) if start <= len(text) else None
        return match.span() if match else None

    def recipe(self) -> Sequence[object]:
        return Pattern, self._text
