import numpy as np
import pytest
from flatbuffers import flexbuffers

import plait
from plait.frontends.tflite.importer import import_model
from tests.frontends.tflite.agreement import assert_same
from tests.frontends.tflite.files import Graph, run_litert, run_plait

ANCHORS, CLASSES = 40, 3
SETTINGS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "num_classes": CLASSES,
    "nms_score_threshold": 0.25,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
CODES, SCORES, PLACES = (1 / 32, 128), (1 / 256, 0), (1 / 256, 0)


def detector(settings, quantised=False):
    """A file and its inputs. Scores are in steps of 1/256, so some tie and some are at a limit."""
    random, g = np.random.default_rng(1), Graph()

    def drawn(shape, scale, zero):
        steps = random.integers(16, 256, shape)
        return steps.astype(np.uint8) if quantised else ((steps - zero) * scale).astype(np.float32)

    codes, scores = drawn((1, ANCHORS, 6), *CODES), drawn((1, ANCHORS, CLASSES + 1), *SCORES)
    inputs = [
        g.input(codes.shape, codes.dtype, quantised and CODES),
        g.input(scores.shape, scores.dtype, quantised and SCORES),
        g.constant(drawn((ANCHORS, 4), *PLACES), quantised and PLACES),
    ]
    outputs, table = [g.tensor() for _ in range(4)], bytes(flexbuffers.Dumps(settings))
    g.output(*g.operator("TFLite_Detection_PostProcess", inputs, outputs, table))
    return g.content(), codes, scores


@pytest.mark.parametrize(
    ("changes", "quantised"),
    [
        ({}, False),
        ({"max_detections": 50, "nms_score_threshold": 0.75}, True),
        ({"max_classes_per_detection": 2, "max_detections": 30}, False),
        ({"use_regular_nms": True}, True),
        ({"use_regular_nms": True, "detections_per_class": 2}, False),
        ({"use_regular_nms": True, "nms_score_threshold": 0.96}, False),
    ],
    ids=str,
)
def test_detections_agree_with_litert(changes, quantised):
    settings = SETTINGS | changes
    arguments = detector(settings, quantised)
    *found, count = run_plait(*arguments)
    *expected, expected_count = run_litert(*arguments)
    assert count == expected_count > 1
    # LiteRT does not clear the places that it leaves unused.
    used = int(count.item()) * settings["max_classes_per_detection"]
    for array in expected:
        array[:, used:] = 0
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"num_classes": 3}, "lack max_detections"),
        (SETTINGS | {"max_detections": 2**30}, "out of range"),
        (SETTINGS | {"num_classes": 2}, "background"),
        ([1, 2], "damaged"),
    ],
)
def test_impossible_options_are_refused(settings, complaint):
    with pytest.raises(plait.ModelError, match=complaint):
        import_model(detector(settings)[0])
