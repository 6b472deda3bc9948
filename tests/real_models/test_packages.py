"""Other people's packages, unmodified, give the same answers on `plait.ort` as on the real one."""

import json
import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest

PROGRAM = """
import json, sys, warnings
engine, path = sys.argv[1:]
if engine == "plait":
    import plait.ort
    plait.ort.install()
    warnings.filterwarnings("error", ".*reference backend")
{work}
assert type(session).__module__.startswith(engine)
print(json.dumps(answer))
"""
OCR = """
from rapidocr_onnxruntime import RapidOCR
reader = RapidOCR()
answer, session = reader(path)[0], reader.text_rec.session.session
"""
VAD = """
import numpy, silero_vad, torch
model, audio = silero_vad.load_silero_vad(onnx=True), torch.from_numpy(numpy.load(path))
session = model.session
answer = [
    silero_vad.get_speech_timestamps(audio[:: 16000 // rate], model, sampling_rate=rate)
    for rate in (16000, 8000)
]
"""
SENTENCES = ["Good morning to you all.", "The train leaves at seven.", "Please close the door."]


def answers(work, path):
    for engine in ("plait", "onnxruntime"):
        command = [sys.executable, "-c", PROGRAM.format(work=work), engine, path]
        yield json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.long
def test_rapidocr_reads_the_same_text(page, lines, tmp_path):
    page.save(path := tmp_path / "page.png")
    (boxes, texts, scores), expected = (zip(*found, strict=True) for found in answers(OCR, path))
    real_boxes, real_texts, real_scores = expected
    assert (boxes, texts) == (real_boxes, real_texts)
    np.testing.assert_allclose(scores, real_scores, rtol=1e-4)
    # The model is careless with spaces.
    assert [text.replace(" ", "") for text in texts] == [line.replace(" ", "") for line in lines]


def spoken(sentence, path):
    """At 16 kHz, and followed by a second of silence."""
    subprocess.run(["espeak-ng", "-w", path, sentence], check=True)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.pad(np.interp(times, np.arange(len(samples)), samples), (0, 16000))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is needed to make speech")
def test_silero_vad_finds_the_same_segments(tmp_path):
    speech = np.concatenate([spoken(sentence, tmp_path / "speech.wav") for sentence in SENTENCES])
    np.save(path := tmp_path / "speech.npy", speech.astype(np.float32))
    found, expected = answers(VAD, path)
    assert found == expected
    assert min(map(len, found)) >= len(SENTENCES)
