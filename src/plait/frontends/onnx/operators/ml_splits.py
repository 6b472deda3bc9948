"""Turns every test that a tree's split can make into the one that `TreeEnsemble` has.

That asks whether a feature lies in a closed interval. Floats are discrete, so a strict comparison
is an inclusive one with the threshold's neighbour, and nothing is approximated.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from plait.ir import F64, Array, DType


class Outcome(IntFlag):
    """How a feature compares with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8  # The feature is NaN.


_LESS, _EQUAL, _GREATER, _MISSING = map(int, Outcome)


class Splits(NamedTuple):
    features: Array
    thresholds: Array
    tests: Array  # The outcomes for which each is true.
    children: Array  # The links to follow if it is false, and if it is true.


def with_searches(splits: Splits, askers: Sequence[int], sets: Sequence[Array]) -> Splits:
    """Each test of membership becomes a binary search of its sorted set, out of plain splits."""
    rows = list(zip(*(table.tolist() for table in splits), strict=True))

    def search(asker: int, members: Sequence[float]) -> tuple[int, float, int, Sequence[int]]:
        feature, _, missing, answers = rows[asker]
        if len(members) < 2:
            test = missing | (_EQUAL if members else 0)
            return feature, members[0] if members else 0.0, test, answers
        half = len(members) // 2
        rows.extend([search(asker, members[half:]), search(asker, members[:half])])
        return feature, members[half], _LESS, [len(rows) - 2, len(rows) - 1]

    for asker, members in zip(askers, sets, strict=True):
        rows[asker] = search(asker, members.tolist())
    return Splits(*map(np.array, zip(*rows, strict=True)))


def as_intervals(splits: Splits, dtype: DType) -> tuple[Array, Array, Array]:
    """The op's features, bounds and children, for an input of this type."""
    features, thresholds, tests, children = _without_gaps(_false_for_nan(splits))
    less, equal, greater = (tests & outcome != 0 for outcome in (_LESS, _EQUAL, _GREATER))
    with np.errstate(over="ignore", under="ignore"):
        # The nearest numbers of the input's type on either side, both of which may be it.
        nearest = thresholds.astype(dtype)
        below = np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)
        above = np.where(nearest < thresholds, np.nextafter(nearest, np.inf), nearest)
        low = np.where(less, -np.inf, np.where(equal, above, np.nextafter(below, np.inf)))
        high = np.where(greater, np.inf, np.where(equal, below, np.nextafter(above, -np.inf)))
    bounds = np.stack([low, high], 1)
    # An infinity has no neighbour beyond it.
    is_met = equal | less & (thresholds > -np.inf) | greater & (thresholds < np.inf)
    bounds[~is_met] = np.inf, -np.inf
    return features, bounds, children


def _false_for_nan(splits: Splits) -> Splits:
    """A split that is true for NaN becomes its negation, with the children swapped."""
    features, thresholds, tests, children = splits
    is_unordered = np.isnan(thresholds)
    tests = np.where(is_unordered, tests & _MISSING, tests)
    negated = tests & _MISSING != 0
    return Splits(
        features,
        np.where(is_unordered, 0, thresholds).astype(F64),
        np.where(negated, ~tests, tests) & (_LESS | _EQUAL | _GREATER),
        np.where(negated[:, None], children[:, ::-1], children),
    )


def _without_gaps(splits: Splits) -> Splits:
    """The numbers that are unequal to one form two intervals, and so take two splits."""
    firsts = np.flatnonzero(splits.tests == _LESS | _GREATER)
    both = Splits(*(np.concatenate([table, table[firsts]]) for table in splits))
    seconds = len(splits.tests) + np.arange(len(firsts))
    both.tests[firsts], both.tests[seconds], both.children[firsts, 0] = _LESS, _GREATER, seconds
    return both
