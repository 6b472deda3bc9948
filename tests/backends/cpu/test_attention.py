import numpy as np
import pytest

from tests.backends.cpu.guards import check, grid
from tests.backends.cpu.inspection import kernels

pytestmark = pytest.mark.usefixtures("target")

SCORES = "s = q @ Transpose(k, perm=[0, 1, 3, 2]) * 0.3"
LOWEST = np.finfo(np.float32).min


def heads(key_size=16, value_size=16):
    return {
        "q": f"float32[b, 2, m, {key_size}]",
        "k": f"float32[b, 2, n, {key_size}]",
        "v": f"float32[b, 2, n, {value_size}]",
    }


def check_fused(text, sizes, feeds=None, **tensors):
    assert kernels(f"{SCORES}; {text}", **tensors)[-1] == "attention"
    check(f"{SCORES}; {text}", sizes, feeds, **tensors)


@pytest.mark.parametrize(("key_size", "value_size"), [(1, 1), (32, 32), (17, 70), ("d", "e")])
def test_any_lengths(key_size, value_size):
    sizes = grid(b=[1], m=[0, 1, 7, 25, 101], n=[0, 1, 15, 16, 33, 50], d=[5], e=[67])
    check_fused("y = Softmax(s) @ v", sizes, **heads(key_size, value_size))


@pytest.mark.parametrize("shape", ["b, 1, 1, n", "b, 1, m, n", "m, 1", "2, m, n"])
@pytest.mark.parametrize("fill", [-10000.0, LOWEST, -np.inf])
def test_added_masks_with_wholly_masked_rows(shape, fill):
    def feeds(inputs):
        mask = np.where(inputs["mask"] > 0, 0, fill).astype(np.float32)
        mask[0] = fill
        # Next to 10000 a score keeps few bits, and the last of them depends on the order of sums.
        return {"mask": mask, "q": inputs["q"].round(), "k": inputs["k"].round()}

    sizes = grid(b=[3], m=[1, 30], n=[1, 37])
    check_fused("y = Softmax(s + mask) @ v", sizes, feeds, **heads(), mask=f"float32[{shape}]")


def test_weights_that_would_be_nan_are_zero_if_the_model_says_so():
    check_fused(
        "p = Softmax(Where(keep, s, -inf) + bias); y = Where(IsNaN(p), 0.0, p) @ v",
        grid(b=[2], m=[9], n=[1, 2, 21]),
        **heads(),
        keep="bool[b, 1, m, n]",
        bias="float32[n]",
    )


def test_nan_stays_in_its_row():
    def feeds(inputs):
        inputs["q"][0, 0, 2, 3] = np.nan
        return inputs

    check_fused("y = Softmax(s) @ v", grid(b=[1], m=[9], n=[21]), feeds, **heads())


def test_keys_shared_between_heads():
    tensors = {**heads(), "k": "float32[1, 1, n, 16]", "v": "float32[b, 1, n, 16]"}
    check_fused("y = Softmax(s) @ v", grid(b=[1, 3], m=[5], n=[19]), **tensors)
