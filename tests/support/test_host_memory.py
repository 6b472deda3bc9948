"""The collector's settings during a load."""

import gc

import pytest

from plait.support.host_memory import rare_collection


@pytest.mark.parametrize("young", [0, 700, 10**6])
def test_the_collectors_thresholds_come_back(young):
    before = gc.get_threshold()
    gc.set_threshold(young, 7, 9)
    try:
        with pytest.raises(KeyError), rare_collection(), rare_collection():
            assert (gc.get_threshold()[0] == young) == (young != 700)
            raise KeyError
        assert gc.get_threshold() == (young, 7, 9)
    finally:
        gc.set_threshold(*before)
