"""One reply as it grows: it chooses each token, turns it into text, and says when to stop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from plait.ir import Array
from plait.tasks.generation.detokenizer import Detokenizer

if TYPE_CHECKING:
    from plait.tasks.generation.description import Description
    from plait.tasks.generation.sampling import Sampling
    from plait.tasks.generation.schema import Schema


@dataclass(frozen=True)
class Generation:
    """A whole reply, or a piece of a stream. Only the last piece has a `finish_reason`."""

    text: str
    tokens: list[int]
    finish_reason: str | None  # "stop" at an end token or a stop string, or else "length"


@dataclass
class Reply:
    description: Description
    prompt: Sequence[int]
    is_chat: bool
    sampling: Sampling
    seed: int | None
    most_tokens: int
    stops: Sequence[str]
    ignores_ends: bool
    schema: Schema | None

    def __post_init__(self) -> None:
        self._random, self._seen = np.random.default_rng(self.seed), set(self.prompt)
        self._decoder = Detokenizer(self.description.tokenizer, () if self.is_chat else self.prompt)
        self._count, self._held = 0, ""

    def __call__(self, logits: Array) -> tuple[Generation, int | None]:
        own = logits[-1]
        if self.schema:
            self.schema.mask(own)
        token = self.sampling.choose(own, self._seen, self._random)
        self._seen.add(token)
        self._count += 1
        if token in self.description.ends and not self.ignores_ends:
            return Generation(self._held, [token], "stop"), None
        self._held += self._decoder.step(token)
        if found := [at for stop in self.stops if (at := self._held.find(stop)) >= 0]:
            return Generation(self._held[: min(found)], [token], "stop"), None
        is_complete = bool(self.schema and self.schema.accept(token))
        if is_complete or self._count == self.most_tokens:
            return Generation(self._held, [token], "stop" if is_complete else "length"), None
        return Generation(self._release(), [token], None), token

    def _release(self) -> str:
        """The text so far, but for an end that may yet become a stop string."""
        held = self._held
        opening = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self.stops))
        cut = next(opening, len(held))
        self._held = held[cut:]
        return held[:cut]
