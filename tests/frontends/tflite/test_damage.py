"""A damaged file either still loads, or raises one of Plait's errors, and soon."""

import random
import struct
import time
import tracemalloc

import numpy as np
import pytest

import plait
from plait.frontends.tflite.importer import import_model
from tests.frontends.tflite import test_control, test_detection, test_importer, test_recurrent
from tests.frontends.tflite.cases import CASES
from tests.frontends.tflite.files import Graph

WORDS = [0, 1, 2, 3, 4, 5, 8, 255, 1 << 16, 1 << 28, 2**31 - 1, -1, -2, -(2**31)]


def looping():
    def step(body, _, x):
        return [test_control.add_to(body, test_control.handle(body), x)]

    g = test_control.initialised()
    count, x = g.input((), np.int32), g.input((3,))
    return g.output(*test_control.counted(g, count, [x], [((3,), np.float32)], step)).content()


FILES = {
    "signatures": test_importer.two_signatures,
    "sparse": test_importer.sparse_weights,
    "loop": looping,
    "lstm": lambda: test_recurrent.sequence_lstm((2, 5, 3), width=4, norms=True).content(),
    "detection": lambda: test_detection.detector(test_detection.SETTINGS, quantised=True)[0],
}


def mutated(content, chance):
    damaged = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        place = chance.randrange(len(content) - 3)
        if chance.random() < 0.4:
            damaged[place] = chance.randrange(256)
        else:
            struct.pack_into("<i", damaged, place // 4 * 4, chance.choice(WORDS))
    return bytes(damaged)


def count_refusals(content, trials, seed=0):
    chance, refusals = random.Random(seed), 0
    signature = "pair" if b"pair" in content else None
    for _ in range(trials):
        damaged, start = mutated(content, chance), time.process_time()
        try:
            import_model(damaged, signature=signature)
        except plait.PlaitError:
            refusals += 1
        assert time.process_time() - start < 2
    return refusals


@pytest.mark.parametrize("name", FILES)
def test_mutations_of_a_model(name):
    assert 0 < count_refusals(FILES[name](), 300) < 300


def test_mutations_of_each_operator():
    assert all(count_refusals(case.build()[0], 25, seed) for seed, case in enumerate(CASES))


def test_a_file_that_is_cut_short_is_refused():
    content = looping()
    for size in range(0, len(content) - 8, 7):
        with pytest.raises(plait.ModelError):
            import_model(content[:size])


def test_a_huge_variable_is_refused_before_it_is_allocated():
    g = test_recurrent.sequence_lstm((2, 5, 3))
    next(tensor for tensor in g.table.tensors if tensor.isVariable).shape = [2, 1 << 26]
    content = g.content()
    tracemalloc.start()
    try:
        with pytest.raises(plait.ModelError, match="state"):
            import_model(content)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_a_constant_must_have_all_its_data():
    g = Graph()
    g.output(g.apply("NEG", [g.constant([1.0, 2.0], shape=(3,))]))
    with pytest.raises(plait.ModelError, match="needs 12 bytes, and has 8"):
        import_model(g.content())
