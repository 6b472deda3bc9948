"""Compares Plait with LiteRT's reference kernels, on floats and plain integers."""

import numpy as np

from tests.frontends.tflite.files import Reference, load, outputs_of


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_agrees(content, *calls):
    """Each call is a list of inputs. They run in a row, so state counts."""
    reference = Reference(content)
    with load(content) as model:
        for inputs in calls:
            assert_same(outputs_of(model, *inputs), reference(*inputs))
