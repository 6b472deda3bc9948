"""What is asked of a model: the task, and each choice that overrules the model's own files."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from plait.frontends.architectures.config import Head, label_count
from plait.frontends.architectures.families import is_decoder
from plait.frontends.common.detection import is_gguf
from plait.frontends.weights.safetensors import is_safetensors
from plait.loading.model_files import ModelFiles, find_config
from plait.tasks.generation.choices import Choices
from plait.tasks.postprocessing.embedding_head import lists_pooling, transformer_places
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Scores


class Task(StrEnum):
    EMBED = "embed"
    RERANK = "rerank"
    CLASSIFY = "classify"
    TAG = "tag"
    GENERATE = "generate"
    NONE = "none"  # The model's own outputs.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Task | None = None  # By default, the one that the files state.
    tokenizer: Path | None = None
    max_length: int | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    preprocessor: Path | None = None
    image_overrides: dict[str, Any] = field(default_factory=dict)
    pool: Pool | None = None
    normalize: bool = False
    top: int | None = None
    labels: Path | None = None
    scores: Scores | None = None
    aggregation: Aggregation | None = None
    generation: Choices = field(default_factory=Choices)


def is_language_model(files: ModelFiles) -> bool:
    """Whether its files say that it is for generating. A decoder may embed or classify instead."""
    if is_gguf(files.path):
        return True
    if not is_safetensors(files.path):
        is_onnx = files.path.suffix.lower() == ".onnx"
        return is_onnx and files.side_file("genai_config.json") is not None
    config = find_config([files], "config.json")
    if not is_decoder(config) or lists_pooling(files):
        return False
    # Imported here, because it brings in the ops, which are slow to load.
    from plait.frontends.architectures.decoders.from_config import FAMILIES

    return str(config.get("model_type")) in FAMILIES


def stated_task(files: ModelFiles, texts: int) -> Task:
    """For rows of so many `texts`, or of an image if none.

    An export of a bare encoder states nothing, since it has often lost its pooling's settings.
    """
    config = find_config(transformer_places(files), "config.json")
    head = Head.of(config)
    if not texts:
        return Task.CLASSIFY if head is Head.IMAGE else Task.NONE
    if lists_pooling(files):
        kind = find_config([files], "config_sentence_transformers.json").get("model_type")
        return Task.RERANK if kind == "CrossEncoder" else Task.EMBED
    if head is Head.SEQUENCE:
        return Task.RERANK if texts == 2 and label_count(config) == 1 else Task.CLASSIFY
    if head is Head.TOKEN and texts == 1:
        return Task.TAG
    return Task.EMBED if head is Head.NONE and is_safetensors(files.path) else Task.NONE
