"""The paged KV cache's kernels against plain NumPy, with every tensor against a guard page."""

from itertools import product

import numpy as np
import pytest

import plait
from plait.compiler.pipeline import compile_module
from plait.ir import F32, I64, Module, TensorType, Value, dims
from plait.ops import Builder
from plait.ops.kv_cache import KEY_PANEL, PAGE, PagedAttention, WriteKv
from plait.support.options import Options
from tests.backends.cpu.guards import assert_close, run_guarded
from tests.backends.cpu.variants import RUNNABLE, VARIANTS, compiling_for
from tests.models import noise

PAGES, LAYERS, LAYER, HEADS, SCALE = 7, 2, 1, 2, 0.25
TABLES = np.array([[5, 0, 3], [6, 2, 2], [1, 1, 1]])
LENGTHS = 2 * PAGE + 19, PAGE + 1, 33
# These kernels use no dot product, so one variant of each target is enough.
TARGETS = [name for name in RUNNABLE if name == VARIANTS[name].name]


def cases(*shapes):
    """All but the first shape, on the widest target, are long."""
    return [
        pytest.param(target, *shape, marks=pytest.mark.long if number else ())
        for number, (target, shape) in enumerate(product(TARGETS, shapes))
    ]


def program(op, **types):
    """Each input's type is its element type, and then its sizes."""
    inputs = [Value(TensorType(np.dtype(x[0]), x[1:]), name=name) for name, x in types.items()]
    b = Builder()
    with b.active():
        result = b.apply(op, *inputs)
    options = Options(backends=("cpu",), strict=True, threads=3)
    loaded = compile_module(Module(b.graph(inputs, [result]), ("y",)), options).program
    return lambda at_end=True, **feeds: run_guarded(loaded, feeds, at_end)[0]


def paged(keys, values):
    """The cache, from its keys and its values as [layers, slots, heads, features]."""
    features = keys.shape[-1]
    keys = keys.reshape(LAYERS, PAGES, PAGE // KEY_PANEL, KEY_PANEL, HEADS, features)
    values = values.reshape(LAYERS, PAGES, PAGE, HEADS, features)
    parts = keys.transpose(1, 0, 4, 2, 5, 3), values.transpose(1, 0, 3, 2, 4)
    return np.stack([part.reshape(PAGES, LAYERS, HEADS, -1) for part in parts], 2)


def cache_type(dtype, features):
    return dtype, dims.symbol("pages"), LAYERS, 2, HEADS, PAGE * features


def writer(dtype, features):
    new = F32, (tokens := dims.symbol("tokens")), HEADS, features
    types = {"cache": cache_type(dtype, features), "k": new, "v": new, "slots": (I64, tokens)}
    return program(WriteKv(LAYER), **types)


def attender(dtype, share, features):
    each = I64, (tokens := dims.symbol("tokens"))
    return program(
        PagedAttention(LAYER, SCALE),
        q=(F32, tokens, HEADS, share, features),
        cache=cache_type(dtype, features),
        tables=(I64, dims.symbol("sequences"), dims.symbol("count")),
        sequences=each,
        first=each,
        end=each,
    )


@pytest.mark.parametrize(
    ("target", "dtype", "features"),
    cases(("float16", 17), ("float16", 1), ("float16", 64), ("float32", 15), ("float32", 37)),
)
def test_a_write_changes_only_its_slots(target, dtype, features):
    old = noise(2, LAYERS, PAGES * PAGE, HEADS, features).astype(dtype)
    edges = [0, PAGES * PAGE - 1, KEY_PANEL - 1, KEY_PANEL, PAGE - 1, PAGE, 0]
    with compiling_for(target):
        write = writer(dtype, features)
        for slots, at_end in product([[], [77], edges, range(PAGE - 20, PAGE + 21)], (True, False)):
            new, expected = noise(2, len(slots), HEADS, features, seed=1), old.copy()
            new[:, :1, 0] *= 1e-6  # Subnormal in float16.
            for token, slot in enumerate(slots):
                expected[:, LAYER, slot] = new[:, token]
            found = write(at_end, cache=paged(*old), k=new[0], v=new[1], slots=np.array(slots, I64))
            np.testing.assert_array_equal(found, paged(*expected))


def slots_of(sequence, first, end):
    positions = np.arange(first, end)
    return TABLES[sequence, positions // PAGE] * PAGE + positions % PAGE


def attended(q, keys, values):
    """For one token: [heads, share, features] over [keys, heads, features]."""
    scores = np.einsum("hsf,khf->hsk", q, keys.astype(float)) * SCALE
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.einsum("hsk,khf->hsf", weights / weights.sum(-1, keepdims=True), values)


# Each token's sequence, and the positions that it sees.
SPANS = [
    *((0, 0, end) for end in range(PAGE - 26, PAGE + 27)),  # A prompt, over the end of a page.
    *((2, 0, end) for end in (1, 15, 16, 17, 31, 32, 33)),
    *((1, end - 37, end) for end in range(PAGE - 5, PAGE + 2)),  # A sliding window.
    (0, 0, LENGTHS[0]),
    (1, PAGE, PAGE + 1),
    (2, 9, 9),
    (0, PAGE + 45, 2 * PAGE),
]


@pytest.mark.parametrize(
    ("target", "dtype", "share", "features"),
    cases(("float16", 3, 48), ("float16", 1, 16), ("float32", 7, 64), ("float32", 13, 80)),
)
def test_attention_sees_its_own_keys_whatever_the_batch(target, dtype, share, features):
    held = np.full((2, LAYERS, PAGES * PAGE, HEADS, features), np.nan, dtype)
    for i, length in enumerate(LENGTHS):
        held[:, LAYER, slots_of(i, 0, length)] = noise(2, length, HEADS, features, seed=i)
    q, cache = noise(len(SPANS), HEADS, share, features), paged(*held)
    expected = [
        attended(x, *held[:, LAYER, slots_of(*span)]) for x, span in zip(q, SPANS, strict=True)
    ]
    per_token = dict(
        zip(("q", "sequences", "first", "end"), (q, *np.transpose(SPANS)), strict=True)
    )
    with compiling_for(target):
        attend = attender(dtype, share, features)

        def run(part, at_end=True):
            own = {name: x[part] for name, x in per_token.items()}
            return attend(at_end, cache=cache, tables=TABLES, **own)

        whole = run(slice(None))
        assert_close(whole, np.array(expected, np.float32))
        for part in slice(0), slice(26, 27), slice(-16, None), slice(45, 62), slice(None, None, -1):
            np.testing.assert_array_equal(run(part, at_end=False), whole[part])


def test_places_outside_the_cache_are_errors():
    cache = np.zeros((PAGES, LAYERS, 2, HEADS, PAGE * 16), np.float32)
    new, one = noise(1, HEADS, 16), np.ones(1, I64)
    with pytest.raises(plait.InputError):
        writer(F32, 16)(cache=cache, k=new, v=new, slots=one * PAGES * PAGE)
    attend, usual = attender(F32, 1, 16), {"q": new[:, :, None], "first": one * 0, "end": one}
    for tables, sequences in (TABLES, one * len(TABLES)), (TABLES + PAGES, one):
        with pytest.raises(plait.InputError):
            attend(cache=cache, tables=tables, sequences=sequences, **usual)
