"""Public TFLite files with float weights, against LiteRT's reference kernels."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.frontends.tflite.files import Reference, load, outputs_of


def content_of(name):
    if not (folder := os.environ.get("PLAIT_TFLITE_MODELS")):
        pytest.skip("PLAIT_TFLITE_MODELS does not name a folder of TFLite files")
    return (Path(folder) / f"{name}.tflite").read_bytes()


def errors_over(name, calls):
    """The relative distance of each output, over calls in a row."""
    content = content_of(name)
    reference = Reference(content)
    with load(content) as model:
        return [
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            for inputs in calls
            for ours, theirs in zip(outputs_of(model, *inputs), reference(*inputs), strict=True)
        ]


@pytest.mark.parametrize(
    ("name", "size", "scale"), [("pretrainedResnet", 32, 1), ("vww_96_float", 96, 1 / 255)]
)
def test_an_image_classifier(page, name, size, scale):
    crops = [page.crop((x, 0, x + 224, 224)).resize((size, size)) for x in (0, 100, 200)]
    images = np.stack(crops).astype(np.float32) * np.float32(scale)
    assert max(errors_over(name, [[images[:1]], [images]])) < 1e-4


def test_an_lstm_keeps_its_state():
    images = np.random.default_rng(0).random((20, 1, 28, 28), np.float32) ** 4
    assert max(errors_over("trained_lstm", [[image] for image in images])) < 1e-4
    with load(content_of("trained_lstm")) as model:
        first, second = model(images[0]), model(images[0])
        model.reset()
        assert np.array_equal(model(images[0]), first)
    assert not np.array_equal(second, first)


@pytest.mark.parametrize("name", ["multi_subgraphs_while", "nested_while"])
def test_loops(name):
    assert max(errors_over(name, [[np.array(x, np.float32)] for x in (1, 2.5)])) < 1e-4
