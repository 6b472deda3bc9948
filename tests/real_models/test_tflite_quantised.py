"""Whole quantised models, against LiteRT's reference kernels.

Most are exact. Where an operator is not, the bound is twice the drift between LiteRT's own kernels.
"""

import os
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from PIL import Image, ImageDraw, ImageFilter

from benchmarks import inputs
from tests.frontends.tflite.files import Reference, load, outputs_of

CALLS = 20
OPTIMISED = OpResolverType.BUILTIN
HYBRID = ("CONV_2D", "FULLY_CONNECTED")


def content_of(name):
    if not (folder := os.environ.get("PLAIT_TFLITE_MODELS")):
        pytest.skip("PLAIT_TFLITE_MODELS does not name a folder of real TFLite models")
    return (Path(folder) / f"{name}.tflite").read_bytes()


@cache
def pictures():
    planes = inputs.images(CALLS, 160, 160)["pixel_values"] * 0.225 + 0.45
    return [Image.fromarray(np.uint8(each.transpose(1, 2, 0).clip(0, 1) * 255)) for each in planes]


def with_a_person(picture, random):
    """Discs alone are all background to a model that looks for people and things."""
    picture = picture.filter(ImageFilter.GaussianBlur(12)).resize((513, 513))
    draw, x, skin = ImageDraw.Draw(picture), random.integers(170, 340), (224, 172, 140)
    shirt, trousers = map(tuple, random.integers(0, 120, (2, 3)).tolist())
    for side in (-1, 1):
        draw.line([x + side * 25, 300, x + side * 45, 500], trousers, 44)
        draw.line([x + side * 50, 150, x + side * 90, 290], skin, 26)
    draw.rounded_rectangle([x - 58, 130, x + 58, 320], 30, shirt)
    draw.ellipse([x - 38, 25, x + 38, 100], (50, 30, 20))
    draw.ellipse([x - 33, 45, x + 33, 135], skin)
    return picture.filter(ImageFilter.GaussianBlur(1.5))


def photographs(detail, images=None):
    for image in images or pictures():
        pixels = np.asarray(image.resize(detail["shape"][2:0:-1].tolist()))[None]
        yield (pixels + np.int16(np.iinfo(detail["dtype"]).min)).astype(detail["dtype"])


def portraits(detail):
    random = np.random.default_rng(0)
    return photographs(detail, [with_a_person(picture, random) for picture in pictures()])


def spectra(detail):
    """Consecutive frames of a voice, on a logarithmic scale, over the whole range of int8."""
    frames, bins = detail["shape"][1:3]
    sound = inputs.voice(CALLS * frames * 512 / 16000 + 0.1)[: CALLS * frames * 512]
    levels = np.log(abs(np.fft.rfft(sound.reshape(-1, 512)))[:, :bins] + 1e-3)
    stored = np.interp(levels, (levels.min(), levels.max()), (-128, 127)).astype(np.int8)
    return stored.reshape(CALLS, *detail["shape"])


def in_a_row(name, make_inputs, *resolvers):
    """Plait's outputs for each call, then the reference kernels', then those of other kernels."""
    content = content_of(name)
    others = [Reference(content), *(Reference(content, resolver) for resolver in resolvers)]
    (detail,) = others[0].interpreter.get_input_details()
    calls = list(make_inputs(detail))
    with load(content) as model:
        results = [[outputs_of(model, x) for x in calls], *(list(map(o, calls)) for o in others)]
    assert len({outputs[0].tobytes() for outputs in results[1]}) > 2, "the inputs move nothing"
    return results


@pytest.mark.parametrize(
    ("name", "make_inputs"),
    [
        ("vww_96_int8", photographs),
        ("mobilenet_v1_0.25_128_quant", photographs),
        ("kws_ref_model", spectra),
    ],
)
def test_a_classifier_is_within_the_drift(name, make_inputs):
    found, expected, optimised = np.array(in_a_row(name, make_inputs, OPTIMISED), int)
    ours, theirs = (abs(each - expected).max(-1).mean() for each in (found, optimised))
    assert ours <= max(2 * theirs, 2)
    assert abs(found - expected).max() <= 1, "only the final softmax may differ"


@pytest.mark.parametrize(
    ("name", "make_inputs"),
    [
        ("dtln_noise_suppression", spectra),
        ("okay_nabu", spectra),
        pytest.param("movenet_single_pose_lightning_ptq", portraits, marks=pytest.mark.long),
        pytest.param("deeplabv3_mnv2_dm05_pascal_quant", portraits, marks=pytest.mark.long),
    ],
)
def test_a_model_is_exact(name, make_inputs):
    found, expected = map(np.array, in_a_row(name, make_inputs))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.long
def test_ssd_detects_the_same_objects():
    calls = in_a_row("coco_ssd_mobilenet_v1_1.0_quant_2018_06_29", photographs)
    for (boxes, *rest), (expected_boxes, *expected) in zip(*calls, strict=True):
        np.testing.assert_allclose(boxes, expected_boxes, rtol=0, atol=1e-5)
        for ours, theirs in zip(rest, expected, strict=True):  # Classes, scores and their count.
            np.testing.assert_array_equal(ours, theirs, strict=True)


def denoised(run):
    """A voice, block by block. Each call is fed the state that the last one gave."""
    state, blocks = np.zeros((1, 2, 128, 2), np.float32), []
    for block in inputs.voice(1)[: CALLS * 512].reshape(CALLS, 1, 1, 512):
        block, state = run(block, state)
        blocks.append(block.ravel())
    return np.array(blocks)


def test_a_hybrid_model_is_within_the_drift():
    content = content_of("dtln_model_quant_2")
    expected, optimised = denoised(Reference(content)), denoised(Reference(content, OPTIMISED))
    with load(content) as model:
        found = denoised(partial(outputs_of, model))
    sizes = np.linalg.norm(expected, axis=1)
    ours, theirs = (np.linalg.norm(each - expected, axis=1) / sizes for each in (found, optimised))
    assert ours.mean() <= 2 * theirs.mean()
    assert np.median(ours) < 1e-4


def distance_from_a_tie(lite):
    """Of all that the last call's products quantised, in steps."""
    products = [op for op in lite._get_ops_details() if op["op_name"] in HYBRID]
    rows = [lite.get_tensor(op["inputs"][0]).astype(float) for op in products]
    return min(abs(row * 127 / abs(row).max() % 1 - 0.5).min() for row in rows if row.any())


def test_a_hybrid_model_agrees_on_every_call_that_rounds_no_tie():
    """At a tie, the last bit of a sum or of a sigmoid moves an activation by a whole step."""
    content = content_of("dtln_model_quant_2")
    reference, errors = Reference(content, experimental_preserve_all_tensors=True), []

    def compared(*feeds):
        expected = reference(*feeds)
        if distance_from_a_tie(reference.interpreter) > 1e-5:
            pairs = zip(outputs_of(model, *feeds), expected, strict=True)
            errors.append(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs))
        return expected

    with load(content) as model:
        denoised(compared)
    assert len(errors) >= CALLS - 2 and max(errors) < 1e-4
