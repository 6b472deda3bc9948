"""The frequencies of rotary embeddings, and the ways of stretching them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plait.frontends.architectures.decoders.design import Rope
from plait.ir import F32
from plait.support.errors import ModelError


def plain(theta: float, features: int) -> Rope:
    """Rounded where transformers rounds, since far positions magnify the difference."""
    exponents = np.arange(0, features, 2, dtype=F32) / features
    return Rope(tuple((1 / (theta ** exponents.astype(float)).astype(F32)).tolist()))


def slowed(rope: Rope, factors: float | Sequence[float], magnitude: float = 1.0) -> Rope:
    """By one factor, or by one for each frequency."""
    try:
        frequencies = np.array(rope.frequencies, F32) / np.array(factors, F32)
    except (TypeError, ValueError):
        frequencies = np.empty(0)
    if frequencies.shape != (len(rope.frequencies),) or not np.isfinite(frequencies).all():
        raise ModelError(f"the rotary embedding needs {len(rope.frequencies)} positive factors")
    return Rope(tuple(frequencies.tolist()), magnitude)


def llama3(rope: Rope, factor: float, original: int, low: float, high: float) -> Rope:
    """`low` and `high` count a frequency's turns within the original context."""
    turns = original * np.array(rope.frequencies) / (2 * math.pi)
    return _blended(rope, factor, np.interp(turns, [low, high], [1, 0]).tolist())


def yarn(rope: Rope, theta: float, factor: float, original: int, slow: float, fast: float) -> Rope:
    """It ramps over the pairs that turn from `fast` to `slow` times in the original context."""
    pairs = len(rope.frequencies)

    def pair(turns: float) -> float:
        return pairs * math.log(original / (2 * math.pi * turns)) / math.log(theta)

    first, last = max(math.floor(pair(fast)), 0), min(math.ceil(pair(slow)), 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    return _blended(rope, factor, ramp.tolist())._replace(magnitude=magnitude)


def _blended(rope: Rope, factor: float, shares: Sequence[float]) -> Rope:
    """Each frequency goes that share of the way to being slowed by `factor`."""
    return slowed(rope, [1 / (1 - share + share / factor) for share in shares])
