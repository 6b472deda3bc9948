"""The values that users give to a pipeline, checked once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any, Final, Literal, TypeAlias

from plait.support.errors import InputError
from plait.support.options import whole


class Automatic(Enum):
    AUTOTUNE = "AUTOTUNE"

    def __repr__(self) -> str:
        return self.name


AUTOTUNE: Final = Automatic.AUTOTUNE
Tunable: TypeAlias = int | Literal[Automatic.AUTOTUNE]

INFINITE: Final = math.inf
UNKNOWN: Final = None
Cardinality: TypeAlias = float | None

ALGORITHMS = ("hill_climb", "gradient_descent")
MOST_PINNED_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    """A budget of zero is the default."""

    algorithm: str = ALGORITHMS[0]
    cpu_budget: float = 0
    ram_budget: float = 0

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise InputError(f"algorithm must be one of {ALGORITHMS}, found {self.algorithm!r}")
        for name in ("cpu_budget", "ram_budget"):
            budget: Any = getattr(self, name)
            if isinstance(budget, bool) or not (isinstance(budget, Real) and float(budget) >= 0):
                raise InputError(f"{name} must be a positive number, or 0, found {budget!r}")


def pinned(name: str, value: Any, most: float = math.inf) -> int | None:
    """None leaves it to the tuner."""
    return None if value is AUTOTUNE else whole(name, value, 1, most)
