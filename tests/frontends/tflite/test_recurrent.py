import numpy as np
import pytest

import plait
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.cases import floats
from tests.frontends.tflite.files import RELU, TANH, Graph, load, options

BATCH, STEPS, FEATURES, CELLS = 2, 5, 3, 6


def learnt(g, *shape):
    return g.constant(floats(*shape) / 4)


def lstm_inputs(g, coupled=False, peepholes=False, width=None, norms=False, diagonal=False):
    """The weights, the state and the norms' scales."""

    def gates(*shape, count=4):
        return [None if coupled and gate == 0 else learnt(g, *shape) for gate in range(count)]

    weights = [
        *gates(CELLS, FEATURES),
        *(gates(CELLS) if diagonal else gates(CELLS, width or CELLS)),
        *(gates(CELLS, count=3) if peepholes else [None] * 3),
        *gates(CELLS),
        *([learnt(g, width, CELLS), learnt(g, width)] if width else [None] * 2),
    ]
    state = [g.tensor((BATCH, size), variable=True) for size in (width or CELLS, CELLS)]
    return weights, state, gates(CELLS) if norms else [None] * 4


def rnn_inputs(g):
    weights = [learnt(g, CELLS, FEATURES), learnt(g, CELLS, CELLS), learnt(g, CELLS)]
    return [*weights, g.tensor((BATCH, CELLS), variable=True)]


def sequence_shape(time_major):
    return (STEPS, BATCH, FEATURES) if time_major else (BATCH, STEPS, FEATURES)


def assert_agrees_over_calls(g, shape):
    assert_agrees(g.content(), *([floats(*shape)] for _ in range(3)))


def sequence_lstm(shape, time_major=False, clip=0.0, **form):
    g = Graph()
    table = options(
        "UnidirectionalSequenceLSTM",
        fused_activation_function=TANH,
        cell_clip=clip,
        proj_clip=clip / 2,
        time_major=time_major,
        diagonal_recurrent_tensors=form.get("diagonal", False),
    )
    inputs = [g.input(shape), *(x for group in lstm_inputs(g, **form) for x in group)]
    return g.output(g.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table))


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"time_major": True, "coupled": True, "peepholes": True},
        {"peepholes": True, "width": 4, "norms": True, "clip": 0.4},
        {"diagonal": True},
    ],
    ids=str,
)
def test_an_lstm_over_a_sequence(form):
    shape = sequence_shape(form.get("time_major"))
    assert_agrees_over_calls(sequence_lstm(shape, **form), shape)


def test_a_sequence_in_two_calls_is_the_sequence_in_one():
    x = floats(BATCH, STEPS, FEATURES)
    with load(sequence_lstm((BATCH, -1, FEATURES)).content()) as model:
        whole = model(x)
        model.reset()
        parts = [model(x[:, :2]), model(x[:, 2:])]
    np.testing.assert_allclose(np.concatenate(parts, 1), whole, atol=1e-6)


def test_a_batch_that_the_state_does_not_hold_is_refused():
    content = sequence_lstm((-1, STEPS, FEATURES)).content()
    with load(content) as model, pytest.raises(plait.InputError, match="state"):
        model(floats(BATCH + 1, STEPS, FEATURES))


def test_one_step_of_an_lstm():
    g, shape = Graph(), (BATCH, FEATURES)
    inputs = [g.input(shape), *(x for group in lstm_inputs(g, width=4) for x in group)]
    g.output(g.apply("LSTM", inputs, options("LSTM", fused_activation_function=RELU)))
    assert_agrees_over_calls(g, shape)


@pytest.mark.parametrize("merged", [False, True])
def test_a_bidirectional_lstm(merged):
    g, shape = Graph(), sequence_shape(merged)
    (forward, first, _), (backward, second, _) = lstm_inputs(g), lstm_inputs(g, peepholes=True)
    inputs = [g.input(shape), *forward, *backward, *first, *second, *[None] * 9]
    fields = {"fused_activation_function": TANH, "merge_outputs": merged, "time_major": merged}
    outputs = [g.tensor() for _ in range(2 - merged)]
    table = options("BidirectionalSequenceLSTM", **fields)
    g.output(*g.operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, table))
    assert_agrees_over_calls(g, shape)


def test_the_three_forms_of_rnn():
    g, shape, fused = Graph(), sequence_shape(False), {"fused_activation_function": TANH}
    x = g.input(shape)
    step = g.apply("SUM", [x, g.constant(1)], options("Reducer"))
    both = [x, *rnn_inputs(g), *rnn_inputs(g), None, None, None]
    merged = options("BidirectionalSequenceRNN", merge_outputs=True, **fused)
    g.output(
        g.apply("RNN", [step, *rnn_inputs(g)], options("RNN", fused_activation_function=RELU)),
        g.apply(
            "UNIDIRECTIONAL_SEQUENCE_RNN", [x, *rnn_inputs(g)], options("SequenceRNN", **fused)
        ),
        g.apply("BIDIRECTIONAL_SEQUENCE_RNN", both, merged),
    )
    assert_agrees_over_calls(g, shape)


def test_svdf_remembers_and_forgets():
    g, shape, filters, memory = Graph(), (BATCH, FEATURES), 8, 3
    weights = [learnt(g, filters, FEATURES), learnt(g, filters, memory), learnt(g, filters // 2)]
    state = g.tensor((BATCH, filters * memory), variable=True)
    table = options("SVDF", rank=2, fused_activation_function=RELU)
    g.output(g.apply("SVDF", [g.input(shape), *weights, state], table))
    assert_agrees(g.content(), *([floats(*shape)] for _ in range(memory + 2)))
