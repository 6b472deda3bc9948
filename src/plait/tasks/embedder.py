"""Texts into vectors, as `SentenceTransformer.encode` gives them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from plait.ir import Array
from plait.support.errors import InputError
from plait.tasks.base import BaseTask
from plait.tasks.recipe import Task
from plait.tasks.rows import has_surrogate, listed


class Embedder(BaseTask):
    """It pools as the model's `modules.json` says, or else takes the mean of the tokens."""

    _task = Task.EMBED

    def encode(
        self,
        texts: Iterable[str],
        prompt: str | None = None,
        max_length: int | None = None,
        *,
        prompt_name: str | None = None,
        progress: bool = False,
    ) -> Array:
        """float32 of the shape [texts, size]. One text alone gives one vector.

        Args:
            prompt: It goes before each text, in place of the model's default prompt.
            max_length: Texts are cut at so many tokens, by default the model's limit.
            prompt_name: The name of one of the model's own prompts.
            progress: Show a progress bar.
        """
        if not isinstance(prompt, str | None) or (prompt is not None and prompt_name):
            raise InputError(f"prompt must be a text, given without prompt_name; found {prompt!r}")
        if prompt and has_surrogate(prompt):
            raise InputError("prompt has half of a surrogate pair")
        items = [texts] if isinstance(texts, str) else listed(texts, "texts")
        choices = {"prompt": prompt, "prompt_name": prompt_name, "max_length": max_length}
        # Only a result tells the size, so no texts are run as one.
        results = self._over_texts(items or ["."], 1, progress, **choices)
        vectors = np.stack([outputs["embedding"] for outputs in results])[: len(items)]
        return np.asarray(vectors[0] if isinstance(texts, str) else vectors)

    __call__ = encode

    def _columns(self, inputs: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        return {"embedding": self.encode(inputs, **arguments)}
