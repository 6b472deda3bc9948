"""Malformed nodes that index, sort or sum along axes are refused by name."""

import numpy as np
import pytest

import plait
from tests.models import model, noise


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Einsum(x, equation='i')", "does not fit"),
        ("Einsum(x, equation='i.j')", "cannot read"),
        ("Einsum(x, equation='ij,jk')", "2 terms for 1"),
        ("Einsum(x, equation='ij->ik')", "no input has"),
        ("Einsum(x, equation='ii')", "sizes 2 and 3"),
        ("Einsum(x, x, equation='ij,jk')", "cannot broadcast"),
        ("Pad(x, [0, 0, 1, 1], mode='mirror')", "not a mode"),
        ("Tile(x, [2])", "1 repeats for 2"),
        ("Trilu(x, [1, 2])", "1 element in k"),
        ("CumSum(x, [0, 1])", "one axis"),
        ("GatherElements(x, [0])", "ranks"),
        ("GatherElements(x, [[0], [0], [0]], axis=1)", "span 3"),
        ("ScatterND(x, [[0]], [[1.0, 2.0]])", "expected 3 updates"),
        ("ScatterND(x, [[0, 0]], [1.0], reduction='sum')", "not a reduction"),
        ("ScatterElements(Slice(x, [0], [0]), [[0]], [[1.0]])", "empty tensor"),
        ("TensorScatter(x, x, axis=0)", "batch axis"),
        ("ReverseSequence(x, [1, 1, 1], batch_axis=0)", "must be 0 and 1"),
        ("ArgMax(Slice(x, [0], [0]))", "cannot choose 1 of 0"),
        ("OneHot([0], 2, [1.0])", "expected 2 values"),
        ("NonMaxSuppression(x, x)", "rank 3"),
        ("NonMaxSuppression([[[0.0, 0, 1, 1]]], Unsqueeze(x, [0]))", "1 boxes and 3 scores"),
    ],
)
def test_at_load(call, complaint):
    with pytest.raises(plait.ModelError, match=f"node 'y'.*{complaint}"):
        plait.load(model(f"y = {call}", opset=24, x="float32[2, 3]"))


@pytest.mark.parametrize("call", ["ReverseSequence(x, n)", "TensorScatter(x, x, n, axis=1)"])
def test_a_position_outside_its_sequence(call, backend):
    source = model(f"y = {call}", opset=24, x="float32[2, 2]", n="int64[2]")
    loaded = plait.load(source, backends=[backend], strict=True)
    for position in (-1, 3, 2**63 - 1, -(2**63)):
        with pytest.raises(plait.InputError, match=r"node 'y'.*out of range"):
            loaded(noise(2, 2), np.array([0, position]))
