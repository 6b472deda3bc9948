"""One reply as it grows: it chooses each token, turns it into text, and says when to stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from plait.ir import Array
from plait.tasks.generation.detokenizer import Detokenizer

if TYPE_CHECKING:
    from plait.tasks.generation.description import Description
    from plait.tasks.generation.sampling import Bias, Sampling


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


@dataclass(frozen=True)
class Generation:
    """A whole reply, or a piece of a stream. Only the last piece has the last two fields."""

    text: str
    tokens: list[int]
    finish_reason: str | None  # "stop" at an end token or a stop string, "tool_calls", or "length"
    tool_calls: tuple[ToolCall, ...] = ()


class Guide(Protocol):
    """Narrows the choice of tokens, and may keep their text for itself."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""

    def mask(self, logits: Array) -> None: ...

    def read(self, token: int, text: str) -> str:
        """Takes the chosen token, and gives the text that now joins the reply."""

    def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        """What it has kept."""


@dataclass
class Reply:
    description: Description
    prompt: Sequence[int]
    is_chat: bool
    sampling: Sampling
    bias: Bias
    seed: int | None
    most_tokens: int
    stops: Sequence[str]
    ignores_ends: bool
    guide: Guide | None

    def __post_init__(self) -> None:
        self._random, self._seen = np.random.default_rng(self.seed), set(self.prompt)
        self._decoder = Detokenizer(self.description.tokenizer, () if self.is_chat else self.prompt)
        self._chosen: Counter[int] = Counter()
        self._count, self._held = 0, ""

    def __call__(self, logits: Array) -> tuple[Generation, int | None]:
        own, guide = logits[-1], self.guide
        self.bias.apply(own, self._chosen)
        if guide:
            guide.mask(own)
        token = self.sampling.choose(own, self._seen, self._random)
        self._seen.add(token)
        self._chosen[token] += 1
        self._count += 1
        if token in self.description.ends and not self.ignores_ends:
            return self._last(token, "stop"), None
        text = self._decoder.step(token)
        self._held += guide.read(token, text) if guide else text
        if (guide and guide.is_complete) or self._stop_at() is not None:
            return self._last(token, "stop"), None
        if self._count == self.most_tokens:
            return self._last(token, "length"), None
        cut = undecided(self._held, self.stops)
        text, self._held = self._held[:cut], self._held[cut:]
        return Generation(text, [token], None), token

    def _stop_at(self) -> int | None:
        return min((at for stop in self.stops if (at := self._held.find(stop)) >= 0), default=None)

    def _last(self, token: int, reason: str) -> Generation:
        rest, calls = self.guide.finish() if self.guide else ("", ())
        self._held += rest
        reason = "tool_calls" if calls and reason == "stop" else reason
        return Generation(self._held[: self._stop_at()], [token], reason, calls)


def undecided(text: str, strings: Sequence[str]) -> int:
    """Where the end of the text begins that may yet become one of the strings."""
    opening = (i for i in range(len(text)) if any(each.startswith(text[i:]) for each in strings))
    return next(opening, len(text))


def joined(pieces: Sequence[Generation]) -> Generation:
    """The whole reply, from the pieces of its stream."""
    tokens = [token for piece in pieces for token in piece.tokens]
    return replace(pieces[-1], text="".join(piece.text for piece in pieces), tokens=tokens)
