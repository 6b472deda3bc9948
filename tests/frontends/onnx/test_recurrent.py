"""The form of recurrent layers' loops, their edges, and what they refuse."""

import numpy as np
import pytest

import plait
from plait.frontends.onnx import import_model
from plait.ir import BOX
from plait.ops.control import Loop
from tests.models import assert_agree, model, noise, run_onnxruntime
from tests.passes.harness import optimise


def layer(text, gates=4, x="float32[steps, batch, 3]", **inputs):
    weights = {"W": noise(1, gates * 5, 3), "R": noise(1, gates * 5, 5) / 2}
    return model(text, x=x, **weights | inputs)


@pytest.mark.parametrize(
    ("call", "gates", "products"),
    [
        ("RNN(x, W, R, None, n, h)", 1, 1),
        ("GRU(x, W, R, None, n, h)", 3, 2),
        ("GRU(x, W, R, None, n, h, linear_before_reset=1)", 3, 1),
        ("LSTM(x, W, R, None, n, h, direction='reverse')", 4, 1),
    ],
)
def test_a_step_multiplies_only_the_state_and_keeps_its_type(call, gates, products):
    proto = layer(f"y = {call}", gates, n="int32[rows]", h="float32[1, states, size]")
    (loop,) = (n.op for n in optimise(import_model(proto).graph).nodes if isinstance(n.op, Loop))
    assert not loop.defines
    assert BOX not in loop.results
    assert sum(node.op.name == "MatMul" for node in loop.regions[0].nodes) == products


def test_one_known_step_needs_no_loop():
    graph = import_model(layer("y = LSTM(x, W, R)", x="float32[1, batch, 3]")).graph
    assert not any(isinstance(node.op, Loop) for node in graph.nodes)


def test_any_number_of_steps_and_rows(backend):
    text = "y, y_h = GRU(x, W, R, None, None, h, hidden_size=5, direction='reverse')"
    proto = layer(text, 3, h="float32[1, batch, 5]")
    loaded = plait.load(proto, backends=[backend], strict=True)
    for steps, batch in [(1, 1), (40, 7), (2, 17)]:
        feeds = {"x": noise(steps, batch, 3), "h": noise(1, batch, 5)}
        assert_agree(loaded.run(feeds).values(), run_onnxruntime(proto, feeds))
    for steps, batch in [(0, 2), (3, 0)]:
        h = noise(1, batch, 5)
        assert_agree(loaded(noise(steps, batch, 3), h), [noise(steps, 1, batch, 5), h])


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_is_an_error(length, backend):
    loaded = plait.load(layer("y = LSTM(x, W, R, None, n)", n="int32[batch]"), backends=[backend])
    with pytest.raises(plait.InputError, match=r"node 'y'.*out of range"):
        loaded(noise(4, 2, 3), np.array([4, length], np.int32))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("LSTM(x, W, R, direction='sideways')", "not a direction"),
        ("LSTM(x, W, R, direction='bidirectional')", "size of 2 on axis 0 of R"),
        ("LSTM(x, W, R, hidden_size=4)", "size of 4 on axis 2 of R"),
        ("LSTM(x, W, R, layout=2)", "not a layout"),
        ("LSTM(x, W, R, clip=-1.0)", "cannot clip"),
        ("LSTM(x, W, R, activations=['Tanh'])", "expected 3 activations"),
        ("LSTM(x, W, R, [[1.0]])", "size of 40 on axis 1 of B"),
        ("LSTM(x, W, R, None, None, None, None, [1.0])", "P of rank 2"),
        ("LSTM(x, R, R)", "expected 5 input features, found 3"),
        ("GRU(x, W, R)", "size of 15 on axis 1 of R"),
        # `onnx.reference` ignores these names, so it must not be left to decide.
        ("LSTM(x, W, R, activations=['Tanh', 'Tanh', 'Cosh'])", "'Cosh'"),
    ],
)
def test_a_malformed_layer_is_refused(call, complaint):
    with pytest.raises(plait.PlaitError, match=f"node 'y'.*{complaint}"):
        plait.load(layer(f"y = {call}"))
