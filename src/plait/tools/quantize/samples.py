"""What quantising needs of the user's samples, and how it divides them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from plait.ir import Array
from plait.model import Model
from plait.support.errors import InputError

FEWEST = 24
# Ranges and covariances have settled by then, so further samples serve the comparisons.
_MOST_CALIBRATING = 128


class Samples(Protocol):
    """Distinct inputs, prepared as the model's task prepares them."""

    @property
    def classifiers(self) -> Mapping[str, str]:
        """The outputs that rank classes, each with its scores: softmax, sigmoid or raw."""

    @property
    def rows(self) -> int:
        """How many rows the results of one sample have."""

    def __len__(self) -> int: ...

    def feeds(self, number: int) -> Mapping[str, Array]:
        """One sample alone, so that no padding is calibrated on."""

    def results(self, model: Model, number: int) -> Mapping[str, Array]:
        """Its outputs, after any pooling."""

    def batch(self) -> Mapping[str, Array]:
        """A typical call, to time."""


class Split(NamedTuple):
    calibration: list[int]
    search: list[int]  # They decide which layers return to float.
    held_out: list[int]  # They are run once, on the finished model, and decide nothing about it.


def split(count: int) -> Split:
    if count < FEWEST:
        raise InputError(
            f"found {count} distinct samples, and at least {FEWEST} are needed: a third each to "
            "calibrate, to choose layers and to compare. A few hundred give a figure to rely on"
        )
    order = np.random.default_rng(0).permutation(count).tolist()
    first = min(count // 3, _MOST_CALIBRATING)
    second = (first + count) // 2
    return Split(order[:first], order[first:second], order[second:])
