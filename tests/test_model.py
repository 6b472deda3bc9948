"""`plait.load` and the model that it returns."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest

import plait
from plait.backends.cpu import CpuBackend
from tests.models import assert_agree, model, noise

PAIR = model("y = a + b; y1 = Concat(a, b, axis=0)", a="float32[n, 3]", b="float32[n, 3]")
A, B = noise(2, 3), noise(2, 3, seed=1)
FEEDS = {"b": B, "a": A}
RESULTS = [A + B, np.concatenate([A, B])]


@pytest.fixture
def pair(backend):
    return plait.load(PAIR, backends=[backend], strict=True)


def test_specs(pair):
    assert [(s.name, s.dtype, s.shape) for s in pair.inputs + pair.outputs] == [
        *((name, np.float32, ("n", 3)) for name in ("a", "b", "y")),
        ("y1", np.float32, ("2*n", 3)),
    ]


def test_outputs_come_in_the_models_order_or_as_asked(pair):
    assert list(pair.run(FEEDS)) == ["y", "y1"]
    assert_agree(pair.run(FEEDS, outputs=["y1", "y"]).values(), RESULTS[::-1])
    assert list(pair.run(FEEDS, outputs="y1")) == ["y1"]


def test_calling_by_position_and_by_name(pair):
    for results in (pair(A, B), pair(A, b=B), pair(**FEEDS)):
        assert isinstance(results, tuple)
        assert_agree(results, RESULTS)


def test_an_input_may_be_named_self():
    assert plait.load(model("y = Neg(self)", self="int64[]"), backends="reference")(self=1) == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run({"a": A}), "input 'b' is missing"),
        (lambda m: m.run({"a": A, "c": B}), r"no input 'c', input 'b' is missing.*\['a', 'b'\]"),
        (lambda m: m.run(FEEDS | {"c": B}), "no input 'c'"),
        (lambda m: m.run([A, B]), "expected a dict"),
        (lambda m: m.run(FEEDS, outputs=["z"]), "no output 'z'"),
        (lambda m: m.run(FEEDS, outputs=0), "outputs must be"),
        (lambda m: m(A, B, B), "found 3 inputs"),
        (lambda m: m(A, a=A), "both by position and by name"),
        (lambda m: m.warmup({"a": A, "b": np.tile(B, (2, 1))}), "n is 2"),
    ],
)
def test_a_call_that_does_not_fit(call, message):
    with pytest.raises(plait.InputError, match=message):
        call(plait.load(PAIR, backends=["reference"]))


def test_sizes_may_change_after_a_warmup(pair):
    assert pair.warmup(FEEDS) is None
    for size in (2, 0, 70, 1, 2):
        a = noise(size, 3)
        assert_agree(pair(a, a), [a + a, np.concatenate([a, a])])


def test_results_belong_to_the_caller(backend):
    text = """
        y = Identity(x); y1 = Identity(W); y2 = Neg(x); y3 = Neg(x); y4 = Reshape(y2, [-1])
        y5 = Flatten(x, axis=0); y6 = Shape(x); y7 = Transpose(W); y8 = Expand(1.0, [2, 2])
        y9 = Slice(x, [1], [2])
    """
    loaded = plait.load(model(text, x="float32[n, 3]", W=B), backends=[backend], strict=True)
    x = A.copy()
    results = loaded(x)
    expected = [result.copy() for result in results]
    assert not any(np.shares_memory(a, b) for a, b in combinations([x, *results], 2))
    loaded(B)
    assert_agree(results, expected)
    for result in results:
        assert result.flags.c_contiguous
        result[...] = 99
    assert_agree([x, *loaded(x)], [A, *expected])


def test_threads_may_call_at_once(pair):
    inputs = [noise(1 + i % 5 * 50, 3, seed=i) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda a: pair(a, a)[0], inputs)
        assert_agree(sums, [a + a for a in inputs])


def test_a_closed_model_still_tells_its_threads():
    with plait.load(model("y = Neg(x)", x="float32[n]"), backends="reference", threads=3) as loaded:
        pass
    assert loaded.threads == 3


def test_closing(pair):
    with pair as entered:
        results = entered(A, B)
    pair.close()
    with pytest.raises(plait.PlaitError, match="closed"):
        pair(A, B)
    assert_agree(results, RESULTS)


@pytest.fixture
def wave(monkeypatch):
    monkeypatch.setattr(CpuBackend, "supports", lambda _, node: node.op.name != "Sin" or "no sines")
    return model("a = Sin(x); b = Abs(a); y = Sin(b)", x="float32[n, 3]")


def test_a_fallback_gives_one_warning_that_lists_the_nodes(wave):
    with pytest.warns(UserWarning, match=r"'a' \(Sin\): cpu: no sines\n.*'y' \(Sin\)") as caught:
        loaded = plait.load(wave)
    assert [warning.filename for warning in caught] == [__file__]
    assert_agree([loaded(A)], [np.sin(abs(np.sin(A)))])


def test_strict_refuses_a_fallback_that_was_not_named(wave):
    with pytest.raises(plait.UnsupportedError, match=r"'a' \(Sin\).*\n.*'y' \(Sin\)"):
        plait.load(wave, strict=True)
    with warnings.catch_warnings(action="error"):
        plait.load(wave, backends=["cpu", "reference"], strict=True)


def test_the_ir_is_dumped_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_DUMP", str(tmp_path / "dump"))
    plait.load(model("y = Abs(x * 1.0)", x="float32[n]"), backends=["reference"])
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.name for file in files[:2]] == ["000-imported.txt", "001-simplified.txt"]
    assert ["Mul" in file.read_text() for file in files[:2]] == [True, False]
    monkeypatch.setenv("PLAIT_DUMP", str(files[0]))
    with pytest.raises(plait.InputError, match="PLAIT_DUMP"):
        plait.load(PAIR, backends=["reference"])
