import numpy as np
import pytest

import plait
from plait.backends.cpu.kernels.tiling import KEY_BLOCK, items_per_head, queries_per_run
from tests.backends.cpu.guards import assert_close, check, grid, load_guarded, run_guarded
from tests.backends.cpu.inspection import kernels
from tests.models import model, noise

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


def test_many_blocks_of_keys_of_which_the_first_are_masked():
    def feeds(inputs):
        mask = np.zeros_like(inputs["mask"])
        mask[..., : KEY_BLOCK + 20] = -np.inf
        # Rising scores make each block rescale the sums of those before it.
        rise = np.linspace(0.1, 3, mask.shape[-1], dtype=np.float32)[:, None]
        return {"mask": mask, "k": inputs["k"] * rise}

    sizes = grid(b=[1], m=[1, 400], n=[KEY_BLOCK + 21, 2 * KEY_BLOCK, 3 * KEY_BLOCK + 1])
    check_fused("y = Softmax(s + mask) @ v", sizes, feeds, **heads(), mask="float32[b, 1, 1, n]")


def test_zeroed_weights_still_spread_a_nan_among_the_values():
    def feeds(inputs):
        inputs["q"][0, 0, 1] = inputs["v"][0, 0, 3, 2] = inputs["k"][0, 1, KEY_BLOCK + 9] = np.nan
        return inputs

    text = "p = Softmax(s); y = Where(IsNaN(p), 0.0, p) @ v"
    check_fused(text, grid(b=[1], m=[3], n=[2 * KEY_BLOCK + 9]), feeds, **heads())


def by_definition(q, k, v, visible):
    scores = np.where(visible, q.astype(float) @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v).astype(np.float32)


@pytest.mark.parametrize(("before", "after"), [(-1, 0), (5, 0), (40, 300), (0, 0), (-1, -1)])
def test_bounds_skip_keys_and_need_no_mask(before, after):
    text = f"y = Attention(q, k, v, keep, None, None, counts, left_window_size={before}, "
    text += f"right_window_size={after})"
    tensors = heads(17, 24) | {"q": "float32[b, 4, m, 17]", "keep": "bool[b, 1, 1, n]"}
    loaded = load_guarded(model(text, opset=25, **tensors, counts="int64[b]"))
    for m, n in (1, 1), (7, 40), (30, 9), (410, 530):
        q, k, v = noise(3, 4, m, 17), noise(3, 2, n, 17, seed=1), noise(3, 2, n, 24, seed=2)
        keep, counts = noise(3, 1, 1, n, seed=3) > -1, np.array([n, n // 2, 0])
        ends = counts.reshape(3, 1, 1, 1)
        ahead = np.arange(n) - (np.arange(m)[:, None] + ends - m)
        visible = keep & (np.arange(n) < ends)
        visible = visible & ((before < 0) | (-before <= ahead)) & ((after < 0) | (ahead <= after))
        expected = by_definition(q, k.repeat(2, 1), v.repeat(2, 1), visible)
        for at_end in True, False:
            feeds = {"q": q, "k": k, "v": v, "keep": keep, "counts": counts}
            assert_close(run_guarded(loaded, feeds, at_end)["y"], expected)


@pytest.mark.parametrize(
    ("m", "n", "before", "runs"),
    [(1537, 1537, -1, 4), (1601, 1601, KEY_BLOCK + 1, 4), (49_897, 5, -1, 65)],
)
def test_paired_runs_cover_every_query(m, n, before, runs):
    """Of an odd number of runs, the middle one has no partner."""
    assert -(-m // queries_per_run(m, 2, threads=1)) == runs > items_per_head(runs, threads=1)
    text = f"y = Attention(q, k, v, is_causal=1, left_window_size={before})"
    loaded = load_guarded(model(text, opset=25, **heads()), threads=1)
    q, k, v = noise(1, 2, m, 16), noise(1, 2, n, 16, seed=1), noise(1, 2, n, 16, seed=2)
    behind = np.arange(m)[:, None] - np.arange(n)
    expected = by_definition(q, k, v, (behind >= 0) & ((before < 0) | (behind <= before)))
    for at_end in True, False:
        assert_close(run_guarded(loaded, {"q": q, "k": k, "v": v}, at_end)["y"], expected)


def test_causal_attention_takes_linear_memory_and_ignores_what_follows():
    loaded = plait.load(model("y = Attention(q, k, v, is_causal=1)", opset=23, **heads()))
    q, k, v = (noise(1, 2, 1500, 16, seed=seed) for seed in range(3))
    assert loaded.explain({"q": q, "k": k, "v": v}).to_dict()["arena_bytes"] < 1500 * 1500 / 4
    whole = loaded(q, k, v)
    assert_close(whole, by_definition(q, k, v, np.tri(1500, dtype=bool)))
    np.testing.assert_array_equal(loaded(*(x[:, :, :333] for x in (q, k, v))), whole[:, :, :333])
