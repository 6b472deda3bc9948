"""The models in the wheels silero-vad and rapidocr-onnxruntime, wholly on the CPU backend."""

from functools import cache

import numpy as np
import onnxruntime
import pytest

import plait
from benchmarks import inputs, zoo
from plait.tools.bench.agreement import relative_error

TOLERANCE = 1e-4


@cache
def engines(name):
    path, options = zoo.model_path(name), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = plait.load(path, backends=["cpu"], strict=True)
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: list(model.run(feeds).values()), lambda feeds: session.run(None, feeds)


def agreed(name, work):
    """What `work` gives on ONNX Runtime, once it has given the same on Plait."""
    found, expected = map(work, engines(name))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < TOLERANCE
    return expected


def chunks(rate, seed=0):
    """32 ms each, after the last eighth of the one before."""
    size = rate * 32 // 1000
    windows = np.lib.stride_tricks.sliding_window_view(inputs.voice(3, rate, seed), size * 9 // 8)
    return windows[::size]


@pytest.mark.parametrize(
    ("name", "rate", "batch"),
    [("silero", 16000, 1), ("silero", 8000, 1), ("silero", 8000, 3), ("silero-16k", 16000, 2)],
)
def test_silero_over_a_stream(name, rate, batch):
    stream = np.stack([chunks(rate, seed) for seed in range(batch)], axis=1)

    # Each engine carries its own state, so any error can build up.
    def work(run):
        steps = [(None, np.zeros((2, batch, 128), np.float32))]
        for chunk in stream:
            steps.append(run({"input": chunk, "state": steps[-1][1], "sr": np.array(rate)}))
        return [np.stack(series) for series in zip(*steps[1:], strict=True)]

    speech, _ = agreed(name, work)
    assert speech.min() < 0.2 and speech.max() > 0.8


def test_silero_over_blocks_of_chunks():
    def work(run):
        h = c = np.zeros((1, 1, 128), np.float32)
        speech = []
        for block in np.split(chunks(16000), [1, 8, 60]):
            probabilities, h, c = run({"input": block, "h": h, "c": c})
            speech.append(probabilities)
        return np.concatenate(speech), h, c

    speech, _, _ = agreed("silero-sequence", work)
    assert speech.min() < 0.2 and speech.max() > 0.8


def pixels(images, size):
    batch = np.stack([image.resize(size) for image in images]).transpose(0, 3, 1, 2)
    return {"x": (batch / 127.5 - 1).astype(np.float32)}


@pytest.fixture
def strips(page):
    boxes = [(16, 20, 460, 72), (16, 84, 480, 136), (320, 152, 530, 204)]
    return [page.crop(box) for box in boxes]


@pytest.mark.parametrize(("batch", "size"), [(1, (544, 224)), (2, (352, 160))])
def test_ocr_detection(page, batch, size):
    feeds = pixels([page, page.rotate(4, fillcolor="ivory")][:batch], size)
    (text,) = agreed("ocr-detection", lambda run: run(feeds))
    assert 0.02 < (text > 0.5).mean() < 0.5


def test_ocr_classification(strips):
    (turned,) = agreed("ocr-classification", lambda run: run(pixels(strips, (192, 48))))
    assert turned.argmax(axis=1).tolist() == [0, 0, 1]


@pytest.mark.parametrize(("batch", "width"), [(3, 320), (1, 411)])
def test_ocr_recognition(strips, batch, width):
    feeds = pixels(strips[:batch], (width, 48))
    (characters,) = agreed("ocr-recognition", lambda run: run(feeds))
    assert len(set(characters[0].argmax(axis=1))) > 10
