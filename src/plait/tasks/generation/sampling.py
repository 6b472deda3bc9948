"""Chooses the next token from its logits."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from plait.ir import Array
from plait.support.errors import BackendError, InputError
from plait.support.options import whole

# A token that is this far below the best, in nats, is never drawn.
_NEGLIGIBLE = 30


@dataclass(frozen=True)
class Sampling:
    """They apply in the order of transformers: the penalty, the temperature, and then the cuts."""

    temperature: float = 0  # Zero takes the likeliest token.
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1

    def __post_init__(self) -> None:
        whole("top_k", self.top_k, 0)
        limits = {"temperature": (0, math.inf), "top_p": (0, 1), "min_p": (0, 1)}
        for name, (least, most) in (limits | {"repetition_penalty": (1e-3, 1e3)}).items():
            _check(name, getattr(self, name), least, most)

    def choose(self, logits: Array, seen: Collection[int], random: np.random.Generator) -> int:
        """It may change `logits`."""
        if self.repetition_penalty != 1:
            own = logits[places := list(seen)]
            logits[places] = np.where(
                own > 0, own / self.repetition_penalty, own * self.repetition_penalty
            )
        best = int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            raise BackendError(f"the model's best logit is {peak}: its weights may be damaged")
        if not self.temperature:
            return best
        reach = min(
            -math.log(self.min_p) if self.min_p and self.top_p == 1 else _NEGLIGIBLE, _NEGLIGIBLE
        )
        (tokens,) = np.nonzero(logits >= max(peak - reach * self.temperature, -3e38))
        if 0 < self.top_k < len(tokens):
            tokens = tokens[np.argpartition(logits[tokens], -self.top_k)[-self.top_k :]]
        tokens = tokens[np.lexsort((tokens, -logits[tokens]))]
        weights = np.exp((logits[tokens].astype(float) - peak) / self.temperature)
        sums = weights.cumsum()
        count = min(np.searchsorted(sums, self.top_p * sums[-1]) + 1, (weights >= self.min_p).sum())
        return int(tokens[np.searchsorted(sums, random.random() * sums[count - 1])])


class Bias:
    """What OpenAI's interface adds to the logits. Its penalties count the reply's tokens alone."""

    def __init__(
        self, vocabulary: int, presence: float, frequency: float, by_token: object
    ) -> None:
        self._presence = _check("presence_penalty", presence, -2, 2)
        self._frequency = _check("frequency_penalty", frequency, -2, 2)
        if not isinstance(by_token, Mapping):
            raise InputError(f"logit_bias must be a dict by token id, found {by_token!r:.60}")
        self._tokens = [whole("an id in logit_bias", x, 0, vocabulary - 1) for x in by_token]
        self._shifts = np.array([_check("logit_bias", x, -100, 100) for x in by_token.values()])

    def apply(self, logits: Array, counts: Mapping[int, int]) -> None:
        if self._tokens:
            logits[self._tokens] += self._shifts
        if self._presence or self._frequency:
            logits[list(counts)] -= self._presence + self._frequency * np.array([*counts.values()])


def _check(name: str, value: object, least: float, most: float) -> float:
    if not isinstance(value, Real) or value < least or not value <= min(most, 1e30):
        raise InputError(f"{name} must be a number from {least} to {most}, found {value!r}")
    return float(value)
