"""How well each passage answers a query, as `CrossEncoder.predict` scores it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.ir import Array
from plait.support.options import whole
from plait.tasks.base import BaseTask
from plait.tasks.recipe import Task
from plait.tasks.rows import listed


@dataclass(frozen=True)
class Hit:
    index: int  # Among the passages as they were given.
    score: float
    text: str


class Reranker(BaseTask):
    """Its scores go through the activation that the model names, or else a sigmoid."""

    _task = Task.RERANK

    def score(
        self,
        pairs: Iterable[Sequence[str]],
        *,
        max_length: int | None = None,
        progress: bool = False,
    ) -> Array:
        """float32, with one score for each pair of a query and a passage."""
        results = self._over_texts(listed(pairs, "pairs"), 2, progress, max_length=max_length)
        return np.array([outputs["score"] for outputs in results], np.float32)

    __call__ = score

    def rank(
        self,
        query: str,
        passages: Iterable[str],
        top: int | None = None,
        *,
        max_length: int | None = None,
        progress: bool = False,
    ) -> list[Hit]:
        """The `top` best passages, or all of them, the best first."""
        top, texts = None if top is None else whole("top", top), listed(passages, "passages")
        pairs = [(query, text) for text in texts]
        scores = self.score(pairs, max_length=max_length, progress=progress)
        order = np.argsort(-scores, kind="stable")[:top].tolist()
        return [Hit(index, float(scores[index]), texts[index]) for index in order]

    def _columns(self, inputs: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        return {"score": self.score(inputs, **arguments)}
