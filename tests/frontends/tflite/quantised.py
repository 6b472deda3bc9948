"""Small files with one quantised operator, and their comparison with LiteRT's reference kernels."""

from typing import NamedTuple

import numpy as np

from tests.frontends.tflite.files import Graph, run_litert, run_plait

BYTES = [np.int8, np.uint8]


class Coded(NamedTuple):
    """Stored integers, which are an input of the file unless `constant`."""

    data: np.ndarray
    quantised: tuple | None = None
    constant: bool = False


def integers(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def floats(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def every(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def zero(dtype, place):
    """The zero point that is `place` above the lowest byte. That of int16 is always 0."""
    return 0 if dtype == np.int16 else np.iinfo(dtype).min + place


def single(type_, operands, dtype, quantised=None, options=None):
    """The file and its inputs. An operand that is not `Coded` is a plain constant, or absent."""
    g, numbers, inputs = Graph(), [], []
    for operand in operands:
        if not isinstance(operand, Coded):
            numbers.append(None if operand is None else g.constant(operand))
        elif operand.constant:
            numbers.append(g.constant(operand.data, operand.quantised))
        else:
            numbers.append(g.input(operand.data.shape, operand.data.dtype, operand.quantised))
            inputs.append(operand.data)
    # Scales for each channel need a shape to go with them.
    shape = inputs[0].shape if quantised and np.size(quantised[0]) > 1 else ()
    return g.output(g.apply(type_, numbers, options, dtype, quantised, shape)).content(), *inputs


def assert_within(steps, content, *inputs, **choices):
    (found,), (expected,) = run_plait(content, *inputs, **choices), run_litert(content, *inputs)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > (expected.dtype != bool) + 1, "the case saturates"
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=0, atol=steps)


def assert_exact(content, *inputs, **choices):
    assert_within(0, content, *inputs, **choices)
