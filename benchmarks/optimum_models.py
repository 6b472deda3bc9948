"""Optimum's own exports, made once into an ignored folder, and what to ask of them.

Optimum is in `build/libraries`, which must be on the path. It is imported late, since
`plait.ort.install` has to come first.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from plait.ir import Array

FOLDER = Path(__file__).resolve().parent.parent / "models" / "optimum"
_EXPORTS = {
    "classifier": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
    ),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PASSAGE = (
    "The train to the coast leaves at seven in the morning, and we must not be late, "
    "because there is no other until the evening."
)
RATE = 16000


def exported(name: str) -> Path:
    """As `optimum-cli export onnx` writes it, with merged decoders."""
    # The folder is renamed only when complete, so an interrupted export is redone.
    folder, unfinished = FOLDER / name, FOLDER / f"{name}.partial"
    if not folder.exists():
        from optimum.exporters.onnx import main_export

        source, task = _EXPORTS[name]
        main_export(source, unfinished, task, do_validation=False)
        os.rename(unfinished, folder)
    return folder


def spoken(text: str) -> tuple[Array, int]:
    """By Piper, without its noise. With the rate of the samples."""
    from piper import PiperVoice, SynthesisConfig

    repo, file = _VOICE
    voice = PiperVoice.load(hf_hub_download(repo, file), hf_hub_download(repo, f"{file}.json"))
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([each.audio_float_array for each in chunks]), voice.config.sample_rate


def recording() -> Array:
    """Of the passage. It is kept, so that every engine hears the same."""
    path, unfinished = FOLDER / "passage.npy", FOLDER / "passage.partial.npy"
    if not path.exists():
        from scipy.signal import resample_poly

        samples, rate = spoken(PASSAGE)
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.save(unfinished, resample_poly(samples, RATE, rate))
        os.replace(unfinished, path)
    return np.load(path)


def translation(**options: Any) -> tuple[Callable[..., Any], Any]:
    """t5-small's `generate`, on the passage with four beams, and the tokenizer."""
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    folder = exported("t5-small")
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(f"translate English to German: {PASSAGE}", return_tensors="pt")
    return partial(model.generate, **tokens, num_beams=4, max_new_tokens=64), tokenizer


def transcription(**options: Any) -> tuple[Callable[..., Any], Any]:
    """whisper-tiny's `generate`, on the recording, and the tokenizer."""
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    folder = exported("whisper-tiny")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, **options)
    processor = AutoProcessor.from_pretrained(folder)
    features = processor(recording(), sampling_rate=RATE, return_tensors="pt").input_features
    return partial(model.generate, features, language="en"), processor.tokenizer
