"""Realistic inputs for the benchmark's models: real text, and a synthetic photograph."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks import zoo
from plait.ir import Array

SENTENCES = Path(__file__).resolve().parent.parent / "examples" / "sentences.txt"
DESCRIPTION = (
    "Text is from examples/sentences.txt. Images are synthetic: overlapping textured discs, "
    "with the edges and spectrum of a photograph."
)


def text(batch: int, length: int, lengths: list[int] | None = None) -> dict[str, Array]:
    """Rows full of sentences, or padded after `lengths` tokens. A length of 0 masks a whole row."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    # MiniLM has the vocabulary of BERT-base, so one tokenizer serves both.
    tokenizer = Tokenizer.from_file(hf_hub_download(zoo.MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    sentences = SENTENCES.read_text("utf-8").splitlines()
    ids, mask = np.zeros((2, batch, length), np.int64)
    for row, count in enumerate(lengths or [length] * batch):
        if count:
            tokenizer.enable_truncation(count)
            passage = " ".join((sentences * 3)[row % len(sentences) :])
            ids[row, :count] = tokenizer.encode(passage).ids
            mask[row, :count] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def images(batch: int, size: int = 224) -> dict[str, Array]:
    pixels = np.stack([_dead_leaves(np.random.default_rng(seed), size) for seed in range(batch)])
    # Centred and scaled as for ImageNet.
    return {"pixel_values": ((pixels - 0.45) / 0.225).astype(np.float32)}


def _dead_leaves(random: np.random.Generator, size: int) -> Array:
    """Discs of every scale that hide each other: a standard model of natural images."""
    y, x = np.mgrid[:size, :size] / size
    image = np.full((3, size, size), 0.5)
    for radius in np.sort(0.015 / np.sqrt(random.uniform(0.001, 1, 600)))[::-1]:
        dy, dx = y - random.random(), x - random.random()
        inside = dy**2 + dx**2 < radius**2
        colour = random.uniform(0.1, 0.9) + random.normal(0, 0.1, (3, 1))
        image[:, inside] = colour + 0.1 * (dx + dy)[inside] / radius
    return np.clip(image + random.normal(0, 0.02, image.shape), 0, 1)
