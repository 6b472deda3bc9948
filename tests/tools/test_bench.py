import math

import numpy as np
import pytest

from plait import BackendError, InputError
from plait.frontends.onnx import import_model
from plait.tools.bench import rounds
from plait.tools.bench.agreement import relative_error
from plait.tools.bench.worker import Worker
from plait.tools.sample_inputs import generate_feeds
from tests.models import model, noise


def test_a_crash_is_an_error_and_not_a_hang():
    with Worker("onnxruntime") as worker:
        worker._process.kill()
        with pytest.raises(BackendError, match="onnxruntime crashed"):
            worker.time(1)


def test_generated_inputs_are_valid():
    names = ("tokens", "attention_mask", "token_type_ids", "position_ids")
    source = model(
        "y = Gather(E, Reshape(tokens, [-1]))",
        E=noise(7, 2),
        pixels="float32[batch, c, h, w]",
        **dict.fromkeys(names, "int32[-1, -1]"),
    )
    feeds = generate_feeds(import_model(source), {"tokens": (2, 100)})
    assert feeds["pixels"].shape == (1, 3, 224, 224)
    assert {(feeds[name].shape, feeds[name].dtype.name) for name in names} == {((2, 100), "int32")}
    values = [set(feeds[name].flat) for name in names]
    assert values == [set(range(7)), {1}, {0}, set(range(100))]


def test_a_size_with_no_usual_value_is_asked_for():
    module = import_model(model("y = Neg(x)", x="float32[batch, samples]"))
    with pytest.raises(InputError, match="`shape=x="):
        generate_feeds(module, {})


def test_the_figure_is_the_median_of_the_rounds_ratios():
    times = {"plait": [1, 10, 100], "a": [2, 90, 200], "b": [5, 50, 500]}
    result = rounds.Comparison("a", {}, times)
    assert (result.speedup("a"), result.speedup("b"), result.fastest_peer) == (2, 5, "a")


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([0], [0], 0),
        ([], [], 0),
        ([math.nan, math.inf, 1], [math.nan, math.inf, 1], 0),
        ([1], [0], math.inf),
        ([math.nan], [1], math.inf),
        ([-math.inf], [math.inf], math.inf),
        ([1], [1, 1], math.inf),
    ],
)
def test_relative_error(found, expected, error):
    assert relative_error(np.array(found), np.array(expected)) == error


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4"])
def test_inputs_of_types_that_numpy_lacks_are_random(dtype):
    source = model("y = Cast(x, to=1)", x=f"{dtype}[batch, 64]")
    values = generate_feeds(import_model(source), {})["x"]
    assert values.dtype.name == dtype and len(set(values.astype(float).flat)) > 4
