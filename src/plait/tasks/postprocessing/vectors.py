"""Picks from a model's outputs the one that is a text's embedding, or a pair's score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.loading.model_files import ModelFiles, find_config, interpreting
from plait.runtime.inputs import TensorSpec, format_shape
from plait.support.errors import InputError, UnsupportedError
from plait.tasks.postprocessing.embedding_head import EmbeddingHead
from plait.tasks.postprocessing.head_layers import ACTIVATIONS
from plait.tasks.postprocessing.outputs import EMBEDDING, TOKEN_VECTORS
from plait.tasks.rows import Columns, Example


@dataclass(frozen=True)
class Embedding:
    output: str
    row_bytes = 4 * 2048

    def read(self, outputs: Columns, batch: Sequence[Example]) -> Columns:
        return {"embedding": np.asarray(outputs[self.output], np.float32)}


@dataclass(frozen=True)
class Relevance:
    output: str
    activation: str
    row_bytes = 4

    def read(self, outputs: Columns, batch: Sequence[Example]) -> Columns:
        logits = np.asarray(outputs[self.output], np.float64)
        if logits.size != len(logits):
            raise InputError(
                f"the model gives {format_shape(logits.shape[1:])} numbers for a pair, where a "
                "reranker gives one: classify the pairs instead"
            )
        return {"score": ACTIVATIONS[self.activation](logits.ravel()).astype(np.float32)}


def vector_output(outputs: Sequence[TensorSpec], head: EmbeddingHead | None) -> str:
    """The output that holds one vector for each row, once any `head` has pooled it."""
    ranks = {spec.name: len(spec.shape or ()) for spec in outputs if spec.name != "logits"}
    tokens, pooled = ([name for name in ranks if ranks[name] == rank] for rank in (3, 2))
    if head and tokens and (head.is_stated or EMBEDDING not in pooled):
        return next((name for name in TOKEN_VECTORS if name in tokens), tokens[0])
    if EMBEDDING in pooled or len(pooled) == 1:
        return EMBEDDING if EMBEDDING in pooled else pooled[0]
    raise InputError(
        "embedding needs token vectors or one vector for each text, "
        f"but the model gives {[spec.name for spec in outputs]}"
    )


def load_relevance(
    files: ModelFiles,
    config: Mapping[str, Any],
    outputs: Sequence[TensorSpec],
    head: EmbeddingHead | None,
) -> Relevance:
    """The activation comes from where sentence-transformers has kept it, the latest place first."""
    with interpreting("the reranker's configuration"):
        named = (
            find_config([files], "config_sentence_transformers.json").get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        activation = named.rpartition(".")[2]
    if not named.startswith("torch.nn.") or activation not in ACTIVATIONS:
        raise UnsupportedError(f"the reranker's activation is {named!r}, which Plait lacks")
    has_logits = any(spec.name == "logits" for spec in outputs)
    return Relevance("logits" if has_logits else vector_output(outputs, head), activation)
