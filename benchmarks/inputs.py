"""Realistic inputs for the benchmark's models: real text, and synthetic photographs and sounds."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks import exports, zoo
from plait.frontends import import_model
from plait.ir import Array
from plait.runtime.interface import input_specs

SENTENCES = Path(__file__).resolve().parent.parent / "examples" / "sentences.txt"
DESCRIPTION = (
    "Text is from examples/sentences.txt. Images are synthetic: overlapping textured discs, "
    "with the edges and spectrum of a photograph. So is sound: vowels, between pauses."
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


def gpt2_text(batch: int, length: int) -> dict[str, Array]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(exports.GPT2, "tokenizer.json"))
    ids = tokenizer.encode(" ".join(SENTENCES.read_text("utf-8").splitlines())).ids
    return {"input_ids": np.resize(np.array(ids, np.int64), (batch, length))}


def voice(seconds: float, rate: int = 16000, seed: int = 0) -> Array:
    """Vowels of changing pitch, as harmonics under three resonances, with pauses and some hiss."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    knots = np.arange(0, seconds + 0.2, 0.2)

    def wandering(low: float, high: float) -> Array:
        return np.interp(time, knots, random.uniform(low, high, len(knots)))

    pitch = wandering(100, 150)
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    formants = [wandering(300, 800), wandering(900, 2200), wandering(2400, 3000)]
    sound = np.zeros_like(time)
    for harmonic in range(1, 26):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 90) ** 2) for formant in formants)
        sound += gain / harmonic * np.sin(harmonic * phase)
    syllables = np.abs(np.sin(2 * np.pi * 2.5 * time)) * (time % 1.6 < 1.0)
    return (0.4 * sound * syllables + random.normal(0, 0.002, len(time))).astype(np.float32)


def silero_chunk() -> dict[str, Array]:
    """32 ms at 16 kHz, after the 64 samples of context that the model expects."""
    state = np.zeros((2, 1, 128), np.float32)
    return {"input": voice(1)[None, 1024:1600], "state": state, "sr": np.array(16000, np.int64)}


def spectrograms(batch: int) -> dict[str, Array]:
    from transformers import WhisperFeatureExtractor

    sounds = [voice(30 - 11 * (row % 3), seed=row) for row in range(batch)]
    features = WhisperFeatureExtractor()(sounds, sampling_rate=16000, return_tensors="np")
    return {"input_features": features["input_features"]}


def additions(trips: int) -> dict[str, Array]:
    start, step = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    return {"trips": np.array(trips, np.int64), "start": start, "step": step}


def images(batch: int, height: int = 224, width: int = 224) -> dict[str, Array]:
    squares = (_dead_leaves(np.random.default_rng(n), max(height, width)) for n in range(batch))
    pixels = np.stack([square[:, :height, :width] for square in squares])
    # Centred and scaled as for ImageNet.
    return {"pixel_values": ((pixels - 0.45) / 0.225).astype(np.float32)}


def waveform(seconds: float) -> dict[str, Array]:
    sound = voice(seconds)
    return {"input_values": ((sound - sound.mean()) / sound.std())[None]}


def printed(batch: int, height: int, width: int) -> dict[str, Array]:
    """Lines of black text on white, as the OCR models take them."""
    from PIL import Image, ImageDraw, ImageFont

    sentences, font = SENTENCES.read_text("utf-8").splitlines(), ImageFont.load_default(30)
    pages = []
    for number in range(batch):
        page = Image.new("RGB", (width, height), "white")
        for top, sentence in zip(range(6, height, 48), sentences[number:], strict=False):
            ImageDraw.Draw(page).text((6, top), sentence, "black", font)
        pages.append(np.asarray(page).transpose(2, 0, 1))
    return {"x": np.array(np.stack(pages) / 127.5 - 1, np.float32, order="C")}


def image_for(model: str) -> dict[str, Array]:
    """With the channels last, and pixels that span 0 to 1, or all the integers of a byte."""
    (spec,) = input_specs(import_model(zoo.model_path(model)))
    assert spec.shape and spec.dtype
    height, width = map(int, spec.shape[1:3])
    square = _with_figure(_dead_leaves(np.random.default_rng(0), max(height, width)))
    pixels = square.transpose(1, 2, 0)[None, :height, :width]
    if spec.dtype.kind != "f":
        pixels = np.rint(255 * pixels) + np.iinfo(spec.dtype).min
    return {spec.name: np.ascontiguousarray(pixels, spec.dtype)}


def _with_figure(scene: Array) -> Array:
    """Without a person in it, every pixel is background, and any segmentation would agree."""
    y, x = np.mgrid[: scene.shape[1], : scene.shape[2]] / scene.shape[1]
    skin, dark, shirt, trousers = (
        (0.85, 0.65, 0.52),
        (0.15, 0.1, 0.08),
        (0.7, 0.15, 0.15),
        (0.15, 0.2, 0.4),
    )
    # Ellipses, mirrored about the middle: the centre, the radii and the colour.
    parts = [
        (0.8, 0.055, 0.22, 0.055, trousers),
        (0.55, 0.165, 0.13, 0.028, skin),
        (0.47, 0, 0.2, 0.125, shirt),
        (0.38, 0.135, 0.09, 0.048, shirt),
        (0.26, 0, 0.04, 0.03, skin),
        (0.145, 0, 0.075, 0.07, dark),
        (0.18, 0, 0.07, 0.058, skin),
        (0.165, 0.024, 0.006, 0.011, dark),
        (0.215, 0, 0.005, 0.02, shirt),
    ]
    image = 0.45 + 0.3 * scene
    for down, across, tall, wide, colour in parts:
        reach = ((y - down) / tall) ** 2 + ((abs(x - 0.5) - across) / wide) ** 2
        shaded = np.reshape(colour, (3, 1, 1)) * (1 - 0.3 * reach) + 0.08 * (scene - 0.5)
        image = np.where(reach < 1, shaded, image)
    return np.clip(image, 0, 1)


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
