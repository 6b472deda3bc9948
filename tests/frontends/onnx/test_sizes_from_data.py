"""Sizes that data decides: each is right or a clear error, and none compiles anything."""

from itertools import product

import numpy as np
import pytest

import plait
from plait.backends.cpu.jit import Library
from tests.cases.table import END, f32
from tests.models import assert_agree, model, noise, run_onnxruntime

X = noise(2, 3, 4)
FAR = (-END - 1, -5, -1, 0, 2, 9, END)

# A model of x and v, the values of v that it takes, and some that it must refuse.
MODELS = [
    (
        "y = Reshape(x, v)",
        [[6, 4], [0, -1], [-1, 0], [-1, 1]],
        [[-1, -1], [5, -1], [-2, -12], [-2, 12], [0, 0], [END, END], [-1, END], [2**32, 2**32]],
    ),
    ("y = Reshape(Slice(x, [0], [0]), v, allowzero=1)", [[0, 7], [-1, 3]], [[1, 1], [-3, 0]]),
    (
        "a, b = Split(v, [1, 1]); y = Slice(x, a, b, [2]); y1 = Slice(x, a, b, [1], [-2])",
        # ONNX Runtime takes the largest integer as "to the end" even when it steps backwards.
        list(product(FAR, FAR[:-1])),
        [],
    ),
    ("y = Slice(x, [1], v, [2])", [[END], [2**31]], []),
    (
        "y = Pad(x, v, 1.5, [1])",
        [[0, 0], [2, 1], [-1, 2], [-2, -1]],
        [[-2, -2], [END, END], [2**58, 0], [-END - 1, 0]],
    ),
    ("y = Pad(x, v, None, [2], mode='edge')", [[0, 0], [5, -3]], [[1, -4], [2**58, 0]]),
    (
        "y = Expand(x, v)",
        [[1, 1, 1, 1], [5, 2, 1, 4], [0, 1, 3, 1]],
        [[1, 1, 2, 1], [-1, 1, 1, 1], [END, 1, 1, 1]],
    ),
    ("y = ConstantOfShape(v)", [[2, 3], [0, 5]], [[-1, 2], [-1, -1], [END, 2]]),
    ("y = Tile(x, v)", [[1, 1, 1], [2, 0, 1], [3, 1, 2]], [[-1, 1, 1], [-1, -1, 1], [END, 1, 1]]),
    ("y, y1 = Split(x, v, axis=2)", [[1, 3], [0, 4]], [[5, -1], [1, 1], [END, END]]),
    ("y, y1 = TopK(x, v)", [[0], [1], [4]], [[-1], [5], [END]]),
    ("y = OneHot([1, -1], v, [0.0, 1.0])", [[1], [5]], [[-1], [END]]),
    (
        "a, b, c = Split(v, [1, 1, 1]); y = Range(Squeeze(a), Squeeze(b), Squeeze(c))",
        [[0, 5, 1], [5, 0, 1], [5, -4, -2], [-3, 8, 4], [0, 0, -1], [2**40, 2**40 + 7, 3]],
        [[0, 5, 0], [0, END, 1], [-END, END, 1]],
    ),
    (
        "a, b, c = Split(v, [1, 1, 1]); y = Range(Squeeze(a), Squeeze(b), Squeeze(c))",
        [f32(0, 1, 0.25), f32(1, 0, 0.5), f32(1, -1, -0.75)],
        [f32(0, 1, 0), f32(0, np.inf, 1), f32(np.nan, 1, 1), f32(0, 1e18, 1)],
    ),
]


@pytest.fixture
def load(backend, monkeypatch):
    """Loads a model, and then makes any further compilation fail."""

    def load(source):
        loaded = plait.load(source, backends=[backend], strict=True)
        monkeypatch.setattr(Library, "__init__", lambda *_: pytest.fail("LLVM ran after the load"))
        return loaded

    return load


@pytest.mark.parametrize(("text", "valid", "invalid"), MODELS, ids=[row[0] for row in MODELS])
def test_arguments_from_data(load, text, valid, invalid):
    first = np.array(valid[0])
    source = model(text, x="float32[a, b, c]", v=f"{first.dtype}[{first.size}]")
    loaded = load(source)
    for v in invalid:
        with pytest.raises(plait.InputError, match="node 'y'"):
            loaded.run({"x": X, "v": np.array(v)})
    for v in valid:
        feeds = {"x": X, "v": np.array(v)}
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(source, feeds))


def test_axes_from_data():
    loaded = plait.load(model("y = Squeeze(x, v)", x="float32[a, b, c]", v="int64[n]"), strict=True)
    x = noise(1, 3, 1)
    for axes, shape in [([0], (3, 1)), ([-1], (1, 3)), ([2, 0], (3,))]:
        assert loaded(x, np.array(axes)).shape == shape
    for axes in ([1], [3], [0, -3], [END]):
        with pytest.raises(plait.InputError, match="node 'y'"):
            loaded(x, np.array(axes))


def test_the_tail_of_a_detector(load):
    source = model(
        """
        sure = Squeeze(NonZero(Greater(ReduceMax(scores, [0], keepdims=0), bar)), [0])
        b = Gather(boxes, sure)
        s = Gather(scores, sure, axis=1)
        found = NonMaxSuppression(Unsqueeze(b, [0]), Unsqueeze(s, [0]), [50], [0.5], bar)
        pairs = Slice(found, [1], [3], [1])
        y, best = TopK(GatherND(s, pairs), Min(Shape(pairs, end=1), [20]))
        y1 = Gather(Gather(pairs, 0, axis=1), best)
        y2 = Gather(b, Gather(Gather(pairs, 1, axis=1), best))
        """,
        boxes="float32[n, 4]",
        scores="float32[5, n]",
        bar="float32[1]",
    )
    loaded = load(source)
    for n in (300, 1000):
        scores = noise(5, n)
        ranked = np.sort(scores, axis=None)[::-1]
        for count in (0, 1, 7, 900):
            feeds = {"boxes": noise(n, 4), "scores": scores, "bar": ranked[count : count + 1]}
            results = loaded.run(feeds)
            assert len(results["y"]) in range(min(count, 1), min(count, 20) + 1)
            assert_agree(results.values(), run_onnxruntime(source, feeds))
