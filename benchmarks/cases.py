"""A model with inputs, and the command line that picks some of a list of them."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait.ir import Array
from plait.tools.bench.engines import Script

THREADS = 2


@dataclass(frozen=True)
class Case:
    model: str
    label: str
    feeds: Callable[[], dict[str, Array]]
    script: Script | None = None
    threads: int = THREADS

    def matches(self, word: str) -> bool:
        title = f"{self.model} {self.label}"
        return word.lower().replace("×", "x") in title.lower().replace("×", "x")


def chosen(cases: Sequence[Case], description: str | None) -> list[Case]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filters", nargs="*", help="parts of cases' names, such as bert or 1x16")
    words = parser.parse_args().filters
    for word in words:
        if not any(case.matches(word) for case in cases):
            parser.error(f"no case matches {word!r}: {'; '.join(case.label for case in cases)}")
    return [case for case in cases if not words or any(map(case.matches, words))]
