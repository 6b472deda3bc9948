import time

import numpy as np
import pytest

import plait
from plait.data import from_items
from plait.data.tuning import tuner
from tests.tflite_models import FIRST, counter

INDICES = (np.arange(40, dtype=np.int32) % 7).reshape(-1, 1, 1)


@pytest.fixture
def loaded():
    return plait.load(counter())


def dawdle(index):
    time.sleep(0.01 if index.item() == 0 else 0)
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_elements_arrive_in_order(workers):
    with plait.load(counter(), workers=workers) as loaded:
        dataset = from_items(INDICES).map(dawdle, parallelism=4, ordered=False).infer(loaded)
        assert [total.item() - FIRST for total in dataset] == list(np.cumsum(INDICES + 1))


def test_nothing_is_read_ahead(loaded):
    with iter(from_items(INDICES * 0).map(dawdle).infer(loaded)) as iterator:
        for _ in range(20):
            next(iterator)
        time.sleep(0.1)
        assert loaded([[0]]).item() == FIRST + 21


@pytest.fixture
def generous_tuner(monkeypatch):
    """It wants four threads for every stage, all the time."""
    monkeypatch.setitem(tuner.OPTIMISERS, "hill_climb", lambda _, before: [4] * len(before))
    monkeypatch.setattr(tuner, "_FIRST_PERIOD", 0.001)
    monkeypatch.setattr(tuner, "_BRIEF_PERIOD", 0.001)
    monkeypatch.setattr(tuner, "_LONGEST_PERIOD", 0.001)


def totals(results):
    return [total.item() - FIRST for total in results]


@pytest.mark.parametrize("processes", [False, True])
def test_a_function_that_calls_one_gets_no_threads(loaded, processes, generous_tuner):
    dataset = from_items(INDICES).map(lambda x: loaded(dawdle(x)), processes=processes)
    assert totals(dataset) == list(np.cumsum(INDICES + 1))


@pytest.mark.parametrize(
    "then", [lambda d: d.map(dawdle), lambda d: d.flat_map(lambda x: [x]).map(dawdle).map(dawdle)]
)
def test_the_tuner_makes_no_later_stage_read_ahead(loaded, then, generous_tuner):
    for _ in then(from_items(INDICES * 0).infer(loaded)).take(30):
        time.sleep(0.002)
    assert loaded([[0]]).item() == FIRST + 31


def test_a_first_call_from_the_tuners_threads_is_an_error(loaded, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "start", lambda _: None)
    iterator = iter(from_items(INDICES).map(lambda x: loaded(x) if x > 2 else x))
    next(iterator)
    iterator._iteration.root.threads = 2
    with pytest.raises(plait.InputError, match="pass parallelism=1"):
        list(iterator)


def test_there_is_no_checkpoint(loaded):
    plain = iter(from_items(INDICES).infer(loaded))
    nested = iter(from_items([INDICES]).flat_map(lambda rows: from_items(rows).infer(loaded)))
    next(nested)
    for iterator in (plain, nested):
        with pytest.raises(plait.UnsupportedError, match="stateful model"):
            iterator.state_dict()
    with pytest.raises(plait.UnsupportedError, match="stateful model"):
        plain.load_state_dict(iter(from_items(INDICES)).state_dict())


def test_stages_that_would_mix_the_calls_refuse(loaded):
    lanes = from_items([INDICES] * 2).interleave(lambda rows: from_items(rows).infer(loaded))
    with pytest.raises(plait.UnsupportedError, match="inside interleave"):
        list(lanes)
    for function in (loaded, loaded.run):
        with pytest.raises(plait.InputError, match="use infer"):
            from_items(INDICES).map(function)
