"""The programs in `examples/`, as a user runs them."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from benchmarks import inputs, zoo
from tests.cli.text_models import configure
from tests.models import model

EXAMPLES = Path(__file__).parents[1] / "examples"


def lines_of(example, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / example, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_semantic_search():
    found = lines_of("semantic_search.py", EXAMPLES / "sentences.txt", "A sleeping pet")
    assert all("cat" in line or "kitten" in line for line in found[:2])


def test_classify_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brightest = model("y = ReduceMean(x, [2, 3], keepdims=0)", x="float32[n, 3, 224, 224]")
    onnx.save(brightest, tmp_path / "model.onnx")
    configure("config", id2label=dict(enumerate(["red", "green", "blue"])))
    configure("preprocessor_config", size={"height": 224, "width": 224}, do_normalize=False)
    for colour in ("blue", "red"):
        Image.new("RGB", (300, 200), colour).save(tmp_path / f"{colour}.JPG")
    found = lines_of("classify_photos.py", tmp_path, tmp_path)
    assert found == [f"{tmp_path / colour}.JPG: {colour}" for colour in ("blue", "red")]


def test_voice_activity(tmp_path):
    sound = np.pad(inputs.voice(1), 16000)
    with wave.open(str(tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((sound * 2**14).astype("<i2").tobytes())
    first, *_, last = lines_of("voice_activity.py", zoo.model_path("silero"), tmp_path / "talk.wav")
    assert first.endswith("starts") and 0.9 < float(first.split()[0]) < 1.5
    assert last.endswith("stops") and 1.5 < float(last.split()[0]) < 2.4
