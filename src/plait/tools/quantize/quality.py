"""How much of the float model's results a quantised model loses, by the kind of each output."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError

Results = Sequence[Mapping[str, Array]]

DEFAULT_BOUNDS = {"cosine": 0.005, "correlation": 0.005, "agreement": 0.02, "equality": 0.02}
_LEADING = 10
_TINY = 1e-30


@dataclass(frozen=True)
class Quality:
    """`loss` is one less the `measure`, as a mean over the samples."""

    output: str
    measure: str
    loss: float
    bound: float
    standard_error: float
    worst: float  # The loss of one sample.
    kl_divergence: float | None
    forecast: float  # A cautious estimate of the loss on other samples.
    harm: float  # It grows smoothly with the error, so a few samples measure it.

    @property
    def holds(self) -> bool:
        return self.loss <= self.bound


@dataclass(frozen=True)
class Judge:
    classifiers: Mapping[str, str]
    max_loss: float | None
    rows: int = 1  # Of a sample, which has more if the model's batch is fixed.

    def __call__(self, found: Results, expected: Results) -> list[Quality]:
        return [
            self._quality(name, [x[name] for x in found], [x[name] for x in expected])
            for name in expected[0]
        ]

    def _quality(self, name: str, found: list[Array], expected: list[Array]) -> Quality:
        is_float = expected[0].dtype.kind not in "biuOU"
        if is_float:
            found, expected = ([x.astype(float) for x in each] for each in (found, expected))
            if not all(np.isfinite(x).all() for x in expected):
                raise InputError(f"the samples give a NaN or an infinity in the output {name!r}")
        pairs = list(zip(found, expected, strict=True))
        kept = [(a, b) for a, b in pairs if a.shape == b.shape and _is_finite(a)]
        divergence, likely, shift = None, 0.0, 0.0
        if not is_float:
            measure, losses = "equality", [np.sum(a != b) / max(b.size, 1) for a, b in kept]
        elif all(self._is_scores(name, x) for x in expected):
            variance = float(np.concatenate(expected, None).var())
            measure, losses = "correlation", _score_losses(kept, variance)
        elif name in self.classifiers:
            measure, losses = "agreement", [np.mean(a.argmax(-1) != b.argmax(-1)) for a, b in kept]
            if kept:
                ours, theirs = (np.vstack(each) for each in zip(*kept, strict=True))
                divergence = _kl_divergence(ours, theirs, self.classifiers[name])
                likely, shift = _likely_flips(ours, theirs), _shift_of_best(ours, theirs)
        else:
            measure, losses = "cosine", [1 - _cosine(a.ravel(), b.ravel()) for a, b in kept]
        # A result of another shape, or with a NaN, is wholly lost.
        every = np.maximum([*losses, *[1.0] * (len(pairs) - len(kept))], 0)
        loss, error = float(every.mean()), float(every.std() / math.sqrt(max(len(every) - 1, 1)))
        bound = DEFAULT_BOUNDS[measure] if self.max_loss is None else self.max_loss
        forecast = max(loss, 1.5 * likely) if measure == "agreement" else loss + 2 * error
        worst, harm = float(every.max()), shift or loss
        return Quality(name, measure, loss, bound, error, worst, divergence, forecast, harm)

    def _is_scores(self, name: str, x: Array) -> bool:
        """One number for each row. A lone class counts too, since it is always the top one."""
        is_lone_class = name in self.classifiers and x.shape[-1:] == (1,)
        return is_lone_class or x.size == 1 or (x.size == self.rows and self.rows in x.shape)


def _is_finite(x: Array) -> bool:
    return x.dtype.kind != "f" or bool(np.isfinite(x).all())


def _cosine(a: Array, b: Array) -> float:
    size = math.sqrt(np.square(a).sum() * np.square(b).sum())
    return float((a * b).sum() / size) if size else float(np.array_equal(a, b))


def _score_losses(pairs: Sequence[tuple[Array, Array]], variance: float) -> list[float]:
    """Their mean is one less the correlation, unless scores are also shifted or stretched."""
    errors = (float(np.square(a - b).sum()) / max(b.size, 1) for a, b in pairs)
    return [min(error / max(2 * variance, _TINY), 1) for error in errors]


def _kl_divergence(found: Array, expected: Array, scores: str) -> float:
    sums = expected.sum(1)
    if scores == "sigmoid":
        found, expected = (np.stack([x, 0 * x], -1) for x in (found, expected))
    elif expected.min() >= 0 and np.allclose(sums, 1, atol=1e-3):
        found, expected = (np.log(np.maximum(x, _TINY)) for x in (found, expected))
    ours, theirs = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (found, expected))
    return max(float((np.exp(theirs) * (theirs - ours)).sum(-1).mean()), 0.0)


def _shift_of_best(found: Array, expected: Array) -> float:
    """How far the leading classes move against each other, whether or not they are near a tie."""
    best = np.argsort(expected, 1)[:, -_LEADING:]
    return float(np.take_along_axis(found - expected, best, 1).var(1).mean())


def _likely_flips(found: Array, expected: Array) -> float:
    """Few labels change, so their count is noisy. This tries each row's error on every margin."""
    best = np.argsort(expected, 1)[:, -2:]
    ours, margins = (np.diff(np.take_along_axis(x, best, 1)).ravel() for x in (found, expected))
    overturned = np.searchsorted(np.sort(margins), np.abs(ours - margins))
    return float(overturned.mean() / len(margins) / 2)
