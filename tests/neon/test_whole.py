"""What only an AArch64 process does: find its CPU's features, compile for itself, keep time."""

import numpy as np
import pytest

import plait
from plait.backends.cpu.target import chosen_target
from tests.backends.cpu.guards import assert_close
from tests.cases.quantisation import codes
from tests.models import model, noise
from tests.neon.emulation import GUESTS


def test_the_other_tests_compile_for_neon():
    assert chosen_target().name == "neon"


@pytest.mark.parametrize("features", GUESTS)
def test_the_dot_product_is_found_where_there_is_one(features):
    assert GUESTS[features].call("features") == features


def test_a_model_is_compiled_cached_and_profiled(tmp_path):
    text = "y = Softmax(Cast(MatMulInteger(x, W), to=FLOAT) @ V)"
    weights = {"W": codes("int8", 130, 70), "V": noise(70, 9) / np.float32(1e6)}
    source = model(text, x="uint8[n, 130]", **weights).SerializeToString()
    calls = [{"x": codes("uint8", rows, 130)} for rows in (1, 700, 33, 500) * 2]
    oracle = plait.load(source, backends=["reference"])
    for _ in "compiled", "cached":
        results, profile = GUESTS["+dotprod"].call("run_model", source, calls, tmp_path)
        for feeds, found in zip(calls, results, strict=True):
            assert_close(found["y"], oracle.run(feeds)["y"])
        assert "softmax" in profile
        assert any(tmp_path.iterdir())
