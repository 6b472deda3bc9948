"""What the protocols for embeddings share."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.ir import Array
from plait.serve.services.texts import TextResults
from plait.support.errors import InputError


def texts_of(given: str | list[Any]) -> list[list[str]]:
    """As rows of one text each."""
    texts = [given] if isinstance(given, str) else given
    if not all(isinstance(text, str) for text in texts):
        # Nothing tells whose tokenizer made them, and LangChain sends those of OpenAI's.
        raise InputError(
            "the input must be texts, since token ids may be another model's. With LangChain's "
            "OpenAIEmbeddings, pass check_embedding_ctx_length=False"
        )
    return [[text] for text in texts]


def vectors_of(results: TextResults, dimensions: int | None) -> Array:
    vectors = np.stack([outputs["embedding"] for outputs in results.outputs])
    if dimensions and dimensions > vectors.shape[1]:
        raise InputError(f"dimensions is {dimensions}, but the model has {vectors.shape[1]}")
    return vectors[:, :dimensions]


def notices(results: TextResults) -> dict[str, str]:
    """No protocol has a field for this."""
    return {"plait-truncated-texts": str(results.truncated)} if results.truncated else {}
