import numpy as np
import pytest

import plait
from tests.frontends.tflite.files import RELU, TANH, Graph, Reference, load, options, outputs_of
from tests.frontends.tflite.quantised import floats, integers

BATCH, FEATURES, CELLS = 3, 10, 24


class Weights:
    def __init__(self, g):
        self.g = g

    def __call__(self, *shape, scale=0.004, dtype=np.int8):
        seed = len(self.g.table.tensors)
        data = np.maximum(integers(shape, dtype, seed), -np.iinfo(dtype).max)
        return self.g.constant(data, (scale * (1 + seed / 20), 0))


def lstm(steps, integer, coupled=False, peepholes=False, width=None, cell_scale=2**-11, **fields):
    g, size = Graph(), width or CELLS
    weights, hidden = Weights(g), (0.008, -5) if integer else None
    dtype, used = np.int8 if integer else np.float32, [not coupled, True, True, True]

    def bias(count):
        data = floats(count, len(g.table.tensors))
        return (
            g.constant((data * 3000).astype(np.int32), (1e-4, 0)) if integer else g.constant(data)
        )

    def peephole():
        return weights(CELLS, scale=1e-5, dtype=np.int16) if integer else weights(CELLS)

    shape = (steps, BATCH, FEATURES) if fields.get("time_major") else (BATCH, steps, FEATURES)
    inputs = [
        g.input(shape, dtype, (0.03, 11) if integer else None),
        *(weights(CELLS, FEATURES) if each else None for each in used),
        *(weights(CELLS, size) if each else None for each in used),
        *(peephole() if each and peepholes else None for each in used[:3]),
        *(bias(CELLS) if each else None for each in used),
        *((weights(width, CELLS, scale=0.001), bias(width)) if width else (None, None)),
        g.tensor((BATCH, size), dtype, hidden, variable=True),
        g.tensor((BATCH, CELLS), *(np.int16, (cell_scale, 0)) if integer else (), variable=True),
        *[None] * 4,
    ]
    inner = [g.tensor((0,), np.int16, (2**-12, 0)) for _ in range(4)]
    inner.append(g.tensor((0,), np.int8, (0.0075, 3) if width else (0.008, -5)))
    table = options("UnidirectionalSequenceLSTM", fused_activation_function=TANH, **fields)
    result = g.tensor((*shape[:2], size), dtype, hidden)
    g.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result], table, inner if integer else None)
    return g.output(result).content(), shape


def assert_follows(content, calls, tolerance, **choices):
    reference = Reference(content)
    with load(content, **choices) as model:
        for x in calls:
            (found,), (expected,) = outputs_of(model, x), reference(x)
            assert found.dtype == expected.dtype and len(np.unique(expected)) > 5
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


VARIANTS = [
    {},
    {"coupled": True, "time_major": True},
    {"peepholes": True, "cell_clip": 0.9},
    {"width": 7, "proj_clip": 0.6},
]


@pytest.mark.parametrize("variant", [*VARIANTS, {"cell_scale": 2**-9}, {"cell_scale": 2**-15}])
def test_the_integer_lstm_is_exact(variant):
    content, shape = lstm(12, integer=True, **variant)
    assert_follows(content, [integers(shape, np.int8, seed) for seed in range(20)], 0)


def test_the_integer_lstm_is_exact_on_the_reference_backend():
    content, shape = lstm(1, integer=True)
    calls = [integers(shape, np.int8, seed) for seed in range(20)]
    assert_follows(content, calls, 0, backends=["reference"])


def test_a_cell_needs_a_power_of_two_as_its_scale():
    with pytest.raises(plait.ModelError, match="expected a power of two"):
        load(lstm(1, integer=True, cell_scale=0.0007)[0])


@pytest.mark.parametrize("variant", [*VARIANTS, {"asymmetric_quantize_inputs": True}])
def test_a_hybrid_lstm(variant):
    content, shape = lstm(3, integer=False, **variant)
    assert_follows(content, [floats(shape, seed) for seed in range(3)], 1e-5)


@pytest.mark.parametrize("type_", ["RNN", "SVDF"])
def test_the_other_hybrid_layers(type_):
    g = Graph()
    weights, (memory, width) = Weights(g), (CELLS, CELLS) if type_ == "RNN" else (4, 4 * CELLS)
    inputs = [
        g.input((BATCH, FEATURES)),
        weights(CELLS, FEATURES),
        weights(CELLS, memory),
        g.constant(floats(CELLS)),
        g.tensor((BATCH, width), variable=True),
    ]
    table = options(type_, fused_activation_function=RELU, **{"rank": 1} if type_ == "SVDF" else {})
    g.output(g.apply(type_, inputs, table))
    assert_follows(g.content(), [floats((BATCH, FEATURES), seed) for seed in range(4)], 1e-5)


def sequences(time_major):
    shape = (4, BATCH, FEATURES) if time_major else (BATCH, 4, FEATURES)
    return [floats(shape, seed) for seed in range(3)]


def two_rnns(shape, whole, **fields):
    weights, fields = Weights(g := Graph()), {"fused_activation_function": TANH, **fields}

    def layer():
        matrices = weights(CELLS, FEATURES), weights(CELLS, CELLS)
        return [*matrices, g.constant(floats(CELLS)), g.tensor((BATCH, CELLS), variable=True)]

    def run(x, layer):
        return g.apply("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *layer], options("SequenceRNN", **fields))

    def flipped(x):
        return g.apply("REVERSE_V2", [x, g.constant([1 - fields["time_major"]])])

    x, forward, backward = g.input(shape), layer(), layer()
    if whole:
        table = options("BidirectionalSequenceRNN", merge_outputs=True, **fields)
        y = g.apply("BIDIRECTIONAL_SEQUENCE_RNN", [x, *forward, *backward, *[None] * 3], table)
    else:
        halves = [run(x, forward), flipped(run(flipped(x), backward))]
        y = g.apply("CONCATENATION", halves, options("Concatenation", axis=2))
    return g.output(y).content()


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
def test_a_hybrid_bidirectional_rnn(time_major, asymmetric):
    """LiteRT's own kernel crashes on this file, so it runs each direction apart."""
    calls = sequences(time_major)
    fields = {"time_major": time_major, "asymmetric_quantize_inputs": asymmetric}
    reference = Reference(two_rnns(calls[0].shape, whole=False, **fields))
    with load(two_rnns(calls[0].shape, whole=True, **fields)) as model:
        for x in calls:
            np.testing.assert_allclose(model(x), *reference(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
def test_a_hybrid_bidirectional_lstm(time_major, asymmetric):
    weights = Weights(g := Graph())

    def layer(peepholes):
        matrices = [weights(CELLS, size) for size in (FEATURES, CELLS) for _ in range(4)]
        vectors = [weights(CELLS) if peepholes else None for _ in range(3)]
        biases = [g.constant(floats(CELLS, seed)) for seed in range(4)]
        return [*matrices, *vectors, *biases, None, None]

    state = [g.tensor((BATCH, CELLS), variable=True) for _ in range(4)]
    calls = sequences(time_major)
    inputs = [g.input(calls[0].shape), *layer(False), *layer(True), *state, *[None] * 9]
    fields = {"time_major": time_major, "asymmetric_quantize_inputs": asymmetric}
    # With merged outputs and the batch first, LiteRT gets the last row wrong.
    fields["merge_outputs"], outputs = time_major, [g.tensor() for _ in range(2 - time_major)]
    table = options("BidirectionalSequenceLSTM", fused_activation_function=TANH, **fields)
    g.operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, table)
    g.output(g.apply("CONCATENATION", outputs, options("Concatenation", axis=2)))
    assert_follows(g.content(), calls, 1e-5)


def test_the_integer_svdf_is_exact():
    g = Graph()
    weights = Weights(g)
    inputs = [
        g.input((BATCH, FEATURES), np.int8, (0.03, 11)),
        weights(CELLS, FEATURES),
        weights(CELLS, 5, scale=2e-5, dtype=np.int16),
        g.constant(integers(CELLS // 2, np.int32) // 64, (1e-8, 0)),
        g.tensor((BATCH, CELLS * 5), np.int16, (0.0007, 0), variable=True),
    ]
    table = options("SVDF", rank=2, fused_activation_function=RELU)
    g.output(g.apply("SVDF", inputs, table, np.int8, (0.06, -20)))
    assert_follows(g.content(), [integers((BATCH, FEATURES), np.int8, n) for n in range(20)], 0)
