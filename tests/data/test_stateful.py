import time

import numpy as np
import pytest

import plait
from plait.data import from_items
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
